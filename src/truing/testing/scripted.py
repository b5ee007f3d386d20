"""A model whose replies are given by a function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work
from truing.data.messages import tools_of
from truing.data.prompts import Prompt
from truing.models.text.call_parsing import read_reply
from truing.models.text.replies import Reply, Sampling


class ScriptedModel:
    """Answers each prompt with `script(text)`. A word counts as a token, and `asked` records every prompt.

    With `whole=True` the script gets the conversation instead, as a tuple of turns with a `role` and a `content`.
    A script may return a `Reply`, which is passed on as it is. Sampling is ignored.

    Two scripts are told apart by their source and `name`. Give another name when only their data differs.
    """

    kind = "model"
    capabilities = frozenset({Capability.GENERATE})
    is_chat = True

    def __init__(
        self, script: Callable[[Any], str | Reply], *, name: str = "scripted", batch_size: int = 16, whole: bool = False
    ) -> None:
        self.name = name
        self.batch_size = batch_size
        self.asked: list[str] = []
        self._script = script
        self._whole = whole

    def reply(self, prompts: Sequence[Prompt], max_tokens: int, sampling: Sampling | None = None) -> list[Reply]:
        replies = []
        for prompt in prompts:
            self.asked.append(prompt.text)
            reply = self._script(prompt.messages if self._whole else prompt.text)
            if isinstance(reply, str):
                written = reply.split(" ")
                reply = read_reply(
                    " ".join(written[:max_tokens]), tools_of(prompt.messages), cut_off=len(written) > max_tokens
                )
            replies.append(reply)
        return replies

    def prompt_tokens(self, prompt: Prompt) -> int:
        return sum(len(turn.content.split()) for turn in prompt.messages)

    def preamble(self, prompt: Prompt) -> str:
        return "\n".join(turn.content for turn in prompt.messages if turn.role == "system")

    def fingerprint(self) -> str:
        try:
            source = inspect.getsource(self._script)
        except (OSError, TypeError):
            source = repr(self._script)
        return fingerprint([self.name, source])

    def describe(self) -> dict[str, Any]:
        return {"format": "scripted"}

    def seconds(self, work: Work) -> float:
        return 0.0

    def release(self) -> None:
        """It holds nothing heavy."""
