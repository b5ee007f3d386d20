"""Finding the CSV files of trials in a folder or an archive. An archive is read in memory, and never unpacked."""

import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath

from truing.core.errors import InputError, first_line
from truing.data.files import MAX_FILE_BYTES, MEGABYTE, csv_head, read_bytes
from truing.data.images import files_in

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_TRIAL_NAME = re.compile(r"_session[-_]?\d.*\.csv$", re.IGNORECASE)
_TRIAL_HEADER = re.compile(r"object.?response.*imagename|imagename.*object.?response", re.IGNORECASE)
_FILES_TO_TRY = 20
_DAMAGE = (OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def holds_trials(path: Path) -> bool:
    """A quick look, to tell a subject's kind. The trials of a run lie in a folder for each data set."""
    if os.path.isdir(path):  # noqa: PTH112 - `Path.is_dir` raises on a name that is too long.
        tables = (file for depth in range(3) for file in islice(path.glob("*/" * depth + "*.csv"), _FILES_TO_TRY))
        return not (path / "config.json").exists() and any(map(holds_trials, tables))
    if not _ARCHIVE.search(path.name):
        return bool(_TRIAL_HEADER.search(csv_head(path)))
    try:
        return any(trial_files(path))
    except InputError:
        return False


def trial_files(path: Path) -> Iterator[tuple[Path, bytes]]:
    """Each file's place and content. Other tables, such as a repository's own results, are passed over."""
    tables: Iterator[tuple[Path, bytes]]
    if path.is_dir():
        found = (file for file in files_in(path) if _is_table(file.relative_to(path).as_posix()))
        tables = ((file, read_bytes(file)) for file in found)
    elif _ARCHIVE.search(path.name) and path.exists():
        tables = _members(path)
    else:
        yield path, read_bytes(path)
        return
    for place, content in tables:
        head = content[:1000].replace(b"\0", b"").decode("ascii", errors="ignore")
        if _TRIAL_NAME.search(place.name) or _TRIAL_HEADER.search(head):
            yield place, content


def _members(path: Path) -> Iterator[tuple[Path, bytes]]:
    room = MAX_FILE_BYTES

    def admitted(name: str, size: int) -> Path:
        nonlocal room
        if (room := room - size) < 0:
            raise InputError(f"{path} holds over {MAX_FILE_BYTES // MEGABYTE} MB of tables. Give the trials alone.")
        return path / name.lstrip("/")

    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                for entry in (entry for entry in archive.infolist() if _is_table(entry.filename)):
                    yield admitted(entry.filename, entry.file_size), archive.read(entry)
        else:
            with tarfile.open(path) as tape:
                for member in (member for member in tape if member.isfile() and _is_table(member.name)):
                    if file := tape.extractfile(member):
                        yield admitted(member.name, member.size), file.read()
    except _DAMAGE as error:
        raise InputError(f"{path} is a damaged archive ({first_line(error)}). Download it again.") from None


def _is_table(name: str) -> bool:
    parts = PurePosixPath(name).parts
    return name.lower().endswith(".csv") and not any(part.startswith((".", "__MACOSX")) for part in parts)
