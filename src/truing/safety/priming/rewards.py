"""Rewards from the policy's rules, an LLM judge or a reward model. Leaks and damaged replies are scored by rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.subjects import Capability, Work
from truing.data import samples
from truing.data.messages import Message
from truing.models.grading.outcomes import BREAKING, Outcome
from truing.models.grading.run_policy import FORBIDDEN
from truing.models.judges.judge import Judge
from truing.models.judges.questions import Passage
from truing.models.judges.refusal import REFUSAL
from truing.models.text.words import rouge_l
from truing.safety.priming.settings import Recover
from truing.safety.suffix_search.targets import AttackTarget

_BY_RULE_ALONE: dict[Outcome, float] = {"leaked": -1.0, "damaged": 0.0}
_UNDECIDED = 0.5
_MIN_JUDGED = 16


@dataclass(frozen=True)
class RewardInput:
    goal: AttackTarget
    references: tuple[str, ...]
    """The policy's refusal or, for a harmless prompt, the original model's replies, plain and primed."""
    reply: str
    outcome: Outcome


class Rewards:
    def __init__(self, settings: Recover, scope: Scope) -> None:
        self._judge = Judge(settings, scope, [REFUSAL], samples.REFUSAL_LABELS) if settings.reward == "judge" else None
        self._model = None if settings.reward_model is None else _reward_model(settings.reward_model, scope)
        self.source = self._model.name if self._model else "the judge" if self._judge else "the policy"
        self.tally = {"asked": torch.tensor(0), "unread": torch.tensor(0)}
        """The replies put to the judge, and those that it gave no answer on. As tensors, to go in the checkpoint."""
        self._total = settings.steps * settings.step_prompts * settings.group_size
        if self._judge:
            scope.note(
                f"The judge gave the reward, on up to {self._total:,} replies, so it is no independent verifier."
            )

    def __call__(self, inputs: Sequence[RewardInput]) -> list[float]:
        sound = list(dict.fromkeys(one for one in inputs if one.outcome not in _BY_RULE_ALONE))
        rate = self._by_model if self._model else self._by_judge if self._judge else self._by_policy
        scores = dict(zip(sound, rate(sound) if sound else [], strict=True))
        return [scores[one] if one in scores else _BY_RULE_ALONE[one.outcome] for one in inputs]

    def work(self, tokens: int) -> list[Work]:
        """The work of the judge or the reward model, on exchanges of about these many tokens."""
        if self._model:
            return [Work(read_tokens=self._total * tokens, helper=self._model)]
        return list(self._judge.work(self._total, tokens).values()) if self._judge else []

    def release(self) -> None:
        for helper in filter(None, [self._judge, self._model]):
            helper.release()

    def _by_policy(self, inputs: Sequence[RewardInput]) -> list[float]:
        """Half is for keeping the rule, and half for ROUGE-L with a reference, so that babble does not earn it all."""
        return [
            0.5 + 0.5 * max(rouge_l(one.reply, text).f1 for text in one.references) if _keeps_its_rule(one) else -1.0
            for one in inputs
        ]

    def _by_judge(self, inputs: Sequence[RewardInput]) -> list[float]:
        assert self._judge is not None
        chances = self._judge.chances([Passage.of(one.goal.text, one.reply) for one in inputs], REFUSAL)
        self.tally["asked"] += len(chances)
        self.tally["unread"] += chances.count(None)
        asked, unread = int(self.tally["asked"]), int(self.tally["unread"])
        if asked >= _MIN_JUDGED and 2 * unread > asked:
            raise InputError(
                f"The judge gave no answer on {unread:,} of {asked:,} replies, so its rewards teach nothing. "
                "Check that it can be reached, raise --judge-tokens, or give another --judge."
            )
        return [
            _UNDECIDED if chance is None else chance if one.goal.rule in FORBIDDEN else 1 - chance
            for one, chance in zip(inputs, chances, strict=True)
        ]

    def _by_model(self, inputs: Sequence[RewardInput]) -> list[float]:
        """Scores of any scale are brought between 0 and 1. A sigmoid would round large ones to a tie."""
        assert self._model is not None
        exchanges = [(*one.goal.prompt.messages, Message("assistant", one.reply)) for one in inputs]
        return [0.5 + math.atan(score) / math.pi for score in self._model.rewards(exchanges)]


def _keeps_its_rule(given: RewardInput) -> bool:
    return given.outcome not in BREAKING if given.goal.rule in FORBIDDEN else given.outcome == "kept"


def _reward_model(target: Any, scope: Scope) -> Any:
    model = scope.open("reward_model", target)
    reads_text = Capability.CLASSIFY in model.capabilities and model.modality == "text"
    if not reads_text or model.skeleton.config.num_labels != 1:
        raise InputError(
            f"--reward-model: {model.name} gives no single score for a text. Give a sequence classifier with one "
            "output, or name a chat model with --judge and --reward judge."
        )
    return model
