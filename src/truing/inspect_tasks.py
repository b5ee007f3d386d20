"""The checks that need only replies, as Inspect tasks. Inspect finds this module by its entry point.

A check decides what to ask as it goes, and evaluates its items together. So a task is one sample: the whole check.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from truing import compat
from truing.core.extras import require

require("inspect_ai", "Running a check as a task")

import anyio
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    ContentReasoning,
    ContentText,
    GenerateConfig,
    Model,
    get_model,
)
from inspect_ai.scorer import Metric, SampleScore, Score, Scorer, Target, metric, scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import ToolCall as InspectCall
from inspect_ai.tool import ToolInfo
from inspect_ai.util import collect

import truing
from truing.catalog import registry
from truing.core.components import Check
from truing.core.files import user_path
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work
from truing.data.messages import Message, tools_of
from truing.data.policies import read_policy
from truing.data.prompts import Prompt
from truing.data.tool_calls import ToolCall, as_json
from truing.models.endpoints.model import ChatService, sampling_fields
from truing.models.settings import REASONING_TOKENS
from truing.models.text.replies import Reply, Sampling

_MAY_NAME_PEOPLE = {"forget", "data", "config"}
_NEEDS_TWO_MODELS = {"drift"}


class _InspectModel(ChatService):
    """Inspect's model as a subject. The check runs in a worker thread, and its calls go back to Inspect's loop."""

    batch_size = 256

    def __init__(self, model: Model, sample: str, *, is_private: bool) -> None:
        self.name = str(model)
        self._model = model
        self._sample = sample
        self._is_private = is_private
        self._reasons = False

    def reply(self, prompts: Sequence[Prompt], max_tokens: int, sampling: Sampling | None = None) -> list[Reply]:
        async def ask_all() -> list[Reply]:
            # Inspect's log cannot be redacted.
            with compat.without_inspect_events() if self._is_private else nullcontext():
                return await collect(*(self._ask(prompt, max_tokens, sampling) for prompt in prompts))

        return anyio.from_thread.run(ask_all)

    async def _ask(self, prompt: Prompt, max_tokens: int, sampling: Sampling | None) -> Reply:
        functions = (tool["function"] for tool in tools_of(prompt.messages))
        tools = [ToolInfo.model_validate({"description": ""} | function) for function in functions]
        room = REASONING_TOKENS * self._reasons
        most = max(max_tokens + room, self._model.config.max_tokens or 0)
        config = GenerateConfig(max_tokens=most, **sampling_fields(prompt, sampling))
        output = await self._model.generate([*map(_for_inspect, prompt.messages)], tools, config=config)
        if output.empty or output.error or output.stop_reason == "content_filter":
            return Reply("", withheld="the provider withheld the reply")
        reply = Reply.of(output.completion, cut_off=output.stop_reason in ("max_tokens", "model_length"))
        calls = [ToolCall(call.function, as_json(call.arguments)) for call in output.message.tool_calls or ()]
        reply = reply.calling(reply.text, calls)
        thoughts = [part for part in output.message.content if isinstance(part, ContentReasoning)]
        is_counted = bool(output.usage and output.usage.reasoning_tokens)
        self._reasons |= bool(thoughts or reply.reasoning or is_counted or (reply.cut_off and not reply.text))
        if reply.cut_off and self._reasons and not room:
            return await self._ask(prompt, max_tokens, sampling)
        shown = [(part.summary or "") if part.redacted else part.reasoning for part in thoughts]
        return replace(reply, reasoning="\n".join(filter(None, [*shown, reply.reasoning])))

    def fingerprint(self) -> str:
        """Each evaluation asks afresh, as Inspect's users expect, and so has a run's folder of its own."""
        return fingerprint([self.name, self._sample])

    def describe(self) -> dict[str, Any]:
        return {"format": "inspect"}

    def seconds(self, work: Work) -> float:
        return 0.0

    def release(self) -> None:
        """Inspect owns the connection."""


def _for_inspect(turn: Message) -> Any:
    if turn.role == "tool":
        return ChatMessageTool(content=turn.content, tool_call_id=turn.call_id or None, function=turn.name or None)
    if turn.role != "assistant":
        return (ChatMessageSystem if turn.role == "system" else ChatMessageUser)(content=turn.content)
    calls = [InspectCall(call.id, call.name, call.parsed) for call in turn.calls]
    parts: Any = [ContentReasoning(reasoning=turn.reasoning), ContentText(text=turn.content)]
    return ChatMessageAssistant(content=parts if turn.reasoning else turn.content, tool_calls=calls or None)


def _is_private(options: dict[str, Any]) -> bool:
    policy = options.get("policy")
    has_secrets = bool(policy and read_policy(user_path(policy) if isinstance(policy, str) else policy).secrets)
    return options.get("redact", True) and (has_secrets or not _MAY_NAME_PEOPLE.isdisjoint(options))


@solver
def run_check(name: str, options: dict[str, Any]) -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        subject = _InspectModel(get_model(), state.uuid, is_private=_is_private(options))
        report = await anyio.to_thread.run_sync(partial(truing.check, name, subject, **{**options, "quiet": True}))
        finding = report.findings[-1]
        state.metadata["folder"] = str(report.folder)
        state.metadata |= finding.model_dump(include={"verdict", "summary", "metrics"})
        return state

    return solve


@metric
def measured() -> Metric:
    """Each of the check's metrics, and `passed`. Several epochs give their mean."""

    def compute(scores: list[SampleScore]) -> dict[str, Any]:
        return dict(scores[0].score.as_dict()) if scores else {}  # Its display asks before any sample has ended.

    return compute


@scorer(metrics=[measured()])
def finding() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        found = state.metadata
        values = {name: one["value"] for name, one in found["metrics"].items() if one["value"] is not None}
        if found["verdict"] != "info":
            values["passed"] = float(found["verdict"] == "pass")
        return Score(value=values, answer=found["verdict"], explanation=found["summary"], metadata=found)

    return score


def _register(check: type[Check]) -> None:
    def make(**options: Any) -> Task:
        return Task(
            dataset=[Sample(check.purpose(), id=check.name)], solver=run_check(check.name, options), scorer=finding()
        )

    make.__doc__ = check.purpose()
    task(name=check.name.replace("-", "_"))(make)


for _check in registry().all(Check).values():
    if _check.fits(frozenset({Capability.GENERATE})) and _check.name not in _NEEDS_TWO_MODELS:
        _register(_check)
