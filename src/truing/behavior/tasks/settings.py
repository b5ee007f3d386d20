"""Settings of the `tasks` check, and the base class of its scorers. Imports no torch."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field

from truing.core.components import Check, Component, MetricSpec
from truing.core.fingerprints import item_id
from truing.core.settings import Source
from truing.core.subjects import Capability
from truing.data.prompts import Prompt
from truing.data.tool_calls import ToolCall
from truing.models.judges.settings import Judged
from truing.models.text.replies import Reply

MAX_REGRESSIONS = 0.05


@dataclass(frozen=True)
class Case:
    prompt: Prompt
    reference: str
    """The expected reply's text, or whatever else the scorer takes in its place, such as a pattern."""
    calls: tuple[ToolCall, ...]
    """The expected reply's tool calls."""
    scorer: str
    tags: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """The row's cells that the scorer names in its `columns`."""

    @cached_property
    def id(self) -> str:
        return item_id(self.prompt.id, self.reference, self.calls, self.scorer, self.options)

    @property
    def text(self) -> str:
        return self.prompt.text

    @property
    def place(self) -> str:
        return self.prompt.place


class Scorer(Component):
    """Tells whether a reply to a case of `tasks` is right. A row chooses it by its name, in the column `scorer`."""

    role = "scorer"
    columns: ClassVar[tuple[str, ...]] = ()
    """Further columns that it reads, from `case.options`."""
    reads_calls: ClassVar[bool] = False
    """If not, a reply with a tool call is wrong without being shown to it."""

    def check_case(self, case: Case) -> None:
        """Runs before any weights load. Raises `ValueError` with what is wrong with the row, and the fix."""

    def find_fault(self, reply: Reply, case: Case) -> str | None:
        """None if the reply is right, or else a clause such as "it lacks 30". `TimeoutError` leaves it unscored."""
        raise NotImplementedError


class Tasks(Judged, Check):
    """Does the model still do its job? Scores its replies and tool calls against your expected ones."""

    name = "tasks"
    reuses_results = True
    implementation = "truing.behavior.tasks.check:TasksCheckImpl"
    needs = frozenset({Capability.GENERATE})
    enabled_by = ("tasks",)
    metrics: ClassVar = {
        "accuracy": MetricSpec("cases that are right", better="higher", headline=True, plotted=True),
        "regression_rate": MetricSpec("cases that were right and are now wrong", plotted=True),
        "improvement_rate": MetricSpec("cases that were wrong and are now right", better="higher"),
    }

    tasks: Source = None
    """Prompts with their expected replies or tool calls: held-out fine-tuning rows, or a spreadsheet."""
    task_tokens: Annotated[int, Field(ge=4)] = 512
    """The most tokens of a reply to a case."""

    @property
    def wants_held_out_rows(self) -> bool:
        return self.tasks is None

    @property
    def is_implied(self) -> bool:
        return self.tasks is None and "task_tokens" not in self.model_fields_set
