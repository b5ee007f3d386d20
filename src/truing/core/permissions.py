"""No copy is more open than its source. A mask here is a umask: the permission bits that are withheld."""

import os
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import reduce
from operator import or_
from pathlib import Path

OWNER_ONLY = 0o077
_PACKAGE = Path(__file__).resolve().parents[1]
_inputs: ContextVar[set[Path] | None] = ContextVar("inputs", default=None)
_umasks: list[int] = []
"""That of the process, and then one for each block that is under way, in whichever thread."""
_lock = threading.Lock()


@contextmanager
def collecting_inputs() -> Iterator[set[Path]]:
    """Yields the paths that are read inside the block, also those that another file names, as a policy may."""
    token = _inputs.set(paths := set[Path]())
    try:
        yield paths
    finally:
        _inputs.reset(token)


def note_input(path: Path) -> None:
    if (paths := _inputs.get()) is not None:
        paths.add(path)


def mask_for(sources: Iterable[Path], target: Path, *, with_parents: bool = True) -> int:
    """What `target` must withhold. A source may owe its privacy to one of its parents that `target` lies outside."""
    if os.name != "posix":
        return 0
    target = target.resolve()
    files = {file.resolve() for source in sources for file in _files_of(source)}
    files = {file for file in files if not file.is_relative_to(_PACKAGE)}  # The bundled samples are public.
    parents = {parent for file in files for parent in file.parents} - {target, *target.parents}
    group = _group_of_new_files(target)
    masks = [*(_withheld(file, group) for file in files), *(_withheld(one, group) for one in parents if with_parents)]
    return reduce(or_, masks, 0)


@contextmanager
def restricted(mask: int) -> Iterator[None]:
    """Whichever library creates a file inside the block, it lacks these bits from its first byte on."""
    with _lock:
        if not _umasks:
            _umasks.append(os.umask(OWNER_ONLY))
        _umasks.append(mask)
        os.umask(reduce(or_, _umasks))
    try:
        yield
    finally:
        with _lock:
            del _umasks[_umasks.index(mask, 1)]
            os.umask(reduce(or_, _umasks))
            if len(_umasks) == 1:
                _umasks.clear()


def restrict(top: Path, mask: int) -> None:
    """Takes the bits from a folder and all that it holds already."""
    for path in _tree(top) if mask else ():
        with suppress(FileNotFoundError):
            if (mode := stat.S_IMODE(path.stat().st_mode)) & mask:
                _chmod(path, mode & ~mask)


def equalize(top: Path) -> None:
    """Gives all files the mode of a new one. safetensors writes 0600 whatever the umask, and a copy keeps its mode."""
    with restricted(0):
        mask = reduce(or_, _umasks)
    for file in filter(Path.is_file, _tree(top)):
        _chmod(file, 0o666 & ~mask)


def _files_of(source: Path) -> list[Path]:
    """Without a folder's hidden files. A pipe or a device has no mode that says who may know its content."""
    found = source.rglob("[!.]*") if os.path.isdir(source) else [source]  # noqa: PTH112 - Takes any name.
    return list(filter(os.path.isfile, found))


def _withheld(path: Path, our_group: int) -> int:
    status = path.stat()
    group, others = status.st_mode >> 3 & 7, status.st_mode & 7
    if status.st_gid != our_group:  # The same bits would let other people in.
        group = others = group & others
    if stat.S_ISDIR(status.st_mode):
        masks = [0 if bits & stat.S_IXOTH else 7 for bits in (group, others)]
    else:
        masks = [~bits & stat.S_IWOTH if bits & stat.S_IROTH else 7 for bits in (group, others)]
    return masks[0] << 3 | masks[1]


def _group_of_new_files(target: Path) -> int:
    status = next(filter(os.path.exists, [target, *target.parents])).stat()
    inherits = status.st_mode & stat.S_ISGID or os.uname().sysname != "Linux"
    return status.st_gid if inherits else os.getegid()


def _tree(top: Path) -> Iterator[Path]:
    return (path for path in [top.resolve(), *top.rglob("*")] if not path.is_symlink())


def _chmod(path: Path, mode: int) -> None:
    with suppress(OSError):  # The file system has no modes, or the path is another user's.
        path.chmod(mode)
