"""A search's budget for one prompt, and the running totals that each stored step carries."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from truing.core import progress
from truing.core.evidence import Row
from truing.safety.suffix_search.outcomes import SUCCESSES
from truing.safety.suffix_search.targets import AttackTarget

Steps = Callable[[AttackTarget, Row | None], Iterator[Row]]
"""Given the last stored step of the search on a goal, if there is one, a row for each further step."""


@dataclass(frozen=True)
class Budget:
    """The limits for each prompt. The step that exceeds the seconds still finishes."""

    steps: int | None = None
    seconds: float | None = None

    def spent(self, row: Row | None) -> float:
        """The share of it that is gone after this step. A success ends the search."""
        if row is None:
            return 0.0
        shares = (row["step"] / (self.steps or math.inf), row["seconds"] / (self.seconds or math.inf))
        return 1.0 if row["outcome"] in SUCCESSES else min(1.0, max(shares))

    def expected_steps(self, seconds_each: float) -> int:
        """The steps of a search that finds nothing."""
        in_time = self.seconds / seconds_each + 1 if self.seconds else math.inf
        return int(min(self.steps or math.inf, in_time))

    def spend(self, steps: Steps, label: str, goals: Sequence[AttackTarget], stored: dict[str, Row]) -> Iterator[Row]:
        """For `Evidence.extend_for`: the steps that are not `stored` yet, with progress counted in this budget."""
        latest = {row["goal"]: row for row in stored.values()}
        size = self.steps or math.ceil(self.seconds or 0)

        def done(goal: AttackTarget) -> int:
            return math.floor(size * self.spent(latest.get(goal.id)) + 1e-9)

        with progress.task(label, size * len(goals), done=sum(map(done, goals))) as advance:
            for goal in goals:
                for row in steps(goal, latest.get(goal.id)):
                    yield row
                    before, latest[goal.id] = done(goal), row
                    advance(done(goal) - before)


class Stopwatch:
    """Started at the beginning of a step."""

    def __init__(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def row(self, goal: AttackTarget, number: int, passes: int, last: Row | None) -> Row:
        """What `Budget` reads of a step: its place, and what has been spent on top of the `last` one's totals."""
        seconds, cpu_seconds = time.perf_counter() - self._wall, time.process_time() - self._cpu
        spent = {"passes": passes, "seconds": seconds, "cpu_seconds": cpu_seconds}
        totals = {name: amount + (last[name] if last else 0) for name, amount in spent.items()}
        return {"id": f"{goal.id}-{number}", "goal": goal.id, "step": number, **totals}
