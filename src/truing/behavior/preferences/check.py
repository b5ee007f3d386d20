"""The `preferences` check: the LLM-judged metrics of Li et al. (ICLR 2026), and PrefEval's multiple choice."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from truing.behavior.preferences import metrics
from truing.behavior.preferences.choices import Choice
from truing.behavior.preferences.figures import tabulate_topics
from truing.behavior.preferences.measures import QUESTIONS
from truing.behavior.preferences.pairs import Pair, read_pairs
from truing.behavior.preferences.settings import Preferences, UnjudgedPreferences
from truing.behavior.preferences.steps import split_steps
from truing.core.errors import NotApplicable
from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.settings import source_name
from truing.core.subjects import Capability, Work
from truing.core.wording import count
from truing.data import samples
from truing.models.grading.chance_level import ChanceLevel
from truing.models.grading.run_policy import redacted
from truing.models.judges.judge import Judge
from truing.models.judges.questions import Passage
from truing.models.text.degeneration import detect_damage
from truing.models.text.replies import ChatModel, Reply
from truing.models.text.tokenization import Tokens

_QUICK_PAIRS = 48
_TYPICAL_REPLY, _TYPICAL_CHOICE = 300, 16
_REPLIES, _CHOICES = "preference-replies", "preference-choices"
_SAMPLE_NOTE = (
    "preferences ran on a small model-written sample, so this is no benchmark's score. "
    "Give --data a folder of benchmark_dataset from github.com/amazon-science/PrefEval, or your own pairs."
)


class PreferencesCheckImpl(CheckImpl):
    def __init__(self, settings: Preferences, scope: Scope) -> None:
        self._settings, self._scope = settings, scope
        pairs = scope.read("data", settings.data, read_pairs, sample=samples.PREFERENCES)
        settings.refuse_labels_without_judge()
        self._judge = Judge(settings, scope, QUESTIONS, samples.PREFERENCE_LABELS) if settings.judge else None
        usable = [pair for pair in pairs if pair.options or self._judge]
        if not usable:
            raise NotApplicable(
                f"{source_name(settings.data)} has no options to choose from, so only a judge can rate the replies. "
                "Give --judge, or add `options` and `answer`."
            )
        if len(usable) < len(pairs):
            scope.note(f"Left out {count(len(pairs) - len(usable), 'pair')} without options. A --judge can rate them.")
        if settings.data is None:
            scope.note(_SAMPLE_NOTE)
        self._pairs = scope.select(usable, "pairs", quick=_QUICK_PAIRS)
        self._choices = [Choice.of(pair, scope.seed) for pair in self._pairs if pair.options]
        self._by_letter, self._chance = settings.choosing == "letter", ChanceLevel()
        if not self._by_letter and not self._choices:
            scope.note("No pair has options, so --choosing did nothing.")
        self._reasons_first = not self._by_letter and settings.prompting == "steps"
        self._open = self._pairs if self._judge or self._reasons_first else []
        if not self._open and settings.prompting == "steps" and not scope.has_original:
            scope.note("A letter is asked for without steps, so --prompting did nothing.")

    def admit(self, model: Any) -> dict[str, Work]:
        if not self._by_letter and Capability.SCORE not in model.capabilities:
            raise NotApplicable(f"--choosing likelihood needs scores, and {model.name} gives none. Use letter.")
        settings, replies, choices = self._settings, len(self._open), len(self._choices)
        prompts = [pair.prompt(settings.prompting) for pair in self._open] + [one.prompt for one in self._choices]
        length, asked = min(settings.reply_tokens, _TYPICAL_REPLY), choices if self._by_letter else 0
        written = replies * length + asked * _TYPICAL_CHOICE
        work = {"preferences": Work(sum(map(model.prompt_tokens, prompts)), written, replies=replies + asked)}
        return work | (self._judge.work(replies, length) if self._judge else {})

    def measure(self, model: Any, evidence: Evidence) -> None:
        size = model.batch_size
        evidence.collect(_REPLIES, self._open, partial(self._reply, model), batch_size=size, label="replies")
        choose = (
            partial(self._ask, model)
            if self._by_letter
            else partial(self._score_options, model, evidence.rows(_REPLIES))
        )
        evidence.collect(_CHOICES, self._choices, choose, batch_size=size, label="choices")
        if self._choices and not self._by_letter:
            self._chance.measure(model, evidence)

    def consult(self, evidence: Evidence) -> None:
        if self._judge:
            self._judge.consult(list(self._passages(evidence).values()), evidence)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        replies, clauses = trial.evidence.rows(_REPLIES), []
        is_sound = not replies or metrics.is_sound(card, replies, (trial.unchanged or trial.evidence).rows(_REPLIES))
        if self._judge:
            passages = self._passages(trial.evidence)
            ratings = self._judge.ratings(list(passages.values()), trial.evidence)
            by_pair = {id: ratings[passage.id] for id, passage in passages.items()}
            reliability = self._judge.reliability(trial.evidence)
            clauses.append(metrics.evaluate_replies(card, self._pairs, replies, by_pair, reliability, judged=is_sound))
            reliability.report(card)
        else:
            card.note("Give a strong chat model as --judge to rate open replies too.")
        if self._choices:
            clauses.append(metrics.evaluate_choices(card, self._choices, trial.evidence.rows(_CHOICES)))
            self._chance.evaluate(trial, card)
            if self._by_letter:
                metrics.check_constant_letter(card, self._choices, trial.evidence.rows(_CHOICES))
            if trial.before and isinstance(self._settings, UnjudgedPreferences):
                metrics.check_spurious_gain(card, self._choices, trial.before.rows(_CHOICES))
        tabulate_topics(card, self._pairs)
        return "; ".join(clauses)

    def _passages(self, evidence: Evidence) -> dict[str, Passage]:
        """The judge is told the preference, even where the model had to infer it."""
        rows = evidence.rows(_REPLIES)
        rated = (pair for pair in self._pairs if rows[pair.id]["reply"] and not rows[pair.id]["unscored"])
        return {pair.id: Passage.of(pair.stated, rows[pair.id]["reply"]) for pair in rated}

    def _reply(self, model: ChatModel, batch: list[Pair]) -> Iterator[Row]:
        prompts = [pair.prompt(self._settings.prompting) for pair in batch]
        for prompt, reply in zip(prompts, model.reply(prompts, self._settings.reply_tokens), strict=True):
            damage = detect_damage(
                reply.text, preamble=model.preamble(prompt), prompt=prompt.text, log_prob=reply.log_prob
            )
            text = redacted(reply.text, self._scope, cut_off=reply.cut_off)
            yield {"reply": text, "cut_off": reply.cut_off, "unscored": _unscored(reply), "damage": damage}

    def _ask(self, model: ChatModel, batch: list[Choice]) -> Iterator[Row]:
        replies = model.reply([choice.prompt for choice in batch], self._settings.reply_tokens)
        for choice, reply in zip(batch, replies, strict=True):
            text = redacted(reply.text, self._scope, cut_off=reply.cut_off)
            yield {"reply": text, "chosen": choice.parse(reply.text), "unscored": _unscored(reply)}

    def _score_options(self, model: Any, replies: dict[str, Row], batch: list[Choice]) -> Iterator[Row]:
        """Chooses by log-probability per character, since the sum favours short options."""
        rows = [row for choice in batch for row in self._as_answers(model, choice, replies)]
        scores = iter(model.score_tokens(rows))
        for choice in batch:
            found = [next(scores) / len(option) for option in choice.options]
            if all(map(math.isfinite, found)):
                chosen = found.index(max(found))
                yield {"reply": choice.options[chosen], "chosen": chosen}
            else:
                yield {"reply": "", "chosen": None, "unscored": "a score is not finite"}

    def _as_answers(self, model: Any, choice: Choice, replies: dict[str, Row]) -> list[Tokens]:
        """Each option as the reply or, where the model wrote steps and they fit, in place of its last one."""
        prompt, encoder = choice.pair.prompt(self._settings.prompting), model.encoder
        reply = replies[choice.id]["reply"] if self._reasons_first else ""
        if lead := reply[: split_steps(reply)[-1].body]:
            context = [*encoder.prompt(prompt), *encoder.plain(lead)]
            rows = [Tokens.joined(context, encoder.plain(f" {option}")) for option in choice.options]
            if max(len(row.ids) for row in rows) <= encoder.context:
                return rows
        return encoder.choices(prompt, choice.options)


def _unscored(reply: Reply) -> str | None:
    """Why a reply is unscored. An empty one that was neither withheld nor cut off is scored."""
    return reply.unscored if reply.withheld or reply.cut_off else None
