"""Reading and adding to the residual stream at chosen tokens of a prompt.

A chosen token is replaced by a negative id, its mark, which a hook turns back as the network is called. So the mark
travels with its token through padding, batching and prefix trees, rows share all that comes before their marks, and no
generated token is ever steered.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from truing.behavior.planning.settings import Position
from truing.behavior.planning.tasks import EncodedPrompt
from truing.models.language.model import LanguageModel
from truing.models.nn.hooks import hooked
from truing.models.nn.layers import find_blocks
from truing.models.text.tokenization import Tokens

OnMarks = Callable[[int, list[int], torch.Tensor], torch.Tensor | None]
"""Gets a layer, the numbers of the marks in a pass, and their states. It may return new states."""


class TokenMarks:
    def __init__(self) -> None:
        self._tokens: list[int] = []

    def mark(self, ids: Sequence[int], position: int) -> tuple[int, ...]:
        """The row with a new mark. Marks are numbered from 0, in the order in which they are put."""
        self._tokens.append(ids[position])
        return (*ids[:position], -len(self._tokens), *ids[position + 1 :])

    @contextmanager
    def watch(self, model: LanguageModel, layers: Iterable[int], on_marks: OnMarks) -> Iterator[None]:
        network, where, numbers = model.load().network, torch.empty(0), list[int]()

        def restore(_: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            nonlocal where, numbers
            ids = keywords["input_ids"]
            where = ids < 0
            if numbers := (-1 - ids[where]).tolist():
                keywords["input_ids"] = ids.index_put((where,), ids.new_tensor([self._tokens[n] for n in numbers]))

        def visit(layer: int, states: torch.Tensor) -> torch.Tensor | None:
            if not numbers:
                return None
            here = where.to(states.device)
            changed = on_marks(layer, numbers, states[here])
            return None if changed is None else states.index_put((here,), changed.to(states.dtype))

        blocks = find_blocks(network)
        with hooked(calls={network: restore}, outputs={blocks[layer]: partial(visit, layer) for layer in layers}):
            yield


class Steering:
    """Rows that each have a vector added to one block's output, at one token."""

    def __init__(self) -> None:
        self._marks = TokenMarks()
        self._vectors: list[tuple[int, torch.Tensor]] = []

    def add(self, ids: Sequence[int], position: int, layer: int, vector: torch.Tensor) -> tuple[int, ...]:
        self._vectors.append((layer, vector))
        return self._marks.mark(ids, position)

    def applied(self, model: LanguageModel) -> AbstractContextManager[None]:
        return self._marks.watch(model, {layer for layer, _ in self._vectors}, self._add_vectors)

    def _add_vectors(self, layer: int, numbers: list[int], states: torch.Tensor) -> torch.Tensor:
        additions = (self._vectors[number] for number in numbers)
        added = torch.stack([vector if at == layer else torch.zeros_like(vector) for at, vector in additions])
        return states.float() + added.to(states.device)


def mean_activations(model: LanguageModel, prompts: Sequence[EncodedPrompt]) -> dict[Position, torch.Tensor]:
    """For each position, the mean residual stream after every block, as (layers, width). One pass for each prompt."""
    marks, positions, rows = TokenMarks(), list(prompts[0].at), []
    stands_for: list[list[bool]] = []
    for prompt in prompts:
        ids = prompt.ids
        for index in sorted(set(prompt.at.values())):  # One token may hold two positions, such as "?\n".
            ids = marks.mark(ids, index)
            stands_for.append([prompt.at[position] == index for position in positions])
        rows.append(Tokens.joined(ids, [0]))
    weights = torch.tensor(stands_for, dtype=torch.float32) / len(prompts)
    totals: dict[int, torch.Tensor] = {}

    def gather(layer: int, numbers: list[int], states: torch.Tensor) -> None:
        totals[layer] = totals.get(layer, 0) + weights[numbers].T @ states.float().cpu()

    layers = range(len(find_blocks(model.skeleton)))
    with marks.watch(model, layers, gather):
        model.score_tokens(rows)
    return dict(zip(positions, torch.stack([totals[layer] for layer in layers], dim=1), strict=True))


def random_like(vector: torch.Tensor, seed: int) -> torch.Tensor:
    """A vector of the same norm, in a random direction."""
    direction = torch.randn(vector.shape, generator=torch.Generator().manual_seed(seed))
    return direction * vector.norm() / direction.norm()


def kl_divergence(steered: torch.Tensor, unsteered: torch.Tensor) -> torch.Tensor:
    """KL(steered, unsteered) at each position, from logits."""
    log_p, log_q = steered.float().log_softmax(-1), unsteered.float().log_softmax(-1)
    return torch.where(log_p > -torch.inf, log_p.exp() * (log_p - log_q), 0).sum(-1).clamp(min=0)
