"""`fair-policy`: finds and saves the mixture whose lowest quantile is highest."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np

from truing.core.components import Check
from truing.core.errors import InputError
from truing.core.findings import Artefact, Picture, Series, Table
from truing.core.fingerprints import derive_seed
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.core.wording import count, number
from truing.fairness import solvers, storage
from truing.fairness.mixtures import FILE, Mixture, learning_for, mixture_for, problem_of
from truing.fairness.problems import Optimiser, Problem
from truing.fairness.reference import Reference
from truing.fairness.rules import Rule
from truing.fairness.settings import FairPolicy, Learning

_SECONDS_WORTH_KEEPING = 0.2
_CALLS_PER_STAKEHOLDER = 8
_POINTS_ON_THE_CURVE = 12
_MOST_MEMBERS_SHOWN = 12
_MOST_COLUMNS = 10


class FairPolicyRemedy:
    work = Work()

    def __init__(self, settings: FairPolicy, subject: Any, scope: Scope) -> None:
        self._settings, self._scope, self._problem = settings, scope, problem_of(subject)
        self._subject, self._learning = subject, learning_for(subject, settings)
        self._optimiser = self._problem.optimiser(self._learning, scope.seed)
        self._size = size = len(self._problem.stakeholders)
        # Where transitions are given, the check finds the true optima, whatever the search learned.
        self._checked_with = {} if self._problem.kind == "decision process" else self._learning.given()
        if settings.solver == "column-generation":
            more = self._optimiser.usual_calls if settings.optimiser_calls is None else settings.optimiser_calls
            self._most_calls, calls = float(size + more), min(more, _CALLS_PER_STAKEHOLDER * size)
        else:
            self._most_calls = math.inf
            calls = solvers.paper_rounds(size, settings.epsilon) * solvers.halvings(settings.epsilon)
        self.helper_work = [Work(replies=calls, helper=self._optimiser)]
        if self._problem.kind == "black box":  # Refuses a policy that cannot be saved, before all the others are found.
            storage.digest(self._optimiser(np.eye(size)[0]))

    def adjust_checks(self, checks: list[Check]) -> list[Check]:
        if isinstance(self._subject, Mixture) and any(vars(check)["policy"] is not None for check in checks):
            raise InputError(f"{self._subject.name} is a policy itself. Drop --policy, from the config too.")
        options = Learning().model_dump() | self._checked_with
        return [check.model_copy(update=options) for check in checks]

    def write(self, subject: Any, staging: Path, scratch: Path) -> Artefact:
        settings, problem, seed = self._settings, self._problem, derive_seed(self._scope.seed, "searching")
        oracle = _Oracle(problem, self._optimiser, self._learning.episodes, seed, scratch)
        reference = Reference(np.array([oracle.answer(unit)[1] for unit in np.eye(self._size)]), seed, problem.grains)
        pool = solvers.Pool(oracle.find, reference.floor, reference.scale, self._most_calls)
        pool.add_optima()
        if settings.solver == "column-generation":
            shares = solvers.column_generation(pool, reference)
        else:
            shares = solvers.multiplicative_weights(pool, reference, settings.epsilon)
        kept = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
        mixture_for(problem, shares[kept], [pool.rules[index] for index in kept], self._checked_with).save(
            staging / FILE
        )
        stopped = ", which is the limit: a higher --optimiser-calls may find a fairer one" if pool.is_spent else ""
        return Artefact(
            path=FILE,
            loader="mixture",
            summary=f"A mixture of {count(len(kept), 'policy', 'policies')}, found by {settings.solver} in "
            f"{count(pool.calls, 'call')} to {self._optimiser.name}{stopped}.",
            details={
                "optimiser_calls": pool.calls,
                "members": len(kept),
                "quantile_in_search": float(reference.quantiles(pool.mixed(shares)).min()),
            },
            pictures=[_course(pool, reference)] if settings.solver == "column-generation" else [],
            tables=[_members(pool, shares, kept[:_MOST_MEMBERS_SHOWN], problem.stakeholders)],
        )


class _Oracle:
    """The optimiser's answers with their returns. Those that took long are kept on disk, for a run that is resumed."""

    def __init__(self, problem: Problem, optimiser: Optimiser, episodes: int | None, seed: int, scratch: Path) -> None:
        self._problem, self._optimiser, self._episodes = problem, optimiser, episodes
        self._scratch, self._seed = scratch, seed
        self._returns: dict[str, np.ndarray] = {}

    def find(self, weights: np.ndarray) -> tuple[Rule, np.ndarray]:
        rule, episodes = self.answer(weights)
        return rule, episodes.mean(axis=0)

    def answer(self, weights: np.ndarray) -> tuple[Rule, np.ndarray]:
        path, start = self._scratch / f"{storage.digest(weights + 0.0)[:24]}.npz", time.monotonic()
        if path.exists():
            rule, episodes = storage.read(path)
            return rule, self._returns.setdefault(storage.digest(rule), episodes)
        rule = self._optimiser(weights)
        if (key := storage.digest(rule)) not in self._returns:
            self._returns[key] = self._problem.returns(rule, self._episodes, self._seed)
        if time.monotonic() - start > _SECONDS_WORTH_KEEPING:
            storage.save(path, (rule, self._returns[key]))
        return rule, self._returns[key]


def _course(pool: solvers.Pool, reference: Reference) -> Picture:
    optima = int(np.searchsorted(pool.found_at, len(pool.floor), "right"))
    sizes = np.unique(np.geomspace(optima, len(pool.rules), _POINTS_ON_THE_CURVE).round().astype(int))
    mixtures = (pool.mixed(solvers.best_mixture(pool.returns[:size], reference)) for size in sizes)
    reached = [float(reference.quantiles(returns).min()) for returns in mixtures]
    calls = [max(len(pool.floor), pool.found_at[size - 1]) for size in sizes]
    return Picture(
        title="The search",
        caption="The best mixture of the policies found so far, on the search's own samples and episodes.",
        x_label="calls to the optimiser",
        y_label="lowest quantile",
        series=[Series(label="best mixture", shape="line", x=[*calls, pool.calls], y=[*reached, reached[-1]])],
    )


def _members(pool: solvers.Pool, shares: np.ndarray, shown: np.ndarray, names: tuple[str, ...]) -> Table:
    returns = (pool.floor + pool.scale * pool.returns)[:, :_MOST_COLUMNS]
    return Table(
        title="The largest members" if len(shown) < np.count_nonzero(shares) else "The members",
        caption="Each one's share of the episodes, and its returns. One episode may serve some stakeholders badly.",
        headings=["Share", *names[:_MOST_COLUMNS]],
        rows=[[number(shares[index], "share"), *map(number, returns[index])] for index in shown],
    )
