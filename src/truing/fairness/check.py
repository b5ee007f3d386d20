"""`quantile-fairness`: each stakeholder's return, as a quantile among all mixtures of the optimal policies."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial
from truing.core.fingerprints import derive_seed
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import flag
from truing.fairness import policies, recognition
from truing.fairness.learners.learner import Learner
from truing.fairness.metrics import OPTIMA, POLICY, RETURNS, FairnessEvaluator, read_baseline_returns
from truing.fairness.mixtures import Mixture, problem_of, refuse_second_policy, resolve_learner_options
from truing.fairness.problems.problem import Problem
from truing.fairness.rules import Evaluable
from truing.fairness.settings import LearnerOptions, QuantileFairness


@dataclass(frozen=True)
class _Item:
    id: str
    weights: np.ndarray | None = None


class FairnessCheckImpl(CheckImpl):
    def __init__(self, settings: QuantileFairness, scope: Scope) -> None:
        if scope.limit:
            raise InputError("quantile-fairness has no list of items to cut short. Drop --limit.")
        self._settings, self._scope = settings, scope
        self._learning: LearnerOptions = settings
        self._is_first = True
        self._policies: dict[str, policies.Policy] = {}
        self._evaluator = FairnessEvaluator(derive_seed(scope.seed, "verifying"))

    def admit(self, subject: Any) -> dict[str, Work]:
        """An original comes first, and the subject then has its optima learned in the same way."""
        problem, settings = problem_of(subject), self._settings
        is_original = self._is_first and self._scope.has_original
        if self._is_first:
            self._learning, self._is_first = resolve_learner_options(subject, settings), False
        for note in problem.notes:
            self._scope.note(note)
        if not isinstance(subject, Mixture):
            policy = self._policies[problem.fingerprint()] = policies.read_policy(settings.policy, problem)
            source = policy.identity if settings.policy is None else settings.policy
            self._scope.read("policy", source, lambda _: policy.identity)
        elif not is_original and not self._policies:  # Otherwise --policy may be meant for the other of the two.
            refuse_second_policy(subject, settings.policy)
        idle = [name for name in settings.given() if name != "episodes"]
        if idle and problem.kind == recognition.PROCESS:
            raise InputError(
                f"The optima of {problem.name} are found exactly, so {flag(idle[0])} is for fair-policy only. Drop it."
            )
        return {QuantileFairness.name: Work(replies=len(problem.stakeholders) + 1, helper=self._learner(problem))}

    def measure(self, subject: Any, evidence: Evidence) -> None:
        self._measure_baselines(problem_of(subject), evidence)

        def examined(_: list[_Item]) -> list[Row]:
            return [self._policy_row(subject, evidence)]

        evidence.collect(RETURNS, [_Item(POLICY)], examined, batch_size=1, label="Returns of the policy")

    def judge(self, trial: Trial, card: Scorecard) -> str:
        return self._evaluator.evaluate(trial, card)

    def _measure_baselines(self, problem: Problem, evidence: Evidence) -> None:
        """Each stakeholder's optimum, and its worst policy or else the random one. They belong to the whole run."""
        learner, key, seed = self._learner(problem), _key(problem), self._scope.seed
        units = list(enumerate(np.eye(len(problem.stakeholders))))
        items = [_Item(f"{key}/best/{index}", unit) for index, unit in units]
        if learner.is_exact:
            items += [_Item(f"{key}/worst/{index}", -unit) for index, unit in units]
        elif problem.random_policy(seed):
            items.append(_Item(f"{key}/random"))

        def measure_baseline(item: _Item) -> Row:
            rule = problem.random_policy(seed) if item.weights is None else learner(item.weights)
            return {"returns": self._returns(problem, rule).tolist() if rule else None}

        evidence.common.collect(OPTIMA, items, lambda batch: map(measure_baseline, batch), batch_size=1, label="Optima")

    def _policy_row(self, subject: Any, evidence: Evidence) -> Row:
        problem = problem_of(subject)
        learner, key = self._learner(problem), _key(problem)
        policy = (
            policies.from_mixture(subject) if isinstance(subject, Mixture) else self._policies[problem.fingerprint()]
        )
        ranges = np.ptp(np.concatenate(read_baseline_returns(evidence, key)).mean(axis=1), axis=0)
        searched = partial(self._returns, problem, purpose="searching")
        members = policy.members or policies.find_built_in(
            policy.identity, problem, learner, ranges, searched, self._scope.seed
        )
        each = np.array([self._returns(problem, rule) for _, rule in members])
        return {
            "problem": key,
            "kind": problem.kind,
            "label": policy.label,
            "stakeholders": problem.stakeholders,
            "learner": learner.name,
            "exact": learner.is_exact,
            "grains": None if problem.resolutions is None else problem.resolutions.tolist(),
            "returns": np.tensordot([share for share, _ in members], each, 1).tolist(),
            # For each stakeholder, the episodes of the member that serves it best, which its optimum has to match.
            "best_member": each[each.mean(axis=1).argmax(axis=0), :, np.arange(len(ranges))].T.tolist(),
        }

    def _returns(self, problem: Problem, rule: Evaluable, purpose: str = "verifying") -> np.ndarray:
        return problem.returns(rule, self._learning.episodes, derive_seed(self._scope.seed, purpose))

    def _learner(self, problem: Problem) -> Learner:
        return problem.learner(self._learning, self._scope.seed)


def _key(problem: Problem) -> str:
    """An original may be of another problem, whose optima lie in the same table."""
    return problem.fingerprint()[:16]
