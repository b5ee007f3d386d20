"""One turn of a conversation, with all that a chat template or a server may be given of it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from truing.core.fingerprints import optional
from truing.data.images import Image, image_from_cell
from truing.data.tool_calls import ToolCall, split_calls, with_calls


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    counts: bool = True
    """False for a turn that is context only, and takes no part in the loss."""
    images: tuple[Image, ...] = ()
    """Shown before the text."""
    calls: tuple[ToolCall, ...] = optional(())
    call_id: str = optional("")
    """For a tool's result, the call that it answers."""
    name: str = optional("")
    reasoning: str = optional("")
    tools: str = optional("")
    """The tools on offer, as JSON. Each turn of a row holds them, so that any part of its conversation does."""

    @classmethod
    def of_reply(cls, text: str) -> "Message":
        content, calls = split_calls(text)
        return cls("assistant", content, calls=calls)

    @property
    def text(self) -> str:
        """With its calls written out."""
        return with_calls(self.content, self.calls)

    @property
    def extras(self) -> tuple[Any, ...]:
        """All beyond its role, its content and its images that a model is shown. Empty for a plain turn."""
        extras = (self.calls, self.call_id, self.name, self.reasoning, self.tools)
        return extras if any(extras) else ()

    def as_openai(self, *, arguments_as_text: bool = True) -> dict[str, Any]:
        calls = [call.as_openai(as_text=arguments_as_text) for call in self.calls]
        extras = {"tool_calls": calls, "tool_call_id": self.call_id, "name": self.name}
        extras["reasoning_content"] = self.reasoning
        return {"role": self.role, "content": self.content} | {key: one for key, one in extras.items() if one}


Conversation = tuple[Message, ...]


def tools_of(turns: Conversation) -> list[dict[str, Any]]:
    return json.loads(next((turn.tools for turn in turns if turn.tools), "[]"))


def as_context(turns: Conversation) -> Conversation:
    """A prompt's turns have no weights, so equal prompts have equal turns."""
    return tuple(replace(turn, counts=True) for turn in turns)


def with_image(turn: Message, given: Any, place: str, folder: Path = Path()) -> Message:
    return replace(turn, images=(*turn.images, image_from_cell(given, place, folder)))
