"""How much to prune: a share of the weights, or all but N of every M."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Sparsity:
    share: Fraction
    group: int | None = None
    """For N:M, the M neighbouring inputs among which the share is dropped."""

    @classmethod
    def parse(cls, text: str, *, is_percent: bool = False) -> "Sparsity":
        """Reads `2:4`, `50%` and `0.5`. In a step's name, `50` is a percentage."""
        text = text.strip()
        if pattern := re.fullmatch(r"(\d{1,4}):(\d{1,4})", text):
            kept, group = map(int, pattern.groups())
            if not 0 < kept < group:
                raise ValueError("N:M keeps N of every M weights, so N must be above 0 and below M, as in 2:4")
            return cls(Fraction(group - kept, group), group)
        example = "a percentage such as 50" if is_percent else "a share such as 0.5 or 50%"
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)%?", text):
            raise ValueError(f"give {example}, or a pattern such as 2:4")
        share = Fraction(text.rstrip("%")) / (100 if is_percent or text.endswith("%") else 1)
        if share >= 1:
            raise ValueError(f"that would leave no weight; give {example}")
        if is_percent and 0 < share < Fraction(1, 100) and not text.endswith("%"):
            raise ValueError(f"the amount is a percentage; write {float(share * 10_000):g}, or {text}% if you mean it")
        return cls(share)

    def dropped(self, count: int) -> int:
        """How many of `count` weights go. The share is exact: in floats, 0.29 of 100 would round down to 28."""
        return math.floor(self.share * count)

    def __str__(self) -> str:
        return (
            f"{self.group - self.dropped(self.group)}:{self.group}" if self.group else f"{float(self.share * 100):g}%"
        )
