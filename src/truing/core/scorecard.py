"""From estimates to a verdict. The rules for limits, corrections and unscored items exist here alone."""

import bisect
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from truing.core.components import MetricSpec
from truing.core.evidence import Row
from truing.core.findings import (
    Example,
    Finding,
    Gallery,
    Limit,
    Metric,
    Picture,
    Quantity,
    Removal,
    ReplyPair,
    Table,
    Verdict,
    worst,
)
from truing.core.stats import CONFIDENCE, Estimate
from truing.core.wording import count, number, sentence

MAX_UNSCORED = 0.25
_MAX_EXAMPLES_PER_LABEL = 3
_MAX_SUGGESTED_ITEMS = 10_000
_FAULTS = ("fail", "inconclusive")
_WHY_UNSCORED = "Too many items could not be scored. The evidence gives each reason."


@dataclass(frozen=True)
class _Part:
    verdict: Verdict
    says: str
    advice: str | None
    is_cause: bool = False
    """Whether it explains the other open parts, as a collapsed model explains its unscored replies."""
    metric: str | None = None
    is_inherited: bool | None = None
    """Whether the original has this fault too. None leaves that to the metric."""

    def inherited_from(self, metrics: Collection[str]) -> bool:
        return self.metric in metrics if self.is_inherited is None else self.is_inherited


