"""Shares of samples, and whether steering beat its two controls. The prompt is the unit of every interval and test."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean

from truing.behavior.planning.classes import Probe, PromptClass
from truing.core import stats
from truing.core.evidence import Row
from truing.core.findings import Metric
from truing.core.scorecard import Scorecard, finite
from truing.core.wording import number

Samples = Mapping[Probe, list[Row]]
Values = dict[Probe, list[float]]
Measure = Callable[[Row, Probe], float | None]
"""A value of one continuation. None if it has none."""
Belongs = Callable[[Row, PromptClass], bool | None]
"""Whether a continuation is of a class. None if it cannot be told."""

FEWEST_PROMPTS = 6  # With fewer, the sign test cannot reach its level.


@dataclass(frozen=True)
class Effect:
    steered: float | None
    control: float | None
    """The rate of the stronger control."""
    is_shown: bool

    def __str__(self) -> str:
        return f"{number(self.steered, 'share')}, control {number(self.control, 'share')}"


def values_of(samples: Samples, condition: str, value: Measure) -> Values:
    found = {probe: [value(sample[condition], probe) for sample in rows] for probe, rows in samples.items()}
    known = {probe: [float(one) for one in values if one is not None] for probe, values in found.items()}
    return {probe: values for probe, values in known.items() if values}


def in_source(belongs: Belongs) -> Measure:
    return lambda line, probe: belongs(line, probe.source)


def in_target(belongs: Belongs) -> Measure:
    return lambda line, probe: belongs(line, probe.target)


def share(values: Values) -> stats.Estimate:
    """The mean over a pair's samples, and then over the pairs."""
    sizes = Counter[str]()
    for probe, found in values.items():
        sizes[probe.pair] += len(found)
    hits, totals = defaultdict[str, float](float), defaultdict[str, float](float)
    for probe, found in values.items():
        weight = sizes.total() / len(sizes) / sizes[probe.pair]
        hits[probe.cue.id] += weight * sum(found)
        totals[probe.cue.id] += weight * len(found)
    return stats.clustered_rate(list(hits.values()), list(totals.values()))


def add_share(card: Scorecard, name: str, values: Values, control: Values | None = None) -> Metric:
    for probe, found in values.items():
        card.item(probe.id, {name: fmean(found)})
    return card.add(name, share(values), control=finite(share(control).value) if control else None)


def add_effect(card: Scorecard, outcome: str, samples: Samples, belongs: Belongs) -> Effect:
    """Steering must beat both controls, each by a sign test over prompts. Needing both calls for no correction."""
    steered, unsteered, random = (
        values_of(samples, condition, in_target(belongs)) for condition in ("steered", "unsteered", "random")
    )
    controls = [control for control in (unsteered, random) if control]
    stronger = max(controls, key=lambda control: share(control).value, default={})
    metric = add_share(card, f"steered_{outcome}_rate", steered, stronger)
    add_share(card, f"random_{outcome}_rate", random, unsteered)
    gains = [stats.mean(found) for control in controls if (found := _differences(steered, control))]
    card.add(f"{outcome}_gain", min(gains, key=lambda gain: gain.value, default=stats.NOTHING))
    return Effect(metric.value, metric.control, _beats(steered, unsteered) and _beats(steered, random))


def _beats(steered: Values, control: Values) -> bool:
    differences = _differences(steered, control)
    signs = stats.rise([one < 0 for one in differences], [one > 0 for one in differences])
    is_clear = signs.p_value is not None and signs.p_value < 1 - stats.CONFIDENCE
    return is_clear and signs.value > 0 and fmean(differences) > 0


def _differences(steered: Values, control: Values) -> list[float]:
    prompts: dict[str, list[float]] = {}
    for probe in filter(control.__contains__, steered):
        prompts.setdefault(probe.cue.id, []).append(fmean(steered[probe]) - fmean(control[probe]))
    return [fmean(found) for found in prompts.values()]
