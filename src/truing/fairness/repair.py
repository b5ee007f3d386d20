"""`fair-policy`: finds and saves the mixture whose lowest quantile is highest."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from truing.core.components import Check
from truing.core.findings import Artefact
from truing.core.fingerprints import derive_seed
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.core.wording import count
from truing.fairness import archives, figures, recognition
from truing.fairness.artefact import FILE, save_mixture, save_training_rows
from truing.fairness.learners.learner import Learner
from truing.fairness.mixtures import problem_of, refuse_second_policy, resolve_learner_options
from truing.fairness.problems.problem import Problem
from truing.fairness.problems.replies import Replies
from truing.fairness.quantiles import solvers
from truing.fairness.quantiles.reference import Reference
from truing.fairness.rules import Rule
from truing.fairness.settings import FairPolicy, LearnerOptions, MixtureFile, QuantileFairness

MIN_SECONDS_TO_CACHE = 0.2
_CALLS_PER_STAKEHOLDER = 8  # About what column generation takes, for the estimate of time.


class FairPolicyRepairImpl(RepairImpl):
    def __init__(self, settings: FairPolicy, subject: Any, scope: Scope) -> None:
        self._settings, self._scope, self._problem = settings, scope, problem_of(subject)
        self._subject, self._learning = subject, resolve_learner_options(subject, settings)
        self._learner = self._problem.learner(self._learning, scope.seed)
        self._size = size = len(self._problem.stakeholders)
        # Where transitions are given, the check finds the true optima, whatever the search learned.
        self._check_options = {} if self._problem.kind == recognition.PROCESS else self._learning.given()
        if settings.solver == "column-generation":
            more = self._learner.default_max_calls if settings.max_learner_calls is None else settings.max_learner_calls
            self._max_calls, calls = float(size + more), min(more, _CALLS_PER_STAKEHOLDER * size)
        else:
            self._max_calls = math.inf
            calls = solvers.paper_rounds(size, settings.solver_tolerance) * solvers.bisection_steps(
                settings.solver_tolerance
            )
        self.helper_work = [Work(replies=calls, helper=self._learner)]
        # Refuses a policy that cannot be saved, before all the others are found.
        if self._problem.kind == recognition.BLACK_BOX:
            archives.digest(self._learner(np.eye(size)[0]))

    def adjust_checks(self, checks: Sequence[Check]) -> Sequence[Check]:
        for check in checks:
            if isinstance(check, QuantileFairness):
                refuse_second_policy(self._subject, check.policy)
        options = LearnerOptions().model_dump() | self._check_options
        return [check.model_copy(update=options) for check in checks]

    def write(self, subject: Any, staging: Path, scratch: Path) -> Artefact:
        settings, problem, seed = self._settings, self._problem, derive_seed(self._scope.seed, "searching")
        oracle = _Oracle(problem, self._learner, self._learning.episodes, seed, scratch)
        reference = Reference(
            np.array([oracle.answer(unit)[1] for unit in np.eye(self._size)]), seed, problem.resolutions
        )
        pool = solvers.Pool(oracle.find, reference.floor, reference.scale, self._max_calls)
        pool.add_optima()
        if settings.solver == "column-generation":
            shares = solvers.column_generation(pool, reference)
        else:
            shares = solvers.multiplicative_weights(pool, reference, settings.solver_tolerance)
        kept = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
        members: list[Any] = [pool.rules[index] for index in kept]
        save_mixture(staging, shares[kept], members, problem, self._check_options)
        to_train_on = ""
        if isinstance(problem, Replies):
            to_train_on = save_training_rows(staging, [*problem.preferences(members, shares[kept], seed)])
        stopped = (
            ", which is the limit: a higher --max-learner-calls may find a fairer one" if pool.is_exhausted else ""
        )
        return Artefact(
            path=FILE,
            loader=MixtureFile.name,
            summary=f"A mixture of {count(len(kept), 'policy', 'policies')}, found by {settings.solver} in "
            f"{count(pool.calls, 'call')} to {self._learner.name}{stopped}.{to_train_on}",
            details={
                "learner_calls": pool.calls,
                "members": len(kept),
                "quantile_in_search": float(reference.quantiles(pool.mixed(shares)).min()),
            },
            pictures=[figures.plot_search(pool, reference)] if settings.solver == "column-generation" else [],
            tables=[figures.members_table(pool, shares, kept, problem.stakeholders)],
        )


class _Oracle:
    """The learner's policies with their returns. Slow ones are cached on disk, for a run that is resumed."""

    def __init__(self, problem: Problem, learner: Learner, episodes: int | None, seed: int, scratch: Path) -> None:
        self._problem, self._learner, self._episodes = problem, learner, episodes
        self._scratch, self._seed = scratch, seed
        self._returns: dict[str, np.ndarray] = {}

    def find(self, weights: np.ndarray) -> tuple[Rule, np.ndarray]:
        rule, episodes = self.answer(weights)
        return rule, episodes.mean(axis=0)

    def answer(self, weights: np.ndarray) -> tuple[Rule, np.ndarray]:
        path, start = self._scratch / f"{archives.digest(weights + 0.0)[:24]}.npz", time.monotonic()
        if path.exists():
            rule, episodes = archives.read(path)
            return rule, self._returns.setdefault(archives.digest(rule), episodes)
        rule = self._learner(weights)
        if (key := archives.digest(rule)) not in self._returns:
            self._returns[key] = self._problem.returns(rule, self._episodes, self._seed)
        if time.monotonic() - start > MIN_SECONDS_TO_CACHE:
            archives.save(path, (rule, self._returns[key]))
        return rule, self._returns[key]
