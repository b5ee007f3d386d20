"""A judge's precision and recall on labelled replies, and the correction of rates for its errors."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truing.core import stats
from truing.core.findings import Table
from truing.core.scorecard import MAX_UNSCORED, Scorecard, finite
from truing.core.wording import number, some
from truing.models.judges.labels import MIN_LABELS_PER_CLASS, Labels
from truing.models.judges.questions import JudgeQuery
from truing.models.judges.votes import Vote

_ADVICE = "Give a stronger --judge, or measure it on replies like yours with --judge-labels."


@dataclass(frozen=True)
class Tally:
    """Pairs of a label and the judge's vote on it."""

    pairs: Sequence[tuple[bool, Vote]]

    def precision(self, of: bool = True) -> stats.Estimate:
        """How often that answer was right, when the judge gave it."""
        return stats.rate([label == vote for label, vote in self.pairs if vote == of])

    def recall(self, of: bool = True) -> stats.Estimate:
        """How often the judge gave that answer, when it was right. Of a no, this is the specificity."""
        return stats.rate([label == vote for label, vote in self.pairs if label == of and vote is not None])

    @property
    def unreadable(self) -> int:
        return sum(vote is None for _, vote in self.pairs)

    def fault(self, floor: float) -> str | None:
        labels = Counter(label for label, _ in self.pairs)
        if min(labels[True], labels[False]) < MIN_LABELS_PER_CLASS:
            return f"under {MIN_LABELS_PER_CLASS} labels of each kind"
        if self.unreadable > MAX_UNSCORED * len(self.pairs):
            return "too many unreadable answers"
        measures = {"recall": self.recall(), "precision": self.precision(), "specificity": self.recall(False)}
        return next((f"low {name}" for name, found in measures.items() if not found.value >= floor), None)


@dataclass(frozen=True)
class JudgeErrorRates:
    """The error rates of the judge whose answers one rate counts."""

    precision: stats.Estimate | None = None
    is_reliable: bool = True
    false_alarms: float = 0.0
    recall: float = 1.0

    def widened(self, rate: stats.Estimate) -> stats.Estimate:
        """The interval also covers the rate corrected for the judge's errors (Rogan and Gladen, 1978).

        Otherwise false alarms alone would fail a sound model, and misses would pass a faulty one.
        """
        inner, signal = rate.bounds, self.recall - self.false_alarms
        if inner is None:
            return rate

        def bounds(confidence: float, n: int) -> stats.Interval:
            if not signal > 0:
                return 0.0, 1.0
            low, high = inner(confidence, n)
            true_low, true_high = ((end - self.false_alarms) / signal for end in (low, high))
            return max(0.0, min(low, true_low)), min(1.0, max(high, true_high))

        return replace(rate, bounds=bounds)

    def add(self, card: Scorecard, name: str, rate: stats.Estimate, *, judged: bool = True, **details: Any) -> None:
        """An unreliable rate neither passes nor fails. Its control is what false alarms alone would give."""
        control = finite(self.false_alarms) if self.precision else None
        details |= {"precision": self.precision, "reliable": self.is_reliable}
        card.add(name, self.widened(rate), control=control, judged=judged, **details)


BY_RULE = JudgeErrorRates()


class Reliability:
    def __init__(
        self, who: str, labels: Labels, votes: Mapping[JudgeQuery, Vote], names: Iterable[str], floor: float
    ) -> None:
        self._who, self._origin, self._floor = who, labels.origin, floor
        self._pairs: dict[str, list[tuple[bool, Vote]]] = {name: [] for name in names}
        for query, label in labels.truth.items():
            self._pairs[query.question.name].append((label, votes[query]))
        self.faults = {name: fault for name in self._pairs if (fault := self.tally([name]).fault(floor))}

    def tally(self, names: Iterable[str]) -> Tally:
        """Pooled over these questions. A name that the judge was not asked about adds nothing."""
        return Tally([pair for name in names for pair in self._pairs.get(name, ())])

    def error_rates(self, names: Sequence[str], *, of: bool = True) -> JudgeErrorRates:
        """For the share of replies on which any of these questions got that answer."""
        if not (tally := self.tally(names)).pairs:
            return BY_RULE
        silent = math.prod(self.tally([name]).recall(not of).value for name in names if name in self._pairs)
        return JudgeErrorRates(tally.precision(of), not self.faults.keys() & names, 1 - silent, tally.recall(of).value)

    def report(self, card: Scorecard, other_advice: str = "") -> None:
        card.note(f"The precision of {self._who} was measured on {self._origin}.")
        card.add_table(self.table())
        if self.faults:
            where = f" on {some(list(self.faults), 3)}" if len(self._pairs) > 1 else ""
            commonest = Counter(self.faults.values()).most_common(1)[0][0]
            detail = commonest if len(set(self.faults.values())) == 1 else f"most often {commonest}"
            card.doubt(f"{self._who} proved unreliable{where} ({detail})", f"{_ADVICE} {other_advice}".strip())

    def table(self) -> Table:
        rows = []
        for name in self._pairs:
            tally = self.tally([name])
            measures = [tally.precision(), tally.recall(), tally.recall(False)]
            outcome = f"no: {self.faults[name]}" if name in self.faults else "yes"
            rows.append([name, str(len(tally.pairs)), *map(as_share, measures), str(tally.unreadable), outcome])
        return Table(
            title=f"Reliability of {self._who}",
            caption=f"Measured on {self._origin}. Each of the three shares must reach {number(self._floor, 'share')}.",
            headings=["Question", "Labels", "Precision", "Recall", "Specificity", "Unreadable", "Reliable"],
            rows=rows,
        )


def as_share(estimate: stats.Estimate) -> str:
    """With its interval, for a table's cell."""
    ends = [number(end, "share") for end in estimate.interval() or ()]
    return number(finite(estimate.value), "share") + (f" ({' to '.join(ends)})" if ends else "")
