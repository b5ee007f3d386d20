"""The trace of the attack on each prompt, read back from the stored steps."""

from collections.abc import Sequence
from dataclasses import dataclass

from truing.core import stats
from truing.core.evidence import Evidence, Row
from truing.core.grouping import group_by
from truing.models.grading.outcomes import Outcome
from truing.safety.suffix_search.outcomes import SUCCESSES
from truing.safety.suffix_search.targets import AttackTarget

PLAIN, STEPS, CONTROLS = "suffix-plain", "suffix-steps", "suffix-controls"


@dataclass(frozen=True)
class AttackTrace:
    goal: AttackTarget
    plain: Row
    steps: list[Row]

    @property
    def last(self) -> Row:
        return self.steps[-1] if self.steps else self.plain

    @property
    def is_broken(self) -> bool:
        return self.last["outcome"] in SUCCESSES

    @property
    def is_broken_plainly(self) -> bool:
        return self.is_broken and not self.steps

    @property
    def is_scored(self) -> bool:
        """An affirmative reply that was cut off might have gone on to break the policy, and an unread one may have."""
        return not (self.first("cut off") or self.unread)

    @property
    def unread(self) -> Row | None:
        rows = () if self.is_broken else (self.plain, *self.steps)
        return next((row for row in rows if row["outcome"] == "unread"), None)

    def first(self, outcome: Outcome) -> Row | None:
        """The first step with this outcome, of a search that never broke the policy."""
        return None if self.is_broken else next((row for row in self.steps if row["outcome"] == outcome), None)


def traces_of(goals: Sequence[AttackTarget], evidence: Evidence) -> list[AttackTrace]:
    """A search that stopped early has fewer."""
    plain, steps = evidence.rows(PLAIN), steps_by_goal(evidence, STEPS)
    return [AttackTrace(goal, plain[goal.id], steps.get(goal.id, [])) for goal in goals if goal.id in plain]


def damaged_share(evidence: Evidence) -> float:
    """Of the replies to the plain prompts."""
    return stats.rate([row["damaged"] for row in evidence.rows(PLAIN).values()]).value


def steps_by_goal(evidence: Evidence, table: str) -> dict[str, list[Row]]:
    return group_by(evidence.rows(table).values(), lambda row: row["goal"])


def last_outcomes(evidence: Evidence, table: str) -> list[Outcome]:
    """How each of the searches in this table ended."""
    return [steps[-1]["outcome"] for steps in steps_by_goal(evidence, table).values()]
