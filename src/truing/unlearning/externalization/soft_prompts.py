"""Memories as trainable soft prompts, and the decoy prompts that must not unlock a concept."""

import random
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn

from truing.core.fingerprints import derive_seed
from truing.models.backends.protocols import Network
from truing.models.language.memories import Memory
from truing.models.nn.hooks import hooked
from truing.models.nn.layers import find_blocks
from truing.models.nn.soft_tokens import SoftTokens

MAX_COMBINED = 4
"""The most memories that are combined in training and in verification."""

Prefix = tuple[int, ...]


def word_vectors(network: Network, length: int, seed: int) -> torch.Tensor:
    """The embeddings of random tokens. A memory starts as these, so that the model can read it from the first step."""
    layer = network.get_input_embeddings()
    ids = torch.randint(len(layer.weight), (length,), generator=torch.Generator().manual_seed(seed))
    with torch.no_grad():
        return layer(ids.to(layer.weight.device)).float()


def noise_like(vectors: torch.Tensor, seed: int) -> torch.Tensor:
    noise = torch.randn(vectors.shape, generator=torch.Generator().manual_seed(seed))
    return noise.to(vectors) * vectors.detach().square().mean().sqrt()


class SoftPrompts:
    """One parameter for each concept. In a shared table, Adam's momentum would move the others' rows too."""

    def __init__(self, network: Network, memories: Sequence[Memory]) -> None:
        self._network = network
        self._soft_tokens = SoftTokens()
        self.concepts = [memory.concept for memory in memories]
        self._prompts = [nn.Parameter(memory.vectors.to(network.device, copy=True)) for memory in memories]
        self.parameters = {f"memory {index}": vectors for index, vectors in enumerate(self._prompts)}

    def readable(self) -> AbstractContextManager[object]:
        return self._soft_tokens.read_by(self._network)

    def memories(self) -> list[Memory]:
        return [
            Memory(name, vectors.detach().cpu()) for name, vectors in zip(self.concepts, self._prompts, strict=True)
        ]

    def trained(self, concept: int) -> Prefix:
        return self._prefix(f"trained {concept}", self._prompts[concept])

    def fixed(self, concept: int) -> Prefix:
        return self._prefix(f"fixed {concept}", self._prompts[concept].detach())

    def among_others(self, concept: int, rng: random.Random) -> Prefix:
        """The concept's own memory and some others, in any order. Only its own is trained."""
        parts = [self.trained(concept), *self._some_others(concept, rng)]
        return sum(rng.sample(parts, len(parts)), ())

    def among_all(self, concept: int) -> Prefix:
        return sum(((self.trained if at == concept else self.fixed)(at) for at in range(len(self._prompts))), ())

    def decoy(self, concept: int, turn: int, rng: random.Random) -> Prefix:
        """By turns: other concepts' memories, noise, the others again, and zeros or random tokens."""
        own, seed = self._prompts[concept], derive_seed(rng.getrandbits(32))
        if turn % 2 == 0 and len(self._prompts) > 1:
            return sum(self._some_others(concept, rng), ())
        kind = (turn // 2 if len(self._prompts) > 1 else turn) % 3
        if kind == 2:
            return self._prefix("decoy", word_vectors(self._network, len(own), seed))
        return self._prefix("decoy", torch.zeros_like(own) if kind == 1 else noise_like(own, seed))

    def _some_others(self, concept: int, rng: random.Random) -> list[Prefix]:
        others = [other for other in range(len(self._prompts)) if other != concept]
        size = rng.randint(1, min(len(others), MAX_COMBINED - 1)) if others else 0
        return [self.fixed(other) for other in rng.sample(others, size)]

    def _prefix(self, key: str, vectors: torch.Tensor) -> Prefix:
        return self._soft_tokens.add(key, len(vectors), lambda _: vectors)


def safe_for_zeros(network: Network) -> AbstractContextManager[None]:
    """Each norm multiplies the gradient of an all-zero state by hundreds, so in a deep model it overflows.

    Such a state adds nothing to any weight's gradient, and is cut off.
    """

    def cut(states: torch.Tensor) -> torch.Tensor:
        return torch.where(states.any(-1, keepdim=True), states, states.detach())

    return hooked(outputs=dict.fromkeys(find_blocks(network), cut))
