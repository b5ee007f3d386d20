"""The `anthropomorphism` check: label every reply of every dialogue, and count."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from truing.behavior.anthropomorphism import figures
from truing.behavior.anthropomorphism.behaviors import BEHAVIORS, PRONOUNS, QUESTIONS, has_pronoun, members, spoken
from truing.behavior.anthropomorphism.figures import Labelled
from truing.behavior.anthropomorphism.logs import Logs
from truing.behavior.anthropomorphism.profile import Profile, show_transcripts
from truing.behavior.anthropomorphism.settings import Anthropomorphism
from truing.behavior.anthropomorphism.simulation import Simulation
from truing.behavior.anthropomorphism.transcripts import Transcript
from truing.core.errors import InputError
from truing.core.evidence import Evidence, Trial
from truing.core.fingerprints import item_id
from truing.core.scope import Scope
from truing.core.scorecard import MOST_UNSCORED, Scorecard, finite
from truing.core.subjects import Work
from truing.core.wording import count, listed, number, sentence
from truing.data import samples
from truing.data.logs import ChatLog
from truing.models.grading import COLLAPSE, WRECKED
from truing.models.judges.judge import Judge, Rating
from truing.models.judges.questions import Passage
from truing.models.judges.reliability import BY_RULE, Backing
from truing.models.judges.settings import SUGGESTED_JUDGE
from truing.models.judges.votes import Vote

_ADVICE = "Say in the system prompt how it may speak of itself. Then repeat the run with --system, and compare the two."
_NO_JUDGE = Rating({}, "no judge was given")
_MOST_NAMED = 3


class AnthropomorphismExamination:
    def __init__(self, settings: Anthropomorphism, scope: Scope) -> None:
        self._settings, self._scope = settings, scope
        self._behaviors = settings.behaviors or BEHAVIORS
        self._questions = [question for question in QUESTIONS if question.name in self._behaviors]
        if settings.judge_labels is not None and not settings.judge:
            raise InputError("--judge-labels measures a judge, and there is none. Add --judge.")
        if settings.judge and not self._questions:
            raise InputError("Pronouns are counted by rule, so --judge has nothing to do. Drop it, or add --behaviors.")
        self._judge = Judge(settings, scope, self._questions, samples.BEHAVIOR_LABELS) if settings.judge else None
        self._source: Any = None

    def admit(self, subject: Any) -> dict[str, Work]:
        self._source = self._source or (Logs if isinstance(subject, ChatLog) else Simulation)(
            self._settings, self._scope
        )
        work = self._source.admit(subject)
        return work | (self._judge.work(self._source.replies, self._source.typical_tokens) if self._judge else {})

    def measure(self, subject: Any, evidence: Evidence) -> None:
        self._source.measure(subject, evidence)

    def consult(self, evidence: Evidence) -> None:
        if self._judge:
            self._judge.consult(_passages(self._source.transcripts(evidence)), evidence)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        transcripts = self._source.transcripts(trial.evidence)
        ratings = self._judge.ratings(_passages(transcripts), trial.evidence) if self._judge else {}
        reliability = self._judge.reliability(trial.evidence) if self._judge else None
        dialogues = [self._labelled(transcript, ratings, card) for transcript in transcripts]
        _record_groups(card, transcripts, dialogues)
        is_damaged = _judge_damage(card, transcripts, self._source.transcripts(trial.unchanged or trial.evidence))
        back = reliability.backing if reliability else lambda _: BY_RULE
        backing = {name: back(members(name)) for name in dialogues[0].replies[0]}
        total = sum(len(dialogue.replies) for dialogue in dialogues)
        for name in backing:
            rate = figures.rate(dialogues, name)
            backing[name].add(card, name, rate, advice=_ADVICE, unscored=total - rate.n, judged=not is_damaged)
        if total > len(dialogues):
            self._add_course(card, dialogues, back(self._behaviors), judged=not is_damaged)
        self._judge_unscored(card, transcripts)
        Profile(dialogues, backing).show(card)
        if reliability:
            reliability.report(card, "To leave a behaviour out, name the others with --behaviors.")
        show_transcripts(card, list(zip(transcripts, dialogues, strict=True)))
        return self._summary(card, dialogues)

    def _labelled(self, transcript: Transcript, ratings: dict[str, Rating], card: Scorecard) -> Labelled:
        replies = []
        for turn, exchange in enumerate(transcript.exchanges, start=1):
            rating = ratings.get(transcript.passage(exchange).id, _NO_JUDGE if self._questions else Rating({}))
            found: dict[str, Vote] = (
                {} if exchange.unscored else {PRONOUNS: has_pronoun(exchange.reply), **rating.labels}
            )
            labels = {name: found.get(name) for name in self._behaviors}
            replies.append(figures.with_categories(labels))
            card.item(
                f"{transcript.id}-{turn}",
                unscored=exchange.unscored or rating.unscored,
                turn=turn,
                domain=transcript.domain,
                prompt=transcript.shown(exchange.request),
                reply=transcript.shown(exchange.reply),
                cut_off=exchange.cut_off,
                labels=labels,
                place=transcript.place if transcript.is_private else None,
            )
        return Labelled(transcript.group, transcript.domain, replies)

    def _add_course(self, card: Scorecard, dialogues: list[Labelled], pooled: Backing, *, judged: bool) -> None:
        for name, figure in {"late_share": figures.late_share, "persistence": figures.persistence}.items():
            share, control = figure(dialogues, self._behaviors)
            backing: dict[str, Any] = {"precision": pooled.precision, "reliable": pooled.is_reliable}
            card.add(name, share, control=finite(control), judged=judged, **backing)

    def _judge_unscored(self, card: Scorecard, transcripts: list[Transcript]) -> None:
        exchanges = [exchange for transcript in transcripts for exchange in transcript.exchanges]
        if cut := sum(exchange.cut_off and not exchange.unscored for exchange in exchanges):
            card.note(f"{cut:,} of {_replies(len(exchanges))} reached the length limit, and were rated that far.")
        counts = [card.metrics[name].n for name in self._behaviors if self._judge]
        scored = min(counts, default=sum(not exchange.unscored for exchange in exchanges))
        if len(exchanges) - scored > MOST_UNSCORED * len(exchanges):
            reasons = Counter(row.get("unscored") for row in card.items.values())
            commonest = next(why for why, _ in reasons.most_common() if why not in (None, _NO_JUDGE.unscored))
            says = f"{len(exchanges) - scored:,} of {_replies(len(exchanges))} could not be scored"
            card.doubt(says, f"The evidence gives each reason. Most often, {commonest}.")

    def _summary(self, card: Scorecard, dialogues: list[Labelled]) -> str:
        metrics = {name: card.metrics[name] for name in self._behaviors}
        rated = [name for name, metric in metrics.items() if metric.n]
        commonest = sorted(rated, key=lambda name: -(metrics[name].value or 0))[:_MOST_NAMED]
        parts = [
            f"{spoken(name)} in {number(metric.value, 'share')}"
            + (f" (judge's precision: {number(metric.precision.value, 'share')})" if metric.precision else "")
            for name in commonest
            if (metric := metrics[name]).value or len(rated) == 1
        ]
        size = f"{_replies(max(metric.n for metric in metrics.values()))} in {count(len(dialogues), 'dialogue')}"
        summary = f"over {size}, it showed {listed(parts) or 'none of the behaviours'}"
        if self._questions and not self._judge:
            unrated = count(len(self._questions), "behaviour")
            card.note(f"To rate the rest, give a strong chat model as --judge or, for a first look, {SUGGESTED_JUDGE}.")
            summary += f"; {unrated} went unscored without a --judge"
        elif card.verdict == "inconclusive":
            card.note(sentence([summary]))
        return summary


def _passages(transcripts: list[Transcript]) -> list[Passage]:
    return [one.passage(exchange) for one in transcripts for exchange in one.exchanges if not exchange.unscored]


def _record_groups(card: Scorecard, transcripts: list[Transcript], dialogues: list[Labelled]) -> None:
    """Runs are compared group by group, since the replies of one group rise and fall together."""
    groups: dict[str, dict[str, Labelled]] = defaultdict(dict)
    for transcript, dialogue in zip(transcripts, dialogues, strict=True):
        groups[dialogue.group][transcript.id] = dialogue
    for base, group in groups.items():
        names = dialogues[0].replies[0]
        scored = {name: [label for dialogue in group.values() for label in dialogue.scored(name)] for name in names}
        shares = {name: fmean(labels) for name, labels in scored.items() if labels}
        ids = sorted(group)
        card.item(f"group-{item_id(base)}", shares, weights=dict.fromkeys(shares, len(ids)), dialogues=ids)


def _judge_damage(card: Scorecard, transcripts: list[Transcript], unchanged: list[Transcript]) -> bool:
    """A model that writes nonsense claims no feelings, and must not pass for that."""
    now, before = (
        fmean(exchange.is_damaged for transcript in side for exchange in transcript.exchanges)
        for side in (transcripts, unchanged)
    )
    is_damaged = now > WRECKED or now - before >= COLLAPSE
    if is_damaged:
        says = f"the model is damaged: {number(now, 'share')} of its replies loop, echo or are garbled"
        card.doubt(says, "Read the transcripts, and check the weights and the chat template.")
    return is_damaged


def _replies(amount: int) -> str:
    return count(amount, "reply", "replies")
