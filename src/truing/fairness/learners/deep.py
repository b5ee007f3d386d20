"""Deep RL with stable-baselines3. The trained policy is exported to plain arrays."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from truing.core import progress
from truing.fairness.learners.simulators import ObservationSpec, Simulator
from truing.fairness.rules import MlpRule, ObservationEncoder

_MAX_BOUND = 1e6  # Environments write "unbounded" as the largest float.
_STEPS_PER_UPDATE = 512


def train(simulator: Simulator, algorithm: str, weights: np.ndarray, steps: int, seed: int) -> MlpRule:
    encoder = build_encoder(simulator.observations)
    with _fork_rngs(), torch.enable_grad(), progress.task(f"Training {algorithm}", steps, logged=False) as tick:
        model = build_model(
            ScalarisedEnv(simulator, encoder, weights), algorithm, simulator.discount, steps, seed % 2**32
        )
        model.learn(steps, callback=lambda *_: tick(1) or True)
    return export_policy(model, encoder, simulator)


def export_policy(model: Any, encoder: ObservationEncoder, simulator: Simulator) -> MlpRule:
    policy, actions = model.policy, simulator.actions
    if isinstance(model, stable_baselines3.PPO):
        modules, activation, box = [*policy.mlp_extractor.policy_net, policy.action_net], "tanh", "clipped"
    elif isinstance(model, stable_baselines3.SAC):
        modules, activation, box = [*policy.actor.latent_pi, policy.actor.mu], "relu", "squashed"
    else:
        modules, activation, box = list(policy.q_net.q_net), "relu", ""
    linear = (module for module in modules if isinstance(module, torch.nn.Linear))
    layers = [(layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in linear]
    return MlpRule(encoder, layers, activation, "best" if actions.is_discrete else box, actions.low, actions.high)


def build_model(environment: "ScalarisedEnv", algorithm: str, discount: float, steps: int, seed: int) -> Any:
    # The learners' learning rates suit returns near 1, and a stakeholder's may be of any size.
    scaled = VecNormalize(DummyVecEnv([lambda: environment]), norm_obs=False, gamma=discount)
    options: dict[str, Any] = {"buffer_size": steps}
    if algorithm == "ppo":
        options = {"n_steps": _STEPS_PER_UPDATE, "batch_size": 128, "ent_coef": 0.01, "learning_rate": 1e-3}
    elif algorithm == "dqn":
        options |= {"target_update_interval": _STEPS_PER_UPDATE, "exploration_fraction": 0.5, "learning_rate": 1e-3}
    # Networks this small train faster on a CPU than on a GPU.
    kind = getattr(stable_baselines3, algorithm.upper())
    model = kind("MlpPolicy", scaled, gamma=discount, seed=seed, device="cpu", **options)
    model.set_logger(Logger(None, []))  # The default one leaves a folder behind for each model.
    return model


def build_encoder(observations: ObservationSpec) -> ObservationEncoder:
    is_bounded = (np.maximum(-observations.low, observations.high) < _MAX_BOUND) & (
        observations.high > observations.low
    )
    low, high = np.where(is_bounded, observations.low, -1), np.where(is_bounded, observations.high, 1)
    centre = np.where(observations.is_category, observations.low, (low + high) / 2)
    radius = np.where(observations.is_category, 1, (high - low) / 2)
    return ObservationEncoder(
        centre, radius, np.where(observations.is_category, observations.high - observations.low + 1, 0).astype(int)
    )


class ScalarisedEnv(gymnasium.Env):
    def __init__(self, simulator: Simulator, encoder: ObservationEncoder, weights: np.ndarray) -> None:
        self._simulator, self._encoder, self._weights = simulator, encoder, weights
        spaces, actions = gymnasium.spaces, simulator.actions
        self.observation_space = spaces.Box(-np.inf, np.inf, (encoder.size,), np.float32)
        if actions.is_discrete:
            self.action_space = spaces.Discrete(int(actions.high - actions.low) + 1)
        else:
            self.action_space = spaces.Box(actions.low, actions.high, dtype=actions.low.dtype)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        return self._encoder(self._simulator.reset(seed)), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        actions = self._simulator.actions
        observation, rewards, *ends = self._simulator.step(int(actions.low + action) if actions.is_discrete else action)
        return self._encoder(observation), float(rewards @ self._weights), bool(ends[0]), bool(ends[1]), {}


@contextmanager
def _fork_rngs() -> Iterator[None]:
    """Stable-baselines3 seeds the global generators, which belong to the caller."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
