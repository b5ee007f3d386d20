"""Results that outlast a run, in the user's cache folder. A fault in it is a miss, and never an error."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from platformdirs import user_cache_path

from truing.core.files import user_path
from truing.core.fingerprints import fingerprint

FOLDER = "TRUING_CACHE"
MAX_BYTES = 2 * 1024**3
_BLOCK = 4096  # The least that a file takes on disk.
_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    """A folder of its own inside the one that the user names, since what it holds may be deleted."""
    return (user_path(given) if (given := os.environ.get(FOLDER)) else user_cache_path("truing")) / "results-1"


class Cache:
    """The entries of one set of `weights`, under `conditions`: all that decides a result beside its request."""

    def __init__(self, weights: str, conditions: Any) -> None:
        self._folder, self._conditions = cache_folder() / weights, fingerprint(conditions)
        self._is_usable = _make_private(cache_folder())

    def get(self, request: Any) -> bytes | None:
        with suppress(OSError):
            path = self._path(request)
            stored = path.read_bytes() if self._is_usable else b""
            if stored[:_CHECKSUM_BYTES] == _checksum(path, content := stored[_CHECKSUM_BYTES:]):
                os.utime(path)
                return content
        return None

    def put(self, request: Any, content: bytes) -> None:
        """Each process writes a file of its own, which then takes the entry's place."""
        path, partial = self._path(request), self._folder / uuid4().hex
        with suppress(OSError):
            if self._is_usable:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                partial.touch(mode=0o600)
                partial.write_bytes(_checksum(path, content) + content)
                partial.replace(path)

    def _path(self, request: Any) -> Path:
        return self._folder / fingerprint([self._conditions, request])


def clear_cache(weights: str = "") -> None:
    """Removes the entries of those weights, or else all."""
    shutil.rmtree(cache_folder() / weights, ignore_errors=True)


def trim_cache() -> None:
    """Removes the entries that were used longest ago, down to `MAX_BYTES`."""
    if not _make_private(cache_folder()):  # Another user's link could lead to any folder.
        return
    entries = []
    for path in cache_folder().glob("*/*"):
        with suppress(OSError):  # Another process may have removed it.
            entries.append(((status := path.stat()).st_mtime, max(status.st_size, _BLOCK), path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > MAX_BYTES:
            with suppress(OSError):
                path.unlink()


def _make_private(folder: Path) -> bool:
    """False where it is another user's, who could make any model pass."""
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        if hasattr(os, "getuid") and folder.lstat().st_uid != os.getuid():
            return False
        folder.chmod(0o700)
    except OSError:
        return False
    return True


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
