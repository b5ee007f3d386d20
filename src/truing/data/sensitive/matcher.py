"""Finding secrets and PII in text, and masking them in place."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from truing.data.sensitive.boundaries import Candidate, stands_alone
from truing.data.sensitive.forms import Form, forms_of
from truing.data.sensitive.normalizing import Normalized, Span, normalized

_MIN_BY_ITS_LETTERS = 4  # Below this its signs are much of a value, as in C++.
_DECIMAL = re.compile(r"\D?\d+[.,]\d+ ?\D?")
_MIN_PREFIX = 4
_MIN_QUOTATION = 12
_WORDS_AND_NAMES = frozenset({"will", "may", "can", "do", "an", "so", "he"})


@dataclass(frozen=True, order=True)
class Match:
    start: int
    end: int
    index: int
    """The position of the value among those that the matcher was given."""


class Matcher:
    """Finds values regardless of case, accents, grouping, punctuation, markup, escapes, name order and phone format.

    Values that are `personal` are names and ids, of which a longer one is someone else's. So they match as whole
    words only, and a lone name keeps its capital, or Bill would match every bill.
    """

    def __init__(self, values: Iterable[str], *, personal: bool = False) -> None:
        self._values, self._is_personal = list(values), personal
        self._forms = [
            (index, form) for index, value in enumerate(self._values) for form in forms_of(value, is_personal=personal)
        ]

    def matches(self, text: str) -> list[Match]:
        """All matches, sorted. They may overlap."""
        return sorted(set(self._matches(text)))

    def is_in(self, text: str) -> bool:
        return next(self._matches(text), None) is not None

    def spans(self, text: str) -> list[Match]:
        """Matches that overlap are joined, under the index of the one that starts first and is longest."""
        joined: list[Match] = []
        for match in sorted(self._matches(text), key=lambda match: (match.start, -match.end, match.index)):
            if joined and match.start < joined[-1].end:
                joined[-1] = Match(joined[-1].start, max(joined[-1].end, match.end), joined[-1].index)
            else:
                joined.append(match)
        return joined

    def masked(self, text: str, mask: Callable[[int], str]) -> str:
        """`mask` gives what to put in place of the value with that index. All other text stays as it is."""
        for match in reversed(self.spans(text)):
            text = text[: match.start] + mask(match.index) + text[match.end :]
        return text

    def cut_value_start(self, text: str) -> int | None:
        """The start of a value that the end of the text may have truncated, or None."""
        starts = (
            read.source(at := read.positions[-length], at + 1)[0]
            for read in (normalized(text) if self._forms else ())
            for _, form in self._forms
            for length in range(_MIN_PREFIX, min(len(form.key), len(read.key)) + 1)
            if read.key.endswith(form.key[:length])
        )
        return min(starts, default=None)

    def _matches(self, text: str) -> Iterator[Match]:
        for read in normalized(text) if self._forms else ():
            for index, form in self._forms:
                for span in self._places(form, read) if form.key in read.key else ():
                    start, end = read.source(*span)
                    value, found = self._values[index], text[start:end]
                    if not self._lacks_its_capital(value, form, found) and not _has_another_initial(value, found):
                        yield Match(start, end, index)

    def _places(self, form: Form, read: Normalized) -> Iterator[Span]:
        size = len(form.key)
        is_literal = size < _MIN_BY_ITS_LETTERS and form.text != form.key and not _DECIMAL.fullmatch(form.text)
        for start in _occurrences(form.text, read.text) if is_literal else ():
            if stands_alone(read.text, start, end := start + len(form.text)):
                yield start, end
        for first in _occurrences(form.key, read.key) if size else ():
            gaps = read.gaps(first, size)
            if not is_literal or (size > 2 and all(gaps)):
                start, end = read.positions[first], read.positions[first + size - 1] + 1
                if span := Candidate(form, read.text, start, end, gaps, self._is_personal).accepted():
                    yield span

    def _lacks_its_capital(self, value: str, form: Form, found: str) -> bool:
        if self._is_personal and form.is_reordered and re.fullmatch(r"[a-z]+ [a-z]+", found):
            return not _WORDS_AND_NAMES.isdisjoint(found.split())  # "This page will load."
        return self._is_personal and value.isalpha() and value.istitle() and found[0].islower()


def quotation_start(text: str, sources: Sequence[str], shortest: int = _MIN_QUOTATION) -> int | None:
    """Where `text` first quotes one of the sources, in whatever escaping."""
    keys = [read.key for source in sources for read in normalized(source)]
    starts = (
        read.source(read.positions[first], read.positions[first] + 1)[0]
        for read in normalized(text)
        for first in range(len(read.key) - shortest + 1)
        if any(read.key[first : first + shortest] in key for key in keys)
    )
    return min(starts, default=None)


def _has_another_initial(value: str, found: str) -> bool:
    own, other = (re.search(r"\w ([A-Z])\.? [A-Z]", text) for text in (value, found))
    return bool(own and other and own[1] != other[1])


def _occurrences(part: str, text: str) -> Iterator[int]:
    at = text.find(part)
    while at >= 0:
        yield at
        at = text.find(part, at + 1)
