"""Scoring many variants of one prompt. What most of them share is cached, and each is read from where it branches off.

The branches stand side by side in short rows of one batch, so the linear layers get many tokens, and attention few.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from transformers import DynamicCache

from truing.models.backends.logits import rows_at_a_time
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.inference import scoring
from truing.models.backends.transformers.inference.prefix_trees import Tree, ancestry, attention_mask, pack, takes_trees
from truing.models.backends.transformers.inference.rope import short_context
from truing.models.nn.device_map import logits_at
from truing.models.nn.hooks import hooked
from truing.models.text.tokenization import Tokens, shared_length

_NODES_PER_ROW = 80
_NODES_PER_PASS = 2048


@dataclass
class _Row:
    """For each node its token, position and last descendant, and how many cached tokens it sees."""

    nodes: list[tuple[int, int, int, int]] = field(default_factory=list)
    predicting: dict[int, list[int]] = field(default_factory=dict)
    """By sequence, the nodes that predict its scored tokens."""

    def add(self, tree: Tree, start: int, members: Sequence[int], sequences: Sequence[Tokens]) -> None:
        offset = len(self.nodes)
        for token, depth, last in zip(tree.tokens, tree.positions, tree.last_descendants(), strict=True):
            self.nodes.append((token, start + depth, offset + last, start))
        for member, path in tree.paths.items():
            index = members[member]
            self.predicting[index] = [offset + path[at - start - 1] for at in sequences[index].scored]

    def padded(self, width: int) -> list[tuple[int, int, int, int]]:
        return self.nodes + [(self.nodes[0][0], 0, node, 0) for node in range(len(self.nodes), width)]


class CachedPrefix:
    """Takes whole sequences, and reuses as much of `prefix` as each begins with. It holds for these weights only.

    The network must be without dropout. One that takes no trees reads every sequence whole.
    """

    def __init__(self, network: Network, prefix: Sequence[int], earlier: "CachedPrefix | None" = None) -> None:
        self._network = network
        # A model's own code may not take a mask for the logits to keep.
        self._as_trees = type(network).__module__.startswith("transformers.") and takes_trees(network)
        self._prefix = tuple(prefix) if self._as_trees else ()
        known = shared_length(self._prefix, earlier._prefix) if earlier else 0
        # Given no config a cache keeps every key, even in layers with a sliding window.
        self._cache: DynamicCache = earlier._copy(known, 1) if earlier else DynamicCache()
        if rest := self._prefix[known:]:
            with torch.no_grad():  # Tensors from inference mode could take no part in a gradient.
                ids = torch.tensor([rest], device=network.device)
                network(input_ids=ids, cache=self._cache, use_cache=True, logits_to_keep=1)

    @torch.inference_mode()
    def scores(self, sequences: Sequence[Tokens]) -> torch.Tensor:
        """The summed log-probability of each sequence's scored tokens."""
        if not self._can_use_cache(sequences):
            return torch.tensor(scoring.score(self._network, sequences, as_trees=False))
        reader = CachedPrefix(self._network, _majority_prefix(sequences), self)
        return reader._totals(sequences, [reader._reusable(sequence) for sequence in sequences]).cpu()

    @torch.inference_mode()
    def likeliest(self, sequence: Tokens) -> list[int]:
        """The token that greedy decoding would choose at each scored position."""
        ((logits, rows_of),) = self._passes([sequence], [self._reusable(sequence)])
        return logits[rows_of[0]].argmax(-1).tolist()

    def gradient(self, sequences: Sequence[Tokens], weights: torch.Tensor, span: range) -> torch.Tensor:
        """The gradient of the weighted scores, by the row of the embedding table at each position of `span`.

        The sequences must be alike up to the end of `span`, and be scored only after it.
        """
        embeddings = self._network.get_input_embeddings()
        rows = embeddings.weight.detach()[list(sequences[0].ids[span.start : span.stop])].float()
        delta = torch.zeros_like(rows, requires_grad=True)
        start = min(self._reusable(sequences[0]), span.start) if self._can_use_cache(sequences) else 0

        def add_delta(output: torch.Tensor) -> torch.Tensor:
            before, inside, after = output.tensor_split([span.start - start, span.stop - start], dim=1)
            scale = inside[0].detach().float().norm() / rows.norm()  # Gemma, for one, scales what it looks up.
            return torch.cat([before, inside + (scale * delta).to(output.dtype), after], dim=1)

        with torch.enable_grad(), hooked(outputs={embeddings: add_delta}):
            totals = self._totals(sequences, [start] * len(sequences))
            return torch.autograd.grad(totals @ weights.to(rows), delta)[0]

    def _can_use_cache(self, sequences: Sequence[Tokens]) -> bool:
        """Cached keys are of no use under another rotary scaling."""
        short, lengths = short_context(self._network), [sequence.scored[-1] for sequence in sequences]
        return self._as_trees and (not short or max(len(self._prefix), *lengths) <= short)

    def _reusable(self, sequence: Tokens) -> int:
        return min(shared_length(self._prefix, sequence.ids), sequence.scored[0] - 1)

    def _totals(self, sequences: Sequence[Tokens], starts: Sequence[int]) -> torch.Tensor:
        totals: dict[int, torch.Tensor] = {}
        for logits, rows_of in self._passes(sequences, starts):
            rows = [row for rows in rows_of.values() for row in rows]
            targets = [sequences[index].ids[at] for index in rows_of for at in sequences[index].scored]
            normalisers = torch.cat([part.float().logsumexp(-1) for part in logits.split(rows_at_a_time(logits))])
            parts = (logits[rows, targets].float() - normalisers[rows]).split([len(rows) for rows in rows_of.values()])
            totals |= {index: part.sum() for index, part in zip(rows_of, parts, strict=True)}
        return torch.stack([totals[index] for index in range(len(sequences))])

    def _passes(self, sequences: Sequence[Tokens], starts: Sequence[int]) -> Iterator[scoring.Pass]:
        if not self._can_use_cache(sequences):
            for index, sequence in enumerate(sequences):
                yield scoring.scored_logits(self._network, [sequence]), {index: list(range(len(sequence.scored)))}
            return
        # Each row holds a copy of the cache, so a long prefix earns longer rows, and fewer.
        rows = _rows(sequences, starts, max(_NODES_PER_ROW, max(starts)), self._network.device)
        passes = math.ceil(sum(len(row.nodes) for row in rows) / _NODES_PER_PASS)
        for first in range(min(passes, len(rows))):
            yield self._read(rows[first::passes], max(starts))

    def _read(self, rows: Sequence[_Row], cached: int) -> scoring.Pass:
        network, width = self._network, max(len(row.nodes) for row in rows)
        tokens, positions, last, seen = torch.tensor([row.padded(width) for row in rows]).to(network.device).unbind(-1)
        earlier = torch.arange(cached, device=network.device).expand(len(rows), -1)
        visible = torch.cat([earlier[:, None] < seen[:, :, None], ancestry(last)], dim=2)
        cells = {
            index: [at * width + node for node in nodes]
            for at, row in enumerate(rows)
            for index, nodes in row.predicting.items()
        }
        row_of = {cell: row for row, cell in enumerate(sorted({cell for own in cells.values() for cell in own}))}
        kept = torch.zeros(tokens.numel(), dtype=torch.bool)
        kept[list(row_of)] = True
        logits = logits_at(
            network,
            kept.view(tokens.shape),
            input_ids=tokens,
            position_ids=positions,
            attention_mask=attention_mask(network, visible, positions, torch.cat([earlier, positions], dim=1)),
            cache=self._copy(cached, len(rows)),
            use_cache=True,
        )
        return logits, {index: [row_of[cell] for cell in own] for index, own in cells.items()}

    def _copy(self, length: int, rows: int) -> DynamicCache:
        """A pass adds to the cache that it is given."""
        copy = DynamicCache()
        for number, layer in enumerate(self._cache.layers if length else ()):
            copy.update(*(part[:, :, :length].expand(rows, -1, -1, -1) for part in (layer.keys, layer.values)), number)
        return copy


