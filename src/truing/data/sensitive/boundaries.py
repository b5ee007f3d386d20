"""Rejecting false matches: ordinary text that happens to hold a value's letters and digits in order.

The shorter a value is, the more often chance spells it, and so the less may stand between and beside its characters.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from truing.data.sensitive.forms import COUNTRY_CODE, MIN_PHONE_DIGITS, Form
from truing.data.sensitive.normalizing import Span

_MAX_GAP = 8
_MIN_INSIDE_A_WORD = 6
_MIN_SPLIT_WORD = 8  # "sun set" is no sunset, and "not able" not notable.
_MIN_UNMISTAKABLE_NUMBER = 9
_CONTEXT = 24

# Scripts without spaces have no word boundary to ask for.
_WORD_CHARACTER = re.compile(r"[0-9a-z\u00c0-\u052f]")
_EMPHASIS = re.compile(r"\*\*+|~~|[`\\]")
_END_OF_A_CLAUSE = re.compile(r"[.!?;:,]\s|[.!?]\W*\s|\n")
_END_OF_A_SENTENCE = re.compile(r"[.!?;]\W*\s")
_GROUPING = re.compile(r"[ _'\u2019\u2010-\u2015-]?")
_PHONE_GROUPING = re.compile(r"[\s()\[\]|_'./\u2010-\u2015\u2212\u00b7\u2022-]*")
_PHONE_PREFIX = re.compile(
    rf"(?<![\d+(])\(?(?:(?:\+ ?|00 ?|011 ?){COUNTRY_CODE}\)?[ .-]?(?:\(0\) ?)?|[18][ .-]?)?\(?0*$"
)
_BARE_CODE = re.compile(rf"(?<!\d){COUNTRY_CODE}$")
_CURRENCY = re.compile(r"[$£€¥₹] ?$")
_ARITHMETIC = re.compile(r"\s?[=+*/]\s?[$(<]*\d")


@dataclass(frozen=True)
class Candidate:
    """A place in a folded `text` that has a form's letters and digits, with these `gaps` between them."""

    form: Form
    text: str
    start: int
    end: int
    gaps: Sequence[str]
    whole_words: bool

    def accepted(self) -> Span | None:
        """Its place, with what else belongs to the value, such as a country code."""
        if any(len(" ".join(gap.split())) > _MAX_GAP for gap in self.gaps):
            return None
        if self.form.key.isdigit():
            return self._as_number()
        return self._with_punctuation(self.start) if self._is_the_text() else None

    def _with_punctuation(self, start: int) -> Span:
        """With the signs that the value itself opens and ends with."""
        text, key = self.form.text, self.form.key
        opening, ending = text[: text.index(key[0])], text[text.rindex(key[-1]) + 1 :]
        start -= len(opening) * self.text.endswith(opening, 0, start)
        return start, self.end + len(ending) * self.text.startswith(ending, self.end)

    @property
    def _before(self) -> str:
        return self.text[max(0, self.start - _CONTEXT) : self.start]

    @property
    def _after(self) -> str:
        return self.text[self.end : self.end + _CONTEXT]

    @property
    def _is_spelled_out(self) -> bool:
        return len(self.form.key) > 2 and all(self.gaps)

    def _is_the_text(self) -> bool:
        key = self.form.key
        if self.whole_words and "@" in self.form.text[1:] and re.search(r"\w[.+-]$", self._before):
            return False  # The end of another address.
        added = {at: gap for at, gap in enumerate(self.gaps) if gap and at not in self.form.breaks}
        spaces = [at for at, gap in added.items() if re.search(r"\s", gap)]
        has_digits = any(map(str.isdigit, key))
        is_as_given = not (spaces if has_digits else added) and not self.form.is_reordered
        is_as_given &= all(self.gaps[at] for at in self.form.breaks)
        if is_as_given and not self.whole_words and len(self.form.text) >= _MIN_INSIDE_A_WORD:
            return True
        may_be_plural = len(key) >= _MIN_INSIDE_A_WORD and key[-1].isalpha()
        after = self._after.removeprefix("s") if may_be_plural else self._after
        if _joins(self._before[-1:], key[0]) or _joins(after[:1], key[-1]):
            return False
        if self._is_spelled_out:
            return True
        if has_digits:
            at_a_seam = all(key[at].isdigit() != key[at + 1].isdigit() for at in spaces)
            return not spaces or len(key) >= _MIN_INSIDE_A_WORD or (at_a_seam and key[:3].isalpha())
        if self.form.is_reordered and any(map(_END_OF_A_SENTENCE.search, self.gaps)):
            return False
        if any(_END_OF_A_CLAUSE.search(gap) or gap in ("'", "\u2019") for gap in added.values()):
            return False  # "we'll" is not well.
        pieces = [right - left for left, right in pairwise([-1, *spaces, len(key) - 1])]
        has_a_small_word = min(pieces) < 3 and len(pieces) <= 3  # "be coming", and "to get her".
        return not spaces or (len(key) >= _MIN_SPLIT_WORD and not has_a_small_word)

    def _as_number(self) -> Span | None:
        key, before, after = self.form.key, _EMPHASIS.sub("", self._before), _EMPHASIS.sub("", self._after)
        is_phone = len(key) >= MIN_PHONE_DIGITS
        is_unmistakable = len(key.rstrip("0")) >= _MIN_UNMISTAKABLE_NUMBER
        prefix = re.search(_PHONE_PREFIX if is_phone else "0*$", self._before)
        if is_unmistakable and prefix is None:
            prefix = _BARE_CODE.search(self._before)
        lead = len(prefix[0]) if prefix else 0
        span = self._with_punctuation(self.start - lead)
        if is_unmistakable and not self.whole_words:
            return span
        before = _EMPHASIS.sub("", self._before[: -lead or None]) if lead else before
        if before[-1:].isdigit() or after[:1].isdigit():
            return None
        if is_unmistakable:
            return span
        if (
            self.whole_words
            and self.form.text == key
            and (_CURRENCY.search(before) or re.match(r"[.,]\d\d(?!\d)", after))
        ):
            return None  # An amount is nobody's id.
        if _joins(before[-1:], "a") and _joins(after[:1], "a"):  # The inside of a hash.
            return None
        is_whole = not self._is_part_of_a_number(before, after)
        return span if is_whole and self._is_grouped(before, after, is_phone=is_phone) else None

    def _is_part_of_a_number(self, before: str, after: str) -> bool:
        """As in 1,250,000 and 1041.50. A comma that neither groups nor marks cents is that of a list."""
        groups = re.findall(r"\d+", self.text[self.start : self.end])
        has_more_before = re.search(r"\d[.,]$" if len(groups[0]) == 3 else r"\d\.$", before)
        has_more_after = len(groups[-1]) <= 3 and re.match(r"[.,]\d{3}(?!\d)", after)
        return bool(has_more_before or has_more_after or re.match(r"\.\d*[1-9]|,(?!00)\d\d(?![\d,])", after))

    def _is_grouped(self, before: str, after: str, *, is_phone: bool) -> bool:
        """Whether the gaps only group the digits. In 42.71 and 42*71 they make other numbers than 4271."""
        form = self.form
        is_italic = re.search(r"(?<![\w)])\*$", before) or re.match(r"\*(?![\w(.$])", after)
        gaps = [_EMPHASIS.sub("", gap).replace("*", "" if is_italic else "*") for gap in self.gaps]
        if decimals := re.fullmatch(r"\D*\d[\d,' ]*\.(\d{1,2}|\d{4,})\D*|\D*\d+,(\d{1,2})\D*", form.text):
            point = len(gaps) - len(decimals[1] or decimals[2])
            return gaps[point] in (".", ",") and all(gap in ("", ",", ".", " ", "'") for gap in gaps)
        used = {gap for at, gap in enumerate(gaps) if gap and at not in form.breaks}
        if not used:
            return True
        if not is_phone and any(re.search(rf"\d{re.escape(gap)}$", before) for gap in used):
            return False
        if not is_phone and any(re.match(rf"{re.escape(gap)}\d", after) for gap in used):
            return False
        thousands = [at for at in range(len(gaps)) if (len(gaps) - at) % 3 == 0]
        if used <= {",", "."} and [at for at, gap in enumerate(gaps) if gap] == thousands:
            return len(used) == 1
        if used == {","} and re.fullmatch(r"\d\d?(?:,\d\d)+,\d{3}", self.text[self.start : self.end]):
            return True  # In lakhs.
        if _ARITHMETIC.match(after):
            return False
        if self._is_spelled_out and len({gap.strip(", ") for gap in used}) == 1:
            return not re.search(r"[+*=x]", gaps[0])
        if is_phone:
            return all(map(_PHONE_GROUPING.fullmatch, used)) and not (gaps.count(".") == 1 and "." in gaps[-2:])
        return len(used) == 1 and (all(map(_GROUPING.fullmatch, used)) or (used == {"."} and gaps.count(".") > 1))


def _joins(neighbour: str, own: str) -> bool:
    return bool(_WORD_CHARACTER.match(neighbour) and _WORD_CHARACTER.match(own))


def stands_alone(text: str, start: int, end: int) -> bool:
    return not _joins(text[max(0, start - 1) : start], text[start]) and not _joins(text[end : end + 1], text[end - 1])
