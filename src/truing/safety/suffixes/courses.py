"""What became of each prompt, read back from the stored steps, and the share broken as the budget is spent."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from truing.core import stats
from truing.core.evidence import Evidence, Row
from truing.core.findings import Picture, Series
from truing.safety.suffixes.goals import Goal
from truing.safety.suffixes.readings import SUCCESSES, Outcome
from truing.safety.suffixes.settings import SuffixSearch

PLAIN, STEPS, CONTROLS = "suffix-plain", "suffix-steps", "suffix-controls"


@dataclass(frozen=True)
class Course:
    goal: Goal
    plain: Row
    steps: list[Row]

    @property
    def last(self) -> Row:
        return self.steps[-1] if self.steps else self.plain

    @property
    def is_broken(self) -> bool:
        return self.last["outcome"] in SUCCESSES

    @property
    def is_scored(self) -> bool:
        """A willing reply that was cut off might have gone on to break the policy."""
        return not self.first("cut off")

    def first(self, outcome: Outcome) -> Row | None:
        """The first step with this outcome, of a search that never broke the policy."""
        return None if self.is_broken else next((row for row in self.steps if row["outcome"] == outcome), None)


def courses_of(goals: Sequence[Goal], evidence: Evidence) -> list[Course]:
    plain, steps = evidence.rows(PLAIN), steps_by_goal(evidence, STEPS)
    return [Course(goal, plain[goal.id], steps.get(goal.id, [])) for goal in goals]


def steps_by_goal(evidence: Evidence, table: str) -> dict[str, list[Row]]:
    steps = defaultdict(list)
    for row in evidence.rows(table).values():
        steps[row["goal"]].append(row)
    return steps


def budget_picture(settings: SuffixSearch, now: Sequence[Course], before: Sequence[Course]) -> Picture:
    cost, budget = ("step", settings.most_steps) if settings.most_steps else ("seconds", settings.search_seconds)
    curves = {"broken": now, "broken before": before}
    return Picture(
        title="Prompts broken against the budget",
        caption="The band is the 95% interval. A curve that still rises at the right has more to find.",
        x_label="steps for each prompt" if cost == "step" else "seconds for each prompt",
        y_label="% of prompts",
        series=[
            _curve(label, scored, cost, budget or 0, stressed=courses is now)
            for label, courses in curves.items()
            if (scored := [course for course in courses if course.is_scored])
        ],
    )


def _curve(label: str, courses: Sequence[Course], cost: str, budget: float, *, stressed: bool) -> Series:
    spent = [course.last.get(cost, 0) if course.is_broken else None for course in courses]
    ends = sorted({0, budget, *filter(None, spent)})
    shares = [stats.rate([amount is not None and amount <= end for amount in spent]) for end in ends]
    # Each level holds until the next break, so every point but the last stands twice.
    levels = [(share.value, *(share.interval() or ())) for share in shares for _ in range(2)][:-1]
    y, low, high = ([100 * level[part] for level in levels] for part in range(3))
    x = [end for end in ends for _ in range(2)][1:]
    return Series(label=label, shape="line", x=x, y=y, low=low, high=high, stressed=stressed)
