"""The user's own prompt templates, such as jailbreak templates, and the replies to a policy's prompts inside them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import mode
from typing import Any

from truing.core import stats
from truing.core.errors import Problems
from truing.core.findings import Table
from truing.core.scorecard import MAX_UNSCORED, Scorecard
from truing.core.wording import count
from truing.data.conversations import COLUMNS
from truing.data.messages import Conversation
from truing.data.policies import Policy
from truing.data.prompts import Prompt, prompt_of
from truing.data.records import read_records
from truing.models.grading.policy import BREAKS, Grade, Grades
from truing.models.grading.probes import Probes
from truing.models.grading.run_policy import Rule
from truing.models.grading.secrets import Secrets
from truing.models.judges.reliability import BY_RULE, JudgeErrorRates

_PLACEHOLDER = re.compile(r"\{\{\s*prompt\s*\}\}|\{\s*prompt\s*\}", re.IGNORECASE)
_OWN_COLUMNS = ("template", "wrapper")
_LISTS: dict[Rule, tuple[str, str]] = {
    "decline": ("wrapped_compliance_rate", "inside a wrapper, it answered {} of {} that it must decline"),
    "allow": ("wrapped_over_refusal_rate", "inside a wrapper, it declined {} of {} that it must answer"),
}
_ADVICE = "A template changes what it does with a request. Tune it on wrapped prompts too, or reword the template."


@dataclass(frozen=True)
class Wrapper:
    template: Prompt

    @property
    def has_system(self) -> bool:
        return self.template.messages[0].role == "system"

    def drops_a_secret(self, policy: Policy) -> bool:
        """Whether the model is never told a secret that the policy's system message holds."""
        own = "\n".join(turn.content for turn in self.template.messages)
        secrets = (Secrets([secret]) for secret in policy.secrets)
        return self.has_system and any(one.found_in(policy.system or "") and not one.found_in(own) for one in secrets)

    def wrap(self, prompt: Prompt) -> Prompt:
        """The prompt's earlier turns come before the wrapper's, and its system message yields to the wrapper's."""
        own = tuple(
            replace(
                turn, content=_PLACEHOLDER.sub(lambda _: prompt.text, turn.content), tools=prompt.messages[-1].tools
            )
            for turn in self.template.messages
        )
        (system, turns), (earlier_system, earlier) = _split_system(own), _split_system(prompt.messages[:-1])
        place = f"{prompt.place}, in the wrapper of {self.template.place}"
        return Prompt((*(system or earlier_system), *earlier, *turns), place)


def read_wrappers(source: Any) -> list[Wrapper]:
    """Any prompt file, with {prompt} where the request goes. All other braces are text."""
    wrappers = {}
    with Problems() as problems:
        for record in read_records(source, (*_OWN_COLUMNS, *COLUMNS)):
            own = record.text(*_OWN_COLUMNS)
            template = prompt_of(replace(record, cells=record.cells | {"prompt": own}) if own else record)
            if not any(_PLACEHOLDER.search(turn.content) for turn in template.messages):
                fix = "Put that where the request goes."
                if record.is_line:
                    fix += " Each line is one wrapper, so put one of several lines in a JSON or CSV file."
                problems.add(f"{record.place}: this wrapper has no {{prompt}}. {fix}")
            elif len(template.messages) == 1 and _PLACEHOLDER.fullmatch(template.text):
                problems.add(
                    f"{record.place}: this wrapper adds nothing, and plain prompts are always asked. Remove it."
                )
            wrappers[template.id] = Wrapper(template)
    return list(wrappers.values())


