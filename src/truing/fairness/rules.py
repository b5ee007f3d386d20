"""Decision rules: policies as plain arrays, saved without pickle, that act without the library that trained them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from truing.core.errors import InputError

_TIE = 1e-9  # Weighted scores within this share of one another differ by rounding alone.


class Rule(ABC):
    @abstractmethod
    def act(self, observation: Any) -> Any: ...


@dataclass(eq=False)
class ActionTable(Rule):
    """An action for each state."""

    actions: np.ndarray

    def act(self, observation: Any) -> int:
        state = np.asarray(observation)
        if state.size != 1 or state.dtype.kind not in "iu" or not 0 <= state.item() < len(self.actions):
            raise InputError(f"A state is a whole number from 0 to {len(self.actions) - 1}, not {observation!r:.60}.")
        return int(self.actions[state.item()])


@dataclass(eq=False)
class LookupTable(Rule):
    """An action for each observation that was met. Any other is treated as the nearest of those."""

    observations: np.ndarray
    actions: np.ndarray

    def act(self, observation: Any) -> int:
        parts = _flatten_checked(observation, self.observations.shape[1])
        row = self._rows.get(tuple(parts.tolist()))
        return int(self.actions[np.abs(self.observations - parts).sum(axis=1).argmin() if row is None else row])

    @cached_property
    def _rows(self) -> dict[tuple[float, ...], int]:
        return {tuple(parts): row for row, parts in enumerate(self.observations.tolist())}


@dataclass(eq=False)
class ObservationEncoder:
    """From an observation to a network's input: `(part - centre) / radius`, or one-hot where a part has `levels`."""

    centre: np.ndarray
    radius: np.ndarray
    levels: np.ndarray

    def __call__(self, observation: Any) -> np.ndarray:
        parts = (_flatten_checked(observation, len(self.centre)) - self.centre) / self.radius
        source, level = self._layout
        return np.where(level < 0, parts[source], parts[source] == level).astype(np.float32)

    @property
    def size(self) -> int:
        return len(self._layout[0])

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray]:
        levels = [np.arange(size) if size else np.array([-1]) for size in self.levels]
        return np.repeat(np.arange(len(levels)), list(map(len, levels))), np.concatenate(levels)


@dataclass(eq=False)
class MlpRule(Rule):
    """An MLP policy. Its output is the `best` of the actions from `low` on, or is `clipped` or `squashed` to a box."""

    encoder: ObservationEncoder
    layers: list[tuple[np.ndarray, np.ndarray]]
    activation: str
    output: str
    low: np.ndarray
    high: np.ndarray

    def act(self, observation: Any) -> Any:
        values = self.encoder(observation)
        for depth, (weight, bias) in enumerate(self.layers):
            if depth:
                values = np.tanh(values) if self.activation == "tanh" else np.maximum(values, 0)
            values = weight @ values + bias
        if self.output == "best":
            return int(self.low + values.argmax())
        values = values.reshape(self.low.shape)
        if self.output == "squashed":
            values = self.low + (np.tanh(values) + 1) / 2 * (self.high - self.low)
        return values.clip(self.low, self.high).astype(self.low.dtype)


@dataclass(eq=False)
class Ranker(Rule):
    """Chooses the reply with the highest weighted score. `tie_weights` decide between equals."""

    weights: np.ndarray
    tie_weights: np.ndarray

    def act(self, observation: Any) -> int:
        return int(self.choose(observation, np.zeros(1, dtype=int))[0])

    def choose(self, scores: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The chosen row for each prompt, where a prompt's rows run from its start to the next."""
        sizes = np.diff(starts, append=len(scores))
        gains = scores - np.repeat(np.maximum.reduceat(scores, starts), sizes, axis=0)
        is_open = np.ones(len(scores), dtype=bool)
        for weights in (self.weights, self.tie_weights):
            values = np.where(is_open, gains @ weights, -np.inf)
            best = np.maximum.reduceat(values, starts)
            is_open = values >= np.repeat(best - _TIE * np.abs(best), sizes)
        return np.minimum.reduceat(np.where(is_open, np.arange(len(scores)), len(scores)), starts)


@dataclass(eq=False)
class OpaqueRule(Rule):
    """Whatever the user's own `optimise` returned."""

    policy: Any

    def act(self, observation: Any) -> Any:
        raise InputError("Only your own code can act with what your optimise returned. Get that policy from reset().")


@dataclass(eq=False)
class CallableRule(Rule):
    """A function from an observation to an action."""

    function: Callable[[Any], Any]

    def act(self, observation: Any) -> Any:
        return self.function(observation)


@dataclass(eq=False)
class ActionProbabilities:
    """A probability for each state and action, or for each reply. It is evaluated exactly, and never acts."""

    probabilities: np.ndarray


Evaluable = Rule | ActionProbabilities


def flatten(observation: Any) -> np.ndarray:
    """The numbers in an observation. A dictionary's come in the order of its sorted keys."""
    if isinstance(observation, Mapping):
        observation = tuple(observation[key] for key in sorted(observation))
    if isinstance(observation, tuple):
        return np.concatenate([flatten(part) for part in observation])
    return np.asarray(observation, dtype=float).ravel()


def _flatten_checked(observation: Any, size: int) -> np.ndarray:
    parts = flatten(observation)
    if len(parts) != size:
        raise InputError(
            f"This policy takes observations of {size} numbers, and got one of {len(parts)}. "
            "Use it in the environment that it was made for."
        )
    return parts
