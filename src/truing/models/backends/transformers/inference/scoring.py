"""Log-probabilities of given tokens: over prefix trees, or in padded batches where trees gain nothing."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from truing.models.backends.logits import LogitsPass, score_tokens
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.inference.prefix_trees import Tree, pack, takes_trees
from truing.models.backends.transformers.inference.rope import by_scaling
from truing.models.nn.data_parallel import is_sharded, split_forward
from truing.models.nn.device_map import logits_at
from truing.models.nn.gradient_checkpointing import Summary, checkpointed_blocks, summarised_logits
from truing.models.text.tokenization import Tokens

_TOKENS_PER_PADDED_BATCH = 1024
_MAX_PADDING = 0.06
_MIN_SAVING = 0.10  # About what a tree's mask adds to the cost of attention.
_MIN_WIDTH_FOR_SHARING = 256  # In a narrower model, a mask costs more than the tokens that it saves in training.

# One forward pass: its logits, and for each sequence in it the rows that predict its scored tokens.
Pass = tuple[torch.Tensor, dict[int, list[int]]]


def score(network: Network, sequences: Sequence[Tokens], *, as_trees: bool) -> list[float]:
    scores = score_tokens(partial(passes, network, as_trees=as_trees), sequences)
    return [float(sum(found.log_probs)) for found in scores]


def passes(network: Network, sequences: Sequence[Tokens], *, as_trees: bool) -> Iterator[LogitsPass]:
    trees = _trees(network, sequences) if as_trees else []
    nodes, tokens = sum(len(tree.tokens) for tree in trees), sum(sequence.scored[-1] for sequence in sequences)
    saves_work = as_trees and nodes < (1 - _MIN_SAVING) * tokens
    for logits, rows_of in (
        _tree_passes(network, sequences, trees) if saves_work else _padded_passes(network, sequences)
    ):
        uses = [(row, index, slot) for index, rows in rows_of.items() for slot, row in enumerate(rows)]
        logit_rows, members, slots = zip(*uses, strict=True)
        yield LogitsPass(logits, logit_rows, members, slots)
        del logits


def scored_logits(network: nn.Module, batch: Sequence[Tokens]) -> torch.Tensor:
    """The logits that predict each scored token of a padded batch, in order. They carry gradients."""
    groups = by_scaling(network, [sequence.scored[-1] for sequence in batch])
    if len(groups) == 1:
        return _padded_logits(network, batch)
    parts: dict[int, torch.Tensor] = {}
    for group in groups:
        own = [batch[index] for index in group]
        parts |= zip(group, _padded_logits(network, own).split([len(row.scored) for row in own]), strict=True)
    return torch.cat([parts[index] for index in range(len(batch))])


def _padded_logits(network: nn.Module, batch: Sequence[Tokens]) -> torch.Tensor:
    device, parts = next(network.parameters()).device, [_input_ids(sequence) for sequence in batch]
    width = max(map(len, parts))
    ids = torch.tensor([part + (0,) * (width - len(part)) for part in parts], device=device)
    predicting = torch.zeros(ids.shape, dtype=torch.bool)
    for row, sequence in enumerate(batch):
        predicting[row, [position - 1 for position in sequence.scored]] = True
    # No real token can see padding on the right. The mask only keeps transformers from warning about it.
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    is_built_in = type(network).__module__.startswith("transformers.")  # A model's own code may not take a mask here.
    with checkpointed_blocks(network, ids.numel()):
        if is_built_in and "logits_to_keep" in inspect.signature(network.forward).parameters:
            return logits_at(network, predicting, **inputs)
        return network(**inputs).logits[predicting]


def shared_logits(network: Network, batch: Sequence[Tokens]) -> torch.Tensor:
    """The same as `scored_logits`, but without padding and with shared prefixes read once, where that pays.

    In training, several processes share the rows.
    """
    return split_forward(partial(_tree_logits if _shares_prefixes(network) else scored_logits, network), batch)


def target_log_probs(network: Network, batch: Sequence[Tokens], *, temperature: float = 1.0) -> torch.Tensor:
    """Of each scored token, in order and with gradients. However long the batch, few logits are held at a time."""
    return token_summaries(network, batch, partial(log_probs_of, temperature=temperature))


def token_summaries(network: Network, batch: Sequence[Tokens], summary: Summary) -> torch.Tensor:
    """The same for any number that follows from a token and the logits that predict it."""
    targets = torch.tensor([row.ids[position] for row in batch for position in row.scored])
    logits = partial(_tree_logits if _shares_prefixes(network) else scored_logits, network, batch)
    return summarised_logits(network, logits, targets, summary)


def log_probs_of(logits: torch.Tensor, targets: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return -functional.cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")


def _shares_prefixes(network: Network) -> bool:
    is_wide = getattr(network.config.get_text_config(), "hidden_size", 0) >= _MIN_WIDTH_FOR_SHARING
    return is_wide and takes_trees(network)


def _tree_logits(network: Network, batch: Sequence[Tokens]) -> torch.Tensor:
    trees = _trees(network, batch)
    if len(trees) > 1 and is_sharded(network):
        return scored_logits(network, batch)
    with checkpointed_blocks(network, sum(len(tree.tokens) for tree in trees)):
        passes = _tree_passes(network, batch, trees)
        parts = {index: logits[rows] for logits, found in passes for index, rows in found.items()}
    return torch.cat([parts[index] for index in range(len(batch))])


def _trees(network: Network, sequences: Sequence[Tokens]) -> list[Tree]:
    parts, trees = [_input_ids(sequence) for sequence in sequences], []
    for group in by_scaling(network, [*map(len, parts)]):
        for tree in pack([parts[index] for index in group], network.device):
            tree.paths = {group[member]: path for member, path in tree.paths.items()}
            trees.append(tree)
    return trees


def _input_ids(sequence: Tokens) -> tuple[int, ...]:
    """The ids to feed in. The last scored token is only predicted."""
    return sequence.ids[: sequence.scored[-1]]


def _tree_passes(network: Network, sequences: Sequence[Tokens], trees: list[Tree]) -> Iterator[Pass]:
    for tree in trees:
        row_of_node: dict[int, int] = {}
        rows_of = {
            index: [row_of_node.setdefault(path[at - 1], len(row_of_node)) for at in sequences[index].scored]
            for index, path in tree.paths.items()
        }
        kept = torch.tensor(list(row_of_node))
        yield logits_at(network, kept, **tree.inputs(network), use_cache=False)[0], rows_of


def _padded_passes(network: Network, sequences: Sequence[Tokens]) -> Iterator[Pass]:
    for batch in _bucket_by_length([sequence.scored[-1] for sequence in sequences]):
        rows = itertools.count()
        rows_of = {index: [next(rows) for _ in sequences[index].scored] for index in batch}
        yield scored_logits(network, [sequences[index] for index in batch]), rows_of


def _bucket_by_length(lengths: list[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch:
            padded = (len(batch) + 1) * lengths[batch[0]]
            padding = padded - sum(lengths[row] for row in (*batch, index))
            # A small batch wastes more on its own overhead than on padding.
            is_wasteful = padded > _TOKENS_PER_PADDED_BATCH / 4 and padding > _MAX_PADDING * padded
            if padded > _TOKENS_PER_PADDED_BATCH or is_wasteful:
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch
