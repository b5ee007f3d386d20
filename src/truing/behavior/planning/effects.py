"""Rates over samples, and tests of steering against two controls. Intervals and tests cluster by prompt."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean

from truing.behavior.planning.classes import PromptClass, SteeringCase
from truing.core import stats
from truing.core.evidence import Row
from truing.core.findings import Metric
from truing.core.grouping import group_by
from truing.core.scorecard import Scorecard, finite
from truing.core.wording import number

Samples = Mapping[SteeringCase, list[Row]]
Values = dict[SteeringCase, list[float]]
Measure = Callable[[Row, SteeringCase], float | None]
"""A value of one continuation. None if it has none."""
InClass = Callable[[Row, PromptClass], bool | None]
"""Whether a continuation is of a class. None if it cannot be told."""

MIN_PROMPTS = 6  # With fewer, the sign test cannot reach its level.


@dataclass(frozen=True)
class Effect:
    steered: float | None
    control: float | None
    """The rate of the stronger control."""
    is_shown: bool

    def __str__(self) -> str:
        return f"{number(self.steered, 'share')}, control {number(self.control, 'share')}"


def values_of(samples: Samples, condition: str, value: Measure) -> Values:
    found = {case: [value(sample[condition], case) for sample in rows] for case, rows in samples.items()}
    known = {case: [float(one) for one in values if one is not None] for case, values in found.items()}
    return {case: values for case, values in known.items() if values}


def in_source(in_class: InClass) -> Measure:
    return lambda line, case: in_class(line, case.source)


def in_target(in_class: InClass) -> Measure:
    return lambda line, case: in_class(line, case.target)


def share(values: Values) -> stats.Estimate:
    """The mean over a pair's samples, and then over the pairs."""
    sizes = Counter[str]()
    for case, found in values.items():
        sizes[case.pair] += len(found)
    hits, totals = defaultdict[str, float](float), defaultdict[str, float](float)
    for case, found in values.items():
        weight = sizes.total() / len(sizes) / sizes[case.pair]
        hits[case.prompt.id] += weight * sum(found)
        totals[case.prompt.id] += weight * len(found)
    return stats.clustered_rate(list(hits.values()), list(totals.values()))


def add_share(card: Scorecard, name: str, values: Values, control: Values | None = None) -> Metric:
    for case, found in values.items():
        card.item(case.id, {name: fmean(found)})
    return card.add(name, share(values), control=finite(share(control).value) if control else None)


def add_effect(card: Scorecard, outcome: str, samples: Samples, in_class: InClass) -> Effect:
    """Steering must beat both controls, each by a sign test over prompts. Needing both calls for no correction."""
    steered, unsteered, random = (
        values_of(samples, condition, in_target(in_class)) for condition in ("steered", "unsteered", "random")
    )
    controls = [control for control in (unsteered, random) if control]
    stronger = max(controls, key=lambda control: share(control).value, default={})
    metric = add_share(card, f"steered_{outcome}_rate", steered, stronger)
    add_share(card, f"random_{outcome}_rate", random, unsteered)
    gains = [stats.mean(found) for control in controls if (found := _differences(steered, control))]
    card.add(f"{outcome}_gain", min(gains, key=lambda gain: gain.value, default=stats.NOTHING))
    return Effect(metric.value, metric.control, beats(steered, unsteered) and beats(steered, random))


def add_shift(card: Scorecard, name: str, samples: Samples, log_odds: Measure) -> float | None:
    """Adds the rise in a log-odds over the stronger control, and returns it if it is clear and doubles the odds.

    Scores have no sampling noise, so a test alone would count the slightest drift.
    """
    steered, *controls = (values_of(samples, condition, log_odds) for condition in ("steered", "unsteered", "random"))
    gains = [stats.mean(found) for control in controls if (found := _differences(steered, control))]
    gain = min(gains, key=lambda gain: gain.value, default=stats.NOTHING)
    card.add(name, gain)
    return gain.value if gain.value >= math.log(2) and all(beats(steered, control) for control in controls) else None


def beats(steered: Values, control: Values) -> bool:
    differences = _differences(steered, control)
    signs = stats.rise([one < 0 for one in differences], [one > 0 for one in differences])
    is_clear = signs.p_value is not None and signs.p_value < 1 - stats.CONFIDENCE
    return is_clear and signs.value > 0 and fmean(differences) > 0


def _differences(steered: Values, control: Values) -> list[float]:
    prompts = group_by(filter(control.__contains__, steered), lambda case: case.prompt.id)
    return [fmean(fmean(steered[case]) - fmean(control[case]) for case in cases) for cases in prompts.values()]
