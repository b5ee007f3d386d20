"""Writing files so that they appear whole or not at all."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from truing.core import distributed
from truing.core.errors import InputError

PARTIAL = ".partial"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a neighbouring path to write to, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Processes that keep the same checkpoint must not write into one another's.
    partial = path.with_name(f".{path.name}{f'.{rank}' if (rank := distributed.rank()) else ''}{PARTIAL}")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def user_path(name: str | os.PathLike[str]) -> Path:
    """With `~` for the home folder. `Path.expanduser` raises on a name such as Excel's `~$data.xlsx`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def suffix_of(target: object) -> str:
    """In lower case. Empty for anything that is no path."""
    return Path(target).suffix.lower() if isinstance(target, str | os.PathLike) else ""


def sizes_in(folder: Path) -> dict[str, int]:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Whichever library runs out of room in the block, the error is an `OSError` that names a place."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if (code := _disk_full_code(error)) is None:
            raise
        raise OSError(code, os.strerror(code), getattr(error, "filename", None) or str(folder)) from error


def _disk_full_code(error: BaseException | None) -> int | None:
    if error is None:
        return None
    # safetensors and tokenizers give the code only in their text, as Rust words it.
    worded = re.search(r"\(os error (\d+)\)", str(error))
    code = int(worded[1]) if worded else getattr(error, "errno", None)
    return code if code in _DISK_FULL else _disk_full_code(error.__cause__ or error.__context__)


def slug(name: str) -> str:
    """A name that every file system takes."""
    return re.sub(r"[^A-Za-z0-9_.+-]+", "-", name.replace(":", "of")).strip("-.")
