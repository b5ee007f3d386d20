"""From bytes to text, whatever the encoding and the line ends."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import charset_normalizer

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
_OPENING_BYTES = 4000
_FENCED = re.compile(r"(\s*+```[\w ]*+\n)(.*\n)(```\s*+)", re.DOTALL)

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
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
    """What is copied from a chat often keeps its Markdown fence. That becomes spaces, so that no position moves."""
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


def read_start(path: Path, size: int = _OPENING_BYTES) -> bytes:
    """Enough of a file to tell its format."""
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


def peek(path: Path, size: int = _OPENING_BYTES) -> bytes:
    """As `read_start`, but nothing from a pipe, which can be read only once, or from a file that cannot be read."""
    try:
        return read_start(path, size) if path.is_file() else b""
    except (InputError, OSError):
        return b""


def opening_of_table(path: Path) -> str:
    """Enough of a CSV file to recognise it by its column names. Without NULs, ASCII is the same in any encoding."""
    opening = peek(path) if path.suffix.lower() in CSV_SUFFIXES else b""
    return opening.replace(b"\0", b"").decode("ascii", errors="ignore")


def beside(folder: Path, written: Any) -> Path:
    """A path as someone wrote it in a file of this folder, on any system."""
    return folder / user_path(str(written).strip().replace("\\", "/"))


def decode(content: bytes, path: Path) -> str:
    for signature, what in _OTHER_FORMATS.items():
        if content.startswith(signature):
            raise InputError(f"{path} is {what}. Give the text itself, as CSV, JSON or plain text.")
    encoding = _marked_encoding(content) or _guess_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: these bytes are not {encoding} text. Save the file as UTF-8.") from None
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise InputError(f"{path}, line {line}: a NUL character, as in binary data. Remove it, or give a text file.")
    return text


def exact_encoding(content: bytes) -> str:
    """The encoding that gives these very bytes back. Under it, a byte-order mark is a character like any other."""
    encoding = _marked_encoding(content) or _guess_encoding(content)
    if encoding in ("utf-16", "utf-32"):
        return f"{encoding}-{'le' if content.startswith(codecs.BOM_UTF16_LE) else 'be'}"
    return encoding.removesuffix("-sig")


def clean(text: str, place: str) -> str:
    """One spelling for text that looks the same: composed accents, plain spaces, and `\\n` for line ends."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise InputError(f"{place}: the escape {half} is half of a character. Complete or remove it.") from None
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\u00a0", " "))


def _marked_encoding(content: bytes) -> str | None:
    return next((name for mark, name in _MARKS if content.startswith(mark)), None)


def _guess_encoding(content: bytes) -> str:
    if content.count(0) > len(content) / 10:  # In UTF-16, half of the bytes of Latin text are zero.
        return "utf-16-le" if content[1::2].count(0) > content[::2].count(0) else "utf-16-be"
    tolerant = content.decode("utf-8", errors="replace")
    broken = tolerant.count("\ufffd") - content.count("\ufffd".encode())
    sound = len(tolerant) - len(tolerant.encode("ascii", errors="ignore")) - broken
    if sound >= broken:
        return "utf-8"  # Damaged UTF-8 is named by line, rather than misread as something else.
    # Accents in Western text stand alone, and there statistical detection errs. Other scripts come in long runs.
    if not re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", content):
        return "cp1252"
    best = charset_normalizer.from_bytes(content).best()
    return best.encoding if best else "utf-8"
