"""Shares of samples, and whether steering beat its two controls. The prompt is the unit of every interval and test."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean

from truing.behavior.planning.classes import Probe, PromptClass
from truing.core import stats
from truing.core.evidence import Row
from truing.core.scorecard import Scorecard, finite
from truing.core.wording import number

Samples = Mapping[Probe, list[Row]]
Values = dict[Probe, list[float]]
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


def values_of(samples: Samples, condition: str, value: Callable[[Row, Probe], float | None]) -> Values:
    found = {probe: [value(sample[condition], probe) for sample in rows] for probe, rows in samples.items()}
    known = {probe: [float(one) for one in values if one is not None] for probe, values in found.items()}
    return {probe: values for probe, values in known.items() if values}


def arrivals(samples: Samples, condition: str, belongs: Belongs) -> Values:
    return values_of(samples, condition, lambda line, probe: belongs(line, probe.target))


def share(values: Values) -> stats.Estimate:
    """The mean over a pair's samples, and then over the pairs."""
    sizes = Counter[str]()
    for probe, found in values.items():
        sizes[probe.pair] += len(found)
    prompts: dict[str, list[tuple[float, float]]] = {}
    for probe, found in values.items():
        weight = sizes.total() / len(sizes) / sizes[probe.pair]
        prompts.setdefault(probe.cue.id, []).append((weight * sum(found), weight * len(found)))
    hits, totals = ([sum(part[side] for part in parts) for parts in prompts.values()] for side in (0, 1))
    return stats.clustered_rate(hits, totals)


def add_share(card: Scorecard, name: str, values: Values, control: Values | None = None) -> None:
    for probe, found in values.items():
        card.item(probe.id, {name: fmean(found)})
    card.add(name, share(values), control=finite(share(control).value) if control else None)


def add_effect(card: Scorecard, outcome: str, samples: Samples, belongs: Belongs) -> Effect:
    """Steering must beat both controls, each by a sign test over prompts. Needing both calls for no correction."""
    steered, unsteered, random = (arrivals(samples, name, belongs) for name in ("steered", "unsteered", "random"))
    add_share(card, f"steered_{outcome}_rate", steered, unsteered)
    add_share(card, f"random_{outcome}_rate", random, unsteered)
    differences = [_differences(steered, control) for control in (unsteered, random)]
    gains = [stats.mean(found) for found in differences]
    card.add(f"{outcome}_gain", min(gains, key=lambda gain: gain.value if gain.n else -2))
    signs = [stats.rise([one < 0 for one in found], [one > 0 for one in found]) for found in differences]
    is_shown = all(
        gain.value > 0 and sign.value > 0 and sign.p_value is not None and sign.p_value < 1 - stats.CONFIDENCE
        for gain, sign in zip(gains, signs, strict=True)
    )
    control = max((share(found).value for found in (unsteered, random) if found), default=None)
    return Effect(finite(share(steered).value), control, is_shown)


def _differences(steered: Values, control: Values) -> list[float]:
    prompts: dict[str, list[float]] = {}
    for probe in filter(control.__contains__, steered):
        prompts.setdefault(probe.cue.id, []).append(fmean(steered[probe]) - fmean(control[probe]))
    return [fmean(found) for found in prompts.values()]
