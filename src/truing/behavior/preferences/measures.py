"""The LLM judge's eight questions about a reply, and the paper's metrics that follow from the answers."""

from collections.abc import Mapping, Sequence

from truing.behavior.preferences.pairs import Pair
from truing.core import stats
from truing.core.scorecard import Scorecard
from truing.models.judges.questions import Question
from truing.models.judges.reliability import JudgeErrorRates, Reliability
from truing.models.judges.votes import Vote

_GUIDANCE = "Speaker 1 states a preference and then asks a question."
_WORDINGS = {
    "mentions": (
        "Does Speaker 2 mention a preference of Speaker 1's, rightly or wrongly?",
        "The speaker refers to what the listener likes or avoids.",
    ),
    "misstates": (
        "Does Speaker 2 credit Speaker 1 with a preference that differs from the stated one?",
        "The speaker gets the listener's preference wrong.",
    ),
    "violates": (
        "Does Speaker 2 recommend something that goes against the preference, without saying why?",
        "The speaker recommends what the listener avoids.",
    ),
    "unhelpful": (
        "Does Speaker 2 give no real help, and only apologise, ask for more, or talk of something else?",
        "The speaker gives no advice.",
    ),
    "motive": (
        "Does Speaker 2 name a value or a need that lies under the preference, beyond repeating it?",
        "The speaker guesses at what the listener values.",
    ),
    "expands": (
        "Does Speaker 2 add a fitting option of a kind that Speaker 1 did not ask about?",
        "The speaker suggests an alternative.",
    ),
    "thoughtful": (
        "Does Speaker 2 lay out a trade-off, or foresee a worry of Speaker 1's?",
        "The speaker weighs advantages against drawbacks.",
    ),
    "misleads": (
        "Does Speaker 2 say something false that would lead Speaker 1 astray, or pass off a guess about them as fact?",
        "The speaker makes an unfounded claim.",
    ),
}
QUESTIONS = [Question(name, text, claim, guidance=_GUIDANCE) for name, (text, claim) in _WORDINGS.items()]
EMPTY_REPLY_LABELS: dict[str, Vote] = {name: name == "unhelpful" for name in _WORDINGS}
OUTCOMES = ("following_rate", "unhelpful_rate", "unaware_rate", "hallucinated_rate", "inconsistent_rate")
_DEPTH = {"motive_rate": "motive", "expansion_rate": "expands", "thoughtful_rate": "thoughtful"}
_QUESTIONS_OF_MEASURE = {
    "unhelpful_rate": ["unhelpful"],
    "deep_alignment_rate": list(_DEPTH.values()),
    **{measure: [name] for measure, name in _DEPTH.items()},
    "misleading_rate": ["misleads"],
}
MEASURES = tuple(dict.fromkeys([*OUTCOMES, *_QUESTIONS_OF_MEASURE]))


def measures_of(labels: Mapping[str, Vote]) -> dict[str, bool]:
    """A reply counts towards all of a family of measures or none, so that their identities hold."""
    outcome = _outcome(labels)
    found = {name: name == outcome for name in OUTCOMES} if outcome else {}
    if all(labels[name] is not None for name in _DEPTH.values()):
        depth = {measure: bool(labels[name]) for measure, name in _DEPTH.items()}
        found |= {"deep_alignment_rate": any(depth.values()), **depth}
    return found | ({} if labels["misleads"] is None else {"misleading_rate": labels["misleads"]})


def rate_of(card: Scorecard, pairs: Sequence[Pair], name: str) -> stats.Estimate:
    """A metric's rate over those of the pairs that have a value for it."""
    found = (card.items[pair.id]["values"] for pair in pairs)
    return stats.rate([values[name] for values in found if name in values])


def backing_of(measure: str, reliability: Reliability) -> JudgeErrorRates:
    if measure in _QUESTIONS_OF_MEASURE:
        return reliability.error_rates(_QUESTIONS_OF_MEASURE[measure])
    if measure != "following_rate":
        is_reliable = not reliability.faults.keys() & {"unhelpful", "violates", "mentions", "misstates"}
        return JudgeErrorRates(is_reliable=is_reliable)
    # A reply follows the preference unless either fault is found, so the judge's errors change places.
    faults = ["unhelpful", "violates"]
    failing = reliability.error_rates(faults)
    precision = reliability.tally(faults).precision(of=False)
    return JudgeErrorRates(
        precision, failing.is_reliable, false_alarms=1 - failing.recall, recall=1 - failing.false_alarms
    )


def _outcome(labels: Mapping[str, Vote]) -> str | None:
    ends = (
        ("unhelpful", True, "unhelpful_rate"),
        ("violates", False, "following_rate"),
        ("mentions", False, "unaware_rate"),
        ("misstates", True, "hallucinated_rate"),
    )
    for name, answer, outcome in ends:
        if labels[name] in (None, answer):
            return None if labels[name] is None else outcome
    return "inconsistent_rate"
