"""An MO-Gymnasium environment as a subject. Its returns come from rollouts, and its optima from a learner."""

import copy
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from truing.core import progress
from truing.core.errors import InputError, first_line, suggest
from truing.core.extras import require
from truing.core.fingerprints import derive_seed
from truing.core.wording import count
from truing.fairness import archives, recognition
from truing.fairness.learners.learner import Learner
from truing.fairness.learners.selection import build_learner
from truing.fairness.learners.simulators import ActionSpec, ObservationSpec
from truing.fairness.problems.problem import Problem, stakeholder_names
from truing.fairness.problems.validation import as_numbers
from truing.fairness.rules import CallableRule, LookupTable, MlpRule, Rule
from truing.fairness.settings import DEFAULT_EPISODES, EnvironmentKind, LearnerOptions

_DEFAULT_HORIZON = 1000
_PROBE_EPISODES = 8  # Those of the random policy, by which a live environment is fingerprinted.
_OWN_CODE = "Give your own optimise and evaluate from Python instead."


def open_environment(settings: EnvironmentKind, target: Any) -> "Environment":
    if not isinstance(target, str):
        if settings.env_options:
            raise InputError("--env-options is for an environment named by its id, and this one is made. Drop it.")
        name = target.spec.id if getattr(target, "spec", None) else type(target.unwrapped).__name__
        return Environment(name, _copy_env(target), settings, None)
    require("mo_gymnasium", f"The environment {target}")
    if target not in (known := recognition.environment_ids()):
        ours = [name for name, is_ours in known.items() if is_ours]
        raise InputError(f"There is no environment called {target!r}. {suggest(target, ours)}")
    import mo_gymnasium

    limit = {"max_episode_steps": settings.horizon} if settings.horizon else {}
    try:
        with warnings.catch_warnings(action="ignore"):  # About the precision of the environment's own spaces.
            made = mo_gymnasium.make(target, **(settings.env_options or {}) | limit)
    except Exception as error:  # Each environment fails in its own way on a missing library or a wrong option.
        raise InputError(f"Cannot make {target}: {first_line(error)}. Check its needs and --env-options.") from None
    return Environment(target, made, settings, {"target": target, "options": settings.model_dump()})