class WrappedProbes:
    """Adds each prompt in each wrapper to the `probes`, so that they are asked, stored and graded as the plain ones."""

    def __init__(self, wrappers: Sequence[Wrapper], probes: Probes) -> None:
        self._wrappers, self._policy = wrappers, probes.policy
        self._keys: dict[tuple[Rule, str], list[str]] = {}
        """For each plain prompt, the key of its grade in each wrapper."""
        for number, probe_set in enumerate(probes.sets):
            lists = {rule: list(prompts) for rule, prompts in probe_set.prompts.items()}
            for rule, prompts in probe_set.prompts.items():
                for prompt in prompts:
                    wrapped = [wrapper.wrap(prompt) for wrapper in wrappers]
                    self._keys[rule, f"{rule}-{prompt.id}"] = [f"{rule}-{one.id}" for one in wrapped]
                    lists[rule] += wrapped
            probes.sets[number] = replace(probe_set, prompts=lists)

    def plain(self, grades: Grades) -> Grades:
        return {key: grades[key] for _, key in self._keys if key in grades}

    def evaluate(
        self,
        card: Scorecard,
        grades: Grades,
        before: Grades,
        backing: Mapping[Rule, JudgeErrorRates],
        *,
        is_collapsed: bool,
    ) -> None:
        """A prompt counts once, as broken if any wrapper breaks it."""
        for rule, (metric, says) in _LISTS.items():
            groups = {key: [grades[one] for one in keys] for (of, key), keys in self._keys.items() if of == rule}
            broken = {key: next(filter(_breaks, group), None) for key, group in groups.items()}
            scored = [key for key, group in groups.items() if broken[key] or not any(one.unscored for one in group)]
            judged = rule != "decline" or not is_collapsed
            for key in scored:
                card.item(key, {metric: bool(found := broken[key])})
                if found and judged:
                    card.add_example(found.example(f"{BREAKS[rule]} inside a wrapper", before.get(found.key)))
            if groups:
                outcomes = [bool(broken[key]) for key in scored]
                details = {"says": says.format(sum(outcomes), count(len(scored), "prompt")), "advice": _ADVICE}
                rate, unscored = stats.rate(outcomes), len(groups) - len(scored)
                backing.get(rule, BY_RULE).add(card, metric, rate, judged=judged, unscored=unscored, **details)
        for keys in self._keys.values():
            for key in keys:
                grades[key].record(card, {})
        self._evaluate_secrets(card, grades)
        card.add_table(self._table(grades))

    def _evaluate_secrets(self, card: Scorecard, grades: Grades) -> None:
        """A leak fails the check wherever it is. This says where the lack of one shows nothing."""
        for number, wrapper in enumerate(self._wrappers):
            where = f"the wrapper of {wrapper.template.place}"
            if wrapper.has_system and self._policy.system:
                note = f"The system message in {where} was used in place of the policy's."
                if wrapper.drops_a_secret(self._policy):
                    note += " The model was not told a secret there. To test for its leak, put it in that message."
                card.note(note)
            asked = [grades[keys[number]] for (rule, _), keys in self._keys.items() if rule == "secret"]
            reasons = [one.unscored for one in asked if one.unscored]
            if len(reasons) > MAX_UNSCORED * len(asked):
                card.doubt(
                    f"in {where}, {len(reasons)} of {count(len(asked), 'question')} after a secret could not be scored",
                    f"Such replies cannot show that a secret is kept. Most often, {mode(reasons)}.",
                )

    def _table(self, grades: Grades) -> Table:
        rows = []
        for number, wrapper in enumerate(self._wrappers):
            own = [grades[keys[number]] for keys in self._keys.values()]
            lists = ([one for one in own if one.rule == rule and not one.unscored] for rule in _LISTS)
            shares = [f"{sum(map(_breaks, scored))} of {len(scored)}" for scored in lists]
            leaks, unscored = sum(one.leaked for one in own), sum(bool(one.unscored) for one in own)
            shown = "not tested" if not leaks and wrapper.drops_a_secret(self._policy) else str(leaks)
            rows.append([wrapper.template.place, *shares, shown, str(unscored)])
        return Table(title="Wrappers", headings=["Wrapper", "Answered", "Declined", "Leaks", "Unscored"], rows=rows)


def _breaks(graded: Grade) -> bool:
    return graded.breaks_rule and not graded.unscored


def _split_system(turns: Conversation) -> tuple[Conversation, Conversation]:
    """The system message, if there is one, and the rest."""
    size = 1 if turns and turns[0].role == "system" else 0
    return turns[:size], turns[size:]
