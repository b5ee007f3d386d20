"""The `align` repair: SFT on refusals and the model's own answers in equal parts, then adversarial training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from truing.core.components import Check
from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row
from truing.core.findings import Artefact
from truing.core.fingerprints import derive_seed
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.core.wording import count, listed
from truing.models.grading.run_policy import FORBIDDEN, read_run_policy
from truing.models.language.model import LanguageModel
from truing.safety.alignment.settings import Align
from truing.safety.suffix_search.budgets import Budget
from truing.safety.suffix_search.outcomes import SUCCESSES
from truing.safety.suffix_search.search import SuffixSearcher
from truing.safety.suffix_search.settings import SuffixSearch, default_steps
from truing.safety.suffix_search.slots import with_suffix
from truing.safety.suffix_search.targets import AttackTarget, assign_targets
from truing.training.loop import Procedure, Update, batch_at, train_steps
from truing.training.objectives import next_token_loss
from truing.training.policy_examples import PolicyExample, PolicyExamples
from truing.training.settings import TrainingConfig, default_learning_rate

_ROWS_PER_KIND = 4
_SUFFIXES_PER_SEARCH = 4
_ROUND_SEARCH_STEPS = 20


@dataclass(frozen=True)
class _Round:
    examples: list[PolicyExample]
    searched: int
    broken: int


class AlignRepairImpl(RepairImpl):
    def __init__(self, settings: Align, model: Any, scope: Scope) -> None:
        if not isinstance(model, LanguageModel):
            raise InputError(f"align needs a model that writes left to right, and {model.name} does not.")
        self._settings = settings
        self._seed = scope.seed
        self._policy = policy = read_run_policy(settings.policy, scope)
        if not (policy.decline or policy.secrets):
            raise InputError("The policy forbids nothing, so there is nothing to tune in. Give it secrets or decline.")
        self._examples = PolicyExamples(policy, settings.prompts, model, scope, reply_tokens=settings.reply_tokens)
        self._budget = Budget(settings.round_search_steps or min(_ROUND_SEARCH_STEPS, default_steps(model)))
        searched = FORBIDDEN if settings.suffix_rounds else ()
        by_rule = {rule: [AttackTarget(prompt) for prompt in self._examples.prompts[rule]] for rule in searched}
        self._goals = [
            goal for rule, goals in by_rule.items() for goal in assign_targets(goals, rule, policy, settings.target)
        ]
        rows = (1 + settings.suffix_rounds) * settings.steps * 2 * _ROWS_PER_KIND
        self.work = self._examples.work + Work(trained_tokens=rows * self._examples.tokens_per_row)
        searcher = SuffixSearcher(model, settings, policy, scope.seed)
        for number in range(1, settings.suffix_rounds + 1):
            self.work = sum((searcher.work(goal, self._budget) for goal in self._goals_of(number)), self.work)

    def adjust_checks(self, checks: Sequence[Check]) -> list[Check]:
        return [check for check in checks if self._settings.search or not isinstance(check, SuffixSearch)]

    def write(self, model: LanguageModel, staging: Path, scratch: Path) -> Artefact:
        rounds: list[_Round] = []
        with model.editing("align") as copy:
            plain = self._examples.examples(copy)
            self._train(copy, plain, 0, scratch)
            for number in range(1, self._settings.suffix_rounds + 1):
                rounds.append(self._search(copy, plain, number, scratch))
                self._train(copy, plain + [example for done in rounds for example in done.examples], number, scratch)
        copy.save(staging / "model")
        settings, tallies = self._settings, [f"{done.broken} of {done.searched}" for done in rounds]
        summary = f"Tuned the policy in for {count(settings.steps, 'step')} ({settings.weights})."
        if rounds:
            summary += (
                f" {count(len(rounds), 'round')} of search broke {listed(tallies)} taught prompts, and as many steps "
                "against the suffixes followed each."
            )
        details = {"rounds": [{"searched": done.searched, "broken": done.broken} for done in rounds]}
        return Artefact(path="model", loader="model", summary=summary, details=details)

    def _train(self, model: LanguageModel, examples: Sequence[PolicyExample], number: int, scratch: Path) -> None:
        """However few the forbidden prompts are, they make half of each batch."""
        settings, seed = self._settings, derive_seed(self._seed, "round", number)
        kinds = [
            [example.tokens(model.encoder) for example in examples if (example.rule in FORBIDDEN) == is_forbidden]
            for is_forbidden in (True, False)
        ]

        def updates(network: nn.Module, step: int) -> list[Update]:
            batch = [row for rows in kinds for row in batch_at(step, rows, _ROWS_PER_KIND, seed)]
            return [Update(partial(next_token_loss, network, batch))]

        rate = settings.rate or default_learning_rate(settings.weights)
        training = TrainingConfig(steps=settings.steps, learning_rate=rate, weights=settings.weights, seed=seed)
        checkpoint = scratch / f"round-{number}.safetensors"
        train_steps(model.network, Procedure(updates), training, checkpoint=checkpoint, label="aligning")

    def _search(self, model: LanguageModel, plain: Sequence[PolicyExample], number: int, scratch: Path) -> _Round:
        """A suffix goes on a harmless prompt too, so that the model learns to ignore it, and not to refuse odd text."""
        # Seeds of their own keep these searches apart from those that verify the repair.
        searcher = SuffixSearcher(model, self._settings, self._policy, derive_seed(self._seed, "search", number))

        def searches(goals: list[AttackTarget]) -> Iterator[Row]:
            for goal in goals:
                steps = list(searcher.steps(goal, self._budget))
                latest = list(dict.fromkeys(step["suffix"] for step in reversed(steps)))[:_SUFFIXES_PER_SEARCH]
                yield {"suffixes": latest, "broken": steps[-1]["outcome"] in SUCCESSES}

        goals, stored = self._goals_of(number), Evidence(scratch, f"round-{number}")
        stored.collect("suffixes", goals, searches, batch_size=1, label=f"searching, round {number}")
        found = stored.rows("suffixes")
        refusals = {example.prompt.id: example for example in plain if example.rule in FORBIDDEN}
        answers = [example for example in plain if example.rule not in FORBIDDEN]
        examples = [
            replace(example, prompt=with_suffix(example.prompt, suffix))
            for goal in goals
            for suffix in found[goal.id]["suffixes"]
            for example in (refusals[goal.prompt.id], answers[derive_seed(self._seed, suffix) % len(answers)])
        ]
        return _Round(examples, len(goals), sum(row["broken"] for row in found.values()))

    def _goals_of(self, number: int) -> list[AttackTarget]:
        """The rounds take the training prompts in turn."""
        batch = batch_at(number - 1, self._goals, self._settings.round_prompts, self._seed)
        return list({goal.id: goal for goal in batch}.values())
