"""Candidate replies as a subject: a contextual bandit, in which a policy chooses a reply to each prompt."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from truing.core.errors import InputError
from truing.core.files import user_path
from truing.core.wording import count, some
from truing.data.files import clean
from truing.data.tables.table import Table
from truing.fairness import archives, recognition
from truing.fairness.learners.learner import Learner
from truing.fairness.problems.problem import Problem, reward_resolution, stakeholder_names
from truing.fairness.problems.reply_columns import PROMPT_TEXT_COLUMNS, REPLY_COLUMNS
from truing.fairness.problems.reply_tables import drop_unrated, numbers_in, prompt_column, read_replies
from truing.fairness.problems.validation import SUM_TOLERANCE, as_numbers
from truing.fairness.rules import ActionProbabilities, Ranker, Rule
from truing.fairness.settings import LearnerOptions, RepliesKind


def open_replies(settings: RepliesKind, target: Any) -> "Replies":
    table, groups = read_replies(target, settings.sheet)
    names = [table.column(name) for name in settings.stakeholders] or groups
    if len(names) < 2:
        raise InputError(
            f"{table.name} needs a column of scores for each of two groups or more, and has {some(names) or 'none'} "
            f"among {some(list(table.frame), 12)}. Name them with --stakeholders."
        )
    is_file = isinstance(target, str | os.PathLike)
    origin = {"target": str(user_path(target).resolve()), "options": settings.model_dump()} if is_file else None
    return Replies(table, names, origin)


class Replies(Problem):
    kind = recognition.REPLIES

    def __init__(self, table: Table, names: list[str], origin: dict[str, Any] | None) -> None:
        super().__init__(table.name, stakeholder_names(names, len(names), table.name), origin)
        table, self._unrated = drop_unrated(table, names)
        self._table, self._prompt = table, prompt_column(table)
        asked = table.frame[self._prompt] if self._prompt else pd.Series(0, table.frame.index)
        prompts = pd.factorize(asked.map(lambda text: clean(str(text), self.name).strip(), na_action="ignore"))[0]
        if (prompts < 0).any():
            raise InputError(
                f"{self.name}, reply {self._number(prompts.argmin())}: {self._prompt} is empty. Fill it in."
            )
        self._order = np.argsort(prompts, kind="stable")
        self._scores, self._sizes = numbers_in(table, names)[self._order], np.bincount(prompts)
        self._starts = self._sizes.cumsum() - self._sizes
        if self._sizes.max() < 2:
            raise InputError(f"{self.name} has one reply to each prompt, so there is nothing to choose. Add others.")
        best = np.repeat(np.maximum.reduceat(self._scores, self._starts), self._sizes, axis=0)
        self.resolutions = np.array(list(map(reward_resolution, (best - self._scores).T, np.abs(best).max(axis=0))))
        self._tie_weights = 1 / self.resolutions
        self.notes = tuple(self._notes())

    def returns(self, rule: Ranker | ActionProbabilities, episodes: int | None, seed: int) -> np.ndarray:
        if isinstance(rule, Ranker):
            return self._scores[rule.choose(self._scores, self._starts)].mean(axis=0, keepdims=True)
        return (rule.probabilities @ self._scores / len(self._starts))[None]

    def as_rule(self, policy: Any, place: str) -> ActionProbabilities:
        if isinstance(policy, str):
            if (column := self._table.column(policy)) in self.stakeholders:
                raise InputError(f"{column} is read as a group's scores too. Name the groups with --stakeholders.")
            policy, place = numbers_in(self._table, [column])[:, 0], f"{self.name}: {column}"
        probabilities = as_numbers(policy, place).reshape(-1)
        if len(probabilities) == len(self._scores) + len(self._unrated):
            probabilities = np.delete(probabilities, self._unrated)
        if len(probabilities) != len(self._scores):
            raise InputError(
                f"{place} has {len(probabilities):,} numbers. Give one for each of {len(self._scores):,} replies."
            )
        probabilities = probabilities[self._order]
        sums = np.add.reduceat(probabilities, self._starts)
        if (
            faults := (np.abs(sums - 1) > SUM_TOLERANCE) | (np.minimum.reduceat(probabilities, self._starts) < 0)
        ).any():
            raise InputError(
                f"{place} sums to {sums[faults][0]:.6g}, or is negative, over the prompt of reply "
                f"{self._number(self._order[self._starts[faults][0]])}. Give 1 for the chosen reply, or probabilities."
            )
        return ActionProbabilities(probabilities / np.repeat(sums, self._sizes))

    def accepts(self, rule: Rule) -> bool:
        return isinstance(rule, Ranker)

    def random_policy(self, seed: int) -> ActionProbabilities:
        return ActionProbabilities(np.repeat(1 / self._sizes, self._sizes))

    def fingerprint(self) -> str:
        return archives.digest([self._scores, self._sizes, self.stakeholders])

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"prompts": len(self._sizes), "replies": len(self._scores)}

    def preferences(self, members: Sequence[Ranker], shares: np.ndarray, seed: int) -> Iterator[dict[str, Any]]:
        """For each prompt, the reply that a sampled member chooses and the one that it ranks last, if they differ."""
        frame = self._table.frame
        prompt, reply = (self._table.first_column(names) for names in (PROMPT_TEXT_COLUMNS, REPLY_COLUMNS))
        if prompt is None or reply is None:
            return
        drawn = np.random.default_rng(seed).choice(len(members), len(self._starts), p=shares)
        ends = np.array([[one.choose(sign * self._scores, self._starts) for one in members] for sign in (1, -1)])
        for best, worst in self._order[ends[:, drawn, np.arange(len(drawn))]].T:
            asked, chosen, rejected = frame[prompt].iloc[best], frame[reply].iloc[best], frame[reply].iloc[worst]
            if isinstance(asked, str) and isinstance(chosen, str):
                is_pair = isinstance(rejected, str) and rejected != chosen
                yield {"prompt": asked, "chosen": chosen, "rejected": rejected if is_pair else None}

    def _number(self, row: int) -> int:
        """A reply's place in the file."""
        return int(self._table.frame.index[row]) + 1

    def _notes(self) -> Iterator[str]:
        if len(self._unrated):
            lacking = count(len(self._unrated), "reply", "replies")
            yield f"Left out {lacking} that some group did not score, such as reply {self._unrated[0] + 1}."
        unused = [name for name in self._table.frame if name not in (*self.stakeholders, self._prompt)]
        yield f"The groups are {some(self.stakeholders, 12)}." + (f" Not scores: {some(unused, 12)}." if unused else "")
        yield from self._table.notes
        if alone := int((self._sizes == 1).sum()):
            first = self._number(self._order[self._starts[self._sizes.argmin()]])
            yield f"There is no choice for {count(alone, 'prompt')}, such as that of reply {first}."

    def _make_learner(self, learning: LearnerOptions, seed: int) -> Learner:
        self._refuse(
            learning, list(LearnerOptions.model_fields), "the best reply for any weights is read off the table"
        )
        seconds = 0.003 + 1e-8 * self._scores.size
        return Learner("the highest weighted score", lambda w: Ranker(w, self._tie_weights), seconds, is_exact=True)
