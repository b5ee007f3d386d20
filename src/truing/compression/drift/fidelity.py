"""Teacher forcing: the unchanged model's replies are fed through a changed one, and compared token by token."""

import json
import math
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import safetensors.torch
import torch

from truing.compression.settings import CONFIDENT
from truing.core import progress
from truing.core.batches import in_batches
from truing.core.cache import Cache
from truing.core.evidence import Row
from truing.core.scorecard import finite
from truing.data.prompts import Prompt
from truing.models.backends.logits import (
    LogitsEngine,
    LogitsPass,
    OutputHead,
    kl_divergence,
    rows_at_a_time,
    score_tokens,
)
from truing.models.backends.protocols import TokenScores
from truing.models.language.model import LanguageModel
from truing.models.text.tokenization import Tokens

_NEAR_TIE = 0.5  # In nats. The token that lost first place is about as likely as it was.
_UNLIKELY = math.log(0.01)
_ROWS_AT_A_TIME = 256  # Bounds the copies of logits over a large vocabulary.
_MAX_SPANS = 4
_LEAST_PROBABILITY = 1e-4
_OTHER_TOKENS = "the two models tokenize this reply differently"


class Reference:
    """All that is kept of the unchanged model: its token scores, its output head, and its last hidden states.

    Those give back its whole distribution, in a small part of the space that its logits would take. They are kept in a
    file that has no name, since they would also give back the text.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - It lasts as long as this object.
        weakref.finalize(self, self._file.close)
        self._head: OutputHead | None = None
        self._places: dict[str, tuple[int, torch.Size]] = {}
        self.scores: dict[str, TokenScores] = {}
        self.stored_bytes = 0

    def add(self, model: LanguageModel, sequences: dict[str, Tokens], cache: Cache | None = None) -> None:
        engine, rows = model.engine, [*sequences.values()]
        if isinstance(engine, LogitsEngine) and rows and not self.scores:
            with model.running():
                entry = (cache and cache.get("head scale")) or json.dumps(engine.head_scale(rows[0])).encode()
                self._head = None if (scale := json.loads(entry)) is None else engine.output_head(scale)
            if cache:
                cache.put("head scale", entry)
        if not (isinstance(engine, LogitsEngine) and self._head):
            self.scores |= zip(sequences, model.score_each_token(rows), strict=True)
            return
        requests = {id: ["reference", row.ids, row.scored[0]] for id, row in sequences.items()}
        entries = {id: stored for id in sequences if cache and (stored := cache.get(requests[id]))}
        missing = {id: row for id, row in sequences.items() if id not in entries}
        for id, entry in zip(missing, _read_with_states(model, engine, [*missing.values()]), strict=True):
            entries[id] = entry
            if cache:
                cache.put(requests[id], entry)
        self._file.seek(self.stored_bytes)
        for id, entry in entries.items():
            tensors = safetensors.torch.load(entry)
            self.scores[id] = TokenScores(tensors["log_probs"].tolist(), tensors["is_first"].tolist())
            self._places[id] = self.stored_bytes, tensors["hidden"].shape
            self.stored_bytes += self._file.write(tensors["hidden"].numpy().data)

    def compare(self, model: LanguageModel, sequences: dict[str, Tokens]) -> list[tuple[TokenScores, list[float]]]:
        """Each sequence's scores under `model`, and each token's KL divergence if both models give their logits."""
        engine, head, rows = model.engine, self._head, [*sequences.values()]
        if not (isinstance(engine, LogitsEngine) and head and rows):
            return [(scores, []) for scores in model.score_each_token(rows)]
        lengths = torch.tensor([len(row.scored) for row in rows])
        starts, hidden = lengths.cumsum(0) - lengths, torch.cat([self._hidden(id) for id in sequences])
        divergences = torch.empty(len(hidden))

        def forward(rows: Sequence[Tokens]) -> Iterator[LogitsPass]:
            for found in engine.logits(rows):
                tokens = starts[[*found.sequences]] + torch.tensor(found.slots)
                parts = (part.split(_ROWS_AT_A_TIME) for part in (tokens, torch.tensor(found.rows)))
                for own, logit_rows in zip(*parts, strict=True):
                    divergences[own] = _divergences(head(hidden[own]), found.logits, logit_rows)
                yield found

        with model.running():
            scores = score_tokens(forward, rows)
        return [*zip(scores, (part.tolist() for part in divergences.split(lengths.tolist())), strict=True)]

    def _hidden(self, id: str) -> torch.Tensor:
        offset, shape = self._places[id]
        hidden = torch.empty(shape, dtype=torch.float16)
        self._file.seek(offset)
        self._file.readinto(hidden.numpy().data)
        return hidden


def _divergences(original: torch.Tensor, changed: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Between each row of the original's logits and those `rows` of the changed model's."""
    size = min(original.shape[1], changed.shape[1])  # A converter may pad the vocabulary, or cut it.
    parts = (one.split(rows_at_a_time(changed)) for one in (original.to(changed.device), rows))
    pairs = ((before, changed[own].float()) for before, own in zip(*parts, strict=True))
    return torch.cat([kl_divergence(*(logits[:, :size].log_softmax(-1) for logits in pair)) for pair in pairs]).cpu()


def _read_with_states(model: LanguageModel, engine: LogitsEngine, rows: Sequence[Tokens]) -> Iterator[bytes]:
    """Each row's token scores and last hidden states, as safetensors."""
    states: dict[tuple[int, int], torch.Tensor] = {}

    def forward(rows: Sequence[Tokens]) -> Iterator[LogitsPass]:
        for found in engine.logits(rows, hidden=True):
            assert found.hidden is not None
            own = found.hidden[[*found.rows]].to("cpu", torch.float16)
            states.update(zip(zip(found.sequences, found.slots, strict=True), own, strict=True))
            yield found

    with model.running():
        scores = score_tokens(forward, rows)
    for index, one in enumerate(scores):
        hidden = torch.stack([states[index, slot] for slot in range(len(one.log_probs))])
        tensors = {"hidden": hidden, "log_probs": torch.tensor(one.log_probs), "is_first": torch.tensor(one.is_first)}
        yield safetensors.torch.save(tensors)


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
    def __init__(self, original: LanguageModel, exchanges: Sequence[Exchange]) -> None:
        self.exchanges = [one for one in exchanges if one.reply]
        self._original, self._reference = original, Reference()
        self._cache = original.memo.cache if original.memo else None
        self._replies: dict[str, list[int]] = {}

    def prepare(self) -> None:
        """Runs the unchanged model."""
        original = self._original
        self._replies = {one.id: original.encoder.encode_raw(one.reply) for one in self.exchanges}
        with progress.task("reading its own replies", len(self.exchanges), logged=False) as advance:
            for batch in in_batches(self.exchanges, original.batch_size):
                sequences = {one.id: row for one in batch if (row := one.tokens(original))}
                self._reference.add(original, sequences, self._cache)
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
