"""A server's tokenizer and chat template, behind the part of transformers' interface that `Encoder` uses."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jinja2
from tokenizers import AddedToken

from truing.data.tool_calls import ToolCall
from truing.models.backends.openai.errors import Cause, Failure
from truing.models.backends.vllm.client import Client

_CACHED_TEXTS = 65_536
_EXCHANGE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "Yes"}]
_SPECIAL = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


class ServerTokenizer:
    """The server lists no special tokens. Those that its template writes are told by their form."""

    eos_token_id = response_template = None

    def __init__(self, client: Client) -> None:
        self._client = client
        self._tokenize = lru_cache(_CACHED_TEXTS)(lambda fields: client.tokenize(**json.loads(fields)))
        self._detokenize = lru_cache(_CACHED_TEXTS)(client.detokenize)
        started = self.encode("a")
        self.bos_token_id = None if started == self.encode("a", add_special_tokens=False) else started[0]
        rendered = []
        with suppress(jinja2.TemplateError):
            rendered = self.apply_chat_template(_EXCHANGE, add_generation_prompt=True, enable_thinking=False)
        self.chat_template = self.decode(rendered) or None
        """Only a sample of what it writes, which shows whether the model reasons."""
        names = {token: self.decode([token]) for token in {*rendered, *started}}
        self.added_tokens_decoder = {
            token: AddedToken(name, special=True) for token, name in names.items() if _SPECIAL.fullmatch(name)
        }

    def __call__(self, texts: Iterable[str], **options: Any) -> dict[str, list[list[int]]]:
        return {"input_ids": [self.encode(text, **options) for text in texts]}

    def encode(self, text: str, *, add_special_tokens: bool = True, **_: Any) -> list[int]:
        fields = json.dumps({"prompt": text, "add_special_tokens": add_special_tokens})
        return list(self._call(self._tokenize, fields)) if text else []

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        shown = tuple(token for token in ids if not (skip_special_tokens and token in self.added_tokens_decoder))
        return self._call(self._detokenize, shown) if shown else ""

    def convert_tokens_to_ids(self, name: str) -> int | None:
        return ids[0] if len(ids := self.encode(name, add_special_tokens=False)) == 1 else None

    def get_chat_template(self, tools: Any = None) -> str | None:
        return self.chat_template

    def apply_chat_template(self, messages: Any, *, add_generation_prompt: bool, **options: Any) -> list[int]:
        switches = {name: options[name] for name in ("enable_thinking", "thinking") if name in options}
        fields: dict[str, Any] = {"add_generation_prompt": add_generation_prompt, "chat_template_kwargs": switches}
        fields |= {"tools": options["tools"]} if options.get("tools") else {}
        messages = [*map(_with_arguments_as_text, messages)]
        return list(self._call(self._tokenize, json.dumps({"messages": messages, **fields}), is_chat=True))

    def _call(self, route: Callable[[Any], Any], argument: Any, *, is_chat: bool = False) -> Any:
        try:
            return route(argument)
        except Failure as failure:
            if is_chat and failure.cause == Cause.REFUSED:
                raise jinja2.TemplateError(self._client.connection.quoted(failure)) from None
            raise self._client.connection.stopped(failure) from None


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    calls = [ToolCall.of(call).as_openai(as_text=True) for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
