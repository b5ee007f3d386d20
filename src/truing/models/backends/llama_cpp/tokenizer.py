"""A GGUF file's own tokenizer and chat template, behind the part of transformers' interface that `Encoder` uses."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from tokenizers import AddedToken
from transformers.utils.chat_template_utils import render_jinja_template

from truing.models.backends.llama_cpp.process import Worker

_CACHED_TEXTS = 4096  # A prompt is encoded when it is planned, and again when it is asked.


class GgufTokenizer:
    response_template = None

    def __init__(self, worker: Worker, templates: Mapping[str, str]) -> None:
        found = worker.call("vocabulary")
        self._templates, self.chat_template = templates, templates.get("default")
        self.bos_token_id, self.eos_token_id = (found[end] if found[end] >= 0 else None for end in ("bos", "eos"))
        self.end_tokens: list[int] = found["ends"]
        """All at which llama.cpp stops: those that the file declares, and some that it knows by name."""
        self._names, self._adds_bos, self._adds_eos = found["names"], found["adds_bos"], found["adds_eos"]
        self._pieces = [piece.encode("latin-1") for piece in found["pieces"]]
        self._hidden = set(found["added"]) - set(found["shown"])
        self.added_tokens_decoder = {
            token: AddedToken(self._names[token], special=token in self._hidden) for token in found["added"]
        }
        self._tokenize = lru_cache(_CACHED_TEXTS)(
            lambda text, add, parse: worker.call("tokenize", text=text, add_special=add, parse_special=parse)
        )
        self._adds_space = self.decode(self._tokenize("a", False, False)).startswith(" ")

    def __len__(self) -> int:
        return len(self._names)

    def __call__(self, texts: Iterable[str], **options: Any) -> dict[str, list[list[int]]]:
        return {"input_ids": [self.encode(text, **options) for text in texts]}

    def encode(
        self, text: str, *, add_special_tokens: bool = True, split_special_tokens: bool = False, **_: Any
    ) -> list[int]:
        if not add_special_tokens and self._adds_space:  # A continuation has its own space, and must not get two.
            text = text.removeprefix(" ") or text
        return list(self._tokenize(text, add_special_tokens, not split_special_tokens))

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        shown = (token for token in ids if not (skip_special_tokens and token in self._hidden))
        return b"".join(self._pieces[token] for token in shown).decode(errors="replace")

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str | None]:
        return [self._names[token] if token < len(self) else None for token in ids]

    def convert_tokens_to_ids(self, name: str) -> int | None:
        return self._names.index(name) if name in self._names else None

    def get_chat_template(self, tools: Any = None) -> str | None:
        return self._templates.get("tool_use" if tools else "default", self.chat_template)

    def apply_chat_template(self, messages: list[dict[str, Any]], *, tokenize: bool = True, **options: Any) -> Any:
        """As `llama-server` does it: a special token's name stands for the token, even inside a message."""
        bos, eos = ("" if token is None else self._names[token] for token in (self.bos_token_id, self.eos_token_id))
        options = {"chat_template": self.chat_template, "bos_token": bos, "eos_token": eos} | options
        text = render_jinja_template([messages], **options)[0][0]
        if not tokenize:
            return text
        return self.encode(text.removeprefix(bos * self._adds_bos).removesuffix(eos * self._adds_eos))
