"""The stops, in a module for each risk. Together they run every check and repair that comes with truing."""

from truing.core.errors import InputError, suggest
from truing.tour.stops import behavior, compression, fairness, graphs, privacy, safety, unlearning, vision

_RISKS = (compression, unlearning, privacy, fairness, safety, behavior, vision, graphs)

ALL = {stop.name: stop for risk in _RISKS for stop in risk.STOPS}
DEFAULT = ("drift", "recall", "smote-leakage", "quantile-fairness")
"""The default tour: quick stops with wide margins, which need no extra."""


def name_for(method: str) -> str:
    """The stop of that name, or else the first that runs that check or repair."""
    if method in ALL:
        return method
    known = {method: name for name, stop in reversed(ALL.items()) for method in stop.methods}
    if method not in known:
        raise InputError(f"The tour has no stop for {method!r}. {suggest(method, sorted({*known, *ALL}))}")
    return known[method]
