"""NumPy arrays from tensors and from .npz archives, which are read without pickle."""

import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from truing.core.errors import InputError, first_line
from truing.data.files import read_start

_SUFFIX = ".npy"
_ADVICE = "Write it with numpy.savez(path, name=array, ...)."
_OTHER_FORMATS = {
    b"\x93NUMPY": "holds one array, as numpy.save writes it",
    b"\x80": "is a pickle, which is never loaded",
    b"version https://git-lfs": "is a Git LFS pointer, without its content",
}
# What zipfile and NumPy raise for a member that is cut, altered, encrypted or packed in an unknown way.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, SyntaxError, TokenError)


def as_array(value: Any) -> Any:
    """A tensor as a dense NumPy array, which has no bfloat16. Anything else stays as it is."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu().to_dense()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def array_names(path: Path) -> set[str]:
    """The names of the archive's arrays, without reading them. Empty if it cannot be read."""
    try:
        if not path.is_file():
            return set()
        with zipfile.ZipFile(path) as archive:
            return set(_members(archive))
    except _DAMAGE:
        return set()


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Every array of the archive, by name."""
    start = read_start(path)
    if not start:
        raise InputError(f"{path} is empty. {_ADVICE}")
    if not start.startswith(b"PK"):
        found = (what for signature, what in _OTHER_FORMATS.items() if start.startswith(signature))
        raise InputError(f"{path} {next(found, 'is not an .npz archive')}. {_ADVICE}")
    try:
        archive = zipfile.ZipFile(path)
    except _DAMAGE:
        raise InputError(f"{path} is cut short or damaged. Copy or save it again.") from None
    with archive:
        members = _members(archive)
        if not members:
            raise InputError(f"{path} is a zip archive with no NumPy arrays in it. {_ADVICE}")
        return {name: _read(archive, member, f"{path}, array `{name}`") for name, member in members.items()}


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    arrays = (member for member in archive.infolist() if member.filename.endswith(_SUFFIX))
    # Finder adds a twin of each file when it makes an archive.
    return {m.filename.removesuffix(_SUFFIX): m for m in arrays if not m.filename.startswith("__MACOSX/")}


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, place: str) -> np.ndarray:
    try:
        with archive.open(member) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
            if not dtype.hasobject:
                # NumPy allocates what the header promises before it reads.
                if math.prod(shape) * dtype.itemsize > member.file_size:
                    raise EOFError(f"its data is too short for the shape {shape}")
                file.seek(0)
                return npy.read_array(file, allow_pickle=False)
    except _DAMAGE as error:
        raise InputError(f"{place} is damaged: {first_line(error)}. Copy or save the file again.") from None
    except MemoryError:
        raise InputError(f"{place} takes {member.file_size / 1e9:,.1f} GB, which does not fit in memory.") from None
    raise InputError(
        f"{place} holds Python objects, which only pickle could load. Save it as a rectangular array of numbers or "
        "text, such as numpy.asarray(values, dtype=float)."
    )
