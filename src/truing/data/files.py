"""Reading a file's bytes within a size limit, and decoding them to text."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import charset_normalizer

from truing.core import progress
from truing.core.errors import InputError
from truing.core.files import user_path
from truing.core.permissions import note_input

MEGABYTE = 1_000_000
LARGEST_FILE = 200 * MEGABYTE
CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
PROSE_SUFFIXES = (".txt", ".md")
ZIP_SIGNATURE = b"PK\x03\x04"
OLD_OFFICE_SIGNATURE = b"\xd0\xcf\x11\xe0"
OFFICE_SIGNATURES = (ZIP_SIGNATURE, OLD_OFFICE_SIGNATURE)
_HEAD_BYTES = 4000
_FENCED = re.compile(r"(\s*+```[\w ]*+\n)(.*\n)(```\s*+)", re.DOTALL)
# With more candidates, short Windows-1252 files and even ASCII passwords are misread as other scripts.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
_ENCODING_SAMPLE = 20_000
_OTHER_FORMATS = {
    ZIP_SIGNATURE: "a zip archive or an Office file",
    OLD_OFFICE_SIGNATURE: "an Office file",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "a rich-text document",
    b"version https://git-lfs": "a Git LFS pointer, without its content",
}


def is_pandas(value: Any) -> bool:
    """Whether it is a DataFrame or a Series, without importing pandas."""
    return hasattr(value, "notna")


def read_text(path: Path, *, largest: int = LARGEST_FILE) -> str:
    """The file's text, with `\\n` for every line end. An empty file is refused."""
    return plain_lines(decode(read_bytes(path, largest=largest), path), path)


def plain_lines(text: str, path: Path) -> str:
    # Joined files carry a byte-order mark at each seam, and old Windows tools end a file with Ctrl-Z.
    text = re.sub(r"\r+\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a")
    text = _unfenced(text, path)
    if not text.strip():
        raise InputError(f"{path} is empty. Add its content, or name another file.")
    return text


def _unfenced(text: str, path: Path) -> str:
    """Replaces a Markdown fence around the whole text with spaces, so that no position moves."""
    if not (fenced := _FENCED.fullmatch(text)):
        return text
    opening, inside, closing = fenced.groups()
    if path.suffix.lower() in PROSE_SUFFIXES and "```" in inside:  # A document that begins and ends with code.
        return text
    return re.sub(".", " ", opening) + inside + re.sub(".", " ", closing)


def read_bytes(path: Path, *, largest: int = LARGEST_FILE) -> bytes:
    too_large = InputError(f"{path} is over the limit of {largest // MEGABYTE:,} MB. Give a sample of it instead.")
    note_input(path)
    with _opened(path) as file:
        if path.stat().st_size > largest:
            raise too_large
        # A pipe has no size to ask for.
        content = file.read() if path.is_file() else file.read(largest + 1)
    if len(content) > largest:
        raise too_large
    return content


def read_start(path: Path, size: int = _HEAD_BYTES) -> bytes:
    """The first bytes of a file, which are enough to tell its format."""
    with _opened(path) as file:
        return file.read(size)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file in it.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def peek(path: Path, size: int = _HEAD_BYTES) -> bytes:
    """As `read_start`, but nothing from a pipe, which can be read only once, or from a file that cannot be read."""
    try:
        return read_start(path, size) if path.is_file() else b""
    except (InputError, OSError):
        return b""


def opening_of_table(path: Path) -> str:
    """The ASCII characters at the start of a CSV file, by which its column names are recognised."""
    opening = peek(path) if path.suffix.lower() in CSV_SUFFIXES else b""
    return opening.replace(b"\0", b"").decode("ascii", errors="ignore")


def resolve_path(folder: Path, written: Any) -> Path:
    """Resolves a path that is written in a file of this folder, with either kind of slash."""
    return folder / user_path(str(written).strip().replace("\\", "/"))


def decode(content: bytes, path: Path) -> str:
    return decode_with_codec(content, path)[0]


def decode_with_codec(content: bytes, path: Path) -> tuple[str, str]:
    """The text, with any byte-order mark, and the codec that encodes it to the same bytes."""
    for signature, what in _OTHER_FORMATS.items():
        if content.startswith(signature):
            raise InputError(f"{path} is {what}. Give the text itself, as CSV, JSON or plain text.")
    # One long sample misreads UTF-8 less often than the default five short ones. A "charset=" in a prompt is no hint.
    match = charset_normalizer.from_bytes(
        content, steps=1, chunk_size=_ENCODING_SAMPLE, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError(f"{path} is in an encoding that truing cannot tell, or is damaged. Save it as UTF-8.")
    text, codec = "\ufeff" * match.bom + str(match), match.encoding.replace("ascii", "utf_8")
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise InputError(
            f"{path}, line {line}: a NUL character, as in binary data or in UTF-16 without a byte-order mark. "
            "Save the file as UTF-8 text."
        )
    if codec == "cp1252":
        progress.say(f"Reading {path} as Windows-1252. If it is not, save it as UTF-8 with a byte-order mark.")
    elif codec != "utf_8":
        codec += "_le" if content.startswith(codecs.BOM_UTF16_LE) else "_be"
    return text, codec


def clean(text: str, place: str) -> str:
    """Normalizes text: composed accents, plain spaces, and `\\n` for line ends."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise InputError(f"{place}: the escape {half} is half of a character. Complete or remove it.") from None
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\u00a0", " "))
