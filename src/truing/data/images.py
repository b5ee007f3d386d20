"""Images by their content. A file's pixels are decoded only when they are needed."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from truing.core.errors import InputError, first_line
from truing.data.files import read_bytes

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
# Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")


@dataclass(frozen=True)
class Image:
    digest: str
    place: str = field(compare=False)
    source: Any = field(compare=False, repr=False)
    """A path, a file's bytes, or a Pillow image."""

    def open(self, mode: str | None = "RGB") -> Any:
        """A Pillow image, upright. Without a `mode`, a grey image stays grey and any other becomes RGB."""
        with _opened(self.source, self.place) as stored:
            from PIL import Image as Pillow
            from PIL import ImageOps

            image: Any = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
                image = Pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert(mode or ("L" if image.mode in ("1", "L", "LA") else "RGB"))


def is_pillow(value: Any) -> bool:
    return hasattr(value, "getpixel")


def read_image(source: Any, place: str) -> Image:
    """Takes a path, a file's bytes or a Pillow image, and refuses what does not open as an image."""
    if is_pillow(source):
        content = repr((source.mode, source.size, source.getpalette())).encode() + source.tobytes()
    else:
        try:
            content = read_bytes(source) if isinstance(source, Path) else source
        except InputError as error:
            raise error if place == str(source) else InputError(f"{place}: {error}") from None
        with _opened(content, place):
            pass
    return Image(hashlib.sha256(content).hexdigest(), place, source)


def image_files(folder: Path) -> list[Path]:
    """Those at any depth, in order of name, without the hidden files that desktops and notebooks leave."""
    found = (path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file())
    return sorted(path for path in found if not any(is_litter(part) for part in path.relative_to(folder).parts))


def is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


@contextmanager
def _opened(source: Any, place: str) -> Iterator[Any]:
    try:
        from PIL import Image as Pillow
        from PIL import UnidentifiedImageError
    except ImportError:
        raise InputError('Images need Pillow. Install it with: pip install ".[images]"') from None
    try:
        if is_pillow(source):
            yield source
        else:
            Pillow.init()
            formats = [name for name in _FORMATS if name in Pillow.OPEN]
            with Pillow.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats) as image:
                yield image
    except UnidentifiedImageError:
        raise InputError(f"{place}: this is no image that truing reads. Save it as PNG or JPEG.") from None
    except (OSError, SyntaxError, ValueError, Pillow.DecompressionBombError) as error:
        raise InputError(f"{place}: cannot decode the image ({first_line(error)}). Replace or remove it.") from None
