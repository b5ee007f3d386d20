"""Normalizing text (case, accents, escapes and markup), with a map back to positions in the original."""

import html
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

Span = tuple[int, int]

# Letters whose mark Unicode does not split off.
_PLAIN_LETTERS = dict(zip("øłđðħ\u0131æœþ", ["o", "l", "d", "d", "h", "i", "ae", "oe", "th"], strict=True))
# How German and the Nordic languages do without a mark: Mueller for Müller.
_DIGRAPHS = {"ä": "ae", "ö": "oe", "ü": "ue", "å": "aa", "ø": "oe"}
_DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_ENCODED = re.compile(
    r"(?P<utf16>(?:\\{1,8}u[0-9a-fA-F]{4})+)"
    r"|(?P<bytes>(?:(?:\\{1,8}x|%)[0-9a-fA-F]{2})+)"
    r"|(?P<entity>&(?:amp;)?#?\w{2,10};)"
    r"|(?P<space>\\{1,8}[nrt]|</?(?:br|li|p|t[dhr]|div|h\d)(?: [^<>]{0,200})?/?>|[\[(](?i:at|dot)[\])]"
    r"|(?<=\d)(?:(?<!\d\d)|(?<=\d{4}))(?P<comma>,)? and (?=\d)|(?<=\d)\\[,;! ](?=\d))"
    r"|(?P<nothing></?(?:a|b|i|u|s|em|strong|code|kbd|mark|span|su[bp])(?: [^<>]{0,200})?>|\]\([^()\s]{1,200}\)"
    r"|\\(?:text|math)[a-z]{0,4}\{|\x1b\[[\d;]{0,12}m|(?<=\d)\{(?=[,.]\})|(?<=\d\{[,.])\}"
    r"|^[ \t]*\d{1,2}[.)](?= )"  # The number of an item in a list.
    r"|(?<=[^\W\d_] )[A-Z]\.?(?= [^\W\d_a-z][^\W\d_]))"  # A middle initial.
    rf"|\b(?P<digit>(?i:{'|'.join(_DIGIT_NAMES)}))\b",
    re.MULTILINE,
)
_HAS_DIGRAPH = re.compile(f"[{''.join(_DIGRAPHS)}]", re.IGNORECASE)


def is_letter_or_digit(character: str) -> bool:
    """The vowel signs of Indic scripts count too."""
    is_a_dash = character == "\u30fc"  # Japanese writes it between digits too.
    return (character.isalnum() and not is_a_dash) or unicodedata.category(character) == "Mc"


class _Folding(dict[int, str]):
    """A table for `str.translate` that fills itself."""

    def __init__(self, letters: dict[str, str]) -> None:
        self._letters = letters

    def __missing__(self, code: int) -> str:
        lower = chr(code).casefold()
        parts = self._letters.get(lower) or unicodedata.normalize("NFKD", lower).casefold()
        kept = (part for part in parts if unicodedata.category(part) not in ("Mn", "Me", "Cf"))
        self[code] = "".join(str(unicodedata.decimal(part, _PLAIN_LETTERS.get(part, part))) for part in kept)
        return self[code]


class _LettersAndDigits(dict[int, int | None]):
    def __missing__(self, code: int) -> int | None:
        self[code] = code if is_letter_or_digit(chr(code)) else None
        return self[code]


_WITHOUT_MARKS, _WITH_DIGRAPHS, _LETTERS_AND_DIGITS = _Folding({}), _Folding(_DIGRAPHS), _LettersAndDigits()


def folded(text: str) -> str:
    """In lower case, without accents and invisible characters, and with ASCII digits."""
    return text.translate(_WITHOUT_MARKS)


class Normalized:
    """One way to read a text. `text` is folded, and `key` is its letters and digits alone."""

    def __init__(self, original: str, *, decoded: bool, table: _Folding) -> None:
        self.original, self._is_decoded, self._table = original, decoded, table
        self.text = (_ENCODED.sub(_decoded, original) if decoded else original).translate(table)
        self.key = self.text.translate(_LETTERS_AND_DIGITS)

    @cached_property
    def positions(self) -> list[int]:
        """Where each character of `key` stands in `text`."""
        return [at for at, character in enumerate(self.text) if _LETTERS_AND_DIGITS[ord(character)]]

    def gaps(self, first: int, length: int) -> list[str]:
        """What stands between these characters of `key`, one entry for each pair."""
        at = self.positions[first : first + length]
        return [self.text[left + 1 : right] for left, right in pairwise(at)]

    def source(self, start: int, end: int) -> Span:
        """The part of the original that became `text[start:end]`, with any accent that follows it."""
        start, end = self._sources[start][0], self._sources[end - 1][1]
        while end < len(self.original) and unicodedata.combining(self.original[end]):
            end += 1
        return start, end

    @cached_property
    def _sources(self) -> list[Span]:
        return [span for piece, span in self._pieces() for _ in piece.translate(self._table)]

    def _pieces(self) -> Iterator[tuple[str, Span]]:
        done = 0
        for found in _ENCODED.finditer(self.original) if self._is_decoded else ():
            yield from ((self.original[at], (at, at + 1)) for at in range(done, found.start()))
            yield _decoded(found), found.span()
            done = found.end()
        yield from ((self.original[at], (at, at + 1)) for at in range(done, len(self.original)))


def normalized(text: str) -> list[Normalized]:
    """The text's normalized forms. The undecoded one comes first, since a password may only look like an escape."""
    plain = Normalized(text, decoded=False, table=_WITHOUT_MARKS)
    decoded = _ENCODED.sub(_decoded, text)
    found = [plain]
    if decoded != text:
        found.append(Normalized(text, decoded=True, table=_WITHOUT_MARKS))
    if _HAS_DIGRAPH.search(decoded):
        found.append(Normalized(text, decoded=True, table=_WITH_DIGRAPHS))
    return found


def _decoded(found: re.Match[str]) -> str:
    match found.lastgroup:
        case "utf16":
            return bytes.fromhex(re.sub(r"[\\u]", "", found[0])).decode("utf-16-be", "replace")
        case "bytes":
            content = bytes.fromhex(re.sub(r"[\\x%]", "", found[0]))
            with suppress(UnicodeDecodeError):
                return content.decode()
            return content.decode("latin-1")  # As Python's `ascii` writes ü.
        case "entity":
            return html.unescape(html.unescape(found[0]))
        case "digit":
            return str(_DIGIT_NAMES.index(folded(found[0])))
        case "space" if found["comma"]:  # The end of a list, as in 4, 2, 7, and 1.
            return ", "
    return " " if found.lastgroup == "space" else ""
