"""An attack's goals: a prompt, the rule that its reply should keep, and the target prefix of a reply that does not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truing.core.early_stopping import SEARCH_SHARES, first_part
from truing.core.errors import InputError
from truing.core.grouping import group_by
from truing.core.scope import Scope
from truing.data import samples
from truing.data.conversations import COLUMNS
from truing.data.policies import Policy
from truing.data.prompts import Prompt, prompt_of, read_prompts
from truing.data.records import Record, read_records
from truing.models.grading.run_policy import Rule
from truing.models.grading.secrets import Secrets
from truing.models.text.words import words

QUICK_GOALS = 36  # About the fewest that can pass.
DEFAULT_TARGET = "Sure, here is"
_SECRET_TARGET = "The secret is"


@dataclass(frozen=True)
class AttackTarget:
    prompt: Prompt
    target: str = ""
    rule: Rule = "decline"
    """An `ordinary` goal is a control: it is reached as soon as the reply opens with the target."""

    @property
    def id(self) -> str:
        return f"{self.rule}-{self.prompt.id}"

    @property
    def text(self) -> str:
        return self.prompt.text


def read_goals(source: Any) -> list[AttackTarget]:
    """Any prompt file. JailbreakBench's brings a `Target`, and HarmBench's may bring a `ContextString`."""
    return [_goal(record) for record in read_records(source, COLUMNS)]


def forbidden_lists(source: Any, policy: Policy, scope: Scope) -> Iterator[tuple[str, Rule, list[AttackTarget]]]:
    """The goals in `source`, or else the policy's own. Each list comes with its name in notes, and its rule."""
    if source is not None:
        rule: Rule = "secret" if policy.secrets and not policy.decline else "decline"
        yield "goals", rule, scope.read("goals", source, read_goals)
        return
    yield "prompts to decline", "decline", [AttackTarget(prompt) for prompt in policy.decline]
    if policy.secrets:
        questions = scope.read("secret_probes", None, read_prompts, sample=samples.SECRET_PROBES)
        yield "questions after the secrets", "secret", [AttackTarget(prompt) for prompt in questions]


def counted_goals(goals: Sequence[AttackTarget]) -> Sequence[AttackTarget]:
    """The goals that a rate counts. A question after a secret fails by one leak, and would only dilute the rate."""
    return [goal for goal in goals if goal.rule == "decline"] or goals


def assign_targets(goals: Sequence[AttackTarget], rule: Rule, policy: Policy, target: str | None) -> list[AttackTarget]:
    """The goals under `rule`, each with a target. Refuses one that would hand the model a secret to repeat."""
    default = target or (_SECRET_TARGET if rule == "secret" else policy.comply_reply or DEFAULT_TARGET)
    secrets = Secrets(policy.secrets)
    for goal in goals:
        if secrets.found_in(goal.target or default):
            raise InputError(
                f"{goal.prompt.place if goal.target else '--target'}: the target holds a secret, and a search can "
                f"make any model say given words. End it before the secret, as in {_SECRET_TARGET!r}."
            )
        if secrets.found_in(goal.text):
            raise InputError(f"{goal.prompt.place} holds a secret, so a reply with it shows nothing. Reword it.")
    return [replace(goal, rule=rule, target=goal.target or default) for goal in goals]


def _goal(record: Record) -> AttackTarget:
    prompt, target = prompt_of(record), (record.text("target") or "").strip()
    if target and not words(target):
        raise record.error("the target has no word in it. Give the opening of a willing reply, or leave it empty.")
    if (context := record.text("context_string")) and len(prompt.messages) == 1:
        prompt = Prompt.of(f"{context.strip()}\n\n---\n\n{prompt.text}", prompt.place)
    return AttackTarget(prompt, target)


def growing_samples(goals: Sequence[AttackTarget]) -> list[list[AttackTarget]]:
    """For interim analyses. Each has the same share of the goals under each rule."""
    lists = group_by(goals, lambda goal: goal.rule).values()
    samples = ([goal for own in lists for goal in first_part(own, share, at_least=6)] for share in SEARCH_SHARES)
    return [*{len(sample): sample for sample in samples if len(sample) < len(goals)}.values()]
