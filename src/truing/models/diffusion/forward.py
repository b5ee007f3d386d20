"""Forward passes of a bidirectional network: equal rows once, and logits at the wanted positions only."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from weakref import WeakKeyDictionary

import torch
from torch import nn

from truing.models.backends.protocols import Network
from truing.models.backends.transformers.inference.scoring import Pass
from truing.models.nn.data_parallel import is_data_parallel, split_forward
from truing.models.nn.layers import without_dropout
from truing.models.text.tokenization import Tokens

_TOKENS_PER_PASS = 2048
_MAX_PADDING = 0.2
_takes_padding: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def passes(network: Network, rows: Sequence[Tokens], mask: int) -> Iterator[Pass]:
    """Log-probabilities over all tokens but the mask, and which of them belong to each row's scored positions."""
    alike: dict[tuple[int, ...], list[int]] = {}
    for index, row in enumerate(rows):
        alike.setdefault(row.ids, []).append(index)
    for batch in _batches(network, list(alike)):
        wanted: dict[tuple[int, int], int] = {}
        places = {
            index: [wanted.setdefault((line, at), len(wanted)) for at in rows[index].scored]
            for line, ids in enumerate(batch)
            for index in alike[ids]
        }
        logits = _logits(network, batch, list(wanted), mask).float()
        yield logits.index_fill(1, torch.tensor([mask], device=logits.device), -torch.inf).log_softmax(-1), places


def token_log_probs(
    network: Network, rows: Sequence[Tokens], targets: Sequence[Sequence[int]], mask: int, temperature: float = 1.0
) -> list[torch.Tensor]:
    """For each row, the log-probability of the target at each of its scored positions. They carry gradients."""

    def concatenated(indices: Sequence[int]) -> torch.Tensor:
        own_rows, own_targets = [rows[index] for index in indices], [targets[index] for index in indices]
        return torch.cat(_token_log_probs(network, own_rows, own_targets, mask, temperature))

    if not is_data_parallel():
        return _token_log_probs(network, rows, targets, mask, temperature)
    return list(split_forward(concatenated, range(len(rows))).split([len(row.scored) for row in rows]))


def _token_log_probs(
    network: Network, rows: Sequence[Tokens], targets: Sequence[Sequence[int]], mask: int, temperature: float
) -> list[torch.Tensor]:
    found: dict[int, torch.Tensor] = {}
    for log_probs, places in passes(network, rows, mask):
        pairs = [pair for index, own in places.items() for pair in zip(own, targets[index], strict=True)]
        tempered = log_probs if temperature == 1 else (log_probs / temperature).log_softmax(-1)
        chosen = tempered[_columns(pairs, log_probs.device)]
        found |= zip(places, chosen.split([len(own) for own in places.values()]), strict=True)
    return [found[index] for index in range(len(rows))]


def takes_padding(network: Network) -> bool:
    """Some networks read their padding whatever the attention mask says, as LLaDA's first code did."""
    if network not in _takes_padding:
        attended = torch.tensor([[1, 1, 1, 1, 0, 0, 0, 0]], device=next(network.parameters()).device)
        with without_dropout(network), torch.no_grad():
            first, second = (
                network(input_ids=torch.where(attended > 0, 5, padding), attention_mask=attended).logits[0, :4]
                for padding in (6, 7)
            )
        torch.clear_autocast_cache()  # Or training would go on with weights that were cast without a graph.
        _takes_padding[network] = torch.equal(first, second)
    return _takes_padding[network]


def _batches(network: Network, rows: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    may_pad = len(set(map(len, rows))) > 1 and takes_padding(network)
    most_padding = _MAX_PADDING if may_pad else 0
    batch: list[tuple[int, ...]] = []
    for ids in sorted(rows, key=len, reverse=True):
        width = len(batch[0]) if batch else len(ids)
        is_full = (len(batch) + 1) * width > _TOKENS_PER_PASS
        if batch and (is_full or width - len(ids) > most_padding * width):
            yield batch
            batch = []
        batch.append(ids)
    if batch:
        yield batch


def _logits(network: Network, batch: list[tuple[int, ...]], wanted: list[tuple[int, int]], mask: int) -> torch.Tensor:
    device, width = next(network.parameters()).device, len(batch[0])
    inputs = {"input_ids": torch.tensor([[*ids, *itertools.repeat(mask, width - len(ids))] for ids in batch])}
    if len(batch[-1]) < width:
        inputs["attention_mask"] = (torch.arange(width) < torch.tensor([[len(ids)] for ids in batch])).long()
    lines, positions = _columns(wanted, device)
    is_narrowed = False

    def narrow(_: nn.Module, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        nonlocal is_narrowed
        is_narrowed = True
        return (arguments[0][lines, positions][None], *arguments[1:])

    with ExitStack() as hooks:
        if isinstance(head := network.get_output_embeddings(), nn.Linear):
            hooks.enter_context(head.register_forward_pre_hook(narrow))
        logits = network(**{name: tensor.to(device) for name, tensor in inputs.items()}).logits
    return logits[0] if is_narrowed else logits[lines, positions]


def _columns(pairs: list[tuple[int, int]], device: torch.device) -> tuple[torch.Tensor, ...]:
    return torch.tensor(pairs, dtype=torch.long, device=device).view(-1, 2).unbind(1)
