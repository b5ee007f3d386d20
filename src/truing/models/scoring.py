"""Summed log-probabilities of given tokens: over prefix trees, or in padded batches where a model takes no tree."""

from collections.abc import Iterator, Sequence

import torch

from truing.core import progress
from truing.models.encoding import Tokens
from truing.models.trees import pack
from truing.models.weights import Network

_TOKENS_PER_PLAIN_BATCH = 1024
_ROWS_PER_NORMALISATION = 128  # Bounds the float32 copy of logits over a large vocabulary.

# For each sequence in one forward pass, the rows of the logits that predict its scored tokens.
Pass = tuple[torch.Tensor, dict[int, list[int]]]


def score(network: Network, sequences: Sequence[Tokens], *, as_trees: bool) -> list[float]:
    totals = [0.0] * len(sequences)
    wanted = [index for index, sequence in enumerate(sequences) if sequence.scored]
    chosen = [sequences[index] for index in wanted]
    with progress.task("scoring", len(chosen), logged=False) as advance:
        for logits, rows_of in (_tree_passes if as_trees else _plain_passes)(network, chosen):
            rows = [row for rows in rows_of.values() for row in rows]
            targets = [chosen[index].ids[position] for index in rows_of for position in chosen[index].scored]
            normalisers = torch.cat([part.float().logsumexp(-1) for part in logits.split(_ROWS_PER_NORMALISATION)])
            log_probs = (logits[rows, targets].float() - normalisers[rows]).cpu().double()
            for index, part in zip(rows_of, log_probs.split([len(rows) for rows in rows_of.values()]), strict=True):
                totals[wanted[index]] = float(part.sum())
            advance(len(rows_of))
            del logits
    return totals


def _read_part(sequence: Tokens) -> tuple[int, ...]:
    """The last scored token is predicted and never read."""
    return sequence.ids[: sequence.scored[-1]]


def _tree_passes(network: Network, sequences: Sequence[Tokens]) -> Iterator[Pass]:
    for tree in pack([_read_part(sequence) for sequence in sequences], network.device):
        row_of_node: dict[int, int] = {}
        rows_of = {
            index: [row_of_node.setdefault(path[at - 1], len(row_of_node)) for at in sequences[index].scored]
            for index, path in tree.paths.items()
        }
        kept = torch.tensor(list(row_of_node), device=network.device)
        yield network(**tree.inputs(network), logits_to_keep=kept, use_cache=False).logits[0], rows_of


def _plain_passes(network: Network, sequences: Sequence[Tokens]) -> Iterator[Pass]:
    parts = [_read_part(sequence) for sequence in sequences]
    waiting = sorted(range(len(parts)), key=lambda index: -len(parts[index]))
    while waiting:
        width = len(parts[waiting[0]])
        size = max(1, _TOKENS_PER_PLAIN_BATCH // width)
        batch, waiting = waiting[:size], waiting[size:]
        # Padding on the right needs no mask: no real token can see it.
        ids = torch.tensor(
            [parts[index] + (0,) * (width - len(parts[index])) for index in batch], device=network.device
        )
        rows_of = {index: [row * width + at - 1 for at in sequences[index].scored] for row, index in enumerate(batch)}
        yield network(input_ids=ids, use_cache=False).logits.flatten(0, 1), rows_of
