"""Images, identified by a hash of their content and decoded only when needed."""

import base64
import hashlib
import io
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from truing.core.errors import InputError, first_line
from truing.core.extras import require
from truing.data.files import read_bytes, resolve_path

_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
IMAGE_SUFFIXES = (".png", *_JPEG_SUFFIXES, ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
UNREAD_SUFFIXES = (".heic", ".heif", ".jxl", ".jp2", ".svg", ".dng", ".dcm")
"""Formats that must be converted first. A labelled image in one is refused rather than skipped."""
# Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_MAX_PIXELS = 80_000_000
_MAX_COLOURS_FOR_PNG = 256


@dataclass(frozen=True)
class Image:
    digest: str
    place: str = field(compare=False)
    source: Any = field(compare=False, repr=False)
    """A path, a file's bytes, or a Pillow image."""

    @property
    def id(self) -> str:
        return self.digest[:16]

    def open(self, mode: str | None = "RGB") -> Any:
        """A Pillow image as a viewer shows it: upright, in sRGB, and on white where it is transparent.

        Without a `mode`, a grey image stays grey and any other becomes RGB.
        """
        with _opened(self.source, self.place) as stored:
            return _as_displayed(stored, mode)

    def fault(self) -> str | None:
        """Why it cannot be decoded, with its name, as the reason for an unscored item. None for a sound image."""
        try:
            self.open()
        except InputError as error:
            return str(error).rstrip(".")
        return None


def is_pillow(value: Any) -> bool:
    return hasattr(value, "getpixel")


def as_pillow(image: Any) -> Any:
    """An `Image`, a Pillow image or an array of bytes (height, width and perhaps channels), as seen, in RGB."""
    from PIL import Image as Pillow

    if isinstance(image, Image):
        return image.open()
    return _as_displayed(image if is_pillow(image) else Pillow.fromarray(np.asarray(image)), "RGB")


def thumbnail(image: Any, side: int = 224) -> str:
    """A data URI of the image for a report, no larger than `side` and without metadata."""
    small, file = as_pillow(image), io.BytesIO()
    small.thumbnail((side, side))
    small.info.clear()
    form = "png" if small.getcolors(_MAX_COLOURS_FOR_PNG) or max(small.size) <= side // 2 else "jpeg"
    small.save(file, form, quality=85)
    return f"data:image/{form};base64,{base64.b64encode(file.getvalue()).decode()}"


def read_image(source: Any, place: str, *, lenient: bool = False) -> Image:
    """Takes a path, a file's bytes or a Pillow image, and refuses what does not open as an image.

    If `lenient`, any content is taken, and its `fault` tells later what is wrong with it.
    """
    if is_pillow(source):
        try:
            with _opened(source, place):
                content = repr((source.mode, source.size, source.getpalette())).encode() + source.tobytes()
        except InputError:
            if not lenient:
                raise
            content = place.encode()
    else:
        try:
            content = read_bytes(source) if isinstance(source, Path) else source
        except InputError as error:
            if lenient and source.is_file():  # It is too large or locked, which decoding it will show.
                return Image(f"{source.name} of {source.stat().st_size} bytes", place, source)
            raise error if place == str(source) else InputError(f"{place}: {error}") from None
        if not lenient:
            with _opened(content, place):
                pass
    return Image(hashlib.sha256(content).hexdigest(), place, source)


def image_from_cell(cell: Any, place: str, folder: Path = Path(), *, lenient: bool = False) -> Image:
    """Reads the image in a cell: what `read_image` takes, or a path relative to `folder`."""
    if isinstance(cell, Mapping):  # As a Parquet file of the datasets library holds one.
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str | os.PathLike):
        cell = cell if isinstance(cell, Path) else resolve_path(folder, cell)
        place = str(cell) if os.path.isfile(cell) else place  # noqa: PTH113 - it may be no name at all.
    elif not (is_pillow(cell) or isinstance(cell, bytes)):
        raise InputError(f"{place}: an image must be a file's path or a Pillow image, and not {cell!r:.40}.")
    return read_image(cell, place, lenient=lenient)


def image_files(folder: Path) -> list[Path]:
    return [path for path in files_in(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


def files_in(folder: Path) -> list[Path]:
    """All files under the folder, sorted, following links and skipping hidden files."""
    found: list[Path] = []
    for name, folders, files in os.walk(folder, followlinks=True):
        here = Path(name)
        entered = {(folder / way).resolve() for way in (here.relative_to(folder) / "_").parents}
        folders[:] = [one for one in folders if not _is_hidden(one) and (here / one).resolve() not in entered]
        found += (here / one for one in files if not _is_hidden(one) and (here / one).is_file())
    return sorted(found)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _as_displayed(stored: Any, mode: str | None) -> Any:
    from PIL import Image as Pillow
    from PIL import ImageOps

    image: Any = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        is_deep = image.mode.startswith("I;16") or values.max() > 255
        scale = 255 if image.mode == "F" and values.max() <= 1 else 1 / 256 if is_deep else 1
        image = Pillow.fromarray((values * scale).clip(0, 255).astype(np.uint8))
    is_grey = image.mode in ("1", "L", "LA")
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = _in_srgb(image)
    if opacity:
        image = Pillow.composite(image, Pillow.new("RGB", image.size, "white"), opacity)
    image.info.clear()  # A profile or a transparent colour must not be applied twice.
    return image.convert(mode or ("L" if is_grey else "RGB"))


def _in_srgb(image: Any) -> Any:
    """Converts to sRGB by the colour profile. As in a viewer, a damaged or mismatched profile is ignored."""
    profile = image.info.get("icc_profile")
    plain = image if image.mode == "CMYK" else image.convert("RGBA" if image.mode == "P" else image.mode).convert("RGB")
    if profile:
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError, OSError, ImportError):
            return ImageCms.profileToProfile(
                plain, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
    return plain.convert("RGB")


@contextmanager
def _opened(source: Any, place: str) -> Iterator[Any]:
    require("PIL", "An image")
    from PIL import Image as Pillow
    from PIL import UnidentifiedImageError

    try:
        if is_pillow(source):
            yield source
        else:
            Pillow.init()
            formats = [name for name in _FORMATS if name in Pillow.OPEN]
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            with warnings.catch_warnings(action="ignore"), Pillow.open(file, formats=formats) as image:
                if image.width * image.height > _MAX_PIXELS:
                    raise Pillow.DecompressionBombError
                yield image
    except Pillow.DecompressionBombError:
        raise InputError(f"{place}: the image has over {_MAX_PIXELS:,} pixels. Make it smaller.") from None
    except UnidentifiedImageError:
        raise InputError(f"{place}: this is no image that truing reads. Save it as PNG or JPEG.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"{place}: cannot decode the image ({first_line(error)}). Replace or remove it.") from None
