"""Scoring many variants of one prompt: its start is read once and kept, and the rest is read as prefix trees."""

from collections.abc import Iterator, Sequence

import torch
from transformers import DynamicCache

from truing.models import scoring
from truing.models.encoding import Tokens, shared_length
from truing.models.hooks import hooked
from truing.models.trees import pack, takes_trees
from truing.models.weights import Network

_ROWS_PER_NORMALISATION = 128
# With the trunk in the cache a new tree repeats little, so a CPU does best with less attention in each.
_NODES_PER_TREE = {"cpu": 192}


class CachedPrefix:
    """Takes whole sequences, and reuses as much of `prefix` as they all begin with. It holds for these weights only.

    The network must be without dropout. One that takes no trees reads every sequence whole.
    """

    def __init__(self, network: Network, prefix: Sequence[int]) -> None:
        self._network = network
        self._as_trees = takes_trees(network)
        self._prefix = tuple(prefix) if self._as_trees else ()
        self._cache = DynamicCache()  # Given no config it keeps every key, even in layers with a sliding window.
        if self._prefix:
            with torch.no_grad():  # Tensors from inference mode could take no part in a gradient.
                ids = torch.tensor([self._prefix], device=network.device)
                network(input_ids=ids, cache=self._cache, use_cache=True, logits_to_keep=1)

    @torch.inference_mode()
    def scores(self, sequences: Sequence[Tokens]) -> torch.Tensor:
        """The summed log-probability of each sequence's scored tokens."""
        if not self._as_trees:
            return torch.tensor(scoring.score(self._network, sequences, as_trees=False))
        return self._totals(sequences, self._reusable(sequences)).cpu()

    @torch.inference_mode()
    def likeliest(self, sequence: Tokens) -> list[int]:
        """The token that greedy decoding would choose at each scored position."""
        ((logits, rows_of),) = self._passes([sequence], self._reusable([sequence]))
        return logits[rows_of[0]].argmax(-1).tolist()

    def gradient(self, sequences: Sequence[Tokens], weights: torch.Tensor, span: range) -> torch.Tensor:
        """The gradient of the weighted scores, by the row of the embedding table at each position of `span`.

        The sequences must be alike up to the end of `span`, and be scored only after it.
        """
        embeddings = self._network.get_input_embeddings()
        rows = embeddings.weight.detach()[list(sequences[0].ids[span.start : span.stop])].float()
        nudge = torch.zeros_like(rows, requires_grad=True)
        kept = min(self._reusable(sequences), span.start)

        def nudged(output: torch.Tensor) -> torch.Tensor:
            before, inside, after = output.tensor_split([span.start - kept, span.stop - kept], dim=1)
            scale = inside[0].detach().float().norm() / rows.norm()  # Gemma, for one, scales what it looks up.
            return torch.cat([before, inside + (scale * nudge).to(output.dtype), after], dim=1)

        with torch.enable_grad(), hooked(outputs={embeddings: nudged}):
            return torch.autograd.grad(self._totals(sequences, kept) @ weights.to(rows), nudge)[0]

    def _reusable(self, sequences: Sequence[Tokens]) -> int:
        """What the first and the last in sorted order share, all share."""
        ids = [sequence.ids for sequence in sequences]
        shared = (shared_length(self._prefix, extreme) for extreme in (min(ids), max(ids)))
        return min(*shared, *(sequence.scored[0] - 1 for sequence in sequences))

    def _totals(self, sequences: Sequence[Tokens], kept: int) -> torch.Tensor:
        totals: dict[int, torch.Tensor] = {}
        for logits, rows_of in self._passes(sequences, kept):
            rows = [row for rows in rows_of.values() for row in rows]
            targets = [sequences[index].ids[at] for index in rows_of for at in sequences[index].scored]
            normalisers = torch.cat([part.float().logsumexp(-1) for part in logits.split(_ROWS_PER_NORMALISATION)])
            parts = (logits[rows, targets].float() - normalisers[rows]).split([len(rows) for rows in rows_of.values()])
            totals |= {index: part.sum() for index, part in zip(rows_of, parts, strict=True)}
        return torch.stack([totals[index] for index in range(len(sequences))])

    def _passes(self, sequences: Sequence[Tokens], kept: int) -> Iterator[scoring.Pass]:
        network = self._network
        if not self._as_trees:
            for index, sequence in enumerate(sequences):
                yield scoring.scored_logits(network, [sequence]), {index: list(range(len(sequence.scored)))}
            return
        rests = [sequence.ids[kept : sequence.scored[-1]] for sequence in sequences]
        for tree in pack(rests, network.device, nodes=_NODES_PER_TREE.get(network.device.type)):
            row_of: dict[int, int] = {}
            rows_of = {
                index: [row_of.setdefault(path[at - kept - 1], len(row_of)) for at in sequences[index].scored]
                for index, path in tree.paths.items()
            }
            inputs, nodes = tree.inputs(network, cached=kept), torch.tensor(list(row_of), device=network.device)
            yield network(**inputs, cache=self._copy(kept), use_cache=True, logits_to_keep=nodes).logits[0], rows_of

    def _copy(self, length: int) -> DynamicCache:
        """A pass adds to the cache that it is given."""
        copy = DynamicCache()
        for number, layer in enumerate(self._cache.layers if length else ()):
            copy.update(layer.keys[:, :, :length], layer.values[:, :, :length], number)
        return copy
