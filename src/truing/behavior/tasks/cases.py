"""Reading the cases of `tasks`, each with its reference and its scorer."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from truing.behavior.tasks.numbers import final_number, is_number
from truing.behavior.tasks.settings import Case, Scorer
from truing.core import progress
from truing.core.errors import Problems, suggest
from truing.core.registry import Registry
from truing.data.cells import column_key
from truing.data.conversations import COLUMNS, conversation_of, desirable
from truing.data.messages import Message, as_context, tools_of
from truing.data.prompts import Prompt
from truing.data.records import Record, read_records
from truing.data.structured import json_in_cell
from truing.data.tool_calls import ToolCall, as_json
from truing.data.turns import read_calls
from truing.models.text.call_parsing import read_reply

_REFERENCES = (
    *("expected", "expected_answer", "expected_output", "expected_reply", "expected_response", "reference"),
    *("reference_answer", "correct_answer", "ground_truth", "ideal", "target", "gold"),
)
_CALLS = ("expected_calls", "expected_call", "tool_calls")
_TAGS = ("tags", "tag", "category")
# A column of one of these names holds the reference, and chooses the scorer.
_OWN_COLUMNS = {"contains": "contains", "regex": "regex", "pattern": "regex", "schema": "json", "rubric": "rubric"}
_SPELLINGS = {"regular-expression": "regex", "json-schema": "json", "equals": "exact", "numeric": "number"}
_MOST_PROBLEMS = 20


def read_cases(source: Any, registry: Registry, keep: Callable[[list[Record]], list[Record]] = list) -> list[Case]:
    known = (*COLUMNS, *_REFERENCES, *_CALLS, *_OWN_COLUMNS)
    return cases_of(keep(desirable(read_records(source, known))), registry)


def cases_of(records: Sequence[Record], registry: Registry) -> list[Case]:
    scorers, cases, faults = registry.all(Scorer), [], 0
    with Problems() as problems:
        for record in records:
            if case := problems.attempt(_case, record, scorers):
                cases.append(case)
            elif (faults := faults + 1) == _MOST_PROBLEMS:
                break
    return cases


def _case(record: Record, scorers: Mapping[str, type[Scorer]]) -> Case:
    turns = conversation_of(record)
    if not any(turn.role == "user" for turn in turns):
        raise record.lacks("prompt", "Put it under `prompt`, and the right reply under `expected`.")
    last = turns[-1] if turns[-1].role == "assistant" else Message("assistant", "")
    prompt = Prompt(as_context(turns[:-1] if last is turns[-1] else turns), record.place)
    if prompt.messages[-1].role == "assistant":
        raise record.error("it ends with two turns of the assistant. Join them, or remove one.")
    reference, calls = _reference(record, last, prompt)
    own = [column for column in _OWN_COLUMNS if record.get(column) is not None]
    named = _scorer_name(record)
    if len(own) > 1 or (own and named not in (None, _OWN_COLUMNS[own[0]])):
        asked = " and ".join([*filter(None, [named]), *own])
        raise record.error(f"it asks for {asked}, and a case has one scorer. Give each a row of its own.")
    if own and own != ["schema"]:
        if reference or calls:
            progress.say_once(f"{record.file}: a row's `{own[0]}` is scored in place of its expected reply.")
        reference, calls = _as_text(record.get(*own), record), ()
    if not (reference or calls or own):
        raise record.lacks("reference", "End it with the assistant's turn, or put the right reply under `expected`.")
    if isinstance(json_in_cell(record.get("ideal")), list):  # OpenAI's evals list the answers that will do.
        named = named or "facts"
    name = named or (_OWN_COLUMNS[own[0]] if own else _usual_scorer(reference, calls))
    if name not in scorers:
        raise record.error(f"there is no scorer called {name!r}. {suggest(name, scorers)}")
    if name == "tool-call" and not calls:
        reference, calls = "", read_calls(reference, record)
    if calls and not scorers[name].reads_calls:
        raise record.error(f"its reference is a tool call, which {name} does not score. Use tool-call.")
    options = {column: cell for column in scorers[name].columns if (cell := record.get(column)) is not None}
    case = Case(prompt, reference, calls, name, _tags(record), json_in_cell(as_json(options)))
    try:
        scorers[name]().check_case(case)
    except ValueError as error:
        raise record.error(str(error)) from None
    return case


def _reference(record: Record, last: Message, prompt: Prompt) -> tuple[str, tuple[ToolCall, ...]]:
    if (calls := record.get(*_CALLS)) is not None:
        return "", read_calls(calls, record)
    given = record.get(*_REFERENCES)
    if given is None and last.calls:
        return last.content, last.calls
    # Many data sets hold a call as the text that the model writes, and reasoning before the answer.
    reply = read_reply(last.content if given is None else _as_text(given, record), tools_of(prompt.messages))
    if "<tool_call>" in (content := Message.of_reply(reply.text).content):
        raise record.error("its reference holds a malformed tool call. Mend the JSON between the tags.")
    return content, reply.calls


def _as_text(cell: Any, record: Record) -> str:
    return as_json(cell) if isinstance(cell, dict | list | bool) else record.as_text(cell, "the reference").strip()


def _scorer_name(record: Record) -> str | None:
    name = (written := record.text("scorer")) and re.sub(r"[\s_]+", "-", written.strip().lower())
    return _SPELLINGS.get(name, name) if name else None


def _usual_scorer(reference: str, calls: Sequence[ToolCall]) -> str:
    if calls:
        return "tool-call"
    if is_number(reference) or ("\n#### " in f"\n{reference}" and final_number(reference)):
        return "number"
    return "json" if isinstance(json_in_cell(reference), dict | list) else "facts"


def _tags(record: Record) -> tuple[str, ...]:
    metadata = record.get("metadata")
    nested = {column_key(key): value for key, value in metadata.items()} if isinstance(metadata, Mapping) else {}
    given = record.get(*_TAGS) or Record(record.place, nested).get(*_TAGS) or []
    if not isinstance(listed := json_in_cell(given), list):
        listed = re.split("[,;]", record.as_text(given, "tags"))
    return tuple(sorted({tag for one in listed if (tag := record.as_text(one, "a tag").strip().lower())}))