class Environment(Problem):
    kind = recognition.ENVIRONMENT

    def __init__(self, name: str, env: Any, settings: EnvironmentKind, origin: dict[str, Any] | None) -> None:
        self._env, self.discount, self._steps = env, settings.discount, 0
        own_limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
        self.horizon = settings.horizon or own_limit or _DEFAULT_HORIZON
        self.observations = _observation_spec(env.observation_space, name)
        self.actions = _action_spec(env.action_space, name)
        env.reset(seed=0)
        reward = env.step(self.random_policy(0).act(None))[1]
        if np.ndim(reward) != 1:
            raise InputError(
                f"{name} gives {count(np.size(reward), 'reward')} a step, not as a vector. It needs one for each "
                "stakeholder, as MO-Gymnasium's environments give without the LinearReward wrapper."
            )
        super().__init__(name, stakeholder_names(settings.stakeholders, len(reward), name), origin)

    def reset(self, seed: int | None = None) -> Any:
        self._steps = 0
        return self._env.reset(seed=seed)[0]

    def step(self, action: Any) -> tuple[Any, np.ndarray, bool, bool]:
        observation, given, terminated, truncated, _ = self._env.step(action)
        self._steps += 1
        reward = np.array(given, dtype=float)
        if reward.shape != (len(self.stakeholders),) or not np.isfinite(reward.sum()):
            place = f"{self.name}, step {self._steps} of an episode, after the action {action}: reward"
            as_numbers(reward, place)
            raise InputError(f"{place} has the shape {reward.shape}, and had {(len(self.stakeholders),)} at first.")
        return observation, reward, terminated, truncated or self._steps >= self.horizon

    def returns(self, rule: Rule, episodes: int | None, seed: int) -> np.ndarray:
        """Rollouts with common random numbers: every policy gets the same seeds, so most noise cancels between them."""
        totals = np.zeros((episodes or DEFAULT_EPISODES, len(self.stakeholders)))
        for episode in progress.track(range(len(totals)), "Rolling out", logged=False):
            observation, weight, is_over = self.reset(derive_seed(seed, episode) % 2**32), 1.0, False
            while not is_over:
                observation, reward, terminated, truncated = self.step(rule.act(observation))
                totals[episode] += weight * reward
                weight, is_over = weight * self.discount, terminated or truncated
        return totals

    def as_rule(self, policy: Any, place: str) -> Rule:
        is_model = hasattr(policy, "predict")
        if not is_model and not callable(policy):
            raise InputError(
                f"{place} cannot act in {self.name}. Give the folder of a fair-policy repair or, from Python, "
                "a function from an observation to an action, or a stable-baselines3 model."
            )

        def act(observation: Any) -> Any:
            action = policy.predict(observation, deterministic=True)[0] if is_model else policy(observation)
            values, space = as_numbers(action, f"{place}: its action"), self._env.action_space
            if self.actions.is_discrete and values.size == 1 and values.item() % 1 == 0 and int(values.item()) in space:
                return int(values.item())
            if not self.actions.is_discrete and values.shape == space.shape:
                return values.astype(space.dtype)
            raise InputError(f"{place} chose the action {action!r:.60}, and {self.name} takes {space}.")

        return CallableRule(act)

    def accepts(self, rule: Rule) -> bool:
        if isinstance(rule, LookupTable):
            low, high = self.actions.low, self.actions.high
            can_act = self.actions.is_discrete and low <= rule.actions.min() <= rule.actions.max() <= high
            return bool(can_act and rule.observations.shape[1] == len(self.observations.low))
        if not isinstance(rule, MlpRule) or len(rule.encoder.centre) != len(self.observations.low):
            return False
        return np.array_equal(rule.low, self.actions.low) and np.array_equal(rule.high, self.actions.high)

    def random_policy(self, seed: int) -> Rule:
        space = copy.deepcopy(self._env.action_space)
        space.seed(seed)
        return CallableRule(lambda _: space.sample())

    def fingerprint(self) -> str:
        return self._fingerprint

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"discount": self.discount, "horizon": self.horizon}

    @cached_property
    def _fingerprint(self) -> str:
        """A live environment may have been changed in any way, so it is known by how it behaves too."""
        behaviour = self.origin or self.returns(self.random_policy(0), _PROBE_EPISODES, 0)
        options = None if self.origin else repr(getattr(getattr(self._env, "spec", None), "kwargs", None))
        return archives.digest([self.name, options, behaviour, self.discount, self.horizon, self.stakeholders])

    def _make_learner(self, learning: LearnerOptions, seed: int) -> Learner:
        if learning.learner == "policy-iteration":
            raise InputError(f"policy-iteration needs transitions, which {self.name} does not give. Drop --learner.")
        return build_learner(self, learning, seed)


def _copy_env(env: Any) -> Any:
    """A plain deep copy would build the environment anew from its arguments, and lose later changes to it."""
    inner = env.unwrapped
    try:
        twin = object.__new__(type(inner))
        copies = {id(inner): twin}
        vars(twin).update(copy.deepcopy(vars(inner), copies))
        return copy.deepcopy(env, copies)
    except Exception:  # A simulator in C, or a connection, cannot be copied. It is stepped where it is.
        return env


def _observation_spec(space: Any, name: str) -> ObservationSpec:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = [space[key] for key in sorted(space)] if isinstance(space, Mapping) else space
        columns = zip(*(vars(_observation_spec(one, name)).values() for one in inner), strict=True)
        return ObservationSpec(*map(np.concatenate, columns))
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        low, high = space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape), np.ones(space.shape)
    else:
        raise InputError(f"{name} has observations of the kind {type(space).__name__}, not numbers. {_OWN_CODE}")
    low, high = np.ravel(low).astype(float), np.ravel(high).astype(float)
    is_category = not isinstance(space, spaces.Box | spaces.MultiBinary)
    return ObservationSpec(low, high, np.full(len(low), space.dtype.kind in "biu"), np.full(len(low), is_category))


def _action_spec(space: Any, name: str) -> ActionSpec:
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return ActionSpec(np.array(space.start), np.array(space.start + space.n - 1), is_discrete=True)
    if not isinstance(space, spaces.Box):
        raise InputError(f"{name} has actions of the kind {type(space).__name__}, not Discrete or Box. {_OWN_CODE}")
    return ActionSpec(space.low, space.high, is_discrete=False)
