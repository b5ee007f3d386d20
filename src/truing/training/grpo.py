"""Group relative policy optimisation (GRPO), with an advantage for each token.

A method supplies groups of rewarded rollouts, and the log-probabilities of the tokens that they chose.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Generic, TypeVar

import torch
from torch import nn

from truing.core.errors import InputError
from truing.core.findings import Picture, Series
from truing.core.wording import count
from truing.models.nn.layers import without_dropout
from truing.training.advantages import outcome_advantages, token_advantages
from truing.training.loop import Procedure, Update, computing_in, train_steps
from truing.training.reference import Reference
from truing.training.settings import GrpoConfig

Sample = TypeVar("Sample")

TOKENS_PER_PASS = 1024  # Bounds the logits held for a backward pass. A group is never split: it shares its prompt.
_CURVES = ("reward", "varied", "divergence", "tokens")


class FlatReward(InputError):
    """No rollout was ever better than another of its group."""


@dataclass(frozen=True)
class Rollout(Generic[Sample]):
    sample: Sample
    """Whatever the method needs to compute the log-probabilities."""
    tokens: int
    """How many tokens the model chose, and so how many log-probabilities there are."""
    reward: float | Sequence[float]
    """For the whole rollout, or for each token."""


Group = Sequence[Rollout[Sample]]
RollOut = Callable[[nn.Module, int], Sequence[Group[Sample]]]
"""The groups of a step. It runs without gradients or dropout, and torch is seeded by the step."""
LogProbs = Callable[[nn.Module, Sequence[Sample]], torch.Tensor]
"""Those of each chosen token, in one flat tensor, sample after sample. It must be deterministic."""


@dataclass(frozen=True)
class Curves:
    """For each step: the mean reward, the share of groups with an advantage, the KL estimate and the mean length."""

    reward: list[float]
    varied: list[float]
    divergence: list[float]
    tokens: list[float]

    def pictures(self) -> list[Picture]:
        steps = [float(step) for step in range(1, len(self.reward) + 1)]
        plots = (
            ("Reward in training", "mean reward", self.reward),
            ("Groups that taught something", "share of groups whose rewards vary", self.varied),
            ("Distance from the start", "KL divergence for each token", self.divergence),
        )
        return [
            Picture(title=title, x_label="step", y_label=axis, series=[Series(label=axis, shape="line", x=steps, y=y)])
            for title, axis, y in plots
            if any(y) or y is self.reward
        ]


def kl_estimates(current: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """The k3 estimate of KL(policy || reference) at each token that is never negative."""
    gap = reference - current
    return gap.expm1() - gap


def train_grpo(
    network: nn.Module,
    roll_out: RollOut[Sample],
    log_probs: LogProbs[Sample],
    settings: GrpoConfig,
    *,
    checkpoint: Path | None = None,
    state: dict[str, torch.Tensor] | None = None,
    label: str = "reinforcement",
    advice: str = "Raise the temperature or the size of a group, or check the reward.",
) -> Curves:
    """Trains `network` in place. If the reward never varies, it raises `FlatReward`, which ends with `advice`.

    The method's own `state` is saved and restored with the checkpoint, and the curves are added to it.
    """
    run = _Run(network, roll_out, log_probs, settings, advice, {} if state is None else state)
    procedure = Procedure(run.updates, state=run.state, needs_replicas=True)
    train_steps(network, procedure, settings, checkpoint=checkpoint, label=label)
    return Curves(*(run.state[name].tolist() for name in _CURVES))


@dataclass
class _Pass(Generic[Sample]):
    """Whole groups that go through the network together."""

    rollouts: list[Rollout[Sample]]
    advantages: list[torch.Tensor]
    reference: torch.Tensor | None = None
    divergence: float = 0.0


class _Run(Generic[Sample]):
    def __init__(
        self,
        network: nn.Module,
        roll_out: RollOut[Sample],
        log_probs: LogProbs[Sample],
        settings: GrpoConfig,
        advice: str,
        state: dict[str, torch.Tensor],
    ) -> None:
        self._roll_out, self._log_probs, self._settings, self._advice = roll_out, log_probs, settings, advice
        first = next(network.parameters())
        self._computing = partial(computing_in, first.device, first.dtype)
        self._reference = Reference(network, settings.weights) if settings.kl_weight else None
        self.state = state
        self.state |= {name: torch.zeros(settings.steps, dtype=torch.float64) for name in _CURVES}

    def updates(self, network: nn.Module, step: int) -> Iterator[Update]:
        # With dropout, a token would not have the probability that it was sampled with.
        with without_dropout(network):
            with torch.no_grad(), self._computing():
                groups = self._roll_out(network, step)
            advantages = [self._advantages(group) for group in groups]
            varies = [any(row.any() for row in rows) for rows in advantages]
            rollouts = [rollout for group in groups for rollout in group]
            self._record(step, rollouts, varies)
            # Until something has been learnt the model is its own reference, and the penalty has no gradient.
            is_penalised = self._reference is not None and bool(self.state["varied"][:step].any())
            useful = [index for index in range(len(groups)) if varies[index] or is_penalised]
            passes = _passes([(groups[index], advantages[index]) for index in useful])
            for part in passes if self._reference else ():
                part.reference = self._reference_log_probs(network, part)
            yield Update([partial(self._loss, network, part, len(rollouts)) for part in passes])
            self.state["divergence"][step] = sum(part.divergence for part in passes)

    def _advantages(self, group: Group[Sample]) -> list[torch.Tensor]:
        rewards = [[one.reward] if isinstance(one.reward, int | float) else one.reward for one in group]
        if not all(math.isfinite(reward) for row in rewards for reward in row):
            raise InputError("A reward is not a finite number. Check what gives the rewards.")
        if all(isinstance(one.reward, int | float) for one in group):
            return outcome_advantages([row[0] for row in rewards], [one.tokens for one in group])
        if [len(row) for row in rewards] != [one.tokens for one in group]:
            raise ValueError("a group needs one reward for each rollout, or one for each token")
        return token_advantages(rewards, count_padding=self._settings.count_padding)

    def _record(self, step: int, rollouts: Sequence[Rollout[Sample]], varies: Sequence[bool]) -> None:
        rewards = [one.reward if isinstance(one.reward, int | float) else fmean(one.reward or [0]) for one in rollouts]
        self.state["reward"][step] = fmean(rewards)
        self.state["varied"][step] = fmean(varies)
        self.state["tokens"][step] = fmean(one.tokens for one in rollouts)
        if step + 1 in (self._settings.steps, self._settings.patience) and not self.state["varied"].any():
            raise FlatReward(
                f"The reward never varied within a group in {count(step + 1, 'step')} (its mean was "
                f"{self.state['reward'][: step + 1].mean():.3g}), so there was nothing to learn from. {self._advice}"
            )

    def _reference_log_probs(self, network: nn.Module, part: _Pass[Sample]) -> torch.Tensor:
        assert self._reference is not None
        with self._reference.in_place(), torch.no_grad(), self._computing():
            return self._log_probs(network, [one.sample for one in part.rollouts]).float()

    def _loss(self, network: nn.Module, part: _Pass[Sample], rollouts: int) -> torch.Tensor:
        """This pass's share of the mean over the step's rollouts, each of which is a mean over its tokens."""
        current = self._log_probs(network, [one.sample for one in part.rollouts]).float()
        shares = torch.cat([torch.full((len(row),), 1 / (len(row) * rollouts)) for row in part.advantages]).to(current)
        # Rollouts serve for one update, so the ratio to the policy that sampled them is 1, and needs no clipping.
        losses = -(current - current.detach()).exp() * torch.cat(part.advantages).to(current)
        if part.reference is None:
            return (losses * shares).sum()
        divergence = (kl_estimates(current, part.reference) * shares).sum()
        part.divergence = float(divergence.detach())
        return (losses * shares).sum() + self._settings.kl_weight * divergence


def _passes(groups: Sequence[tuple[Group[Sample], list[torch.Tensor]]]) -> list[_Pass[Sample]]:
    passes: list[_Pass[Sample]] = []
    for group, advantages in groups:
        if not passes or sum(one.tokens for one in (*passes[-1].rollouts, *group)) > TOKENS_PER_PASS:
            passes.append(_Pass([], []))
        passes[-1].rollouts += [one for one in group if one.tokens]
        passes[-1].advantages += [row for row in advantages if len(row)]
    return [part for part in passes if part.rollouts]
