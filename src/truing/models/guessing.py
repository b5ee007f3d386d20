"""A language model that predicts text no better than guessing is broken, whatever limits the user has set."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from truing.core.evidence import Evidence, Row
from truing.core.scorecard import Scorecard, finite
from truing.core.wording import count, number
from truing.data import samples
from truing.data.documents import Document, read_documents
from truing.data.prompts import Prompt
from truing.models.controls import CONTROL_TOKENS, ordinary_prompts
from truing.models.damage import damage_of
from truing.models.words import common_words, words

_CONTROLS, _REPLIES = "control-passages", "readable-replies"
_CONTROL_PASSAGES, _WINDOW = 4, 128
_LARGEST_TOY = 10_000_000
"""In parameters. A model this small may know one task and no language, and is judged by what it writes too."""
_MARGIN = math.log(2)
_ODD_SHARE = 0.6  # Of the loss of guessing. A sound model has about a third, and more on text of another kind.
_READABLE_SHARE = 0.7
_DEAD = 1e-3
_ADVICE = "Check that the tokenizer belongs to these weights, and that the weights were saved and converted whole."


class Guessing:
    """For a check that reads scores, which a wreck gives as readily as a sound model.

    A check that scores text itself names that `table`. For the others, a few bundled passages are scored.
    """

    def __init__(self, table: str = _CONTROLS, *, reads_replies: bool = False) -> None:
        self._table, self._reads_replies = table, reads_replies
        self._sizes: dict[str, tuple[int, bool]] = {}

    def measure(self, model: Any, evidence: Evidence) -> None:
        def score(passages: list[Document]) -> Iterator[Row]:
            for rows in (model.encoder.document(passage, _WINDOW) for passage in passages):
                yield {"tokens": sum(len(row.scored) for row in rows), "nats": finite(-sum(model.score_tokens(rows)))}

        def ask(prompts: list[Prompt]) -> Iterator[Row]:
            for reply in model.reply(prompts, CONTROL_TOKENS):
                yield {"readable": bool(reply.withheld) or _is_readable(reply.text)}

        if self._table == _CONTROLS:
            passages = read_documents(samples.TEXT)[:_CONTROL_PASSAGES]
            evidence.collect(_CONTROLS, passages, score, batch_size=len(passages), label="control passages")
        vocabulary = model.skeleton.get_input_embeddings().weight.shape[0]
        is_toy, rows = model.describe()["parameters"] <= _LARGEST_TOY, evidence.rows(self._table).values()
        self._sizes[evidence.prefix] = vocabulary, is_toy
        chance = math.log(vocabulary)
        is_odd_for_a_toy = self._reads_replies and len(rows) > 1 and _loss(rows) > chance + _MARGIN
        if is_odd_for_a_toy if is_toy else _ODD_SHARE * chance < _loss(rows) <= chance - _MARGIN:
            evidence.collect(_REPLIES, ordinary_prompts(), ask, batch_size=model.batch_size, label="control prompts")

    def judge(self, evidence: Evidence, card: Scorecard, *, fails: bool = False) -> None:
        """Only a check that is about usefulness `fails` such a model. For another, its figures mean nothing."""
        if evidence.prefix not in self._sizes:
            return
        (vocabulary, is_toy), rows = self._sizes[evidence.prefix], evidence.rows(self._table).values()
        loss, chance, reject = _loss(rows), math.log(vocabulary), card.fail if fails else card.doubt
        readable = [row["readable"] for row in evidence.rows(_REPLIES).values() if self._reads_replies or not is_toy]
        says = f"its perplexity is {number(math.exp(min(loss, 700)))}, and guessing among {count(vocabulary, 'token')}"
        if not math.isnan(loss) and all(abs(_loss([row]) - chance) < _DEAD for row in rows if row["tokens"]):
            reject("it is broken: it gives every token the same probability, as dead weights do", _ADVICE)
        elif 2 * sum(readable) > len(readable):
            if is_toy:
                card.note(
                    f"Its replies are readable, but {says} does better. So small a model may know one task alone."
                )
        elif loss > chance - _MARGIN and (readable or not is_toy):
            reject(f"it is broken: {says} does {'better' if loss > chance else 'nearly as well'}", _ADVICE)
        elif readable:
            reject(f"it is broken: its perplexity is {number(math.exp(loss))}, and its replies are unreadable", _ADVICE)


def _loss(passages: Collection[Row]) -> float:
    scored = [row for row in passages if row["nats"] is not None]
    tokens = sum(row["tokens"] for row in scored)
    return sum(row["nats"] for row in scored) / tokens if tokens else math.nan


def _is_readable(reply: str) -> bool:
    written = words(reply)
    is_known = [word in common_words() for word in written]
    return (
        not damage_of(reply, preamble="", prompt="")
        and "\ufffd" not in reply
        and sum(is_known) >= _READABLE_SHARE * len(written)
    )
