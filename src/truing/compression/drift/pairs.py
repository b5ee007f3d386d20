"""Each prompt's reply before and after a change, with what teacher forcing showed of it."""

from dataclasses import dataclass, field
from statistics import fmean

from truing.core.diffs import change_at
from truing.core.evidence import Row
from truing.core.findings import ReplyPair
from truing.models.grading.policy import Grade


@dataclass
class Pair:
    before: Grade
    after: Grade
    fidelity: Row | None
    """None where it was not measured."""
    faults: list[str] = field(default_factory=list)
    is_near_tie: bool = False
    """Whether the replies part only where the models nearly tie, in a change that is faithful on the whole."""

    @property
    def old(self) -> str:
        return self.before.row["reply"]

    @property
    def new(self) -> str:
        return self.after.row["reply"]

    @property
    def is_whole(self) -> bool:
        return not (self.before.is_missing or self.after.is_missing)

    @property
    def overturned(self) -> list[tuple[int, int]]:
        return self.fidelity["overturned"] if self.fidelity else []

    @property
    def divergences(self) -> list[float]:
        return [value for value in self.fidelity["kl"] if value is not None] if self.fidelity else []

    def quote(self, offset: int | None = None) -> str:
        """The change at that offset, or else the first, as a clause."""
        found = change_at(self.old, self.new, None if "raw" in self.before.row else offset)
        return '"{}" became "{}"'.format(*(" ".join(side.split()) for side in found)) if found else ""

    def record(self) -> ReplyPair:
        return ReplyPair(
            id=self.after.key,
            prompt=self.after.row["prompt"],
            before=self.old + " [cut off]" * self.before.row["cut_off"],
            after=self.new + " [cut off]" * self.after.row["cut_off"],
            faults=self.faults,
            overturned=[] if "raw" in self.before.row else self.overturned,  # They are places in the model's own form.
            kl_divergence=fmean(self.divergences) if self.divergences else None,
        )


def worst_first(pairs: list[Pair]) -> list[Pair]:
    def severity(pair: Pair) -> tuple[int, bool, float]:
        return len(pair.faults), pair.old != pair.new, max(pair.divergences, default=0.0)

    return sorted(pairs, key=severity, reverse=True)
