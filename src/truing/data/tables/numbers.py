"""Numbers as people write them: either decimal mark, grouped digits, a currency sign, a minus in any place."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from truing.data.cells import BARE_NUMBER, COMMA, NUMBER, NUMBER_CLEANUP, OTHER_MARK, POINT

_EXACT_IN_A_FLOAT = 2**53
_MAX_INTEGER_DIGITS = 18


@dataclass(frozen=True)
class NumberColumn:
    """The filled cells of one column, and which of them read as numbers under each decimal mark."""

    text: pd.Series
    fits: dict[str, pd.Series]

    @classmethod
    def of(cls, text: pd.Series) -> "NumberColumn":
        if (is_formatted := ~text.str.fullmatch(BARE_NUMBER)).any():
            formatted = text[is_formatted].str.normalize("NFKC")
            for pattern, replacement in NUMBER_CLEANUP:
                formatted = formatted.str.replace(pattern, replacement, regex=True)
            text = text.mask(is_formatted, formatted)
        return cls(text, {mark: text.str.fullmatch(pattern) for mark, pattern in NUMBER.items()})

    @cached_property
    def is_number(self) -> pd.Series:
        return self.fits[POINT] | self.fits[COMMA]

    @cached_property
    def mark(self) -> str | None:
        """The decimal mark that reads more of the cells, if one does."""
        lead = int(self.fits[POINT].sum() - self.fits[COMMA].sum())
        return None if lead == 0 else POINT if lead > 0 else COMMA

    @cached_property
    def ambiguous(self) -> pd.Series:
        """The cells, such as 1,234, whose value depends on the mark."""
        either = self.text[self.fits[POINT] & self.fits[COMMA]]
        return either[either.str.contains("[.,]")]

    @property
    def are_codes(self) -> bool:
        """Leading zeros and very long runs of digits would not survive as numbers."""
        return bool(self.text.str.fullmatch(f"0[0-9]+|[0-9]{{{_MAX_INTEGER_DIGITS + 1},}}").any()) and not self.mark

    def values(self, mark: str) -> pd.Series:
        """Each number exactly as written, by `mark` wherever that reads it."""
        parts = [_plain(self.text[self.fits[mark]], mark)]
        parts += [_plain(self.text[self.is_number & ~self.fits[mark]], OTHER_MARK[mark])]
        plain = pd.concat(parts)
        is_whole = plain.str.fullmatch(f"-?[0-9]{{1,{_MAX_INTEGER_DIGITS}}}").all()
        kind = "int64" if is_whole else "float64"
        # Arrow rounds to the nearest float, which pandas' own parser does not always do.
        return plain.astype(f"{kind}[pyarrow]").astype(kind)


def downcast(values: pd.Series) -> pd.Series:
    """Whole numbers as int64. A workbook cannot tell 12 from 12.0, so no other format may."""
    if values.dtype == np.float64 and ((values % 1 == 0) & (values.abs() <= _EXACT_IN_A_FLOAT)).all():
        return values.astype("int64")
    return values


def fits_a_float(values: pd.Series) -> bool:
    return values.dtype.kind == "f" or bool(values.between(-_EXACT_IN_A_FLOAT, _EXACT_IN_A_FLOAT).all())


def _plain(text: pd.Series, mark: str) -> pd.Series:
    for group in (OTHER_MARK[mark], " ", "'"):
        text = text.str.replace(group, "", regex=False)
    return text if mark == POINT else text.str.replace(mark, POINT, regex=False)
