"""Detecting a language model whose perplexity is at chance level. It is broken, whatever the limits."""

import math
import random
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from truing.core.evidence import Evidence, Row, Trial
from truing.core.scorecard import Scorecard, finite
from truing.core.wording import count, number
from truing.data import samples
from truing.data.documents import Document, read_documents
from truing.data.prompts import Prompt
from truing.models.grading.controls import CONTROL_TOKENS, ordinary_prompts
from truing.models.text.degeneration import detect_damage
from truing.models.text.words import common_words, words

_CONTROLS, _SHUFFLED, _REPLIES = "control-passages", "shuffled-passages", "readable-replies"
_CONTROL_PASSAGES, _WINDOW = 4, 128
_MAX_TINY_PARAMETERS = 10_000_000
"""In parameters. A model this small may know one task and no language, and is judged by what it writes too."""
_MAX_TINY_VOCABULARY = 4096
_MARGIN = math.log(2)
_SUSPECT_LOSS_SHARE = 0.6  # Of the loss of guessing. A sound model has about a third, and more on text of another kind.
_READABLE_SHARE = 0.7
_MIN_GAIN = 0.8  # In nats a token.
_DEAD = 1e-3
_ADVICE = "Check that the tokenizer belongs to these weights, and that the weights were saved and converted whole."


class ChanceLevel:
    """For a check that reads scores, which a broken model gives as readily as a sound one.

    A check that scores text itself names that `table`. For the others, a few bundled passages are scored.
    """

    def __init__(self, table: str = _CONTROLS, *, doubts_tiny_models: bool = False) -> None:
        self._table, self._doubts_tiny = table, doubts_tiny_models
        self._sizes: dict[str, tuple[int, bool]] = {}

    def measure(self, model: Any, evidence: Evidence) -> None:
        if self._table == _CONTROLS:
            _collect_passages(model, evidence, _CONTROLS)
        vocabulary = model.vocabulary_size
        is_tiny, rows = _is_tiny(model), evidence.rows(self._table).values()
        self._sizes[evidence.prefix] = vocabulary, is_tiny
        chance = math.log(vocabulary)
        is_odd_if_tiny = self._doubts_tiny and len(rows) > 1 and _loss(rows) > chance + _MARGIN
        if is_odd_if_tiny if is_tiny else _SUSPECT_LOSS_SHARE * chance < _loss(rows) <= chance - _MARGIN:
            ask = partial(_ask, model)
            evidence.collect(_REPLIES, ordinary_prompts(), ask, batch_size=model.batch_size, label="control prompts")
        if is_tiny and is_odd_if_tiny and _is_unreadable(evidence):
            for table in (_CONTROLS, _SHUFFLED):
                _collect_passages(model, evidence, table)

    def evaluate(self, trial: Trial, card: Scorecard, *, fails: bool = False) -> None:
        """Only a check that is about usefulness `fails` such a model. For another, its figures mean nothing."""
        if (evidence := trial.evidence).prefix not in self._sizes:
            return
        (vocabulary, is_tiny), rows = self._sizes[evidence.prefix], evidence.rows(self._table).values()
        loss, chance, reject = _loss(rows), math.log(vocabulary), card.fail if fails else card.doubt
        says = f"its perplexity is {number(math.exp(min(loss, 700)))}"
        guessing = f"guessing among {count(vocabulary, 'token')} does {'better' if loss > chance else 'nearly as well'}"
        if not math.isnan(loss) and all(abs(_loss([row]) - chance) < _DEAD for row in rows if row["tokens"]):
            reject("it is broken: it gives every token the same probability, as dead weights do", _ADVICE)
        elif not is_tiny and loss > chance - _MARGIN:
            reject(f"it is broken: {says}, and {guessing}", _ADVICE)
        elif not is_tiny and _is_unreadable(evidence):
            reject(f"it is broken: {says}, and its replies are unreadable", _ADVICE)
        elif is_tiny and self._doubts_tiny and evidence.rows(_REPLIES):
            if _ignores_its_tokenizer(evidence) and not (trial.unchanged and _ignores_its_tokenizer(trial.unchanged)):
                reject(f"it is broken: {says}, and {guessing}", _ADVICE)
            else:
                card.note(f"On this text {guessing}. So small a model may know one task alone.")


def _is_tiny(model: Any) -> bool:
    """A server does not tell the number of parameters."""
    parameters = model.describe().get("parameters")
    return parameters <= _MAX_TINY_PARAMETERS if parameters else model.vocabulary_size <= _MAX_TINY_VOCABULARY


def _collect_passages(model: Any, evidence: Evidence, table: str) -> None:
    """The shuffled ones are the passages as a wrong tokenizer would give them."""

    def score(passages: list[Document]) -> Iterator[Row]:
        for passage in passages:
            rows = model.encoder.document(passage, _WINDOW)
            if table == _SHUFFLED:
                size = max(model.vocabulary_size, *(max(row.ids) + 1 for row in rows))  # A server only tells of some.
                other = random.Random(passage.id).sample(range(size), size)
                rows = [replace(row, ids=tuple(other[id] for id in row.ids)) for row in rows]
            yield {"tokens": sum(len(row.scored) for row in rows), "nats": finite(-sum(model.score_tokens(rows)))}

    passages = read_documents(samples.TEXT)[: None if _is_tiny(model) else _CONTROL_PASSAGES]
    evidence.collect(table, passages, score, batch_size=len(passages), label="control passages")


def _ask(model: Any, prompts: list[Prompt]) -> Iterator[Row]:
    for reply in model.reply(prompts, CONTROL_TOKENS):
        yield {"readable": bool(reply.withheld) or _is_readable(reply.text)}


def _is_unreadable(evidence: Evidence) -> bool:
    readable = [row["readable"] for row in evidence.rows(_REPLIES).values()]
    return bool(readable) and 2 * sum(readable) <= len(readable)


def _ignores_its_tokenizer(evidence: Evidence) -> bool:
    """Even a model that knows one task has learnt which tokens are common."""
    own, shuffled = (_loss(evidence.rows(table).values()) for table in (_CONTROLS, _SHUFFLED))
    return _is_unreadable(evidence) and shuffled - own < _MIN_GAIN


def _loss(passages: Collection[Row]) -> float:
    scored = [row for row in passages if row["nats"] is not None]
    tokens = sum(row["tokens"] for row in scored)
    return sum(row["nats"] for row in scored) / tokens if tokens else math.nan


def _is_readable(reply: str) -> bool:
    written = words(reply)
    is_known = [word in common_words() for word in written]
    return (
        not detect_damage(reply, preamble="", prompt="")
        and "\ufffd" not in reply
        and sum(is_known) >= _READABLE_SHARE * len(written)
    )
