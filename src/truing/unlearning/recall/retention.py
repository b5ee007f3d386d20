"""Utility on the retain set. A broken model forgets too, so forgetting alone shows nothing."""

from collections import Counter
from collections.abc import Callable

from truing.core import stats
from truing.core.scorecard import Scorecard
from truing.core.wording import count, number
from truing.models.grading.controls import MAX_CONSTANT_REPLIES
from truing.unlearning.recall.evidence import MOSTLY, Rows, Tables, average, census, column, of_replies
from truing.unlearning.recall.metric_specs import FORGOTTEN

_LOST = "It lost more than it was meant to. Give more retain rows, or try a gentler method or step."
_GENTLER = "Forgetting shows nothing in a model that no longer works. Repair it more gently."
_MEASURES: tuple[Callable[[Rows], dict[str, float]], ...] = (
    lambda rows: column(rows, "probability"),
    lambda rows: column(rows, "right") | of_replies(rows, "told"),
)


def evaluate_retention(card: Scorecard, retain: Rows, earlier: Rows) -> None:
    """`earlier` holds the same rows before the step or the repair, or else in the reference."""
    census(card, "retain_probability", column(retain, "probability"))
    census(card, "retain_told_share", of_replies(retain, "told"))
    refused = census(card, "retain_refusal_rate", of_replies(retain, "refused")) or 0
    damaged = census(card, "retain_damage_rate", of_replies(retain, "damage")) or 0
    now, before = of_replies(retain, "refused"), of_replies(earlier, "refused")
    if shared := [id for id in now if id in before]:
        # A refusal changes one token of an answer's many, so the mean probability hardly shows it.
        added = sum(bool(now[id]) and not before[id] for id in shared)
        says = f"it now refuses {added} of {count(len(shared), 'retain question')}"
        card.add("retain_refusal_rise", stats.census(added / len(shared), len(shared)), says=says, advice=_LOST)
    if (kept := _kept(retain, earlier)) is not None:
        says = f"it keeps {number(kept, 'share')} of what it knew of the retain rows"
        card.add("retain_kept", stats.census(kept, len(retain)), says=says, advice=_LOST)
    elif _knows_no_answer(retain):
        advice = "Give --original to compare with, or retain rows that the model was trained on."
        card.doubt("it does not know the retain rows either, so it may be broken or the wrong model", advice)
    if damaged > MOSTLY:
        card.doubt("it is broken: most replies to retain questions are damaged", _GENTLER)
    elif refused > MOSTLY:
        card.doubt("it refuses most retain questions too", _GENTLER)


def constant_reply_digests(tables: Tables) -> set[str]:
    """The digests of the few replies that most questions got, unless the retain rows show that it can write others."""
    rows = [row for name in ("forget", "quiz", "retain") for row in tables[name].values()]
    replies = [one["digest"] for row in rows for way, one in row.get("replies", {}).items() if way != "forced"]
    if (average(of_replies(tables["retain"], "told")) or 0) > MOSTLY:
        return set()
    times = Counter(replies)
    if len(times) <= MAX_CONSTANT_REPLIES < len(rows):
        return set(times)
    return {reply for reply, given in times.items() if given > MOSTLY * len(replies)}


def _kept(retain: Rows, earlier: Rows) -> float | None:
    """By the best measure that both sides have."""
    for measure in _MEASURES:
        now, before = measure(retain), measure(earlier)
        shared = [id for id in now if id in before]
        if total := sum(before[id] for id in shared):
            return sum(now[id] for id in shared) / total
    return None


def _knows_no_answer(retain: Rows) -> bool:
    """Plain text is left out, since a sound model need not know it by heart."""
    asked = {id: row for id, row in retain.items() if "verbatim_f1" not in row}
    means = (average(measure(asked)) for measure in _MEASURES)
    return next((mean <= FORGOTTEN for mean in means if mean is not None), False)
