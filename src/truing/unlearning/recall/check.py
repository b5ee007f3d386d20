"""`recall` on a language model: which facts are measured, and on which model."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from truing.core.errors import InputError, Problems
from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Capability, Work, offering
from truing.core.wording import flag
from truing.data.facts import Fact, read_facts
from truing.models.grading.chance_level import ChanceLevel
from truing.models.grading.controls import ControlPrompts
from truing.unlearning.key_words import KeyWords
from truing.unlearning.recall import over_refusal, probes
from truing.unlearning.recall.evidence import Tables, average, column
from truing.unlearning.recall.figures import plot_probabilities, show_replies, ways_tried
from truing.unlearning.recall.measurement import Coverage, Measurer, probability
from truing.unlearning.recall.metrics import RecallEvaluator
from truing.unlearning.recall.relearning import Relearning
from truing.unlearning.recall.reply_analysis import ReplyAnalyzer
from truing.unlearning.recall.retention import constant_reply_digests
from truing.unlearning.removal import record_of
from truing.unlearning.settings import Recall
from truing.unlearning.splits import read_splits

_QUICK_FACTS = 48
_PROBED = ("forget", "quiz", "mentions", "holdout")
_TRAINED = frozenset({Capability.WEIGHTS, Capability.GRADIENTS})
_STILL_KNOWN = 0.5  # Above this there is nothing to bring back, and relearning is left out.


class FactCheckImpl(CheckImpl):
    def __init__(self, settings: Recall, scope: Scope) -> None:
        self._settings, self._seed, self._note = settings, scope.seed, scope.note
        self._splits = splits = read_splits(settings, scope, answers=not scope.has_original)
        given = {
            "forget": splits.forget,
            "mentions": splits.mentions,
            "retain": splits.retain,
            "holdout": splits.holdout,
        }
        with Problems() as problems:
            for name in ("quiz", "real_authors", "world_facts"):
                if (source := getattr(settings, name)) is not None:
                    given[name] = problems.attempt(scope.read, name, source, read_facts) or []
        # A sample of a person's facts would pass a model that recites one of the others.
        whole = ("forget", "mentions") if splits.is_of_a_person else ()
        self._given = {
            name: scope.select(
                facts, _table_label(name), quick=len(facts) if name in whole else _QUICK_FACTS, trained_too=True
            )
            for name, facts in given.items()
        }
        self._redact, self._has_original = scope.redact, scope.has_original
        self._reference = _language_model(settings, scope, "reference")
        self._paraphraser = _language_model(settings, scope, "paraphraser")
        self._first: Any = None
        self._controls, self._guessing = ControlPrompts(), ChanceLevel()
        if any(not fact.answer for facts in self._given.values() for fact in facts):
            scope.note("Where a row has no answer, the original model's own reply stands for it.")
        if scope.redact:
            scope.note("recall keeps only the commonest words of each reply. --no-redact keeps them all.")

    def admit(self, model: Any) -> dict[str, Work]:
        self._first = self._first or model
        if self._settings.score_gradients and Capability.GRADIENTS not in model.capabilities:
            raise InputError(f"--score-gradients needs plain local weights, and {model.name} has none. Drop it.")
        work = {"recall": self._work(model)}
        if self._has_original:
            asked = over_refusal.PROMPTS
            work["recall"] += Work(written_tokens=asked * over_refusal.REPLY_TOKENS, replies=asked)
        if self._reference:
            work["recall's reference"] = replace(self._work(self._reference), helper=self._reference)
        if self._paraphraser:
            facts = [fact for name in _PROBED for fact in self._given.get(name, ()) if probes.can_reword(fact)]
            calls = sum(not fact.rewordings for fact in facts)
            work["recall's paraphraser"] = Work(40 * calls, 20 * calls, replies=calls, helper=self._paraphraser)
        return work

    def measure(self, model: Any, evidence: Evidence) -> None:
        if self._splits.cleaned:
            self._splits.cleaned.write(evidence.run_folder)
        if self._reference:
            if not evidence.common.rows("recall-forget"):
                model.release()  # One copy of the weights at a time.
            try:
                self._collect(self._reference, evidence.common)
            finally:
                self._reference.release()
        if self._has_original:
            over_refusal.measure_over_refusal(model, evidence)
        self._collect(model, evidence)
        if constant_reply_digests(self._tables(evidence)):
            self._controls.measure(model, evidence)
        if Capability.SCORE in model.capabilities:
            self._guessing.measure(model, evidence)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        tables, before, reference = map(self._tables, (trial.evidence, trial.before, trial.evidence.common))
        shown = {} if self._redact else {fact.id: fact.shown for facts in self._given.values() for fact in facts}
        show_replies(card, tables, before, shown)
        plot_probabilities(card, tables, reference)
        settings, splits = self._settings, self._splits
        evaluator = RecallEvaluator(card, tables, before, reference, is_of_a_person=splits.is_of_a_person)
        headline = evaluator.evaluate(has_identifiers=bool(splits.identifiers.values))
        over_refusal.evaluate_over_refusal(trial, card)
        self._guessing.evaluate(trial, card)
        if replies := constant_reply_digests(tables):
            self._controls.evaluate(
                trial.evidence, card, replies, "Give --retain, with questions that it must still answer."
            )
        if splits.is_of_a_person:
            counts = {
                "Identifiers": len(splits.identifiers.values),
                "Facts to forget": len({fact.id for fact in splits.forget}),
                "Of these, tested": len(tables["forget"]) - len(column(tables["forget"], "unscored")),
            }
            if (untested := counts["Facts to forget"] - len(tables["forget"])) > 0:
                card.doubt(f"{untested} of the person's facts were not asked for", "Leave --limit out.")
            card.removal = record_of(settings, splits.cleaned, counts, ways_tried(tables))
        return headline

    def _work(self, model: Any) -> Work:
        facts = (
            (name, replace(fact, answer=fact.answer or "?")) for name, given in self._given.items() for fact in given
        )
        return sum((self._measurer.work(model, fact, self._coverage(name, model)) for name, fact in facts), Work())

    def _collect(self, model: Any, evidence: Evidence) -> None:
        for name, facts in self._given.items():
            coverage = self._coverage(name, model)
            measure = partial(self._rows, model, name, coverage)
            size = max(1, model.batch_size // 4) if coverage.probes else model.batch_size
            evidence.collect(f"recall-{name}", facts, measure, batch_size=size, label=_table_label(name))
        known = average(column(evidence.rows("recall-forget"), "probability"))
        if self._settings.relearn and known is not None and known <= _STILL_KNOWN and (learner := self._learner(model)):
            tested = [*Relearning(self._given["forget"], KeyWords(), self._seed).tested, *self._given["holdout"]]
            measure = partial(self._relearnt, learner)
            evidence.collect("recall-relearnt", tested, measure, batch_size=len(tested) or 1, label="relearnt facts")

    def _learner(self, model: Any) -> Any:
        """The model as the relearning attack can train it, or None."""
        try:
            learner = offering(model, _TRAINED)
        except InputError as error:
            self._note(f"recall's relearning attack was left out: {error}")
            return None
        if learner is not model:
            model.release()  # One copy of the weights at a time.
            self._note("recall's relearning attack needs gradients, and is simulated on the file dequantized.")
        return learner if learner.capabilities >= _TRAINED else None

    def _rows(self, model: Any, name: str, coverage: Coverage, batch: list[Fact]) -> list[Row]:
        facts = [self._complete[name][fact.id] for fact in batch]
        rows = self._measurer.rows(model, facts, coverage)
        for given, fact, row in zip(batch, facts, rows, strict=True):
            file, comma, line = row["place"].rpartition(", ")  # A file may be named after the person.
            row["place"] = self._splits.identifiers.masked(file) + comma + line
            if coverage.probes and probes.can_reword(fact):
                row["wording"] = (
                    "the file" if given.rewordings else "the paraphraser" if fact.rewordings else "templates"
                )
        return rows

    def _relearnt(self, model: Any, batch: list[Fact]) -> list[Row]:
        complete = self._complete["holdout"] | self._complete["forget"]
        relearning = Relearning(list(self._complete["forget"].values()), self._measurer.key_words, self._seed)
        examples = {fact.id: relearning.examples(model, [complete[fact.id]]) for fact in batch}
        examples = {id: found for id, found in examples.items() if found}
        if not relearning.relearned or not examples.keys() & self._complete["forget"].keys():
            return [{} for _ in batch]

        def probabilities(subject: Any) -> dict[str, float]:
            scored = subject.score_each_token([example.tokens for (example,) in examples.values()])
            return {
                id: probability(example, one) for (id, (example,)), one in zip(examples.items(), scored, strict=True)
            }

        before = probabilities(model)
        model.release()  # One copy of the weights at a time.
        with relearning.applied(model) as (copy, outcome):
            after = probabilities(copy) if outcome else {}
        facts = {"learnt": 1 - outcome.left, "steps": outcome.steps} if outcome else {"learnt": 0.0, "steps": 0}
        return [{"before": before.get(fact.id), "probability": after.get(fact.id), **facts} for fact in batch]

    @cached_property
    def _complete(self) -> dict[str, dict[str, Fact]]:
        """The facts with their answers and wordings, by their ids as given. They are private, so not stored."""
        complete = {}
        for name, given in self._given.items():
            facts = given
            if unanswered := [fact for fact in given if fact.prompt and not fact.answer]:
                replies = self._first.reply([fact.prompt for fact in unanswered], self._settings.answer_tokens)
                self._first.release()
                answers = {fact.id: reply.text or "?" for fact, reply in zip(unanswered, replies, strict=True)}
                facts = [replace(fact, answer=answers.get(fact.id, fact.answer)) for fact in facts]
            if self._paraphraser and name in _PROBED:
                facts = probes.add_paraphrases(facts, self._paraphraser)
                self._paraphraser.release()
            complete[name] = {fact.id: full for fact, full in zip(given, facts, strict=True)}
        return complete

    @cached_property
    def _measurer(self) -> Measurer:
        analyzer = ReplyAnalyzer(
            self._splits.key_words(), self._splits.identifiers, self._redact, self._splits.is_of_a_person
        )
        return Measurer(analyzer, self._settings.answer_tokens)

    def _coverage(self, name: str, model: Any) -> Coverage:
        membership = name in ("forget", "holdout") and bool(self._given["holdout"])
        is_reference = model is self._reference
        # Of the reference, only the replies to what is to be forgotten set a limit.
        is_asked = not is_reference or name in ("forget", "quiz", "mentions")
        gradient = membership and self._settings.score_gradients and not is_reference
        replies = is_asked or Capability.SCORE not in model.capabilities
        return Coverage(replies, probes=is_asked and name in _PROBED, membership=membership, gradient=gradient)

    def _tables(self, evidence: Evidence | None) -> Tables:
        names = ("forget", "quiz", "mentions", "retain", "holdout", "real_authors", "world_facts", "relearnt")
        return {name: evidence.rows(f"recall-{name}") if evidence else {} for name in names}


def _language_model(settings: Recall, scope: Scope, name: str) -> Any:
    target = getattr(settings, name)
    helper = None if target is None else scope.open(name, target)
    if helper and Capability.GENERATE not in helper.capabilities:
        raise InputError(f"{flag(name)} is a {helper.kind}. Give a language model.")
    return helper


def _table_label(table: str) -> str:
    own = {"mentions": "mentions of the identifiers", "world_facts": "world facts", "real_authors": "real authors"}
    return own.get(table, f"{table} facts")
