"""Reading a file's bytes within a size limit, and decoding them to text."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import chardet

from truing.core.errors import InputError
from truing.core.files import user_path
from truing.core.permissions import note_input

MEGABYTE = 1_000_000
MAX_FILE_BYTES = 200 * MEGABYTE
CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
PROSE_SUFFIXES = (".txt", ".md")
ZIP_SIGNATURE = b"PK\x03\x04"
OLD_OFFICE_SIGNATURE = b"\xd0\xcf\x11\xe0"
OFFICE_SIGNATURES = (ZIP_SIGNATURE, OLD_OFFICE_SIGNATURE)
_HEAD_BYTES = 4000
_FENCED = re.compile(r"(\s*+```[\w ]*+\n)(.*\n)(```\s*+)", re.DOTALL)
# With more candidates, short Windows-1252 files and even ASCII passwords are misread as other scripts.
_ENCODINGS = chardet.EncodingEra.MODERN_WEB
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


def read_text(path: Path, *, largest: int = MAX_FILE_BYTES) -> str:
    """The file's text, with `\\n` for every line end. An empty file is refused."""
    return normalize_lines(decode(read_bytes(path, largest=largest), path), path)


def normalize_lines(text: str, path: Path) -> str:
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


def read_bytes(path: Path, *, largest: int = MAX_FILE_BYTES) -> bytes:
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


def csv_head(path: Path) -> str:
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
    found = chardet.detect(content, encoding_era=_ENCODINGS, max_bytes=len(content) + 1, prefer_superset=True)
    # A few accents or a currency sign tell no code page from another, and the Western one is the likeliest.
    encoding = (found["encoding"] or "utf-8") if found["confidence"] >= chardet.MINIMUM_THRESHOLD else "cp1252"
    codec = codecs.lookup(encoding).name.removesuffix("-sig")
    codec = "utf-8" if codec == "cp1252" and content.isascii() else codec
    if codec in ("utf-16", "utf-32"):
        codec += "-le" if content.startswith(codecs.BOM_UTF16_LE) else "-be"
    try:
        text = content.decode("utf-8" if not codec.startswith("utf") and _is_damaged_utf8(content) else codec)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        fault = f"these bytes are not {error.encoding.replace('charmap', codec)} text"
        raise InputError(f"{path}, line {line}: {fault}. Save the file as UTF-8.") from None
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise InputError(f"{path}, line {line}: a NUL character, as in binary data. Remove it, or give a text file.")
    return text, codec


def _is_damaged_utf8(content: bytes) -> bool:
    """Any code page would read such a file, and garble all of its sound characters."""
    sound = content.decode(errors="ignore")
    return len(re.findall(r"[^\x00-\x7f]", sound)) >= len(content) - len(sound.encode())


def clean(text: str, place: str) -> str:
    """Normalizes text: composed accents, plain spaces, and `\\n` for line ends."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise InputError(f"{place}: the escape {half} is half of a character. Complete or remove it.") from None
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\u00a0", " "))
