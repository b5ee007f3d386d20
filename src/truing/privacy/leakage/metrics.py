"""From the stored evidence on a release to a verdict."""

from collections.abc import Sequence

import numpy as np

from truing.core import stats
from truing.core.evidence import Evidence, Row
from truing.core.scorecard import Scorecard
from truing.core.stats import Interval, share
from truing.core.wording import count, listed, number, some
from truing.privacy.leakage.figures import plot_lines
from truing.privacy.leakage.ground_truth_metrics import RecoveryCounts, evaluate_ground_truth, excess_interpolation
from truing.privacy.leakage.release import is_nearly_balanced

_REPEATED = 3  # Random oversampling draws no lines. It publishes the real rows many times over.
_MAX_PICTURES = 4
_MOST = 0.5  # SMOTE puts nearly all of its new rows between true ones, so this excess over chance decides both ways.
_ESTIMATES = {
    "oversampling_ratio": "ratio",
    "recall_bound": "recall_bound",
    "approximate_recall_bound": "approximate_recall_bound",
}
_DO_NOT_RELEASE = (
    "Do not release this table: shuffling or rounding it does not protect the records. From the real table, "
    "truing repair rebalance makes class weights for training (--method weights) or a private table (--method dp)."
)
_GIVE_MORE = "Audit the table as it was before rounding, or give --real the rows that it was made from."


def evaluate_release(evidence: Evidence, card: Scorecard, *, may_be_smote: bool = True) -> str:
    classes = list(evidence.rows("classes").values())
    file = classes[0]["file"]
    oversampled = [row for row in classes if row["is_oversampled"]]
    _add_metrics(card, classes, oversampled)
    scores = evaluate_ground_truth(evidence, card)
    for row in oversampled:
        _evaluate_class(card, row, scores.get(row["name"]))
    for row in [row for row in oversampled if row["sketch"]][:_MAX_PICTURES]:
        card.add_picture(plot_lines(row))
    _report_file(card, file, classes)
    if oversampled:
        return ""
    if not may_be_smote:
        card.confirm()
        return "no SMOTE structure was found"
    return _evaluate_absence(card, file, classes, scores, excess_interpolation(evidence))


def _add_metrics(card: Scorecard, classes: Sequence[Row], oversampled: Sequence[Row]) -> None:
    card.add("exposed_records", stats.census(sum(map(_exposed, oversampled)), sum(row["rows"] for row in classes)))
    if tested := [row for row in oversampled or classes if "tested" in row]:
        control = _average(tested, "by_chance", "tested")
        card.add("rows_on_lines", share(_total(tested, "on_lines"), _total(tested, "tested")), control=control)
    for metric, key in _ESTIMATES.items():
        if known := [row for row in oversampled if row.get(key) is not None]:
            card.add(metric, stats.Estimate(_average(known, key, "originals"), _total(known, "originals")))
    if controls := [row["rehearsal"] for row in oversampled if row["rehearsal"]]:
        card.add("planted_precision", share(_total(controls, "right"), _total(controls, "claimed")))
        card.add("planted_recall", share(_total(controls, "right"), _total(controls, "planted")))


def _evaluate_class(card: Scorecard, row: Row, scores: RecoveryCounts | None) -> None:
    was_oversampled = f"class {row['name']} was oversampled with SMOTE"
    if row["ratio"] and _is_credible(row, scores):
        was_oversampled += f" (about {row['ratio']:.{2 if row['ratio'] < 1 else 1}f} new rows for each real one)"
    if not _exposed(row):
        card.doubt(
            f"more rows of class {row['name']} lie on lines than chance explains, but at {row['precision']} the lines "
            "do not meet in any record",
            "Smooth series and tied columns can do that. If the table was oversampled, treat it as unsafe anyway.",
        )
    elif not _is_credible(row, scores):
        says = f"{was_oversampled}, but {row['precision']} is too coarse to tell the real records"
        card.doubt(says, "Treat it as unsafe: rounding blurs these attacks, and guarantees nothing.")
    else:
        ways = [f"{count(row['picked'], 'real row')} can be picked out of its {row['rows']:,}"] * bool(row["picked"])
        ways += [f"{count(row['rebuilt'], 'real record')} can be rebuilt from its lines"] * bool(row["rebuilt"])
        says = f"{was_oversampled}, and {listed(ways)}"
        if row["order_tells"]:
            says += ", which the order of the rows gives away" + ("" if row["is_by_order"] else " too")
        if scores:
            says += f" ({scores.right:,} confirmed, of {count(scores.real, 'distinct true row')})"
        elif row["rehearsal"]:
            says += (
                f" (at {row['precision']}, expect about {number(_precision(row['rehearsal']), 'share')} to be right)"
            )
        if guessed := row["guessed_columns"]:
            card.note(f"In the rebuilt records of class {row['name']}, the values of {some(guessed)} are only guesses.")
        advice = _DO_NOT_RELEASE
        if scores and not scores.right:
            advice += " Check that --real holds the rows that it was made from, in the same units: none matched."
        card.fail(says, advice, metric="exposed_records")


