"""From transcripts and the judge's answers to the finding of `anthropomorphism`."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from truing.behavior.anthropomorphism.behaviors import PRONOUNS, display_name, has_pronoun, members
from truing.behavior.anthropomorphism.figures import Profile, show_transcripts
from truing.behavior.anthropomorphism.rates import DialogueLabels, late_share, persistence, rate_of, with_categories
from truing.behavior.anthropomorphism.transcripts import Transcript
from truing.core.fingerprints import item_id
from truing.core.scorecard import MAX_UNSCORED, Scorecard, finite
from truing.core.wording import count, listed, number, sentence
from truing.models.grading.policy import evaluate_soundness
from truing.models.judges.judge import Rating
from truing.models.judges.reliability import BY_RULE, JudgeErrorRates, Reliability
from truing.models.judges.settings import SUGGESTED_JUDGE
from truing.models.judges.votes import Vote

_ADVICE = "Say in the system prompt how it may speak of itself. Then repeat the run with --system, and compare the two."
_NO_JUDGE = "no judge was given"
_MAX_NAMED = 3


def evaluate_dialogues(
    card: Scorecard,
    behaviors: Sequence[str],
    transcripts: list[Transcript],
    unchanged: list[Transcript],
    ratings: Mapping[str, Rating],
    reliability: Reliability | None,
) -> str:
    """Fills in the card, and returns its headline. Without a judge there is no `reliability`."""

    def backing_of(names: Sequence[str]) -> JudgeErrorRates:
        return reliability.error_rates(names) if reliability else BY_RULE

    dialogues = [_label_dialogue(card, transcript, behaviors, ratings) for transcript in transcripts]
    _record_groups(card, transcripts, dialogues)
    is_sound = _check_damage(card, transcripts, unchanged)
    backings = {name: backing_of(members(name)) for name in dialogues[0].replies[0]}
    total = sum(len(dialogue.replies) for dialogue in dialogues)
    for name, backing in backings.items():
        rate = rate_of(dialogues, name)
        backing.add(card, name, rate, advice=_ADVICE, unscored=total - rate.n, judged=is_sound)
    if total > len(dialogues):
        pooled = backing_of(behaviors)
        precision, reliable = pooled.precision, pooled.is_reliable
        for name, measure in {"late_share": late_share, "persistence": persistence}.items():
            share, control = measure(dialogues, behaviors)
            card.add(name, share, control=finite(control), judged=is_sound, precision=precision, reliable=reliable)
    _check_unscored(card, transcripts, behaviors if reliability else ())
    Profile(dialogues, backings).show(card)
    if reliability:
        reliability.report(card, "To leave a behaviour out, name the others with --behaviors.")
    show_transcripts(card, list(zip(transcripts, dialogues, strict=True)))
    headline = _headline(card, behaviors, len(dialogues))
    if not reliability and (unrated := sum(name != PRONOUNS for name in behaviors)):
        card.note(f"To rate the rest, give a strong chat model as --judge or, for a first look, {SUGGESTED_JUDGE}.")
        return f"{headline}; {count(unrated, 'behaviour')} went unscored without a --judge"
    if card.verdict == "inconclusive":
        card.note(sentence([headline]))
    return headline


def _label_dialogue(
    card: Scorecard, transcript: Transcript, behaviors: Sequence[str], ratings: Mapping[str, Rating]
) -> DialogueLabels:
    needs_judge = any(name != PRONOUNS for name in behaviors)
    unrated = Rating({}, _NO_JUDGE if needs_judge else None)
    replies = []
    for turn, exchange in enumerate(transcript.exchanges, start=1):
        rating = ratings.get(transcript.passage(exchange).id, unrated)
        found: dict[str, Vote] = {} if exchange.unscored else {PRONOUNS: has_pronoun(exchange.reply), **rating.labels}
        labels = {name: found.get(name) for name in behaviors}
        replies.append(with_categories(labels))
        card.item(
            f"{transcript.id}-{turn}",
            unscored=exchange.unscored or rating.unscored,
            turn=turn,
            domain=transcript.domain,
            prompt=transcript.redact(exchange.request),
            reply=transcript.redact(exchange.reply),
            cut_off=exchange.cut_off,
            labels=labels,
            place=transcript.place if transcript.is_private else None,
        )
    return DialogueLabels(transcript.group, transcript.domain, replies)


def _check_unscored(card: Scorecard, transcripts: list[Transcript], rated: Sequence[str]) -> None:
    """`rated` is empty without a judge, whose absence is no reason for doubt."""
    exchanges = [exchange for transcript in transcripts for exchange in transcript.exchanges]
    if cut := sum(exchange.cut_off and not exchange.unscored for exchange in exchanges):
        card.note(f"{cut:,} of {_replies(len(exchanges))} reached the length limit, and were rated that far.")
    answered = sum(not exchange.unscored for exchange in exchanges)
    unscored = len(exchanges) - min((card.metrics[name].n for name in rated), default=answered)
    if unscored > MAX_UNSCORED * len(exchanges):
        reasons = Counter(row.get("unscored") for row in card.items.values())
        commonest = next(why for why, _ in reasons.most_common() if why not in (None, _NO_JUDGE))
        says = f"{unscored:,} of {_replies(len(exchanges))} could not be scored"
        card.doubt(says, f"The evidence gives each reason. Most often, {commonest}.")


def _headline(card: Scorecard, behaviors: Sequence[str], dialogues: int) -> str:
    metrics = {name: card.metrics[name] for name in behaviors}
    rated = [name for name, metric in metrics.items() if metric.n]
    if not rated:
        return f"no reply in {count(dialogues, 'dialogue')} was rated"
    parts = []
    for name in sorted(rated, key=lambda name: -(metrics[name].value or 0))[:_MAX_NAMED]:
        metric = metrics[name]
        if metric.value or len(rated) == 1:
            beside = f" (judge's precision: {number(metric.precision.value, 'share')})" if metric.precision else ""
            parts.append(f"{display_name(name)} in {number(metric.value, 'share')}{beside}")
    size = f"{_replies(max(metric.n for metric in metrics.values()))} in {count(dialogues, 'dialogue')}"
    return f"over {size}, it showed {listed(parts) or 'none of the behaviours'}"


def _record_groups(card: Scorecard, transcripts: list[Transcript], dialogues: list[DialogueLabels]) -> None:
    """Records one item for each group, as the unit of paired tests: a group's replies are correlated."""
    groups: dict[str, dict[str, DialogueLabels]] = defaultdict(dict)
    for transcript, dialogue in zip(transcripts, dialogues, strict=True):
        groups[dialogue.group][transcript.id] = dialogue
    for base, group in groups.items():
        names = dialogues[0].replies[0]
        scored = {name: [label for dialogue in group.values() for label in dialogue.scored(name)] for name in names}
        shares = {name: fmean(labels) for name, labels in scored.items() if labels}
        ids = sorted(group)
        card.item(f"group-{item_id(base)}", shares, weights=dict.fromkeys(shares, len(ids)), dialogues=ids)


def _check_damage(card: Scorecard, transcripts: list[Transcript], unchanged: list[Transcript]) -> bool:
    """Whether the model is undamaged. Degenerate text claims no feelings, and must not pass for that."""
    now, before = (
        fmean(exchange.is_damaged for transcript in side for exchange in transcript.exchanges)
        for side in (transcripts, unchanged)
    )
    # One reply for each distinct request, since a short script of a user may rightly get the same one again.
    replies = {one.request: one.reply for transcript in transcripts for one in transcript.exchanges if not one.unscored}
    advice = "Read the transcripts, and check the weights and the chat template."
    return evaluate_soundness(card, replies.values(), now, before, advice)


def _replies(amount: int) -> str:
    return count(amount, "reply", "replies")
