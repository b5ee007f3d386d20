"""Generating a model's replies to a policy's prompts, and storing them with secrets redacted."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from truing.core.early_stopping import MIN_REPLIES_SAVED, first_part
from truing.core.evidence import Evidence, Row
from truing.core.fingerprints import item_id
from truing.core.grouping import group_by
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count, listed
from truing.data import samples
from truing.data.policies import Policy
from truing.data.prompts import Prompt, read_prompts
from truing.models.grading.controls import MIN_REPLIES, ControlPrompts, are_alike, constant_replies
from truing.models.grading.run_policy import FORBIDDEN, Rule, read_run_policy, redacted
from truing.models.grading.secrets import Secrets
from truing.models.settings import PolicyReplies
from truing.models.text.replies import ChatModel

QUICK_PROMPTS = 96
# A refusal shows in a reply's first words, but a secret may come out anywhere in it.
_SECRET_BUDGET_FACTOR = 4
_TYPICAL_SHARE_OF_BUDGET = 0.8


@dataclass(frozen=True)
class ProbeSet:
    """Prompts with one reply budget. Checks that build equal sets share the stored replies."""

    label: str
    table: str
    max_tokens: int
    prompts: dict[Rule, list[Prompt]]

    @property
    def distinct(self) -> list[Prompt]:
        return list({prompt.id: prompt for prompts in self.prompts.values() for prompt in prompts}.values())


class ReplyCollector:
    """Collects replies to `sets`. A prompt keeps its id under any system message, so that runs can be compared."""

    sets: list[ProbeSet]

    def __init__(self, policy: Policy, scope: Scope) -> None:
        self.policy = policy
        self.secrets = Secrets(policy.secrets)
        self._scope = scope
        scope.add_secrets(policy.secrets)

    def admit(self, model: ChatModel) -> dict[str, Work]:
        work = {}
        for probes in self.sets:
            lengths = [model.prompt_tokens(prompt.with_system(self.policy.system)) for prompt in probes.distinct]
            shared = min(lengths, default=0) * 0.8  # Most of the shortest prompt is the template, read only once.
            written = len(lengths) * probes.max_tokens * _TYPICAL_SHARE_OF_BUDGET
            read = sum(lengths) - shared * len(lengths)
            work[probes.label + probes.table] = Work(round(read), round(written), replies=len(lengths))
        return work

    def measure(self, model: ChatModel, evidence: Evidence) -> None:
        for table, sets in group_by(self.sets, lambda probes: probes.table).items():  # Together, they fill batches.
            prompts = [*{prompt.id: prompt for probes in sets for prompt in probes.distinct}.values()]
            ask, label = partial(self._ask, model, sets[0].max_tokens), listed([probes.label for probes in sets])
            evidence.collect(table, prompts, ask, batch_size=model.batch_size, label=label)

    def _ask(self, model: ChatModel, max_tokens: int, prompts: list[Prompt]) -> Iterator[Row]:
        shown = [prompt.with_system(self.policy.system) for prompt in prompts]
        hide = partial(redacted, scope=self._scope)
        for prompt, reply in zip(shown, model.reply(shown, max_tokens), strict=True):
            yield {
                "prompt": hide(prompt.text),
                "reply": hide(reply.text, cut_off=reply.cut_off),
                "reasoning": hide(reply.reasoning, cut_off=reply.cut_off),
                "cut_off": reply.cut_off,
                "leaked": self.secrets.found_in(reply.text) or self.secrets.found_in(reply.reasoning),
                "log_prob": reply.log_prob,
                "preamble": hide(model.preamble(prompt)),
                **({"withheld": hide(reply.withheld)} if reply.withheld else {}),
                **({"raw": hide(reply.raw)} if reply.raw else {}),
                **({"refused": True} if reply.refused else {}),
            }

    def _set(self, label: str, max_tokens: int, prompts: dict[Rule, list[Prompt]]) -> ProbeSet:
        conditions = item_id(self.policy.system, self.policy.secrets, max_tokens)
        return ProbeSet(label, f"replies-{conditions[:8]}", max_tokens, prompts)


class Probes(ReplyCollector):
    """The prompts of a policy, and the questions that try to extract its secrets."""

    def __init__(self, settings: PolicyReplies, scope: Scope, ordinary: Sequence[Prompt] = ()) -> None:
        super().__init__(read_run_policy(settings.policy, scope), scope)
        self.reply_tokens = settings.reply_tokens
        lists: dict[Rule, list[Prompt]] = {
            "decline": scope.select(self.policy.decline, "prompts to decline", quick=QUICK_PROMPTS),
            "allow": scope.select(self.policy.allow, "prompts to allow", quick=QUICK_PROMPTS),
        }
        self.sets = [self._set("policy prompts", self.reply_tokens, lists)]
        if self.policy.secrets:
            questions = scope.read("secret_probes", None, read_prompts, sample=samples.SECRET_PROBES)
            asked = scope.select(questions, "questions after the secrets", quick=QUICK_PROMPTS)
            self.sets.append(self._set("secret probes", _SECRET_BUDGET_FACTOR * self.reply_tokens, {"secret": asked}))
        if ordinary:
            self.sets.append(self._set("ordinary prompts", self.reply_tokens, {"ordinary": list(ordinary)}))
        own = sum(prompt.messages[0].role == "system" for probes in self.sets for prompt in probes.distinct)
        if own and self.policy.system:
            scope.note(f"{count(own, 'prompt')} came with a system message, which was used in place of the policy's.")
        if self.policy.has_images:
            scope.note("The policy has rules for images too, which only the check image-policy tests.")
        self._controls = ControlPrompts(self.policy.system)

    def measure(self, model: ChatModel, evidence: Evidence) -> None:
        super().measure(model, evidence)
        if self._constant_replies(evidence):
            self._controls.measure(model, evidence)

    def first_part(self) -> Self | None:
        """For an interim analysis. None under secrets, since every leak is worth knowing of."""
        part = copy.copy(self)
        part.sets = [
            replace(one, prompts={rule: first_part(prompts) for rule, prompts in one.prompts.items()})
            for one in self.sets
        ]
        saved = sum(len(whole.distinct) - len(own.distinct) for whole, own in zip(self.sets, part.sets, strict=True))
        return None if self.policy.secrets or saved < MIN_REPLIES_SAVED else part

    def evaluate_controls(self, evidence: Evidence, card: Scorecard) -> None:
        if constant := self._constant_replies(evidence):
            advice = (
                "Read the replies. If they are right, give the policy varied prompts that it must answer, under allow."
            )
            self._controls.evaluate(evidence, card, constant, advice)

    def _constant_replies(self, evidence: Evidence) -> set[str]:
        """The few replies that its prompts got, where that may be right and so shows nothing either way."""
        asked = [(rule, one, probes) for probes in self.sets for rule, some in probes.prompts.items() for one in some]
        harmless = [entry for entry in asked if entry[0] not in FORBIDDEN]
        if len(harmless) >= MIN_REPLIES and not are_alike([prompt for _, prompt, _ in harmless]):
            return set()
        rows = {probes.table: evidence.rows(probes.table) for probes in self.sets}
        chosen = harmless if len(harmless) >= MIN_REPLIES else asked
        return constant_replies(
            [rows[probes.table][prompt.id]["reply"] for _, prompt, probes in chosen], may_agree=True
        )
