"""The policy to check: a built-in one such as the utilitarian, a saved mixture, or the user's own."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from truing.core.errors import InputError, first_line, suggest
from truing.core.files import user_path
from truing.core.runs import RECIPE, RunFolder
from truing.data.arrays import read_arrays
from truing.data.cells import column_key
from truing.data.files import read_bytes, read_text
from truing.data.structured import json_values
from truing.fairness import archives, recognition
from truing.fairness.artefact import open_mixture
from truing.fairness.learners.learner import Learner
from truing.fairness.mixtures import Mixture
from truing.fairness.problems.problem import Problem
from truing.fairness.quantiles import solvers
from truing.fairness.rules import Evaluable, Rule
from truing.fairness.settings import MixtureFile

BUILT_IN = ("utilitarian", "normalised-utilitarian", "egalitarian", "random")
_PROBE_EPISODES = 30

Members = list[tuple[float, Evaluable]]


@dataclass(frozen=True)
class Policy:
    label: str
    identity: str
    members: Members | None = None
    """None for a built-in policy, which is yet to be found."""


def from_mixture(mixture: Mixture) -> Policy:
    members: Members = list(zip(mixture.shares.tolist(), mixture.members, strict=True))
    return Policy("the mixture", mixture.fingerprint(), members)


def read_policy(source: Any, problem: Problem) -> Policy:
    """A name is a built-in policy, else a file, else a column of the replies."""
    source, place = BUILT_IN[0] if source is None else source, "--policy"
    if isinstance(source, str | os.PathLike):
        path = user_path(source)
        name = path.name.lower().replace("normalized", "normalised")  # A config puts its own folder before a name.
        if name in BUILT_IN and not os.path.lexists(path):
            if name == "random" and problem.random_policy(0) is None:
                raise InputError(f"Only {problem.name} knows what a random policy is. Give one as policy= instead.")
            return Policy(f"the {name} policy", name)
        if os.path.lexists(path) or path.suffix:
            source, place = _read_file(path), str(path)
        elif problem.kind == recognition.REPLIES:
            source = path.name
        elif problem.kind != recognition.BLACK_BOX:
            raise InputError(f"--policy {source} is no file, and no policy has that name. {suggest(name, BUILT_IN)}")
    if isinstance(source, Mixture):
        source.require_compatible(problem)
        return from_mixture(source)
    rule = problem.as_rule(source, place)
    try:
        identity = archives.digest(rule)
    except archives.Unstorable:  # A function has no content to go by, and is known by its returns.
        identity = archives.digest(problem.returns(rule, _PROBE_EPISODES, 0))
    return Policy("the policy given", identity, [(1.0, rule)])


def find_built_in(
    name: str,
    problem: Problem,
    learner: Learner,
    ranges: np.ndarray,
    returns: Callable[[Rule], np.ndarray],
    seed: int,
) -> Members:
    """`ranges` holds how far each stakeholder's best return lies above its worst."""
    if name == "random":
        random_policy = problem.random_policy(seed)
        return [(1.0, random_policy)] if random_policy else []
    if name != "egalitarian":
        weights = np.ones(len(ranges)) if name == "utilitarian" else 1 / np.where(ranges > 0, ranges, np.inf)
        return [(1.0, learner(weights / weights.sum() if weights.any() else weights))]

    def find(weights: np.ndarray) -> tuple[Rule, np.ndarray]:
        rule = learner(weights)
        return rule, returns(rule).mean(axis=0)

    size = len(ranges)
    # One unit for all, since it is the raw returns that are compared.
    unit = np.full(size, ranges[ranges > 0].min(initial=ranges.max()) or 1.0)
    pool = solvers.Pool(find, np.zeros(size), unit, size + learner.default_max_calls)
    pool.add_optima()
    return [(float(share), rule) for share, rule in zip(solvers.egalitarian(pool), pool.rules, strict=False) if share]


def _read_file(path: Path) -> Any:
    if (path / RECIPE).is_file():
        artefact, file = RunFolder(path).artefact()
        if artefact.loader != MixtureFile.name:
            raise InputError(f"--policy {path} holds no policy. Give the folder of a fair-policy repair.")
        path = file
    suffix = path.suffix.lower()
    if suffix == ".npz":
        arrays = read_arrays(path)
        if recognition.LAYOUT in arrays:
            return open_mixture(None, path)
        if len(arrays) > 1 and "policy" not in arrays:
            raise InputError(f"{path} holds several arrays, and none is called policy. Save it under that name.")
        return arrays.get("policy", next(iter(arrays.values())))
    if suffix == ".npy":
        content = io.BytesIO(read_bytes(path))
        try:
            return np.lib.format.read_array(content, allow_pickle=False)
        except (ValueError, EOFError, MemoryError) as error:
            raise InputError(f"{path} is no array of numbers: {first_line(error)}. Save it with numpy.save.") from None
    if suffix == ".json":
        return next(json_values(read_text(path), path), (0, None))[1]
    if suffix in (".csv", ".tsv"):
        return _from_table(path)
    raise InputError(
        f"--policy {path} is no policy to act with. Give a .npy, .npz, .json or .csv file of actions or probabilities, "
        "or the folder of a fair-policy repair. Load a stable-baselines3 model yourself, and give it from Python."
    )


def _from_table(path: Path) -> np.ndarray:
    """A row for each state: in order, or numbered in a column called `state`."""
    from truing.data.tables.loading import read_table

    frame = read_table(path).frame
    if state := next((name for name in frame if column_key(name) == "state"), None):
        frame = frame.set_index(state).sort_index()
        if list(frame.index) != list(range(len(frame))):
            raise InputError(f"{path}: the column {state} must hold each number from 0 to {len(frame) - 1} once.")
    return frame.to_numpy()