def _is_credible(row: Row, scores: RecoveryCounts | None) -> bool:
    """On a rounded release, the attack must be mostly right about planted records or else about the true ones."""
    if scores and 2 * scores.right > _exposed(row):
        return True
    return row["rehearsal"] is None or _precision(row["rehearsal"]) >= 0.5


def _evaluate_absence(
    card: Scorecard, file: Row, classes: Sequence[Row], scores: dict[str, RecoveryCounts], excess: Interval | None
) -> str:
    largest, *others = sorted(classes, key=lambda row: -row["rows"])
    nothing = f"no SMOTE structure was found at this precision ({largest['precision']})"
    caveat = _caveat(file["identifiers"], classes)
    interpolated = card.metrics.get("interpolated_rows")
    is_ruled_out = bool(excess and excess[1] < _MOST)
    level = [row for row in others if is_nearly_balanced(row["rows"], largest["rows"])]
    unclear = [row["name"] for row in [largest, *level] if not row["would_show"]]
    if topped_up := [row for row in classes if row["topped_up_from"]]:
        row = topped_up[0]
        card.doubt(
            f"{nothing}, but the file ends in a block that brings class {row['name']} level, so the order of the rows "
            f"marks its first {row['topped_up_from']:,} as the real ones; {caveat}",
            "Find out how the last rows were made. If by any oversampler, do not release the table.",
        )
    elif interpolated and excess and excess[0] > _MOST and any(row["would_show"] for row in classes):
        card.doubt(
            f"{nothing}, but {number(interpolated.value, 'share')} of the new rows lie between two true ones "
            f"(by chance: {number(interpolated.control, 'share')}); {caveat}",
            "They were interpolated, too sparsely or too coarsely for these attacks. Do not call the table private.",
        )
    elif unclear and (level or not others) and not is_ruled_out:
        card.doubt(
            f"{nothing}, but the rounding is too coarse, or the columns too few, to tell: SMOTE planted in class "
            f"{unclear[0]} does not clearly show either; {caveat}",
            "Find out how the table was made." if scores else _GIVE_MORE,
        )
    else:
        card.confirm()
        if unclear and not is_ruled_out:
            card.note(
                "SMOTE would not clearly show at this precision. The pass rests on the sizes of the classes: the "
                f"largest has {largest['rows']:,} rows and the next {others[0]['rows']:,}, so they were not balanced."
            )
    if copied := sum(score.copied for score in scores.values()):
        compared = count(sum(score.rows for score in scores.values()), "true row")
        return f"{nothing}, though it holds a copy of {copied:,} of the {compared} compared; {caveat}"
    return f"{nothing}; {caveat}"


def _caveat(identifiers: Sequence[str], classes: Sequence[Row]) -> str:
    """The caveat on a pass: what a table without SMOTE may still leak."""
    named = "no column looks like an identifier"
    if identifiers:
        named = f"{some(identifiers)} {'look like identifiers' if identifiers[1:] else 'looks like an identifier'}"
    repeats = [
        f"class {row['name']} only repeats {count(row['distinct'], 'distinct row')}"
        for row in classes
        if "distinct" in row and row["distinct"] * _REPEATED < row["rows"]
    ]
    return "; ".join([*repeats, f"this is no test of anonymity, and {named}"])


def _report_file(card: Scorecard, file: Row, classes: Sequence[Row]) -> None:
    for row in classes:
        details = {
            key: value for key, value in row.items() if key not in ("id", "name", "file", "sketch", "incomplete")
        }
        card.item(f"class {row['name']}", **details)
        for position in row.get("incomplete", []):
            card.item(f"row {position + 1}", unscored="a tested column is empty")
    for position in file["unlabelled"]:
        card.item(f"row {position + 1}", unscored="it has no class")
    if file["identifiers"]:
        card.note(f"Left out, because they look like identifiers: {some(file['identifiers'])}.")
    for part in file["hidden"]:
        card.note(f"Hidden, but part of the file: {part.rstrip('.')}.")
    for note in file["notes"]:
        card.note(note)


def _exposed(row: Row) -> int:
    return row["picked"] + row["rebuilt"]


def _precision(control: Row) -> float:
    return round(control["right"] / max(1, control["claimed"]), 2)


def _total(rows: Sequence[Row], key: str) -> int:
    return sum(row[key] for row in rows)


def _average(rows: Sequence[Row], key: str, weight: str) -> float:
    return float(np.average([row[key] for row in rows], weights=[row[weight] for row in rows]))