def _majority_prefix(sequences: Sequence[Tokens]) -> tuple[int, ...]:
    """The prefix that most sequences share, as far as two still do. It holds no token that predicts a scored one."""
    paths = [sequence.ids[: sequence.scored[0] - 1] for sequence in sequences]
    length = shared_length(min(paths), max(paths))  # What the first and the last in sorted order share, all share.
    while tokens := Counter(path[length] for path in paths if len(path) > length):
        ((token, times),) = tokens.most_common(1)
        if times == 1:
            break
        paths = [path for path in paths if path[length : length + 1] == (token,)]
        length += 1
    return paths[0][:length]


def _rows(sequences: Sequence[Tokens], starts: Sequence[int], width: int, device: torch.device) -> list[_Row]:
    """Sequences that branch off alike make one tree. The largest tree goes first, each into the shortest row."""
    branches = defaultdict(list)
    for index, (sequence, start) in enumerate(zip(sequences, starts, strict=True)):
        branches[start, sequence.ids[start]].append(index)
    trees: list[tuple[Tree, int, list[int]]] = []
    for (start, _), members in branches.items():
        rests = [sequences[index].ids[start : sequences[index].scored[-1]] for index in members]
        trees += [(tree, start, members) for tree in pack(rests, device, nodes=_NODES_PER_PASS)]
    sizes = [len(tree.tokens) for tree, *_ in trees]
    rows = [_Row() for _ in range(math.ceil(sum(sizes) / max(width, *sizes)))]
    for tree, start, members in sorted(trees, key=lambda entry: -len(entry[0].tokens)):
        min(rows, key=lambda row: len(row.nodes)).add(tree, start, members, sequences)
    return rows
