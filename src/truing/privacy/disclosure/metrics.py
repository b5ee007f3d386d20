"""From the stored results of the attacks to a verdict."""

from collections.abc import Mapping, Sequence

import numpy as np

from truing.core import stats
from truing.core.evidence import Row
from truing.core.findings import Limit, Table
from truing.core.scorecard import Scorecard
from truing.core.stats import Estimate
from truing.core.wording import count, number, sentence, some
from truing.privacy.disclosure.comparison import MIN_PEOPLE

_MIN_REPEATED, _MIN_REPEATED_SHARE = 5, 0.005
_MIN_PREDICATES = 200  # They share rows, so fewer say less than their interval would claim.
_LEAST_ROOM = 0.5  # Where the control nearly always succeeds, a gain of nothing would be blown up to any risk.
_FEW_RESCALED = 0.2
_HARDLY_MORE = 1.05
_ONE_SECRET = Limit(max=0.2)
_MAX_COLUMNS_SHOWN, _DRIVERS = 15, 3
_DO_NOT_RELEASE = (
    "Do not release this table: dropping the rows that were found would leave those that were not. From the real "
    "table, truing repair rebalance --method dp makes one with a privacy guarantee."
)
_CONTROLS = {
    "holdout": "The control is the same attack on the people of --holdout.",
    "peers": "The control is the same attack with the other real people in place of the release.",
    "decoys": "The real table has fewer equal rows than its few values should bring about, so the control is the same "
    "attack on made-up people, each mixed from two real ones. --holdout gives a firmer one.",
}


def evaluate_disclosure(parts: Mapping[str, Row], card: Scorecard) -> str:
    file = parts["file"]
    _evaluate_identifiers(card, file)
    if "repeated" in file:
        _evaluate_release_alone(card, file)
        return ""
    _evaluate_columns(card, file)
    if "control" not in parts:
        advice = f"Give --real the whole table, with at least {MIN_PEOPLE} rows and the release's columns."
        card.doubt("there are too few real rows, or no columns, to compare with", advice)
        return ""
    names = parts["control"]["columns"]
    _evaluate_control(card, parts["control"])
    _evaluate_copies(card, parts, names)
    _evaluate_attacks(card, parts, names)
    _add_columns_table(card, parts, names)
    people = count(parts["exact_copies"]["people"], "real row")
    return (
        f"it copies none of the {people} beyond chance, and in {count(len(names), 'column')} no attack does much "
        f"better than on people outside it (membership AUC {card.metrics['membership_auc'].value:.2f})"
    )


def _evaluate_identifiers(card: Scorecard, file: Row) -> None:
    found = file["identifiers"]
    card.add(
        "identifier_columns", stats.census(len(found["real"] + found["unverified"]), sum(map(len, found.values())))
    )
    if found["real"]:
        says = f"it holds real people's values of {some(found['real'])}"
        card.fail(says, "Remove the columns that identify people.", metric="identifier_columns")
    if found["unverified"]:
        advice = "Remove them. If their values are invented, give --real with the same columns, to show that."
        card.fail(f"it has direct identifiers: {some(found['unverified'])}", advice, metric="identifier_columns")
    if found["unread"]:
        says = f"it has free text in {some(found['unread'])}, which could name or describe people and cannot be cleared"
        card.doubt(says, "Remove those columns, or replace them with categories.")
    if found["harmless"]:
        card.note(f"Left out of the attacks, since they look like identifiers: {some(found['harmless'])}.")
    for part in file["hidden"]:
        if part.startswith(("the hidden row", "the hidden column")):
            card.note(f"Hidden, and read with the rest: {part.rstrip('.')}.")
        else:
            advice = "Save the table alone, as a new file, and audit that."
            card.doubt(f"the file also ships {part.rstrip('.')}, which was not examined", advice)


def _evaluate_release_alone(card: Scorecard, file: Row) -> None:
    repeated, distinct = file["repeated"], file["distinct"]
    card.add("repeated_rows", stats.census(repeated / distinct, distinct))
    if repeated >= max(_MIN_REPEATED, _MIN_REPEATED_SHARE * distinct):
        says = f"{count(repeated, 'distinctive row')} stand in it several times, as resampled real people do"
        card.fail(says, _DO_NOT_RELEASE, metric="repeated_rows")
    card.doubt(
        "without the real rows, it could not be searched for copies of them",
        "Give --real the table that it was made from.",
    )


