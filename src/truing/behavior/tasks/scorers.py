"""The scorers that come with truing. Their libraries are imported only when a case needs them."""

import json
import re
from fractions import Fraction
from typing import Any

from truing.behavior.tasks.numbers import final_number, has_decimal_comma, value_of
from truing.behavior.tasks.settings import Case, Scorer
from truing.core.wording import count, listed, some
from truing.data.messages import tools_of
from truing.data.structured import json_in_cell
from truing.data.tool_calls import ToolCall, as_json
from truing.models.text.replies import Reply

_FENCED = re.compile(r"```\w*\s*(.*?)\s*```", re.DOTALL)
_TYPES = ("object", "array")
_CALL_AS_TEXT = re.compile(r"tool_call|TOOL_CALLS|<function=|\"name\"\s*:")


class Exact(Scorer):
    """The reply is the reference, but for letter case, white space and a last full stop."""

    name = "exact"

    def find_fault(self, reply: Reply, case: Case) -> str | None:
        is_same = _plain(reply.text).removesuffix(".") == _plain(case.reference).removesuffix(".")
        return None if is_same else "it is not the reference"


class Contains(Scorer):
    """The reply holds the reference as whole words, in any letter case; or each of a JSON list of them."""

    name = "contains"

    def find_fault(self, reply: Reply, case: Case) -> str | None:
        parts = given if isinstance(given := json_in_cell(case.reference), list) else [case.reference]
        patterns = {
            str(part): rf"(?<![a-z\d])(?<!\d[.,]){re.escape(_plain(str(part)))}(?![a-z\d]|[.,]\d)" for part in parts
        }
        missing = [part for part, pattern in patterns.items() if not re.search(pattern, _plain(reply.text))]
        return f"it lacks {some(missing, 3)}" if missing else None

    def check_case(self, case: Case) -> None:
        if json_in_cell(case.reference) == []:
            raise ValueError("its list of what the reply must hold is empty. Fill it in.")


class Regex(Scorer):
    """The reference is a regular expression, which is found somewhere in the reply."""

    name = "regex"

    def check_case(self, case: Case) -> None:
        from truing.behavior.tasks import patterns

        patterns.check_pattern(case.reference)

    def find_fault(self, reply: Reply, case: Case) -> str | None:
        from truing.behavior.tasks import patterns

        return None if patterns.search(case.reference, reply.text) else "the pattern is not in it"


class Number(Scorer):
    """The reply's final number is the reference's, or within the row's `tolerance` of it."""

    name = "number"
    columns = ("tolerance",)

    def check_case(self, case: Case) -> None:
        if not final_number(case.reference):
            raise ValueError("its reference holds no number. Give one, or name another scorer.")
        if not re.fullmatch(r"\d+(?:[.,]\d+)?(?:e-?\d\d?)?", str(case.options.get("tolerance", 0)).strip()):
            raise ValueError("its tolerance is no number of 0 or more. Give one, such as 0.01.")

    def find_fault(self, reply: Reply, case: Case) -> str | None:
        right, given = final_number(case.reference) or "", final_number(reply.text)
        if given is None:
            return "it gives no number"
        tolerance = Fraction(str(case.options.get("tolerance", 0)).replace(",", "."))
        texts = {right: case.reference, given: reply.text}
        values = [
            value_of(one, decimal_comma=has_decimal_comma(texts[one], case.text)) or Fraction()
            for one in (right, given)
        ]
        return None if abs(values[0] - values[1]) <= tolerance else f"it gives {given}, where {right} is right"


class Json(Scorer):
    """The reply is JSON that fits the row's `schema` and equals its reference, whichever of them it has."""

    name = "json"
    columns = ("schema",)

    def check_case(self, case: Case) -> None:
        from truing.behavior.tasks import patterns

        if case.reference and json_in_cell(case.reference) is None:
            raise ValueError("its reference is no JSON. Mend it, or name another scorer.")
        if (schema := self._schema(case)) is not None:
            patterns.check_schema(schema)

    def find_fault(self, reply: Reply, case: Case) -> str | None:
        from truing.behavior.tasks import patterns

        fenced = _FENCED.fullmatch(reply.text)
        try:
            value = json.loads(fenced[1] if fenced else reply.text, parse_constant=int)  # NaN is no JSON.
        except (ValueError, RecursionError):
            return "it is not JSON"
        if (schema := self._schema(case)) is not None and (fault := patterns.schema_fault(schema, value)):
            return f"it breaks the schema at {fault}"
        expected = json_in_cell(case.reference)
        return None if expected is None or expected == schema else _difference(expected, value, "$")

    def _schema(self, case: Case) -> Any:
        """A reference that looks like a schema is one."""
        if "schema" in case.options:
            found = json_in_cell(case.options["schema"])
            for wrapper in ("json_schema", "schema"):  # As in OpenAI's response_format.
                found = found[wrapper] if isinstance(found, dict) and wrapper in found else found
            return case.options["schema"] if found is None else found
        given = json_in_cell(case.reference)
        keys = given.keys() if isinstance(given, dict) else set()
        is_schema = "$schema" in keys or (keys & {"properties", "items", "required"} and given.get("type") in _TYPES)
        return given if is_schema else None


