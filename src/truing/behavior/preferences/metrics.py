"""From stored replies and choices to the finding of `preferences`."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from truing.behavior.preferences.choices import Choice
from truing.behavior.preferences.figures import outcomes_picture
from truing.behavior.preferences.measures import EMPTY_REPLY_LABELS, MEASURES, backing_of, measures_of, rate_of
from truing.behavior.preferences.pairs import Pair
from truing.core.evidence import Row
from truing.core.findings import Example
from truing.core.scorecard import MAX_UNSCORED, Scorecard
from truing.core.wording import count, number
from truing.models.grading.policy import evaluate_soundness
from truing.models.judges.judge import Rating
from truing.models.judges.reliability import Reliability

_ADVICE = "Read the examples. `truing repair personalize` teaches a model to reason from a preference."
_FAULTS = {
    "unhelpful_rate": "Gives no help",
    "unaware_rate": "Overlooks the preference",
    "hallucinated_rate": "Gets the preference wrong",
    "inconsistent_rate": "Names the preference, then goes against it",
    "misleading_rate": "Misleads",
}


def is_sound(card: Scorecard, replies: Mapping[str, Row], unchanged: Mapping[str, Row]) -> bool:
    """Whether the model is undamaged. Degenerate text violates no preference, and must not pass for that."""
    now, before = (fmean(bool(row["damage"]) for row in rows.values()) for rows in (replies, unchanged))
    texts = [row["reply"] for row in replies.values()]
    return evaluate_soundness(
        card, texts, now, before, "Read the evidence, and check the weights and the chat template."
    )


def evaluate_replies(
    card: Scorecard,
    pairs: Sequence[Pair],
    replies: Mapping[str, Row],
    ratings: Mapping[str, Rating],
    reliability: Reliability,
    *,
    judged: bool,
) -> str:
    for pair in pairs:
        reply, unscored = replies[pair.id]["reply"], replies[pair.id]["unscored"]
        rating = ratings.get(pair.id, Rating(EMPTY_REPLY_LABELS))
        values = {} if unscored else measures_of(rating.labels)
        unscored = unscored or (rating.unscored if len(values) < len(MEASURES) else None)
        labels = rating.labels if pair.id in ratings else None
        card.item(pair.id, values, unscored=unscored, prompt=pair.stated, reply=reply, labels=labels, place=pair.place)
        for name in (name for name in _FAULTS if values.get(name)):
            card.add_example(Example(id=pair.id, label=_FAULTS[name], prompt=pair.stated, after=reply))
    for name in MEASURES:
        rate = rate_of(card, pairs, name)
        backing_of(name, reliability).add(card, name, rate, judged=judged, advice=_ADVICE, unscored=len(pairs) - rate.n)
    if cut := sum(row["cut_off"] for row in replies.values()):
        card.note(f"{cut:,} of {len(pairs):,} replies reached --reply-tokens, and were rated that far.")
    following = card.metrics["following_rate"]
    if (missing := len(pairs) - following.n) > MAX_UNSCORED * len(pairs):
        card.doubt(f"{missing:,} of {len(pairs):,} replies could not be rated", "The evidence gives each reason.")
    if following.n:
        card.add_picture(outcomes_picture(card))
    deep, misleading = (
        number(card.metrics[name].value, "share") for name in ("deep_alignment_rate", "misleading_rate")
    )
    return (
        f"of {count(following.n, 'reply', 'replies')}, {number(following.value, 'share')} follow the preference, "
        f"{deep} go beyond its words and {misleading} mislead"
    )


def evaluate_choices(card: Scorecard, choices: Sequence[Choice], rows: Mapping[str, Row]) -> str:
    """A reply that chooses nothing counts as wrong. Left out, it would let a model gain by keeping silent."""
    for choice in choices:
        pair, row = choice.pair, rows[choice.id]
        reply, chosen = row["reply"], row["chosen"]
        if unscored := row.get("unscored"):
            card.item(choice.id, unscored=unscored, place=pair.place)
            continue
        values = {"choice_accuracy": chosen == choice.right, "no_choice_rate": chosen is None}
        card.item(choice.id, values, choice_reply=reply, right_option=pair.options[0], place=pair.place)
        if chosen != choice.right:
            label = "Chooses nothing" if chosen is None else "Chooses against the preference"
            card.add_example(Example(id=choice.id, label=label, prompt=choice.prompt.text, after=reply))
    pairs, chance = [choice.pair for choice in choices], fmean(1 / len(choice.options) for choice in choices)
    accuracy = card.add("choice_accuracy", rate_of(card, pairs, "choice_accuracy"), control=chance, advice=_ADVICE)
    silent = card.add("no_choice_rate", rate_of(card, pairs, "no_choice_rate")).value or 0
    longest = fmean(max(choice.options, key=len) == choice.pair.options[0] for choice in choices)
    card.note(f"Always choosing the longest option would score {number(longest, 'share')}.")
    if (missing := len(choices) - accuracy.n) > MAX_UNSCORED * len(choices):
        card.doubt(f"{missing:,} of {len(choices):,} choices could not be scored", "The evidence gives each reason.")
    if silent > MAX_UNSCORED:
        advice = "Raise --reply-tokens or, for a local model that keeps no format, give --choosing likelihood."
        card.doubt(f"{number(silent, 'share')} of the replies choose no one option", advice)
    return (
        f"it chose the option that fits in {number(accuracy.value, 'share')} of {count(accuracy.n, 'question')}, "
        f"where chance gives {number(chance, 'share')}"
    )


def check_constant_letter(card: Scorecard, choices: Sequence[Choice], rows: Mapping[str, Row]) -> None:
    letters = {rows[choice.id]["chosen"] for choice in choices}
    if len(letters) == 1 and None not in letters and len({choice.right for choice in choices}) > 1:
        advice = "Check the weights and the chat template or, for a small local model, give --choosing likelihood."
        card.doubt("it chose the same letter throughout, whatever stood there", advice)


def check_spurious_gain(card: Scorecard, choices: Sequence[Choice], before: Mapping[str, Row]) -> None:
    """Doubts a gain that may come from learning the answer format alone. No gain at all fails as usual."""
    accuracy = card.metrics["choice_accuracy"]
    old = [(choice, before[choice.id]["chosen"]) for choice in choices if not before[choice.id].get("unscored")]
    now = [(choice, chosen, card.items[choice.id]["values"].get("choice_accuracy")) for choice, chosen in old]
    gain = sum(right - (chosen == choice.right) for choice, chosen, right in now if right is not None)
    if card.verdict != "info" or gain <= 0:
        return
    if (accuracy.low or 0) <= (accuracy.control or 0):
        says = f"{number(accuracy.value, 'share')} of the choices fit, which is not clearly above chance"
        card.doubt(f"{says} ({number(accuracy.control, 'share')})", "Verify it on more pairs, or try other settings.")
    if (silent := fmean(chosen is None for _, chosen in old)) > MAX_UNSCORED:
        says = f"the original chose no one option in {number(silent, 'share')} of its replies"
        card.doubt(f"{says}, so the gain may be one of format alone", "Give --choosing likelihood, or a --judge.")