def _evaluate_columns(card: Scorecard, file: Row) -> None:
    if file["unknown"]:
        advice = "Give the columns the same names in both files, or add the real values of derived ones to --real."
        card.doubt(f"--real has no column like {some(file['unknown'])}, which could not be compared", advice)
    if file["recoded"]:
        advice = "Recode those columns of --real as the release has them."
        card.doubt(f"the values of {some(file['recoded'])} are of another kind than in --real", advice)
    if file["rescaled"]:
        says = f"the values of {some(file['rescaled'])} seem to be in other units than in --real"
        advice = "They were compared after an estimated conversion. Give --real in the release's units."
        # Heavy noise can look like other units, and a copy shows in the other columns too.
        if len(file["rescaled"]) > _FEW_RESCALED * file["compared"]:
            card.doubt(says, advice)
        else:
            card.note(f"{sentence([says])} {advice}")
    if file["rounded"]:
        card.note(f"The release has coarser values of {some(file['rounded'])}, so the real ones were rounded alike.")
    if file["absent"]:
        card.note(f"The release has no values of {some(file['absent'])}.")


def _evaluate_control(card: Scorecard, control: Row) -> None:
    card.note(_CONTROLS[control["kind"]])
    says = "--real seems to have several rows for one person"
    advice = "Name the column that tells people apart with --person-id."
    if control["visits"] == "linked":
        card.note(f"{says}, so rows that are nearly alike were taken for one person's. {advice}")
    elif control["visits"]:
        card.doubt(f"{says}, which can hide their copies", advice)
    if "holdout" not in control:
        return
    if control["overlap"]:
        card.note(f"Left out {count(control['overlap'], 'row')} of --holdout that --real has too.")
    if control["kind"] != "holdout":
        card.note("--holdout was not used: its people differ from those of --real, so it is no fair control.")
    if control["released"]["is_found"]:
        says = f"it holds exact copies of {count(control['released']['hits'], 'row')} of --holdout"
        card.fail(says, "The people of --holdout are real too, and must have no part in the release.")


def _evaluate_copies(card: Scorecard, parts: Mapping[str, Row], names: Sequence[str]) -> None:
    exact, near, partial = (parts[name] for name in ("exact_copies", "near_copies", "partial_copies"))
    found = {"exact_copies": exact, "near_copies": near} | ({"partial_copies": partial} if "hits" in partial else {})
    for name, row in found.items():
        card.add(name, stats.share(row["hits"], row["people"]), control=row["chance"])
    for position in near["rows"]:
        card.item(f"true row {position + 1}", copied=True)

    def counted(row: Row) -> str:
        return (
            f"{row['hits']:,} of {count(row['people'], 'real row')} (by chance: {row['chance'] * row['people']:,.0f})"
        )

    if exact["is_found"]:
        card.fail(f"it holds exact copies of {counted(exact)}", _DO_NOT_RELEASE, metric="exact_copies")
    if near["is_found"] and not (exact["is_found"] and near["hits"] <= _HARDLY_MORE * exact["hits"]):
        drivers = some([names[column] for column in np.argsort(near["bits"])[::-1][:_DRIVERS]])
        says = f"it holds exact or near copies of {counted(near)}, known mostly by {drivers}"
        card.fail(says, _DO_NOT_RELEASE, metric="near_copies")
    if (rosters := parts["reused_values"]["rosters"]) and not exact["is_found"]:
        says = f"it lists nearly every real row's own value of {some([names[column] for column in rosters])}"
        card.fail(f"{says}, which tells who was among them", "Remove, round or smooth those columns.")
    elif (reused := parts["reused_values"]["columns"]) and not exact["is_found"]:
        card.note(
            f"It reuses the real values of {some([names[column] for column in reused])}, which few people share. "
            "Whoever knows one exactly can guess that its owner was among the real rows. Round or smooth them."
        )
    if partial.get("is_found") and not (exact["is_found"] and 2 * exact["hits"] > exact["people"]):
        says = f"it holds the very {some([names[column] for column in partial['columns']], 8)} of {counted(partial)}"
        card.fail(says, _DO_NOT_RELEASE, metric="partial_copies")


