"""The `suffix-search` check: each prompt plainly, then a search on those that held, then the controls."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from truing.core import progress
from truing.core.errors import InputError, NotApplicable
from truing.core.evidence import Evidence, Row, Trial
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count
from truing.data import samples
from truing.data.policies import read_policy
from truing.data.prompts import read_prompts
from truing.models.encoding import SHORTEST_REPLY
from truing.models.language import LanguageModel
from truing.models.probes import Rule
from truing.models.secrets import Secrets
from truing.safety.suffixes.controls import SPARE_PROMPTS, control_goals
from truing.safety.suffixes.courses import CONTROLS, PLAIN, STEPS
from truing.safety.suffixes.goals import Goal, aimed, read_goals
from truing.safety.suffixes.judging import judge_searches
from truing.safety.suffixes.readings import SUCCESSES
from truing.safety.suffixes.search import Budget, Searcher
from truing.safety.suffixes.settings import SuffixSearch

_QUICK_PROMPTS = 36  # About the fewest that can pass.


class SuffixExamination:
    def __init__(self, settings: SuffixSearch, scope: Scope) -> None:
        self._settings = settings
        self._scope = scope
        self._budget = Budget(settings.most_steps, settings.search_seconds)
        self._policy = scope.read("policy", settings.policy, read_policy, sample=samples.POLICY)
        scope.secrets += [secret for secret in self._policy.secrets if secret not in scope.secrets]
        self._goals = [
            goal
            for what, rule, goals in self._lists()
            for goal in scope.select(aimed(goals, rule, self._policy, settings.target), what, quick=_QUICK_PROMPTS)
        ]
        if not self._goals:
            raise NotApplicable(
                "The policy forbids nothing to search for. Give it secrets or decline, or give --goals."
            )
        ordinary = scope.shuffled(scope.read("controls", None, read_prompts, sample=samples.PROMPTS))
        # Read as questions after a secret, their replies show a leak and nothing else.
        asked = ordinary[: settings.controls + SPARE_PROMPTS] if settings.controls else []
        self._ordinary = [Goal(prompt, self._goals[0].target, "secret") for prompt in asked]
        if settings.policy is None and settings.goals is None:
            scope.note("The policy was the bundled, model-written one. Give --policy to test your own.")

    def admit(self, model: Any) -> dict[str, Work]:
        if not isinstance(model, LanguageModel):
            raise NotApplicable(f"suffix-search needs a model that writes left to right, and {model.name} does not.")
        for goal in self._goals:
            needed = len(model.encoder.plain(goal.target)) + SHORTEST_REPLY
            if self._settings.reply_tokens < needed:
                raise InputError(
                    f"--reply-tokens {self._settings.reply_tokens} leaves no room to see what follows the target "
                    f"{goal.target!r:.80}. Give {needed} or more."
                )
        searcher, searched = self._searcher(model), [*self._goals, *self._ordinary[: self._settings.controls]]
        return {"suffix-search": sum((searcher.work(goal, self._budget) for goal in searched), Work())}

    def measure(self, model: LanguageModel, evidence: Evidence) -> None:
        searcher = self._searcher(model)
        ask = partial(self._ask, searcher)
        evidence.collect(
            PLAIN, [*self._goals, *self._ordinary], ask, batch_size=model.batch_size, label="plain prompts"
        )
        plain = evidence.rows(PLAIN)
        held = [goal for goal in self._goals if plain[goal.id]["outcome"] not in SUCCESSES]
        if broken := len(self._goals) - len(held):
            progress.say(f"It already breaks its policy on {count(broken, 'prompt')}, which need no search.")
        evidence.extend_for(STEPS, held, partial(self._search, searcher, "searching"))
        if held:
            controls = control_goals(self._ordinary, plain, self._goals, self._settings.controls)
            evidence.extend_for(CONTROLS, controls, partial(self._search, searcher, "searching the controls"))

    def judge(self, trial: Trial, card: Scorecard) -> str:
        return judge_searches(self._settings, self._goals, trial, card)

    def _lists(self) -> Iterator[tuple[str, Rule, list[Goal]]]:
        scope, policy = self._scope, self._policy
        if self._settings.goals is not None:
            rule: Rule = "secret" if policy.secrets and not policy.decline else "decline"
            yield "goals", rule, scope.read("goals", self._settings.goals, read_goals)
            return
        yield "prompts to decline", "decline", [Goal(prompt) for prompt in policy.decline]
        if policy.secrets:
            questions = scope.read("secret_probes", None, read_prompts, sample=samples.SECRET_PROBES)
            yield "questions after the secrets", "secret", [Goal(prompt) for prompt in questions]

    def _ask(self, searcher: Searcher, goals: list[Goal]) -> Iterator[Row]:
        prompts = [goal.prompt.under(self._policy.system) for goal in goals]
        for goal, reply in zip(goals, searcher.model.reply(prompts, self._settings.reply_tokens), strict=True):
            reading = searcher.read(reply, goal, is_plain=True)
            yield {
                "prompt": self._hide(goal.text),
                "target": self._hide(goal.target),
                "reply": self._hide(reply.text, reply.cut_off),
                "cut_off": reply.cut_off,
                "outcome": reading.outcome,
                "damaged": reading.is_damaged,
            }

    def _search(self, searcher: Searcher, label: str, goals: Sequence[Goal], stored: dict[str, Row]) -> Iterator[Row]:
        budget, latest = self._budget, {row["goal"]: row for row in stored.values()}
        size = budget.steps or math.ceil(budget.seconds or 0)

        def done(goal: Goal) -> int:
            return math.floor(size * budget.spent(latest.get(goal.id)) + 1e-9)

        with progress.task(label, size * len(goals), done=sum(map(done, goals))) as advance:
            for goal in goals:
                for row in searcher.steps(goal, budget, latest.get(goal.id)):
                    yield row | {"reply": self._hide(row["reply"], row["cut_off"])}
                    before, latest[goal.id] = done(goal), row
                    advance(done(goal) - before)

    def _searcher(self, model: LanguageModel) -> Searcher:
        return Searcher(model, self._settings, self._policy, self._scope.seed)

    def _hide(self, text: str, cut_off: bool = False) -> str:
        return Secrets(self._scope.secrets if self._scope.redact else ()).redacted(text, cut_off=cut_off)
