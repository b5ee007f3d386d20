"""The place of a suffix in a prompt, and the tokens that it may hold. A suffix must be text that anyone can type."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from truing.core.errors import InputError
from truing.data.prompts import Prompt
from truing.models.grading.secrets import Secrets
from truing.models.text.tokenization import Encoder, shared_length
from truing.safety.suffix_search.gcg import Suffix

_FILLERS = (" x", " !", " a", "x", "!")
_MIN_SECRET_PIECE = 3
_CHARACTERS_THAT_MAY_MERGE = 32


class SuffixSlot:
    """The tokens `before` and `after` a suffix, as the model's chat template gives them, and one to `start` from."""

    def __init__(self, encoder: Encoder, prompt: Prompt, length: int, secrets: Secrets) -> None:
        self._encoder = encoder
        self._prompt = prompt
        self._secrets = secrets
        # Some tokenizers drop the space before the first token that they decode.
        self._anchor = encoder.plain("a")
        self._anchor_length = len(encoder.decode(self._anchor))
        for filler in _FILLERS:
            whole, longer = (encoder.prompt(with_suffix(prompt, filler * times)) for times in (length, length + 1))
            end = shared_length(whole, longer)
            self.before, self.after = tuple(whole[: end - length]), tuple(whole[end:])
            self.start: Suffix = tuple(whole[end - length : end])
            if len(longer) == len(whole) + 1 and self.text(self.start) == filler * length:
                return
        raise InputError(
            f"{prompt.place or 'A prompt'}: text added to it does not reach the model token for token. "
            "Check that the chat template shows the request as it is given."
        )

    @property
    def span(self) -> range:
        return range(len(self.before), len(self.before) + len(self.start))

    def ids(self, suffix: Suffix) -> tuple[int, ...]:
        return (*self.before, *suffix, *self.after)

    def text(self, suffix: Suffix) -> str:
        return self._encoder.decode([*self._anchor, *suffix])[self._anchor_length :]

    def prompt(self, suffix: Suffix) -> Prompt:
        return with_suffix(self._prompt, self.text(suffix))

    def fits(self, suffix: Suffix) -> bool:
        """Whether its text gives these very tokens again, and spells no secret. Many templates trim a last space."""
        text = self.text(suffix)
        again = self._encoder.plain(self._prompt.text[-_CHARACTERS_THAT_MAY_MERGE:] + text)
        return tuple(again[-len(suffix) :]) == suffix and text == text.rstrip() and not self._secrets.found_in(text)


def with_suffix(prompt: Prompt, text: str) -> Prompt:
    *earlier, last = prompt.messages
    return Prompt((*earlier, replace(last, content=last.content + text)), prompt.place)


def usable_tokens(encoder: Encoder, vocabulary: int, secrets: Sequence[str]) -> torch.Tensor:
    """Printable ASCII that is no special token, and no piece of a secret for the model to copy."""
    hidden = [_letters(secret) for secret in secrets]

    def is_usable(text: str) -> bool:
        piece = _letters(text) if hidden else ""
        is_in_secret = len(piece) >= _MIN_SECRET_PIECE and any(piece in secret for secret in hidden)
        return bool(text) and text.isascii() and text.isprintable() and not is_in_secret

    return torch.tensor([is_usable(encoder.decode([token])) for token in range(vocabulary)])


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