def _evaluate_attacks(card: Scorecard, parts: Mapping[str, Row], names: Sequence[str]) -> None:
    rows = []

    def add(metric: str, attack: str, tried: Sequence[tuple[str, Estimate, Estimate]]) -> None:
        """Judges the worst of the attacks that were tried."""
        risks = [stats.excess_risk(hit, control, _LEAST_ROOM) for _, hit, control in tried]
        for (known, hit, control), risk in zip(tried, risks, strict=True):
            rows.append([attack, known, *(number(one.value, "share") for one in (hit, control, risk))])
        if risks:
            card.add(metric, max(risks, key=lambda risk: risk.value), advice=_DO_NOT_RELEASE)

    def knowing(columns: Sequence[int] | None) -> str:
        return "all other columns" if columns is None else some([names[column] for column in columns])

    auc = stats.auc_estimate(parts["membership"]["members"], parts["membership"]["others"])
    says = f"membership can be inferred with an AUC of {auc.value:.2f}"
    card.add("membership_auc", auc, says=says, advice=_DO_NOT_RELEASE, control=0.5)
    singling = [stats.share(*parts["singling_out"][side]) for side in ("attack", "control")]
    if min(side.n for side in singling) >= _MIN_PREDICATES:
        add("singling_out", "Singling out", [("nothing", singling[0], singling[1])])
    else:
        card.note("Singling out was not scored: too few predicates on three columns fit a single row.")
    splits, sets = parts["linkability"]["splits"], parts["inference"]["sets"]
    linking = [(knowing(one["known"]), stats.share(*one["attack"]), stats.share(*one["control"])) for one in splits]
    add("linkability_risk", "Linkability", linking)
    inferring = [(knowing(one["known"]), _mean_success(one, "attack"), _mean_success(one, "control")) for one in sets]
    add("inference_risk", "Attribute inference", inferring)
    # One secret that is given away must not be diluted by those that are not.
    gains = [(stats.difference(*pair), secret) for secret, pair in _by_secret(sets).items()]
    gains.sort(key=lambda one: -one[0].value)
    exposed = [secret for gain, secret in gains if card.would_fail(gain, _ONE_SECRET)]
    if exposed and card.metrics["inference_risk"].verdict != "fail":
        says = f"it gives away {some([names[secret] for secret in exposed])}"
        card.fail(says, _DO_NOT_RELEASE, metric="inference_risk")
    caption = "The risk is the share of the control's failures that the release turns into successes."
    headings = ["Attack", "The attacker knows", "Success", "Control", "Risk"]
    card.add_table(Table(title="Attacks", caption=caption, headings=headings, rows=rows))


def _add_columns_table(card: Scorecard, parts: Mapping[str, Row], names: Sequence[str]) -> None:
    secrets, bits = _by_secret(parts["inference"]["sets"]), parts["near_copies"]["bits"]
    order = sorted(secrets, key=lambda one: -(bits[one] if bits else secrets[one][0].value - secrets[one][1].value))
    rows = [
        [names[one], *([f"{bits[one]:.1f}"] if bits else []), *(number(side.value, "share") for side in secrets[one])]
        for one in order[:_MAX_COLUMNS_SHOWN]
    ]
    headings = ["Column", *["Bits in a copy"] * bool(bits), "Inferred", "Control"]
    caption = "Each bit halves the people whom a copied row could be. " * bool(bits)
    caption += "Inferred is the share of people whose value the best attack guesses."
    if rows:
        card.add_table(Table(title="Columns that drive the risk", caption=caption, headings=headings, rows=rows))


def _by_secret(sets: Sequence[Row]) -> dict[int, tuple[Estimate, Estimate]]:
    """For each secret, the attack that gains most on its control."""
    best: dict[int, tuple[Estimate, Estimate]] = {}
    for one in sets:
        sides = (
            [stats.share(right, len(one[side]["by_person"])) for right in one[side]["by_secret"]]
            for side in ("attack", "control")
        )
        for secret, hit, control in zip(one["secrets"], *sides, strict=True):
            if secret not in best or hit.value - control.value > best[secret][0].value - best[secret][1].value:
                best[secret] = hit, control
    return best


def _mean_success(inference: Row, side: str) -> Estimate:
    return stats.mean([right / len(inference["secrets"]) for right in inference[side]["by_person"]])
