"""Writing a request in the form that one server takes, which is learnt from what it refuses."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from truing.core.fingerprints import optional
from truing.data.messages import Conversation
from truing.data.tool_calls import as_json
from truing.models.backends.openai.errors import Failure

_NEW_LENGTH = "max_completion_tokens"
# Where a server takes only one of two, the earlier goes.
_OPTIONAL = ("min_p", "top_k", "top_p", "seed", "temperature")
# Servers truncate sampling by default. To llama.cpp a top_k of 0 is none, and to SGLang and older vLLM, -1.
_TOP_K_OF_ZERO = "top_k of 0"
_SWITCHES = frozenset({"top_k", "min_p"})
_MAY_IGNORE = (
    "Sampling was asked for with top_k and min_p switched off. A server may ignore that unseen, as Ollama does, and "
    "draw from fewer tokens."
)
_NO_SYSTEM_ROLE = re.compile(r"\bsystem\b.*\b(not |un)(support|allow)|not support\W+system", re.IGNORECASE)
_NOTES = {
    "top_k": "It takes no top_k, so none was sent, and it may apply one of its own.",
    "min_p": "It takes no min_p, so none was sent, and it may apply one of its own.",
    "seed": "It takes no seed, so another run may give other replies.",
    "temperature": "It refused the temperature, so its replies were drawn at its own, and are not greedy.",
    "system": "It takes no system role, so the system message opened the user's turn.",
}


@dataclass(frozen=True)
class Request:
    """All that decides a reply, in no server's dialect."""

    endpoint: str
    turns: tuple[tuple[str, ...], ...]
    """Each has its role and its content, and then any other fields as JSON."""
    max_tokens: int
    sampling: Mapping[str, float]
    tools: str = optional("")

    @classmethod
    def for_turns(cls, endpoint: str, turns: Conversation, max_tokens: int, sampling: Mapping[str, float]) -> "Request":
        messages = (turn.as_openai() for turn in turns)
        stored = tuple((one.pop("role"), one.pop("content"), *([as_json(one)] if one else ())) for one in messages)
        return cls(endpoint, stored, max_tokens, sampling, next((turn.tools for turn in turns if turn.tools), ""))

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Request":
        """From its fields, as JSON holds them."""
        return cls(**{**fields, "turns": tuple(map(tuple, fields["turns"]))})


class Dialect:
    def __init__(self, model: str, extra: Mapping[str, Any]) -> None:
        self.model = model
        self._extra = extra
        self.refused: frozenset[str] = frozenset()

    def notes(self, request: Request) -> list[str]:
        is_unknown = self._switches(request, self.refused).keys() - self.refused
        return [note for field, note in _NOTES.items() if field in self.refused] + [_MAY_IGNORE] * bool(is_unknown)

    def body(self, request: Request, budget: int, refused: frozenset[str]) -> dict[str, Any]:
        turns = list(request.turns)
        if "system" in refused and turns[0][0] == "system" and len(turns) > 1:
            turns[:2] = [(turns[1][0], f"{turns[0][1]}\n\n{turns[1][1]}")]
        # The old name goes first: Ollama ignores the new one, while a server that wants the new one says so.
        length = _NEW_LENGTH if "max_tokens" in refused else "max_tokens"
        sampling = {**self._switches(request, refused), **request.sampling}
        return {
            "model": self.model,
            "messages": [_message(*turn) for turn in turns],
            **({"tools": json.loads(request.tools)} if request.tools else {}),
            length: request.max_tokens + budget,
            **{field: value for field, value in sampling.items() if field not in refused},
            **self._extra,
        }

    def blamed(self, failure: Failure, sent: Mapping[str, Any]) -> frozenset[str]:
        """The parts of the request that the refusal may be about, and that can be put in another way."""
        named = [field for field in _OPTIONAL if field in sent and field not in self._extra and failure.names(field)]
        if "max_tokens" in sent and failure.names("max_tokens") and failure.names(_NEW_LENGTH):
            named.append("max_tokens")
        opens_with_system = sent["messages"][0]["role"] == "system" and len(sent["messages"]) > 1
        if opens_with_system and _NO_SYSTEM_ROLE.search(failure.said):
            named.append("system")
        if named[:1] == ["top_k"] and sent["top_k"] == 0:
            return frozenset({_TOP_K_OF_ZERO})
        # A strict server need not say which field it does not know.
        return frozenset(named[:1]) or _SWITCHES.intersection(sent).difference(self._extra)

    def _switches(self, request: Request, refused: frozenset[str]) -> dict[str, float]:
        if not request.sampling.get("temperature"):
            return {}
        off = {"top_k": -1 if _TOP_K_OF_ZERO in refused else 0, "min_p": 0}
        return {field: off[field] for field in off if field not in request.sampling and field not in self._extra}


def _message(role: str, content: str, others: str = "{}") -> dict[str, Any]:
    return {"role": role, "content": content, **json.loads(others)}
