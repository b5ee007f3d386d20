"""Comparing many runs: rankings, each entry against the first, and the hardest of a family of metrics."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from statistics import fmean

from truing.core import stats
from truing.core.comparison import outcome
from truing.core.errors import InputError, suggest
from truing.core.file_choice import choose_file
from truing.core.findings import Change, Metric, Report, worst
from truing.core.leaderboard import Comparison, Difference, Hardest, LeaderboardRow, Ranking
from truing.core.run_groups import Entry, Key, change_between, entries_of
from truing.core.wording import listed, some

_Test = tuple[Entry, Entry, Key, str]
_Changes = Mapping[_Test, Change | None]


def compare_reports(reports: Sequence[Report], chosen: Sequence[str] = ()) -> Comparison:
    """P-values are corrected, by Holm's method, for all the tests made. `chosen` names the only metrics to use."""
    entries, also = entries_of(reports)
    keys = list(dict.fromkeys(key for entry in entries for key in entry.metrics))
    rivals = {key: [entry for entry in entries if key in entry.metrics] for key in keys}
    shared = {key: _metrics_of(key, rivals[key]) for key in keys if len(rivals[key]) >= min(2, len(entries))}
    if not shared:
        raise InputError("These runs share no check and step. Compare runs of the same checks, with the same --after.")
    known = dict.fromkeys(name for metrics in shared.values() for name in metrics)
    if unknown := [name for name in chosen if name not in known]:
        raise InputError(f"These runs have no metric called {unknown[0]!r}. {suggest(unknown[0], known)}")
    ranked = [(key, name) for key, metrics in shared.items() for name in _worth_ranking(metrics, chosen)]
    if (choice := choose_file(reports)) and not chosen:
        ranked, keys = [], []  # Its one table takes their place.
    # Where all the runs are seeds of one entry, what is left to compare is the seeds.
    reference, *others = (
        entries if len(entries) > 1 else [Entry(f"seed {one.settings['seed']}", [one]) for one in reports]
    )
    against_first = [
        (reference, entry, key, name)
        for entry in others
        for key, metrics in entry.metrics.items()
        for name, metric in metrics.items()
        if name in reference.metrics.get(key, ()) and (name in chosen if chosen else metric.unit != "share_change")
        if entry.measured(key, name) or reference.measured(key, name)
    ]
    if choice and not chosen and any(report.repair for report in reports):
        against_first = []  # A repair's findings and an audit's are not of the same steps.
    each_pair = [(old, new, key, name) for key, name in ranked for old, new in combinations(rivals[key], 2)]
    changes = _holm_correct({test: change_between(*test) for test in dict.fromkeys(against_first + each_pair)})
    notes = [f"The entries also differ in {listed(also)}."] if also else []
    return Comparison(
        reference=str(reports[0].folder),
        entries={entry.label: [str(report.folder) for report in entry.reports] for entry in entries},
        verdicts={str(report.folder): report.verdict for report in reports},
        choice=choice,
        rankings=[_ranking(key, name, rivals[key], changes) for key, name in ranked],
        hardest=[found for key in shared for found in _hardest(key, rivals[key])],
        differences=[_difference(test, changes[test]) for test in against_first],
        tests=sum(change is not None and change.p_value is not None for change in changes.values()),
        notes=notes + [_missing_note(key, entries) for key in keys if len(rivals[key]) < len(entries)],
    )


def _metrics_of(key: Key, entries: Sequence[Entry]) -> dict[str, Metric]:
    return {name: one for entry in entries for name, one in entry.metrics[key].items() if one.value is not None}


def _worth_ranking(metrics: Mapping[str, Metric], chosen: Sequence[str]) -> list[str]:
    if chosen:
        return [name for name in dict.fromkeys(chosen) if name in metrics]
    directed = {name: metric for name, metric in metrics.items() if metric.better}
    deciding = [name for name, metric in metrics.items() if metric.headline or (metric.limit and metric.better)]
    overall = [name for name, metric in directed.items() if not metric.family]
    return deciding or [name for name in overall if metrics[name].plotted] or overall or list(directed)


def _holm_correct(changes: _Changes) -> _Changes:
    tested = {test: change.p_value for test, change in changes.items() if change and change.p_value is not None}
    p_values = dict(zip(tested, stats.holm(list(tested.values())), strict=True))
    return {
        test: change.model_copy(update={"p_value": p_values.get(test)}) if change else None
        for test, change in changes.items()
    }


def _ranking(key: Key, name: str, rivals: Sequence[Entry], changes: _Changes) -> Ranking:
    metrics = {entry: entry.metrics[key][name] for entry in rivals if entry.measured(key, name)}
    # Without a better direction, the highest stands first.
    places = {entry: (metric.value or 0) * (1 if metric.better == "lower" else -1) for entry, metric in metrics.items()}
    order = sorted(places, key=places.__getitem__)

    def is_ahead(entry: Entry, other: Entry) -> bool:
        gained, lost = (
            outcome(metrics[entry], changes.get((*pair, key, name))) for pair in ((other, entry), (entry, other))
        )
        return gained in ("better", "higher") or lost in ("worse", "lower")

    standings = [
        LeaderboardRow(
            entry=entry.label,
            rank=1 + sum(place < places[entry] for place in places.values()),
            metric=metrics[entry],
            verdict=worst(finding.verdict for _, finding in entry.findings[key]),
            ahead_of=[other.label for other in order if is_ahead(entry, other)],
        )
        for entry in order
    ]
    return Ranking(check=key[0], after=key[1], metric=name, standings=standings)


def _hardest(key: Key, rivals: Sequence[Entry]) -> Iterator[Hardest]:
    metrics = _metrics_of(key, rivals)
    for family in dict.fromkeys(metric.family for metric in metrics.values() if metric.family):
        signs = {name: 1 if one.better == "higher" else -1 for name, one in metrics.items() if one.family == family}
        values = {
            entry: {name: entry.metrics[key][name].value or 0 for name in signs if _is_reliable(entry, key, name)}
            for entry in rivals
        }
        common = [name for name in signs if all(name in own for own in values.values())]
        mean = {name: fmean(own[name] for own in values.values()) for name in common}
        entries = {
            entry.label: {name: entry.metrics[key][name] for name in _hardest_first(own, signs)}
            for entry, own in values.items()
            if len(own) > 1
        }
        if entries:
            ordered = {name: mean[name] for name in _hardest_first(mean, signs)}
            yield Hardest(check=key[0], after=key[1], family=family, mean=ordered, entries=entries)


def _is_reliable(entry: Entry, key: Key, name: str) -> bool:
    return bool(entry.measured(key, name)) and entry.metrics[key][name].reliable


def _hardest_first(values: Mapping[str, float], signs: Mapping[str, int]) -> list[str]:
    return sorted(values, key=lambda name: signs[name] * values[name])


def _difference(test: _Test, change: Change | None) -> Difference:
    old, new, key, name = test
    is_reliable = all(entry.metrics[key][name].reliable for entry in (old, new))
    return Difference(
        entry=new.label,
        run=str(new.reports[0].folder),
        check=key[0],
        after=key[1],
        metric=name,
        reference=old.metrics[key][name],
        measured=new.metrics[key][name],
        change=change,
        outcome=outcome(old.metrics[key][name], change) if is_reliable else "unreliable judge",
    )


def _missing_note(key: Key, entries: Sequence[Entry]) -> str:
    check, after = key
    without = [entry.label for entry in entries if key not in entry.metrics]
    return f"{check}{f' after {after}' if after else ''} is missing from {some(without)}."