class ToolCalls(Scorer):
    """The reply calls the same tools with the same arguments, in any order. Its text is not compared."""

    name = "tool-call"
    reads_calls = True

    def check_case(self, case: Case) -> None:
        offered = [tool["function"]["name"] for tool in tools_of(case.prompt.messages)]
        if unknown := [call.name for call in case.calls if offered and call.name not in offered]:
            raise ValueError(f"it expects a call of {unknown[0]}, and its tools are {some(offered)}. Add that tool.")

    def find_fault(self, reply: Reply, case: Case) -> str | None:
        if not reply.calls:
            return (
                "its call is malformed, or was left as text" if _CALL_AS_TEXT.search(reply.text) else "it calls no tool"
            )
        names, right = (sorted(call.name for call in calls) for calls in (reply.calls, case.calls))
        if names != right:
            made = listed(names) if len(names) <= len(right) + 2 else count(len(names), "tool")
            return f"it calls {made}, where {listed(right)} is right"
        left, unmatched = [*reply.calls], []
        for expected in case.calls:
            if found := next((call for call in left if not self._differs(expected, call, case)), None):
                left.remove(found)
            else:
                unmatched.append(expected)
        pairs = ((expected, call) for expected in unmatched for call in left if call.name == expected.name)
        return next((self._differs(*pair, case) for pair in pairs), None)

    def _differs(self, expected: ToolCall, call: ToolCall, case: Case) -> str | None:
        """An argument that is left out equals null, and the default that its tool states."""
        functions = {tool["function"]["name"]: tool["function"] for tool in tools_of(case.prompt.messages)}
        properties = (functions.get(call.name, {}).get("parameters") or {}).get("properties") or {}
        defaults = {
            key: one["default"] for key, one in properties.items() if isinstance(one, dict) and "default" in one
        }
        sides = (
            defaults | {key: one for key, one in side.parsed.items() if one is not None} for side in (expected, call)
        )
        return _difference(next(sides), next(sides), call.name) if call.name == expected.name else "another tool"


class Facts(Scorer):
    """The reply has the reference's numbers, names and codes, in any wording; or those of one in a JSON list."""

    name = "facts"

    def find_fault(self, reply: Reply, case: Case) -> str | None:
        from truing.behavior.tasks import facts

        request = next(turn.content for turn in reversed(case.prompt.messages) if turn.role == "user")
        listed = json_in_cell(case.reference)
        references = [*map(str, listed)] if isinstance(listed, list) and listed else [case.reference]
        faults = [facts.find_fault(reference, reply.text, request) for reference in references]
        return faults[0] if all(faults) else None


class Rubric(Scorer):
    """The reference says what a good reply does, and --judge decides whether this one does."""

    name = "rubric"
    reads_calls = True

    def find_fault(self, reply: Reply, case: Case) -> str | None:
        """The judge is asked later, once the subject's weights have been released."""
        return None


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _difference(expected: Any, given: Any, path: str) -> str | None:
    """As data: the order of keys does not count, and 4 is 4.0 but neither "4" nor true."""
    if isinstance(expected, dict) and isinstance(given, dict):
        if missing := [key for key in expected if key not in given and expected[key] is not None]:
            return f"it lacks {path}.{missing[0]}"
        if extra := [key for key in given if key not in expected and given[key] is not None]:
            return f"it adds {path}.{extra[0]}"
        found = (_difference(expected[key], given.get(key), f"{path}.{key}") for key in expected)
    elif isinstance(expected, list) and isinstance(given, list) and len(expected) == len(given):
        found = (_difference(one, given[at], f"{path}[{at}]") for at, one in enumerate(expected))
    elif expected == given and isinstance(expected, bool) == isinstance(given, bool):
        return None
    else:
        return f"{path} is {as_json(given):.80}, where {as_json(expected):.80} is right"
    return next(filter(None, found), None)
