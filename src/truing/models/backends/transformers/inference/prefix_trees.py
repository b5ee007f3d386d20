"""Packing sequences into prefix trees, so that tokens which they share are computed once.

A tree is one row of tokens with its own position ids, under a mask that lets each token see only its ancestors.
"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from truing import compat
from truing.models.backends.protocols import Network
from truing.models.nn.layers import without_dropout
from truing.models.text.tokenization import shared_length

# Attention costs the square of a tree's size. On a CPU that soon outweighs the gain; an accelerator needs the bulk.
NODES_PER_TREE = {"cpu": 224}
_NODES_ON_ACCELERATORS = 2048
_MASKED_LAYER_TYPES = {"full_attention", "sliding_attention"}
_PROBED: WeakKeyDictionary[Network, bool] = WeakKeyDictionary()


@dataclass
class Tree:
    """Nodes in depth-first order. `paths` gives the nodes of each sequence in it, by the sequence's index."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)

    def inputs(self, network: Network) -> dict[str, Any]:
        device, size = network.device, len(self.tokens)
        positions = torch.tensor([self.positions], device=device)
        inputs = {"input_ids": torch.tensor([self.tokens], device=device), "position_ids": positions}
        if self.positions[-1] == size - 1:
            return inputs  # No branches: the model's own causal path is faster than any mask.
        visible = ancestry(torch.tensor([self.last_descendants()], device=device))
        return inputs | {"attention_mask": attention_mask(network, visible, positions, positions)}

    def last_descendants(self) -> list[int]:
        """In depth-first order, a node's descendants are the nodes from it to the end of the last path through it."""
        last = {node: path[-1] for path in self.paths.values() for node in path}
        return [last[node] for node in range(len(self.tokens))]


def ancestry(last_descendants: torch.Tensor) -> torch.Tensor:
    """From (rows, nodes) to (rows, nodes, nodes): what each node sees, which is itself and its ancestors."""
    nodes = torch.arange(last_descendants.shape[1], device=last_descendants.device)
    return (nodes <= nodes[:, None]) & (nodes[:, None] <= last_descendants[:, None])


def pack(sequences: Sequence[Sequence[int]], device: torch.device, *, nodes: int | None = None) -> Iterator[Tree]:
    """Sorting puts each sequence beside the one with which it shares most."""
    budget = nodes or NODES_PER_TREE.get(device.type, _NODES_ON_ACCELERATORS)
    tree, path, common_prefix = Tree(), list[int](), 0
    previous: Sequence[int] = ()
    for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        common_prefix = min(common_prefix, shared)
        # A common prefix, such as a long system message, raises the budget, since a new tree would repeat it.
        if tree.paths and len(tree.tokens) + len(sequence) - shared > budget + 2 * common_prefix:
            yield tree
            tree, shared = Tree(), 0
        if not tree.paths:
            common_prefix = len(sequence)
        path = [*path[:shared], *range(len(tree.tokens), len(tree.tokens) + len(sequence) - shared)]
        tree.tokens += sequence[shared:]
        tree.positions += range(shared, len(sequence))
        tree.paths[index], previous = path, sequence
    if tree.paths:
        yield tree


def attention_mask(network: Network, visible: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor) -> Any:
    """The mask in which each query sees its `visible` keys, within the sliding window of layers that have one.

    `visible` is (rows, queries, keys); `queries` and `keys` hold the positions, as (rows, count).
    """

    def additive(allowed: torch.Tensor) -> torch.Tensor:
        mask = torch.zeros(allowed.shape, dtype=network.dtype, device=allowed.device)
        return mask.masked_fill_(~allowed, torch.finfo(network.dtype).min)[:, None]

    config = network.config.get_text_config()
    # A class that does not declare the window ignores one that strayed into its config.json.
    window = config.sliding_window if hasattr(type(config), "sliding_window") else None
    layer_types = set(getattr(config, "layer_types", None) or ())
    if not window or layer_types == {"full_attention"} or int(queries.max()) < window:
        return additive(visible)
    near = additive(visible & (queries[:, :, None] - keys[:, None, :] < window))
    return {"full_attention": additive(visible), "sliding_attention": near} if len(layer_types) > 1 else near


def takes_trees(network: Network) -> bool:
    """Whether the model honours a given mask and position ids. Recurrent layers and ALiBi, for example, do not."""
    if network not in _PROBED:
        with without_dropout(network), torch.no_grad():
            _PROBED[network] = _honours_trees(network)
    return _PROBED[network]


def _honours_trees(network: Network) -> bool:
    config = network.config.get_text_config()
    is_plausible = (
        compat.takes_attention_masks(network)
        and compat.attention_implementation(config) in ("sdpa", "eager")
        and set(getattr(config, "layer_types", None) or ()) <= _MASKED_LAYER_TYPES
        and {"position_ids", "logits_to_keep"} <= inspect.signature(network.forward).parameters.keys()
    )
    if not is_plausible:
        return False
    # The second branch comes after a long sibling, so it goes wrong if either the mask or the positions are ignored.
    words = [token % config.vocab_size for token in range(11, 28)]
    (tree,) = pack([words[:14], [*words[:2], *words[14:]]], network.device)
    alone = torch.tensor([[tree.tokens[node] for node in tree.paths[1]]], device=network.device)
    expected = network(input_ids=alone, attention_mask=torch.ones_like(alone), use_cache=False).logits[0].float()
    try:
        found = network(**tree.inputs(network), use_cache=False).logits[0, tree.paths[1]].float()
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError):
        return False
    tolerance = 1e-3 if network.dtype == torch.float32 else 0.1
    return bool((found - expected).abs().mean() <= tolerance * expected.std())