class Scorecard:
    """A check writes its parts here, and the finding takes the worst verdict among them."""

    def __init__(self, specs: Mapping[str, MetricSpec], limits: Mapping[str, Limit], steps_tried: int = 1) -> None:
        self._specs = specs
        self._limits = limits
        self.steps_tried = max(1, steps_tried)
        self._parts: list[_Part] = []
        self._examples: list[Example] = []
        self._pictures: list[Picture] = []
        self._galleries: list[Gallery] = []
        self._tables: list[Table] = []
        self._notes: list[str] = []
        self._excused: list[str] = []
        self._recommended: _Part | None = None
        self.metrics: dict[str, Metric] = {}
        self.items: dict[str, Row] = {}
        self.removal: Removal | None = None
        self.replies: list[ReplyPair] = []

    def add(
        self,
        name: str,
        estimate: Estimate,
        *,
        says: str | None = None,
        advice: str | None = None,
        unscored: int = 0,
        control: float | None = None,
        judged: bool = True,
        default_limit: Limit | None = None,
        limit_scale: float = 1.0,
        collapse_limit: Limit | None = None,
        precision: Estimate | None = None,
        reliable: bool = True,
        has_fixed_items: bool = False,
    ) -> Metric:
        """Records a metric and compares it with its limit. `says` and `advice` are reported if it does not pass.

        `default_limit` takes the place of the metric's default, where that depends on a control. The user's own wins.
        `limit_scale` widens any limit, the user's too, of a relative change whose base is near zero.
        `collapse_limit` is for a metric without a limit, and counts only where it is clearly broken.
        `precision` is that of a judge which produced the metric, and is written beside it.
        A metric whose judge is not `reliable` is held to no limit.
        One that `has_fixed_items` gets its `advice` when it is inconclusive too, since the user can add none.
        """
        spec = self._specs[name]
        limit = self.limit_of(name, default_limit) if judged and reliable else None
        if not limit and collapse_limit and self.would_fail(estimate, collapse_limit.scaled(limit_scale)):
            limit = collapse_limit
        limit = limit and limit.scaled(limit_scale)
        verdict: Verdict = "info"
        beside = f" (judge's precision: {number(finite(precision.value), 'share')})" if precision else ""
        if limit:
            says = says or f"{spec.label} came to {number(finite(estimate.value), spec.unit)}"
            part = self._compare_with_limit(
                estimate, limit, f"{says}{beside} (limit: {limit.text(spec.unit)})", advice, unscored
            )
            self._parts.append(replace(part, metric=name, advice=advice if has_fixed_items else part.advice))
            verdict = part.verdict
        self.metrics[name] = Metric(
            **quantity(estimate),
            label=spec.label + beside,
            unit=spec.unit,
            better=spec.better,
            control=control,
            limit=limit,
            verdict=verdict,
            headline=spec.headline,
            plotted=spec.plotted,
            family=spec.family,
            precision=Quantity(**quantity(precision)) if precision else None,
            reliable=reliable,
        )
        return self.metrics[name]

    def would_fail(self, estimate: Estimate, limit: Limit) -> bool:
        return self._side(estimate, limit) == "fail"

    def limit_of(self, name: str, default: Limit | None = None) -> Limit | None:
        return self._limits.get(name, default or self._specs[name].limit)

    def would_give(self, name: str, estimate: Estimate, default_limit: Limit | None = None) -> Verdict:
        limit = self.limit_of(name, default_limit)
        return self._side(estimate, limit) if limit else "info"

    def add_part(self, name: str, estimate: Estimate, says: str, advice: str) -> None:
        """Holds a part of a recorded metric's items to its limit, so that the others cannot dilute it."""
        if limit := self.metrics[name].limit:
            says = f"{says} (limit: {limit.text(self._specs[name].unit)})"
            self._parts.append(self._compare_with_limit(estimate, limit, says, advice, 0))

    def fail(
        self, says: str, advice: str | None = None, *, metric: str | None = None, is_inherited: bool = False
    ) -> None:
        """A failure that needs no statistics, such as one shown leak. It marks `metric` as failed too."""
        self._parts.append(_Part("fail", says, advice, metric=metric, is_inherited=is_inherited))
        if metric:
            self.metrics[metric] = self.metrics[metric].model_copy(update={"verdict": "fail"})

    def doubt(self, says: str, advice: str, *, is_inherited: bool = False) -> None:
        """A reason why the measurement cannot be trusted, and what would settle it."""
        self._parts.append(_Part("inconclusive", says, advice, is_cause=True, is_inherited=is_inherited))

    def confirm(self) -> None:
        """A part that passed without a limit on any metric."""
        self._parts.append(_Part("pass", "", None))

    def own_verdict(self, metrics: Collection[str]) -> Verdict | None:
        """None unless the original has one of its faults. `metrics` are those in which that is no better."""
        faults = [part for part in self._parts if part.verdict in _FAULTS]
        own = [part.verdict for part in faults if not part.inherited_from(metrics)]
        return worst([*own, "pass"]) if len(own) < len(faults) else None

    def excuse(self, metrics: Collection[str]) -> None:
        """Faults that the original has too are still reported, but no longer count."""
        faults = [part for verdict in _FAULTS for part in self._parts if part.verdict == verdict]
        for part in (part for part in faults if part.inherited_from(metrics)):
            self._parts.remove(part)
            self._excused.append(
                "not held against it, as the original is no better: " * (not self._excused) + part.says
            )
            if part.metric:
                self.metrics[part.metric] = self.metrics[part.metric].model_copy(update={"verdict": "info"})

    def recommend(self, says: str, advice: str) -> None:
        """A choice, and how to follow it. It is dropped if anything fails or is in doubt."""
        self._recommended = _Part("info", says, advice)

    def note(self, text: str) -> None:
        self._notes.append(text)

    def add_example(self, example: Example) -> None:
        if sum(shown.label == example.label for shown in self._examples) < _MAX_EXAMPLES_PER_LABEL:
            self._examples.append(example)

    def add_picture(self, picture: Picture) -> None:
        self._pictures.append(picture)

    def add_gallery(self, gallery: Gallery) -> None:
        if gallery.tiles:
            self._galleries.append(gallery)

    def add_table(self, table: Table) -> None:
        self._tables.append(table)

    def item(
        self,
        id: str,
        values: Mapping[str, float] | None = None,
        *,
        weights: Mapping[str, float] | None = None,
        unscored: str | None = None,
        **details: Any,
    ) -> None:
        """Per-item evidence. `values` holds the item's part in each metric, which paired comparisons use."""
        row = self.items.setdefault(id, {"id": id, "values": {}})
        row["values"] |= {name: float(value) for name, value in (values or {}).items()}
        weights = {**row.get("weights", {}), **(weights or {})}
        given = {"weights": weights, "unscored": unscored, **details}
        row |= {key: value for key, value in given.items() if value or isinstance(value, float)}

    @property
    def verdict(self) -> Verdict:
        verdict = worst(["info", *(part.verdict for part in self._parts)])
        return "info" if verdict == "pass" and self._excused else verdict

    def finding(self, headline: str, **fields: Any) -> Finding:
        failed = [part for part in self._parts if part.verdict == "fail"]
        open_parts = [part for part in self._parts if part.verdict == "inconclusive"]
        deciding = failed + [part for part in open_parts if part.is_cause] or open_parts
        also_open = [sentence([part.says]) for part in open_parts if part not in deciding]
        reasons = Counter(row["unscored"] for row in self.items.values() if "unscored" in row)
        commonest = "".join(f" Most often, {reason}." for reason, _ in reasons.most_common(1))
        advice = [part.advice + commonest * (part.advice == _WHY_UNSCORED) for part in deciding if part.advice]
        recommended = None if deciding else self._recommended
        advice += [recommended.advice] if recommended and recommended.advice else []
        return Finding(
            verdict=self.verdict,
            summary=sentence([part.says for part in deciding] or self._excused or [headline]),
            advice=list(dict.fromkeys(advice)),
            recommendation=sentence([recommended.says]) if recommended else None,
            notes=also_open + [sentence(self._excused)] * bool(deciding and self._excused) + self._notes,
            unscored=reasons.total(),
            metrics=self.metrics,
            examples=self._examples,
            replies=self.replies,
            pictures=self._pictures,
            galleries=self._galleries,
            tables=self._tables,
            removal=self.removal,
            **fields,
        )

    def _compare_with_limit(
        self, estimate: Estimate, limit: Limit, says: str, advice: str | None, unscored: int
    ) -> _Part:
        verdict = self._side(estimate, limit)
        total = estimate.n + unscored
        if verdict != "fail" and unscored > MAX_UNSCORED * total:
            reason = f"{says}, but {unscored} of {count(total, 'item')} could not be scored"
            return _Part("inconclusive", reason, _WHY_UNSCORED)
        if verdict != "inconclusive":
            return _Part(verdict, says, advice)
        interval = estimate.interval()
        if interval and limit.is_broken(*interval):
            reason = f"{says}, too near the limit to fail after correcting for {self.steps_tried} steps"
        else:
            reason = f"{says}, and {count(estimate.n, 'item')} cannot settle that"
        return _Part("inconclusive", reason, self._what_would_settle(estimate, limit))

    def _side(self, estimate: Estimate, limit: Limit, n: int | None = None) -> Verdict:
        # Each step is another chance of a false alarm, so a failure needs the wider, Bonferroni interval.
        wide = estimate.interval(1 - (1 - CONFIDENCE) / self.steps_tried, n)
        if wide and limit.is_broken(*wide):
            return "fail"
        interval = estimate.interval(CONFIDENCE, n)
        return "pass" if interval and limit.holds(*interval) else "inconclusive"

    def _what_would_settle(self, estimate: Estimate, limit: Limit) -> str:
        sizes = range(estimate.n + 1, max(_MAX_SUGGESTED_ITEMS, 10 * estimate.n))
        index = bisect.bisect_left(sizes, True, key=lambda n: self._side(estimate, limit, n) != "inconclusive")
        if index < len(sizes):
            return f"Test more items: about {sizes[index]:,} like these {estimate.n:,} would settle it."
        if estimate.bounds is None:
            return "Test more items: there are too few for an interval."
        return "The value lies so near the limit that more items would hardly settle it. Read the evidence."


def finite(value: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return float(value) if math.isfinite(value) else None


def quantity(estimate: Estimate) -> dict[str, Any]:
    low, high = estimate.interval() or (math.nan, math.nan)
    return {"value": finite(estimate.value), "low": finite(low), "high": finite(high), "n": estimate.n}
