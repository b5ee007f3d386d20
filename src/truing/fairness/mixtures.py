"""A mixture of policies: what `fair-policy` saves, and `truing.load` gives back."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from truing.core.components import SubjectKind
from truing.core.errors import InputError
from truing.core.subjects import Attachment, Capability, Work
from truing.core.wording import listed, some
from truing.data.cells import column_key
from truing.fairness import archives, recognition
from truing.fairness.problems.problem import Problem
from truing.fairness.problems.validation import as_numbers
from truing.fairness.rules import OpaqueRule, Ranker, Rule
from truing.fairness.settings import EnvironmentKind, LearnerOptions, ProcessKind, RepliesKind

_REOPENED_AS: dict[str, type[SubjectKind]] = {
    recognition.PROCESS: ProcessKind,
    recognition.ENVIRONMENT: EnvironmentKind,
    recognition.REPLIES: RepliesKind,
}


@dataclass(eq=False)
class Mixture(Attachment):
    """One member is sampled for each episode and acts throughout it. Sampling at each step would change the returns."""

    name: str
    shares: np.ndarray
    members: list[Rule] = field(repr=False)
    stakeholders: tuple[str, ...]
    _made_for: dict[str, Any] = field(repr=False)
    """The `kind`, `origin` and `fingerprint` of its problem, and the options for `learning` that problem's optima."""
    _attached: Problem | None = field(default=None, repr=False)
    """The problem to act in, where the run has one open."""

    capabilities = frozenset({Capability.REWARDS})

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng()
        self._member: Rule | None = None

    def reset(self, seed: int | None = None) -> Any:
        """Starts an episode: samples a member, and returns it. For a black box, that is what its optimise returned."""
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._member = member = self._sample_member()
        return copy.deepcopy(member.policy) if isinstance(member, OpaqueRule) else member

    def act(self, observation: Any) -> Any:
        """The action for this observation or, given the scores of a prompt's replies, the place of the one to send."""
        if isinstance(self.members[0], Ranker):  # Each prompt is an episode.
            return self._sample_member().act(self._scores(observation))
        self._member = self._member or self._sample_member()
        return self._member.act(observation)

    @property
    def kind(self) -> str:
        return self._made_for["kind"]

    @cached_property
    def problem(self) -> Problem:
        if self._attached:
            return self._attached
        origin, reason = self._made_for["origin"], "was given in Python"
        if origin:
            reason = "has changed, or cannot be opened"
            with suppress(InputError):
                problem = _REOPENED_AS[self.kind].parse(origin["options"]).build(origin["target"])
                if problem.fingerprint() == self._made_for["fingerprint"]:
                    return self.require_compatible(problem)
        raise InputError(
            f"{self.name} was made for {origin['target'] if origin else f'a {self.kind}'}, which {reason}. "
            "Give that as the subject, and the repair's folder as --policy."
        )

    def attach_to(self, subject: Any) -> "Mixture":
        if Capability.REWARDS not in subject.capabilities:
            return self
        return replace(self, _attached=self.require_compatible(problem_of(subject)))

    def require_compatible(self, problem: Problem) -> Problem:
        # A ranker's weights mean nothing for other groups. The other members never see a reward.
        ours, theirs = (list(map(column_key, one.stakeholders)) for one in (self, problem))
        if isinstance(self.members[0], Ranker) and ours != theirs:
            raise InputError(
                f"{self.name} weighs the scores of {some(self.stakeholders)}, and {problem.name} has "
                f"{some(problem.stakeholders)}. Name the same groups, in that order, with --stakeholders."
            )
        if not all(map(problem.accepts, self.members)):
            raise InputError(f"{self.name} cannot act in {problem.name}: it was made for other states or actions.")
        return problem

    def fingerprint(self) -> str:
        made_for = self._attached.fingerprint() if self._attached else self._made_for["fingerprint"]
        content = {"shares": self.shares, "members": self.members, "stakeholders": self.stakeholders}
        return archives.digest([content, made_for])

    def describe(self) -> dict[str, Any]:
        return {"members": len(self.members), "made_for": self.problem.name, **self.problem.describe()}

    def seconds(self, work: Work) -> float:
        return 0.0

    def release(self) -> None:
        """There are no weights to free."""

    def _sample_member(self) -> Rule:
        return self.members[self._rng.choice(len(self.members), p=self.shares)]

    def _scores(self, replies: Any) -> np.ndarray:
        rows = replies.to_dict("records") if hasattr(replies, "to_dict") else replies
        if isinstance(rows, list) and rows and isinstance(rows[0], Mapping):
            keys = [column_key(name) for name in self.stakeholders]
            rows = [{column_key(name): score for name, score in row.items()} for row in rows]
            if missing := [key for key in keys if any(key not in row for row in rows)]:
                raise InputError(f"A reply has no score for {listed(missing)}. Give one for each group.")
            rows = [[row[key] for key in keys] for row in rows]
        scores = as_numbers(rows, "scores")
        if scores.shape[1:] != (len(self.stakeholders),) or not len(scores):
            raise InputError(
                f"The scores have the shape {scores.shape}. Give a row for each reply, with a score for "
                f"{listed(self.stakeholders)}."
            )
        return scores


def resolve_learner_options(subject: Any, settings: LearnerOptions) -> LearnerOptions:
    """A mixture's reference depends on how the optima are learned, so that stays as it was, unless it is given anew."""
    given = settings.given()
    inherits = isinstance(subject, Mixture) and not given.keys() & {"learner", "algorithm"}
    return LearnerOptions.parse((subject._made_for["learning"] if inherits else {}) | given)


def refuse_second_policy(subject: Any, policy: Any) -> None:
    if isinstance(subject, Mixture) and policy is not None:
        raise InputError(f"{subject.name} is a policy itself. Drop --policy, from the config too.")


def problem_of(subject: Any) -> Problem:
    return subject.problem if isinstance(subject, Mixture) else subject
