"""Numbers as people write them: either decimal mark, grouped digits, a currency sign, a minus in any place."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

POINT, COMMA = ".", ","
_OTHER = {POINT: COMMA, COMMA: POINT}
_EXACT_IN_A_FLOAT = 2**53
_LONGEST_INTEGER = 18
_BARE = r"-?[0-9.,]+(?:[eE][-+]?[0-9]+)?"
_SIGNS = "[$€£¥₹%]"
_TIDYING = (
    ("[\u2212\u2013]", "-"),
    (rf"^([-(]?) ?{_SIGNS} ?", r"\1"),
    (rf" ?{_SIGNS}([-)]?)$", r"\1"),
    (r"^\((.+)\)$", r"-\1"),
    (r"^(.+)-$", r"-\1"),
    (r"^\+", ""),
    ("\u2019", "'"),
)


def _pattern(mark: str) -> str:
    """Digits may be grouped in threes or, as in India, in twos before the last three."""
    group = f"[{_OTHER[mark]} ']"
    grouped = f"[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:{group}[0-9]{{2}})+{group}[0-9]{{3}}"
    return rf"-?(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


@dataclass(frozen=True)
class Numerals:
    """The filled cells of one column, and which of them read as numbers under each decimal mark."""

    text: pd.Series
    fits: dict[str, pd.Series]

    @classmethod
    def of(cls, text: pd.Series) -> "Numerals":
        if (is_dressed := ~text.str.fullmatch(_BARE)).any():
            dressed = text[is_dressed].str.normalize("NFKC")
            for pattern, replacement in _TIDYING:
                dressed = dressed.str.replace(pattern, replacement, regex=True)
            text = text.mask(is_dressed, dressed)
        return cls(text, {mark: text.str.fullmatch(_pattern(mark)) for mark in _OTHER})

    @cached_property
    def is_number(self) -> pd.Series:
        return self.fits[POINT] | self.fits[COMMA]

    @cached_property
    def mark(self) -> str | None:
        """The decimal mark that reads more of the cells, if one does."""
        lead = int(self.fits[POINT].sum() - self.fits[COMMA].sum())
        return None if lead == 0 else POINT if lead > 0 else COMMA

    @cached_property
    def two_ways(self) -> pd.Series:
        """The cells, such as 1,234, whose value depends on the mark."""
        either = self.text[self.fits[POINT] & self.fits[COMMA]]
        return either[either.str.contains("[.,]")]

    @property
    def are_codes(self) -> bool:
        """Leading zeros and very long runs of digits would not survive as numbers."""
        return bool(self.text.str.fullmatch(f"0[0-9]+|[0-9]{{{_LONGEST_INTEGER + 1},}}").any()) and not self.mark

    def values(self, mark: str) -> pd.Series:
        """Each number exactly as written, by `mark` wherever that reads it."""
        parts = [_plain(self.text[self.fits[mark]], mark)]
        parts += [_plain(self.text[self.is_number & ~self.fits[mark]], _OTHER[mark])]
        plain = pd.concat(parts)
        is_whole = plain.str.fullmatch(f"-?[0-9]{{1,{_LONGEST_INTEGER}}}").all()
        # Arrow rounds to the nearest float, which pandas' own parser does not always do.
        return plain.astype("int64[pyarrow]").astype("int64") if is_whole else _floats(plain)


def narrowed(values: pd.Series) -> pd.Series:
    """Whole numbers as int64. A workbook cannot tell 12 from 12.0, so no other format may."""
    if values.dtype == np.float64 and ((values % 1 == 0) & (values.abs() <= _EXACT_IN_A_FLOAT)).all():
        return values.astype("int64")
    return values


def fits_a_float(values: pd.Series) -> bool:
    return values.dtype.kind == "f" or bool(values.between(-_EXACT_IN_A_FLOAT, _EXACT_IN_A_FLOAT).all())


def _floats(plain: pd.Series) -> pd.Series:
    return plain.astype("float64[pyarrow]").astype("float64")


def _plain(text: pd.Series, mark: str) -> pd.Series:
    for group in (_OTHER[mark], " ", "'"):
        text = text.str.replace(group, "", regex=False)
    return text if mark == POINT else text.str.replace(mark, POINT, regex=False)
