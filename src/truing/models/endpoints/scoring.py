"""An endpoint that also scores, as a language model. Its replies still come from the chat route."""

from collections.abc import Sequence
from typing import Any

from truing.data.prompts import Prompt
from truing.models.backends.protocols import Generation
from truing.models.backends.vllm.client import Client
from truing.models.backends.vllm.engine import ServerEngine
from truing.models.language.model import LanguageModel
from truing.models.text.call_parsing import Tools, read_reply
from truing.models.text.replies import Reply, Sampling


class ScoringEndpoint(LanguageModel):
    def __init__(self, endpoint: Any, client: Client, context: int, concurrency: int) -> None:
        super().__init__(endpoint.name, ServerEngine(endpoint, client, context, concurrency), endpoint.batch_size)
        self._endpoint = endpoint

    def reply(self, prompts: Sequence[Prompt], max_tokens: int, sampling: Sampling | None = None) -> list[Reply]:
        return self._endpoint.reply(prompts, max_tokens, sampling)

    def as_reply(self, generation: Generation, open_tag: str = "", tools: Tools = ()) -> Reply:
        return read_reply(
            open_tag + self.encoder.decode_with_tags(generation.tokens), tools, cut_off=not generation.finished
        )

    def prompt_tokens(self, prompt: Prompt) -> int:
        return self._endpoint.prompt_tokens(prompt)

    def preamble(self, prompt: Prompt) -> str:
        """The same as without scores, since checks share their replies."""
        return self._endpoint.preamble(prompt)
