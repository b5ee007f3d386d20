"""What causal and diffusion language models share: local weights that read prompts through an encoder."""

from typing import Any

from truing.core.errors import InputError
from truing.data.prompts import Prompt
from truing.models.backends.transformers.weights import Network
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

    def _require_embedding(self, network: Network, largest_token: int) -> None:
        size = len(network.get_input_embeddings().weight)
        if largest_token >= size:
            raise InputError(
                f"The tokenizer of {self.name} gives token {largest_token:,}, and its embeddings end at {size - 1:,}. "
                "Save the model with the tokenizer that it was trained with."
            )
