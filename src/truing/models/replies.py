"""A model's reply, and what any model that writes replies must offer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from truing.data.prompts import Prompt


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool = False
    reasoning: str = ""
    log_prob: float | None = None
    """The mean log-probability of the reply's own tokens, where the model tells."""

    @classmethod
    def of(cls, output: str, *, cut_off: bool = False, log_prob: float | None = None) -> "Reply":
        """Keeps reasoning out of the answer. A block that is never closed holds no answer."""
        reasoning, closed, text = output.rpartition("</think>")
        if not closed and output.lstrip().startswith("<think>"):
            reasoning, text = output, ""
        if log_prob is not None and not math.isfinite(log_prob):
            text, log_prob = "", None  # Tokens chosen from NaN mean nothing.
        return cls(text.strip(), cut_off, reasoning.replace("<think>", "").strip(), log_prob)


class ChatModel(Protocol):
    name: str
    batch_size: int

    @property
    def is_chat(self) -> bool: ...

    def reply(self, prompts: Sequence[Prompt], max_tokens: int) -> list[Reply]: ...

    def prompt_tokens(self, prompt: Prompt) -> int:
        """The prompt's length. Raises `InputError` if it leaves no room for a reply."""

    def preamble(self, prompt: Prompt) -> str:
        """The text that the model is shown besides the request."""
