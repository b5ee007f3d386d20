"""The `drift` check on a classifier: new errors, overall and in the class that a step hit hardest."""

from collections import defaultdict

from truing.compression.drift.check import require_change
from truing.compression.settings import MAX_ERROR_RISE, MAX_RISE
from truing.core import stats
from truing.core.evidence import Row, Trial
from truing.core.findings import Limit, Table
from truing.core.implementations import CheckImpl
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count, number
from truing.models.classifiers.chance_level import is_guessing
from truing.models.classifiers.model import Classifier
from truing.models.classifiers.predictions import PredictionCheck

_ADVICE = "Do not ship this version. Try gentler compression, or fine-tune it afterwards."
# The widest limits within which a rise on few rows may pass. It fails from the metric's default limit.
_WIDEST_OVERALL, _WIDEST_PER_CLASS, _FLIPS_ALLOWED = 0.10, 0.35, 7
_MIN_ROWS = 16  # With fewer rows, not even an unchanged model can be shown to stay within the default limit.
_RARE = "the rare classes"
_MAX_CLASSES_SHOWN = 20


class ClassifierDriftCheckImpl(PredictionCheck, CheckImpl):
    def admit(self, model: Classifier) -> dict[str, Work]:
        require_change(model, self._scope)
        return super().admit(model)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        now, *earlier = self.scored(card, trial.evidence, trial.before)
        if not earlier:
            wrong = sum(not row["right"] for row in now.values())
            return f"before any change, it got {wrong} of {count(len(now), 'row')} wrong"
        if not now:
            return ""
        before = earlier[0]
        flips = {id: row["predicted"] != before[id]["predicted"] for id, row in now.items()}
        for id, flipped in flips.items():
            card.item(id, {"flip_rate": flipped}, was=before[id]["predicted"], predicted=now[id]["predicted"])
        card.add("flip_rate", stats.rate(list(flips.values())))
        old, new = _errors(list(now), before, now)
        says = f"errors went from {sum(old)} to {sum(new)} of {count(len(now), 'row')}"
        rise = stats.rise(old, new)
        limit = _limit(card, rise, MAX_ERROR_RISE, _WIDEST_OVERALL, rise.n)
        card.add("error_rise", rise, says=says, advice=_ADVICE, default_limit=limit)
        self._evaluate_classes(card, before, now)
        return f"{sum(flips.values())} of {count(len(now), 'prediction')} changed, and no class lost beyond the limit"

    def _evaluate_classes(self, card: Scorecard, before: dict[str, Row], now: dict[str, Row]) -> None:
        classes: dict[str, list[str]] = defaultdict(list)
        groups: dict[str, list[str]] = defaultdict(list)
        for row in (row for row in self.rows if row.id in now):
            classes[row.label].append(row.id)
        for label, ids in classes.items():
            groups[f'the class "{label}"' if len(ids) >= _MIN_ROWS else _RARE] += ids
        errors = {name: _errors(ids, before, now) for name, ids in groups.items()}
        old, new = errors.get(_RARE, ([], []))
        if len(errors) > 1 and len(old) < _MIN_ROWS and sum(new) <= sum(old):
            errors.pop(_RARE, None)  # They show no harm, and are too few to show its absence.
        if pooled := sum(len(ids) < _MIN_ROWS for ids in classes.values()):
            card.note(f"{count(pooled, 'class', 'classes')} of under {_MIN_ROWS} rows could not be judged singly.")
        rises = {name: stats.rise(*sides) for name, sides in errors.items()}
        worst = max(rises, key=lambda name: (rises[name].value, -rises[name].n))
        old, new = errors[worst]
        says = f"errors on {worst} went from {sum(old)} to {sum(new)} of {len(old)}"
        largest, min_rows = _largest(list(rises.values()), rises[worst]), min(rise.n for rise in rises.values())
        limit = _limit(card, largest, MAX_RISE, _WIDEST_PER_CLASS, min_rows) if largest.value <= MAX_RISE else None
        card.add("class_error_rise", largest, says=says, advice=_ADVICE, default_limit=limit)
        by_class = {label: _errors(ids, before, now) for label, ids in classes.items()}
        card.add_table(_class_table(by_class))
        if is_guessing([old for old, _ in by_class.values()]):
            card.doubt(
                "the model that it is compared with is not clearly better than guessing, so it had little to lose",
                "Check that the rows have the model's own labels, and that it was trained for them.",
            )


def _limit(card: Scorecard, rise: stats.Estimate, strict: float, widest: float, rows: int) -> Limit:
    """A few flips among few rows cannot be told from harm, so the limit widens for a pass, and never for a fail."""
    is_broken = card.would_fail(rise, Limit(max=strict))
    return Limit(max=strict if is_broken else min(widest, max(strict, _FLIPS_ALLOWED / rows)))


def _errors(ids: list[str], before: dict[str, Row], now: dict[str, Row]) -> tuple[list[bool], list[bool]]:
    return [not before[id]["right"] for id in ids], [not now[id]["right"] for id in ids]


def _largest(rises: list[stats.Estimate], worst: stats.Estimate) -> stats.Estimate:
    """To pass, every class must. To fail one suffices, so the lower end is corrected for their number."""

    def bounds(confidence: float, n: int) -> stats.Interval:
        def ends(level: float, side: int) -> float:
            return max((one.interval(level, max(1, round(one.n * n / worst.n))) or (-1, 1))[side] for one in rises)

        return ends(1 - (1 - confidence) / len(rises), 0), ends(confidence, 1)

    return stats.Estimate(worst.value, worst.n, bounds)


def _class_table(errors: dict[str, tuple[list[bool], list[bool]]]) -> Table:
    shares = {label: [1 - sum(side) / len(side) for side in sides] for label, sides in errors.items()}
    order = sorted(shares, key=lambda label: (shares[label][1] - shares[label][0], label))[:_MAX_CLASSES_SHOWN]
    return Table(
        title="The classes that lost most",
        headings=["Class", "Rows", "Right before", "Right after"],
        rows=[[one, f"{len(errors[one][0]):,}", *(number(share, "share") for share in shares[one])] for one in order],
    )
