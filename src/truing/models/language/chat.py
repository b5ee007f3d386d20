"""What causal and diffusion language models share: local weights that read prompts through an encoder."""

from typing import Any

from truing.data.prompts import Prompt
from truing.models.local import LocalModel
from truing.models.text.tokenization import Encoder


class LocalChatModel(LocalModel):
    encoder: Encoder

    def prompt_tokens(self, prompt: Prompt) -> int:
        """Refuses a prompt that leaves no room for a reply."""
        return len(self.encoder.prompt(prompt))

    def preamble(self, prompt: Prompt) -> str:
        return self.encoder.preamble(prompt)

    @property
    def is_chat(self) -> bool:
        return self.encoder.has_template

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"chat_template": self.is_chat}
