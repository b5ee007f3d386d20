"""What is kept of the unchanged model, so that a changed one can be compared with it after its weights are gone."""

import json
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import safetensors.torch
import torch

from truing.core.cache import Cache
from truing.models.backends.logits import (
    LogitsEngine,
    LogitsPass,
    OutputHead,
    kl_divergence,
    rows_at_a_time,
    score_tokens,
)
from truing.models.backends.protocols import Generation, TokenScores
from truing.models.language.model import LanguageModel
from truing.models.text.tokenization import Tokens

_ROWS_AT_A_TIME = 256  # Bounds the copies of logits over a large vocabulary.


class Reference:
    """All that is kept of the unchanged model: its token scores, its output head, and its last hidden states.

    Those give back its whole distribution, in a small part of the space that its logits would take. They are kept in a
    file that has no name, since they would also give back the text.
    """

    def __init__(self, cache: Cache | None = None) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - It lasts as long as this object.
        weakref.finalize(self, self._file.close)
        self._cache = cache
        self._head: OutputHead | None = None
        self._places: dict[Tokens, tuple[int, torch.Size, TokenScores]] = {}
        """For each sequence: where in the file its hidden states start, their shape, and its scores."""
        self._sequences: dict[str, Tokens] = {}
        self.scores: dict[str, TokenScores] = {}
        self.stored_bytes = 0

    def note_generation(self, prompt: Sequence[int], generation: Generation) -> None:
        """A reply that left its hidden states as it was written need not be read again."""
        scores = TokenScores(generation.log_probs, [True] * len(generation.log_probs))
        self._keep(Tokens.joined(prompt, generation.written), _entry(generation.hidden, scores))

    def add(self, model: LanguageModel, sequences: dict[str, Tokens]) -> None:
        engine, rows, cache = model.engine, [*sequences.values()], self._cache
        if isinstance(engine, LogitsEngine) and rows and not self.scores:
            with model.running():
                entry = (cache and cache.get("head scale")) or json.dumps(engine.head_scale(rows[0])).encode()
                self._head = None if (scale := json.loads(entry)) is None else engine.output_head(scale)
            if cache:
                cache.put("head scale", entry)
        if not (isinstance(engine, LogitsEngine) and self._head):
            self.scores |= zip(sequences, model.score_each_token(rows), strict=True)
            return
        for row in rows:
            if cache and row not in self._places and (stored := cache.get(_request(row))):
                self._write(row, stored)
        missing = [row for row in rows if row not in self._places]
        for row, entry in zip(missing, _read_with_states(model, engine, missing), strict=True):
            self._keep(row, entry)
        self._sequences |= sequences
        self.scores |= {id: self._places[row][2] for id, row in sequences.items()}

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

    def _keep(self, row: Tokens, entry: bytes) -> None:
        self._write(row, entry)
        if self._cache:
            self._cache.put(_request(row), entry)

    def _write(self, row: Tokens, entry: bytes) -> None:
        tensors = safetensors.torch.load(entry)
        scores = TokenScores(tensors["log_probs"].tolist(), tensors["is_first"].tolist())
        self._places[row] = self._file.seek(self.stored_bytes), tensors["hidden"].shape, scores
        self.stored_bytes += self._file.write(tensors["hidden"].numpy().data)

    def _hidden(self, id: str) -> torch.Tensor:
        offset, shape, _ = self._places[self._sequences[id]]
        hidden = torch.empty(shape, dtype=torch.float16)
        self._file.seek(offset)
        self._file.readinto(hidden.numpy().data)
        return hidden


def _request(row: Tokens) -> list[Any]:
    return ["reference", row.ids, row.scored[0]]


def _entry(hidden: list[torch.Tensor], scores: TokenScores) -> bytes:
    tensors = {"log_probs": torch.tensor(scores.log_probs), "is_first": torch.tensor(scores.is_first)}
    return safetensors.torch.save(tensors | {"hidden": torch.stack(hidden)})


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
        yield _entry([states[index, slot] for slot in range(len(one.log_probs))], one)
