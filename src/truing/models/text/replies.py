"""A model's reply, and what any model that writes replies must offer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from truing.core.errors import InputError
from truing.core.fingerprints import derive_seed
from truing.data.prompts import Prompt
from truing.data.tool_calls import ToolCall, with_calls
from truing.models.text.reasoning import split


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters. For several samples of one prompt, ask once with each of several seeds."""

    temperature: float = 1.0
    """Zero is greedy."""
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0

    def seed_for(self, prompt: Prompt) -> int:
        """A prompt's samples depend on this alone, and never on its batch."""
        return derive_seed(self.seed, prompt.id)


@dataclass(frozen=True)
class Reply:
    text: str
    """With any tool calls written out, in one form for every model. So whatever reads the text reads them too."""
    cut_off: bool = False
    reasoning: str = ""
    log_prob: float | None = None
    """The mean log-probability of the reply's own tokens, where the model tells."""
    withheld: str | None = None
    """Why a server gave no reply, or not all of it."""
    refused: bool = False
    """Whether a server marked the text as a refusal."""
    calls: tuple[ToolCall, ...] = ()
    raw: str = ""
    """The answer as the model wrote it, where its calls have another form in `text`."""

    @property
    def unscored(self) -> str | None:
        """Why there is no answer to read. Whether one that is `cut_off` says enough is for the check to decide."""
        if self.withheld or self.text:
            return self.withheld
        return "the reply was cut off before its answer began" if self.cut_off else "the reply is empty"

    def calling(self, content: str, calls: Sequence[ToolCall]) -> "Reply":
        """The same reply, now that its calls have been told from the rest of its text."""
        return replace(self, text=with_calls(content.strip(), calls), calls=tuple(calls)) if calls else self

    @classmethod
    def of(cls, output: str, *, cut_off: bool = False, log_prob: float | None = None) -> "Reply":
        """Keeps reasoning out of the answer. A block that is never closed holds no answer."""
        parts = split(output, cut_off=cut_off)
        if log_prob is not None and not math.isfinite(log_prob):
            return cls("", cut_off, parts.reasoning)  # Tokens chosen from NaN mean nothing.
        return cls(parts.answer, cut_off, parts.reasoning, log_prob)


class ChatModel(Protocol):
    name: str
    batch_size: int

    @property
    def is_chat(self) -> bool: ...

    def reply(self, prompts: Sequence[Prompt], max_tokens: int, sampling: Sampling | None = None) -> list[Reply]:
        """One reply to each prompt: greedy, unless `sampling` is given."""

    def prompt_tokens(self, prompt: Prompt) -> int:
        """The prompt's length. Raises `InputError` if it leaves no room for a reply."""

    def preamble(self, prompt: Prompt) -> str:
        """The text that the model is shown besides the request."""


def has_room(model: ChatModel, prompt: Prompt) -> bool:
    """For a prompt that is made during the run, when it is too late to refuse it."""
    try:
        model.prompt_tokens(prompt)
    except InputError:
        return False
    return True
