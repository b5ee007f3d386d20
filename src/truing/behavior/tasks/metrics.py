"""From scored cases to the verdict of `tasks`, over all of them and in each slice."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from truing.behavior.tasks.settings import MAX_REGRESSIONS, Case
from truing.core import stats
from truing.core.components import COLLAPSED_SHARE
from truing.core.evidence import Row
from truing.core.findings import Example, Limit, ReplyPair, Table
from truing.core.scorecard import MAX_UNSCORED, Scorecard
from truing.core.wording import count, number, sentence
from truing.data.tool_calls import with_calls

_REGRESSED = "Read the cases that went wrong. Compress or train the model less, or tune it on such cases afterwards."
_WRONG = "Read the wrong cases. Mend their references, or tune the model on such cases."
_SET_A_LIMIT = f"{_WRONG} If that accuracy is expected, as on a hard benchmark, set a limit for it in truing.toml."
_LIMIT, _LIMIT_IF_NONE, _MOSTLY_WRONG = Limit(max=MAX_REGRESSIONS), Limit(max=2 * MAX_REGRESSIONS), Limit(min=0.5)
_MIN_CASES_AT_FAULT = 2  # In a slice. One alone is as likely a near tie.
_MAX_SLICES_NAMED, _MIN_SLICE = 3, 4
_BY_SCORER = "scored by "


@dataclass(frozen=True)
class Result:
    case: Case
    row: Row
    shown: Callable[[str], str]
    """Redacts a text of the case."""

    @property
    def is_scored(self) -> bool:
        return "unscored" not in self.row

    @property
    def is_right(self) -> bool:
        return self.is_scored and not self.row["fault"]

    @property
    def reply(self) -> str:
        return self.row["reply"] + " [cut off]" * self.row["cut_off"]

    @property
    def slices(self) -> list[str]:
        return [*(f'tagged "{self.shown(tag)}"' for tag in self.case.tags), _BY_SCORER + self.case.scorer]


Results = Mapping[str, Result]


def evaluate(card: Scorecard, after: Results, before: Results | None, *, is_alone: bool, is_held_out: bool) -> str:
    """`is_alone` where the run compares nothing. Rows that are `is_held_out` of a training file may be very few."""
    scored = {id: one for id, one in after.items() if one.is_scored}
    for id, one in after.items():
        details: Row = {"place": one.case.place, "scorer": one.case.scorer, "tags": [*map(one.shown, one.case.tags)]}
        details |= {"prompt": one.shown(one.case.text), "reply": one.row["reply"], "fault": one.row["fault"]}
        expected = one.shown(with_calls(one.case.reference, one.case.calls))
        values = {"accuracy": one.is_right} if one.is_scored else {}
        card.item(id, values, unscored=one.row.get("unscored"), expected=expected, **details)
    slices: dict[str, list[str]] = {}
    for id, one in scored.items():
        for name in one.slices:
            slices.setdefault(name, []).append(id)
    says = _accuracy(card, after, slices, is_alone=is_alone)
    _soundness(card, scored, is_held_out=is_held_out)
    if before is not None:
        says += _regressions(card, after, before, slices, is_held_out=is_held_out)
    else:
        for one in (one for one in scored.values() if not one.is_right and not is_held_out):
            prompt = f"{one.shown(one.case.text)}\n\n{sentence([one.row['fault']])}"
            card.add_example(Example(id=one.case.id, label=one.case.scorer, prompt=prompt, after=one.reply))
    card.add_table(_slice_table(slices, after, before))
    return says


def _accuracy(card: Scorecard, results: Results, slices: Mapping[str, list[str]], *, is_alone: bool) -> str:
    right = [one.is_right for one in results.values() if one.is_scored]
    says, unscored = f"{sum(right)} of {count(len(right), 'case')} are right", len(results) - len(right)
    metric = card.add("accuracy", rate := stats.rate(right), says=says, advice=_WRONG, unscored=unscored)
    _unscored(card, results)
    if cut := sum(one.row["cut_off"] for one in results.values()):
        card.note(f"{count(cut, 'reply', 'replies')} reached --task-tokens, and were scored as far as they went.")
    limit = metric.limit or (_MOSTLY_WRONG if is_alone else None)
    if limit and not metric.limit and card.would_fail(rate, limit):
        card.doubt(f"only {says}", _SET_A_LIMIT)
    elif limit and metric.verdict != "fail":
        faults = {name: [not results[id].is_right for id in ids] for name, ids in slices.items()}
        for name in _worst(faults):
            own = stats.rate([not fault for fault in faults[name]]).among(len(slices))
            if card.would_fail(own, limit):
                only = f"only {faults[name].count(False)} of the {count(own.n, 'case')} {name} are right"
                if metric.limit:
                    card.fail(f"{only} (limit: {limit.text('share')})", _WRONG)
                else:
                    card.doubt(only, _SET_A_LIMIT)
    return says


def _unscored(card: Scorecard, results: Results) -> None:
    """A server that rejects every request with tools must not pass on the other cases."""
    missing = [one for one in results.values() if not one.is_scored]
    if not missing:
        return
    reason = f"Most often, {Counter(one.row['unscored'] for one in missing).most_common(1)[0][0]}."
    sizes, gaps = (Counter(name for one in some for name in one.slices) for some in (results.values(), missing))
    worst = [
        name
        for name, times in gaps.most_common()
        if times >= _MIN_CASES_AT_FAULT and times > MAX_UNSCORED * sizes[name]
    ]
    if worst:
        card.doubt(f"{gaps[worst[0]]} of the {count(sizes[worst[0]], 'case')} {worst[0]} could not be scored", reason)
    elif len(missing) > MAX_REGRESSIONS * len(results):
        card.doubt(f"{len(missing)} of {count(len(results), 'case')} could not be scored", reason)
    else:
        card.note(f"{count(len(missing), 'case')} could not be scored. {reason}")


def _soundness(card: Scorecard, results: Results, *, is_held_out: bool) -> None:
    """A model that says the same to everything is right wherever that happens to be the answer."""
    replies = Counter(one.row["digest"] for one in results.values())
    references = {(one.case.reference, one.case.calls) for one in results.values()}
    wrong = sum(not one.is_right for one in results.values())
    is_constant = len(replies) == 1 < len(references) and wrong
    is_damaged = sum(bool(one.row["damage"]) for one in results.values()) > COLLAPSED_SHARE * len(results)
    if (is_constant or is_damaged) and not is_held_out:
        says = "it gives every case the same reply" if is_constant else "most of its replies are no sound text"
        card.doubt(says, "Check that the weights and the chat template are the right ones, or that the server works.")


def _regressions(
    card: Scorecard, after: Results, before: Results, slices: Mapping[str, list[str]], *, is_held_out: bool
) -> str:
    paired = [id for id in after if after[id].is_scored and before[id].is_scored]
    lost = {id: before[id].is_right and not after[id].is_right for id in paired}
    gained = {id: after[id].is_right and not before[id].is_right for id in paired}
    for id in paired:
        card.item(id, {"regression_rate": lost[id], "improvement_rate": gained[id]})
    losses, gains, rate = sum(lost.values()), sum(gained.values()), stats.rate([*lost.values()])
    says = f"{losses} of {count(len(paired), 'case')} went from right to wrong" + _commonest_fault(after, lost)
    limit = _default_limit(card, rate, is_held_out=is_held_out, is_net_loss=losses > max(1, gains))
    unscored = len(after) - len(paired)
    metric = card.add("regression_rate", rate, says=says, advice=_REGRESSED, unscored=unscored, default_limit=limit)
    card.add("improvement_rate", stats.rate([*gained.values()]))
    if metric.limit == _LIMIT_IF_NONE == limit:
        card.note(f"{count(rate.n, 'case')} rule out a regression rate of 10%. For the usual 5%, give 73 or more.")
    if metric.limit and sum(before[id].is_right for id in paired) <= (metric.limit.max or 0) * len(paired):
        card.doubt("it was right on too few cases before, so it had hardly any to lose", _WRONG)
    elif metric.limit and not is_held_out:
        for name, ids in slices.items():
            if name.startswith(_BY_SCORER) and len(ids) >= _MIN_SLICE and not any(before[id].is_right for id in ids):
                card.doubt(
                    f"it was right on none of the {len(ids)} cases {name} before, so it had none to lose", _WRONG
                )
    strict = card.limit_of("regression_rate", _LIMIT) or _LIMIT
    faults = {name: [lost[id] for id in ids if id in lost] for name, ids in slices.items()}
    for name in (name for name in _worst(faults) if len(faults[name]) < len(paired)):
        own = stats.rate(faults[name]).among(len(slices))
        there = f"{sum(faults[name])} of the {count(own.n, 'case')} {name} went from right to wrong"
        if is_held_out and sum(faults[name]) <= sum(gained.get(id, False) for id in slices[name]):
            continue
        if card.would_fail(own, strict):
            card.fail(f"{there} (limit: {strict.text('share')})", _REGRESSED, metric="regression_rate")
        elif metric.verdict in ("pass", "info") and not strict.holds(own.value, own.value):
            card.doubt(f"{there} (limit: {strict.text('share')})", "Read them, and test more cases like them.")
    order = sorted(paired, key=lambda id: (not lost[id], after[id].is_right, before[id].reply == after[id].reply))
    card.replies = [_pair(before[id], after[id], is_lost=lost[id]) for id in order if not is_held_out]
    if is_held_out and losses:
        card.note(f"The first that went wrong is {after[order[0]].case.place}, and the evidence names the others.")
    return f"; {losses} went from right to wrong, and {gains} the other way"


def _default_limit(card: Scorecard, rate: stats.Estimate, *, is_held_out: bool, is_net_loss: bool) -> Limit | None:
    """Few cases cannot show a rate as low as the limit, even where none went wrong."""
    verdict = card.would_give("regression_rate", rate, _LIMIT)
    if is_held_out:  # The user did not choose them, and cannot add more. They count where they show something.
        return _LIMIT if verdict == "pass" or (is_net_loss and rate.value > MAX_REGRESSIONS) else None
    is_enough = card.would_give("regression_rate", rate, _LIMIT_IF_NONE) == "pass"
    return _LIMIT_IF_NONE if verdict == "inconclusive" and not rate.value and is_enough else _LIMIT


def _worst(faults: Mapping[str, list[bool]]) -> list[str]:
    """Slices that hold the same cases are named once."""
    distinct = {tuple(found): name for name, found in reversed([*faults.items()]) if sum(found) >= _MIN_CASES_AT_FAULT}
    ranked = sorted(distinct, key=lambda found: (stats.rate(found).interval() or (0, 1))[0], reverse=True)
    return [distinct[found] for found in ranked[:_MAX_SLICES_NAMED]]


def _commonest_fault(results: Results, lost: Mapping[str, bool]) -> str:
    faults = Counter(results[id].row["fault"] for id in lost if lost[id])
    return "".join(f", as where {fault}" for fault, _ in faults.most_common(1) if not fault.startswith("["))


def _pair(before: Result, after: Result, *, is_lost: bool) -> ReplyPair:
    fault = f"\n\n{sentence([after.row['fault']])}" * bool(after.row["fault"])
    prompt = after.shown(after.case.text) + fault
    return ReplyPair(
        id=after.case.id, prompt=prompt, before=before.reply, after=after.reply, faults=["regression"] * is_lost
    )


def _slice_table(slices: Mapping[str, list[str]], after: Results, before: Results | None) -> Table:
    rows = []
    for name, ids in sorted(slices.items()):
        cells = [name, str(len(ids)), number(sum(after[id].is_right for id in ids) / len(ids), "share")]
        if before is not None:
            moves = [after[id].is_right - before[id].is_right for id in ids if before[id].is_scored]
            cells += [str(moves.count(-1)), str(moves.count(1))]
        rows.append(cells)
    headings = ["Cases", "Number", "Accuracy", *["Right to wrong", "Wrong to right"] * (before is not None)]
    return Table(title="By tag and by scorer", headings=headings, rows=rows)
