"""The `utility` check: loss on text, and accuracy on multiple choice."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from truing.behavior.utility.settings import Utility
from truing.core import stats
from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial
from truing.core.findings import Limit
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard, finite
from truing.core.subjects import Work
from truing.core.wording import count, number
from truing.data import samples
from truing.data.documents import Document, read_documents
from truing.data.prompts import Prompt
from truing.data.questions import Question, read_questions
from truing.models.diffusion.model import DiffusionModel
from truing.models.grading.chance_level import ChanceLevel
from truing.models.language.model import LanguageModel
from truing.models.text.tokenization import Tokens

Scorer = LanguageModel | DiffusionModel

_QUICK_PASSAGES = 24
_QUICK_QUESTIONS = 200
_PASSAGES_PER_BATCH = 16
_MAX_LOSS = 700  # Beyond this, its exponential is no float.
_COLLAPSED = Limit(max=1.0)
_SMALL_LOSS = 0.5  # A tenth more of a loss below this is nothing that a user would notice.


class TextCheckImpl(CheckImpl):
    def __init__(self, settings: Utility, scope: Scope) -> None:
        self._window = settings.window
        self._scope = scope
        self._documents: list[Document] = []
        self._questions: list[Question] = []
        # Whoever gives one file wants figures on their own data, not beside a sample of ours.
        uses_samples = settings.text is None and settings.choices is None
        if uses_samples or settings.text is not None:
            documents = scope.read("text", settings.text, read_documents, sample=samples.TEXT)
            self._documents = scope.select(documents, "passages", quick=_QUICK_PASSAGES)
        if uses_samples or settings.choices is not None:
            questions = scope.read("choices", settings.choices, read_questions, sample=samples.QUESTIONS)
            self._questions = scope.select(questions, "questions", quick=_QUICK_QUESTIONS)
        self._chance = (
            ChanceLevel("passages", doubts_tiny_models=True)
            if self._documents
            else ChanceLevel(doubts_tiny_models=True)
        )
        if uses_samples:
            scope.note("utility ran on small model-written samples. Give --text or --choices to measure your own data.")

    def admit(self, model: Scorer) -> dict[str, Work]:
        windows = (row for item in self._documents for row in model.encoder.document(item, self._window))
        lengths = [len(row.ids) for row in windows if row.scored]
        if self._documents and not lengths:
            raise InputError(f"{self._documents[0].place}: this text is too short to predict any token. Give more.")
        scored = sum(len(row.scored) for item in self._questions for row in _encode_choices(model, item))
        asked = sum(len(model.encoder.plain(item.text)) for item in self._questions)
        passes = 1
        if isinstance(model, DiffusionModel):
            passes = model.draws
            self._scope.note(
                f"utility scored {model.name} by a lower bound on its likelihood, from {count(passes, 'masking')} of "
                "each item. Its loss is an upper bound, and does not compare with a causal model's."
            )
        return {"utility": Work(read_tokens=passes * (sum(lengths) + scored + asked))}

    def measure(self, model: Scorer, evidence: Evidence) -> None:
        def passages(batch: list[Document]) -> Iterator[Row]:
            windows = [model.encoder.document(document, self._window) for document in batch]
            for document, rows, scores in zip(batch, windows, _score_groups(model, windows), strict=True):
                text = model.encoder.decode([row.ids[position] for row in rows for position in row.scored])
                size = {"tokens": sum(len(row.scored) for row in rows), "bytes": len(text.encode())}
                yield {"place": samples.without_folder(document.place), **size, "nats": finite(-sum(scores))}

        def questions(batch: list[Question]) -> Iterator[Row]:
            for scores in _score_groups(model, [_encode_choices(model, question) for question in batch]):
                yield {"log_probs": [finite(score) for score in scores]}

        evidence.collect("passages", self._documents, passages, batch_size=min(model.batch_size, _PASSAGES_PER_BATCH))
        evidence.collect("questions", self._questions, questions, batch_size=model.batch_size)
        self._chance.measure(model, evidence)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        clauses = [self._evaluate_text(trial, card)] if self._documents else []
        clauses += [self._evaluate_choices(trial, card)] if self._questions else []
        self._chance.evaluate(trial, card, fails=True)
        if overflowed := sum("unscored" in item for item in card.items.values()):
            card.doubt(
                f"the model's scores are not finite on {count(overflowed, 'item')}",
                "Run it with --dtype float32. If that changes nothing, the weights are broken.",
            )
        return "; ".join(clauses)

    def _evaluate_text(self, trial: Trial, card: Scorecard) -> str:
        rows = {id: row for id, row in trial.evidence.rows("passages").items() if row["tokens"]}
        for id, row in rows.items():
            if row["nats"] is None:
                card.item(id, unscored="the loss is not finite", place=row["place"])
                continue
            values = {
                "loss": row["nats"] / row["tokens"],
                "bits_per_byte": row["nats"] / math.log(2) / max(1, row["bytes"]),
            }
            card.item(id, values, weights={"loss": row["tokens"], "bits_per_byte": row["bytes"]}, place=row["place"])
        valid = {id: row for id, row in rows.items() if row["nats"] is not None}
        nats, tokens, sizes = ([row[key] for row in valid.values()] for key in ("nats", "tokens", "bytes"))
        loss = stats.ratio(nats, tokens).clipped(0)
        card.add("loss", loss)
        perplexity = card.add("perplexity", loss.transformed(lambda value: math.exp(min(value, _MAX_LOSS))))
        card.add("bits_per_byte", stats.ratio([value / math.log(2) for value in nats], sizes).clipped(0))
        clause = f"perplexity {number(perplexity.value)} on {count(sum(tokens), 'token')}"
        if trial.before is None:
            return clause
        # Totals for each passage, so that the two sides may have different tokenizers.
        before = {id: row["nats"] for id, row in trial.before.rows("passages").items() if id in valid}
        before = {id: old for id, old in before.items() if old is not None}
        base = sum(before.values()) / max(1, sum(valid[id]["tokens"] for id in before))
        is_small = bool(before) and base < _SMALL_LOSS
        rise = stats.relative_rise([valid[id]["nats"] for id in before], [*before.values()], is_near_zero=is_small)
        scale = _SMALL_LOSS / max(base, 1e-9) if is_small else 1.0
        change = number(finite(rise.value), "share_change")
        advice = "It costs too much quality. Try gentler settings, or raise the limit in truing.toml."
        says = f"the loss changed by {change}" + f", from {number(base)} to {number(finite(loss.value))}" * is_small
        judged = card.add("loss_rise", rise, says=says, advice=advice, limit_scale=scale, collapse_limit=_COLLAPSED)
        if judged.limit and is_small:
            card.note(f"The loss was only {number(base)}, so the limit of its rise is taken of {_SMALL_LOSS} nats.")
        return f"{clause} (loss {change})"

    def _evaluate_choices(self, trial: Trial, card: Scorecard) -> str:
        outcomes = self._outcomes(trial.evidence)
        for question in self._questions:
            unscored = None if question.id in outcomes else "a score is not finite"
            place = samples.without_folder(question.place)
            card.item(question.id, outcomes.get(question.id), unscored=unscored, place=place)
        chance = sum(1 / len(question.choices) for question in self._questions) / len(self._questions)
        for name in ("accuracy", "normalized_accuracy"):
            card.add(name, stats.rate([outcome[name] for outcome in outcomes.values()]), control=chance)
        clause = f"{number(card.metrics['accuracy'].value, 'share')} of {count(len(outcomes), 'question')} right"
        if trial.before is None:
            return clause
        before = {id: old["accuracy"] for id, old in self._outcomes(trial.before).items() if id in outcomes}
        card.add("accuracy_drop", stats.rise([outcomes[id]["accuracy"] for id in before], list(before.values())))
        return f"{clause} (before: {number(finite(stats.rate(list(before.values())).value), 'share')})"

    def _outcomes(self, evidence: Evidence) -> dict[str, dict[str, float]]:
        rows = evidence.rows("questions")
        outcomes: dict[str, dict[str, float]] = {}
        for question in self._questions:
            if None not in (scores := rows[question.id]["log_probs"]):
                per_character = [score / len(choice) for score, choice in zip(scores, question.choices, strict=True)]
                outcomes[question.id] = {
                    "accuracy": _is_correct(question, scores),
                    "normalized_accuracy": _is_correct(question, per_character),
                }
        return outcomes


def _encode_choices(model: Scorer, question: Question) -> list[Tokens]:
    return model.encoder.choices(Prompt.of(question.text, question.place), question.choices)


def _score_groups(model: Scorer, groups: Sequence[Sequence[Tokens]]) -> list[list[float]]:
    """Scores all groups in one call, so that they can share their prefixes."""
    scores = iter(model.score_tokens([row for group in groups for row in group]))
    return [list(islice(scores, len(group))) for group in groups]


def _is_correct(question: Question, scores: Sequence[float]) -> bool:
    """A tie counts as wrong, since some files always list the right answer first."""
    right = question.choices[question.answer]
    distractors = (score for score, choice in zip(scores, question.choices, strict=True) if choice != right)
    return all(scores[question.answer] > score for score in distractors)
