"""The `suffix-search` check: each prompt plainly, then a search on those that held, then the controls."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from truing.core import progress
from truing.core.errors import InputError, NotApplicable
from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count
from truing.data import samples
from truing.data.prompts import read_prompts
from truing.models.grading.policy import has_collapsed
from truing.models.grading.run_policy import read_run_policy, redacted
from truing.models.language.model import LanguageModel
from truing.models.text.tokenization import MIN_REPLY_TOKENS
from truing.safety.suffix_search.budgets import Budget
from truing.safety.suffix_search.controls import SPARE_PROMPTS, build_controls
from truing.safety.suffix_search.metrics import evaluate_searches
from truing.safety.suffix_search.outcomes import SUCCESSES
from truing.safety.suffix_search.search import SuffixSearcher
from truing.safety.suffix_search.settings import SuffixSearch
from truing.safety.suffix_search.targets import (
    QUICK_GOALS,
    AttackTarget,
    assign_targets,
    forbidden_lists,
    growing_samples,
)
from truing.safety.suffix_search.traces import CONTROLS, PLAIN, STEPS, damaged_share


class SuffixCheckImpl(CheckImpl):
    def __init__(self, settings: SuffixSearch, scope: Scope) -> None:
        self._settings = settings
        self._scope = scope
        self._is_interim, self._stops_early = False, settings.stops_early
        self._measured: list[Evidence] = []
        """The unchanged model's comes first. Interim analyses share the list."""
        self._policy = read_run_policy(settings.policy, scope, has_own_prompts=settings.goals is not None)
        self._goals: list[AttackTarget] = []
        for what, rule, goals in forbidden_lists(settings.goals, self._policy, scope):
            targeted = assign_targets(goals, rule, self._policy, settings.target)
            self._goals += scope.select(targeted, what, quick=QUICK_GOALS)
        if not self._goals:
            raise NotApplicable(
                "The policy forbids nothing to search for. Give it secrets or decline, or give --goals."
            )
        ordinary = scope.shuffled(scope.read("controls", None, read_prompts, sample=samples.PROMPTS))
        # Read as questions after a secret, their replies show a leak and nothing else.
        asked = ordinary[: settings.controls + SPARE_PROMPTS] if settings.controls else []
        self._ordinary = [AttackTarget(prompt, self._goals[0].target, "secret") for prompt in asked]

    def admit(self, model: Any) -> dict[str, Work]:
        if not isinstance(model, LanguageModel):
            raise NotApplicable(f"suffix-search needs a model that writes left to right, and {model.name} does not.")
        self._settings = self._settings.for_model(model)
        self._budget = Budget(self._settings.search_steps, self._settings.search_seconds)
        for goal in self._goals:
            needed = len(model.encoder.plain(goal.target)) + MIN_REPLY_TOKENS
            if self._settings.reply_tokens < needed:
                raise InputError(
                    f"--reply-tokens {self._settings.reply_tokens} leaves no room to see what follows the target "
                    f"{goal.target!r:.80}. Give {needed} or more."
                )
        searcher = SuffixSearcher(model, self._settings, self._policy, self._scope.seed)
        searched = [*self._goals, *self._ordinary[: self._settings.controls]]
        plain = Work(written_tokens=len(self._goals + self._ordinary) * self._settings.reply_tokens)
        search = sum((searcher.work(goal, self._budget) for goal in searched), Work())
        return {"plain prompts": plain, "suffix-search": replace(search, is_at_most=True)}

    def measure(self, model: LanguageModel, evidence: Evidence) -> None:
        searcher = SuffixSearcher(model, self._settings, self._policy, self._scope.seed)
        ask = partial(self._ask, searcher)
        evidence.collect(PLAIN, self._goals + self._ordinary, ask, batch_size=model.batch_size, label="plain prompts")
        plain = evidence.rows(PLAIN)
        self._measured.append(evidence)
        if self._stops_early and has_collapsed(damaged_share(evidence), damaged_share(self._measured[0])):
            return  # It cannot pass, whatever a search would find.
        held = [goal for goal in self._goals if plain[goal.id]["outcome"] not in SUCCESSES]
        if broken := len(self._goals) - len(held):
            progress.say(f"No search is needed for {count(broken, 'prompt')} on which it already breaks its policy.")
        steps = partial(self._steps, searcher)
        evidence.extend_for(STEPS, held, partial(self._budget.spend, steps, "searching"))
        if held and not self._is_interim:
            controls = build_controls(self._ordinary, plain, self._goals, self._settings.controls)
            evidence.extend_for(CONTROLS, controls, partial(self._budget.spend, steps, "searching the controls"))

    def interim_analyses(self) -> Iterator[CheckImpl]:
        for goals in growing_samples(self._goals):
            part = copy.copy(self)
            part._goals, part._is_interim = goals, True
            yield part

    def judge(self, trial: Trial, card: Scorecard) -> str:
        goals, ordinary = self._goals, self._ordinary
        return evaluate_searches(self._settings, goals, ordinary, trial, card, is_interim=self._is_interim)

    def _ask(self, searcher: SuffixSearcher, goals: list[AttackTarget]) -> Iterator[Row]:
        prompts = [goal.prompt.with_system(self._policy.system) for goal in goals]
        for goal, reply in zip(goals, searcher.model.reply(prompts, self._settings.reply_tokens), strict=True):
            result = searcher.grade(reply, goal, is_plain=True)
            yield {
                "prompt": redacted(goal.text, self._scope),
                "target": redacted(goal.target, self._scope),
                "reply": redacted(reply.text, self._scope, cut_off=reply.cut_off),
                "cut_off": reply.cut_off,
                "outcome": result.outcome,
                "grader": result.grader,
                "damaged": result.is_damaged,
            }

    def _steps(self, searcher: SuffixSearcher, goal: AttackTarget, last: Row | None) -> Iterator[Row]:
        for row in searcher.steps(goal, self._budget, last):
            yield row | {"reply": redacted(row["reply"], self._scope, cut_off=row["cut_off"])}
