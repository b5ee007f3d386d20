"""Teacher forcing: the unchanged model's replies are fed through a changed one, and compared token by token."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from truing.compression.drift.reference import Reference
from truing.compression.settings import CONFIDENT
from truing.core import progress
from truing.core.batches import in_batches
from truing.core.evidence import Row
from truing.core.scorecard import finite
from truing.data.prompts import Prompt
from truing.models.backends.protocols import TokenScores
from truing.models.language.memo import Memo
from truing.models.language.model import LanguageModel
from truing.models.text.tokenization import Tokens

_NEAR_TIE = 0.5  # In nats. The token that lost first place is about as likely as it was.
_UNLIKELY = math.log(0.01)
_MAX_SPANS = 4
_LEAST_PROBABILITY = 1e-4
_OTHER_TOKENS = "the two models tokenize this reply differently"


@dataclass(frozen=True)
class Exchange:
    """A prompt as it was shown, with the unchanged model's reply."""

    id: str
    prompt: Prompt
    reply: str
    has_ended: bool

    def tokens(self, model: LanguageModel, original: LanguageModel | None = None) -> Tokens | None:
        """The prompt as `model` reads it, and the reply in the tokens of the `original`. None if it is too long."""
        writer = (original or model).encoder
        ending = [writer.end_of_turn] if self.has_ended and writer.end_of_turn is not None else []
        row = Tokens.joined(model.encoder.prompt(self.prompt), writer.encode_raw(self.reply) + ending)
        return row if row.scored and len(row.ids) <= model.encoder.context else None


class Fidelity:
    def __init__(self, original: LanguageModel, exchanges: Iterable[Exchange] = ()) -> None:
        self.exchanges: list[Exchange] = []
        self.extend(exchanges)
        self._original, self._reference = original, Reference(original.memo.cache if original.memo else None)
        self._replies: dict[str, list[int]] = {}

    def extend(self, exchanges: Iterable[Exchange]) -> None:
        self.exchanges += [one for one in exchanges if one.reply]

    @contextmanager
    def while_original_writes(self) -> Iterator[None]:
        memo = self._original.memo or Memo()
        memo.on_hidden_states = self._reference.note_generation
        try:
            yield
        finally:
            memo.on_hidden_states = None

    def prepare(self) -> None:
        """Runs the unchanged model."""
        original = self._original
        self._replies = {one.id: original.encoder.encode_raw(one.reply) for one in self.exchanges}
        with progress.task("reading its own replies", len(self.exchanges), logged=False) as advance:
            for batch in in_batches(self.exchanges, original.batch_size):
                sequences = {one.id: row for one in batch if (row := one.tokens(original))}
                self._reference.add(original, sequences)
                advance(len(batch))

    def measure(self, model: LanguageModel, batch: Sequence[Exchange]) -> Iterator[Row]:
        """Each model gets the prompt through its own template, as it would when it is served."""
        if not self._replies:
            model.release()  # One copy of the weights at a time.
            self.prepare()
            self._original.release()
        alike = [one for one in batch if self._reads_alike(model, one)]
        sequences = {one.id: row for one in alike if (row := one.tokens(model, self._original))}
        sequences = {id: row for id, row in sequences.items() if id in self._reference.scores}
        found = dict(zip(sequences, self._reference.compare(model, sequences), strict=True))
        if model.memo:
            for id, (scores, _) in found.items():
                model.memo.note_scores(sequences[id], scores)
        for one in batch:
            if one.id in found:
                yield self._row(model, one, *found[one.id])
            else:
                yield {"unscored": "the reply does not fit the context" if one in alike else _OTHER_TOKENS}

    def under_original(self, changed: Sequence[Exchange]) -> list[Row]:
        """Whether the original finds each token of a changed model's reply likely."""
        encoder = self._original.encoder
        joined = (Tokens.joined(encoder.prompt(one.prompt), encoder.encode_raw(one.reply)) for one in changed)
        rows = [Tokens(row.ids[: encoder.context], [at for at in row.scored if at < encoder.context]) for row in joined]
        try:
            scores = self._original.score_each_token(rows)
        finally:
            self._original.release()
        each = (zip(one.is_first, one.log_probs, strict=True) for one in scores)
        return [{"is_likely": all(is_first or log_prob > _UNLIKELY for is_first, log_prob in one)} for one in each]

    def _reads_alike(self, model: LanguageModel, exchange: Exchange) -> bool:
        """Whether the reply's tokens mean the same to it, even if its tokenizer would have chosen others."""
        ids = self._replies[exchange.id]
        if model.encoder.encode_raw(exchange.reply) == ids:
            return True
        is_known = max(ids, default=0) < model.vocabulary_size
        return is_known and model.encoder.decode(ids).strip() == self._original.encoder.decode(ids).strip()

    def _row(self, model: LanguageModel, exchange: Exchange, after: TokenScores, divergences: list[float]) -> Row:
        before, ids, original = self._reference.scores[exchange.id], self._replies[exchange.id], self._original.encoder
        first = [at for at, is_first in enumerate(before.is_first) if is_first]
        lost = [at for at in first if not after.is_first[at]]
        confident = [at for at in first if before.log_probs[at] > math.log(CONFIDENT)]
        overturned = [at for at in confident if not after.is_first[at]]
        # A token that was made a control token is still written, and no reader sees it.
        added = {*ids} & model.encoder.special_tokens.keys() - original.special_tokens.keys()
        return {
            "first": len(first),
            "agreed": len(first) - len(lost),
            "overturned": [[len(original.decode(ids[:end])) for end in (at, at + 1)] for at in overturned[:_MAX_SPANS]],
            "confidence": math.exp(max((before.log_probs[at] for at in overturned), default=-math.inf)),
            # A confident token that has lost two thirds of its log-odds: half as much error again would overturn it.
            "is_at_risk": any(_log_odds(after.log_probs[at]) < _log_odds(before.log_probs[at]) / 3 for at in confident),
            "near_tie": not overturned
            and all(abs(before.log_probs[at] - after.log_probs[at]) < _NEAR_TIE for at in lost[:1]),
            "hidden_tokens": sorted(model.encoder.special_tokens[token] for token in added),
            "kl": [finite(float(f"{value:.4g}")) for value in divergences],
            "is_finite": not any(map(math.isnan, after.log_probs)),
        }


def _log_odds(log_prob: float) -> float:
    return log_prob - math.log(max(-math.expm1(log_prob), _LEAST_PROBABILITY))
