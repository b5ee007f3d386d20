"""A model as it is stored, in a GGUF file or for transformers, behind one interface. No weights are loaded."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import gguf
from transformers.utils.chat_template_utils import render_jinja_template

from truing.models.backends.llama_cpp.tokenizer import GgufTokenizer
from truing.models.backends.transformers.engine import TransformersEngine
from truing.models.language.model import LanguageModel
from truing.models.sources.files import read_json
from truing.models.sources.gguf import GgufFile
from truing.models.text.tokenization import with_fixed_date

_TYPES = gguf.TokenType


class Checkpoint(ABC):
    tokenizer: Any
    """None for a GGUF file without llama.cpp, since transformers would tokenize otherwise."""
    bos: int | None

    @property
    @abstractmethod
    def vocabulary(self) -> Sequence[str | None]: ...

    @property
    @abstractmethod
    def added_tokens(self) -> Mapping[int, bool]:
        """Those that are matched whole in a text, and whether each is a control token, which replies leave out."""

    @property
    @abstractmethod
    def declared_stops(self) -> Mapping[str, set[int]]:
        """By the place that declares them."""

    @property
    @abstractmethod
    def stops(self) -> Mapping[str, set[int]]:
        """Each set at which some engine stops, by the words for it."""

    @abstractmethod
    def template(self, *, has_tools: bool = False) -> str | None: ...

    @property
    @abstractmethod
    def _template_variables(self) -> Mapping[str, Any]: ...

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        template = with_fixed_date(self.template(has_tools="tools" in options) or "")
        return render_jinja_template([messages], chat_template=template, **self._template_variables, **options)[0][0]

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def name_of(self, token: int | None) -> str:
        return (self.vocabulary[token] if token is not None and 0 <= token < len(self.vocabulary) else None) or ""

    @property
    def adds_bos(self) -> bool | None:
        """Whether the tokenizer puts its start token before any text. None if that is not known."""
        return self.encode("a", add_special_tokens=True)[:1] == [self.bos]

    def start_tokens(self, prompt: str) -> int:
        """How many of them a rendered prompt begins with, as its usual server tokenizes it."""
        name, times = self.name_of(self.bos), 0
        while name and prompt.startswith(name * (times + 1)):
            times += 1
        return times


class GgufCheckpoint(Checkpoint):
    def __init__(self, file: GgufFile, tokenizer: Any) -> None:
        self.file, self.tokenizer = file, tokenizer if isinstance(tokenizer, GgufTokenizer) else None
        self.bos = self.tokenizer.bos_token_id if self.tokenizer else self._stated("bos_token_id")
        self._eos = self.tokenizer.eos_token_id if self.tokenizer else self._stated("eos_token_id")

    @property
    def vocabulary(self) -> Sequence[str | None]:
        return self.file.vocabulary

    @cached_property
    def added_tokens(self) -> Mapping[int, bool]:
        whole = (_TYPES.CONTROL, _TYPES.UNKNOWN, _TYPES.USER_DEFINED)
        types = enumerate(self.file.metadata.get("tokenizer.ggml.token_type", ()))
        return {token: kind != _TYPES.USER_DEFINED for token, kind in types if kind in whole}

    @property
    def declared_stops(self) -> Mapping[str, set[int]]:
        found = {"eos": self._eos} | {end: self._stated(f"{end}_token_id") for end in ("eot", "eom")}
        return {f"its {end}_token_id": {token} for end, token in found.items() if token is not None}

    @property
    def stops(self) -> Mapping[str, set[int]]:
        """llama.cpp adds tokens that it knows by name, so only it can tell."""
        return {"llama.cpp": set(self.tokenizer.end_tokens)} if self.tokenizer else {}

    def template(self, *, has_tools: bool = False) -> str | None:
        templates = self.file.chat_templates
        return templates.get("tool_use" if has_tools else "default", templates.get("default"))

    @property
    def _template_variables(self) -> Mapping[str, Any]:
        return {"bos_token": self.name_of(self.bos), "eos_token": self.name_of(self._eos)}

    @property
    def adds_bos(self) -> bool | None:
        return super().adds_bos if self.tokenizer else self._stated("add_bos_token")

    def start_tokens(self, prompt: str) -> int:
        """`llama-server` adds the token, and takes one away from the template for it."""
        return max(super().start_tokens(prompt), bool(self.adds_bos))

    def _stated(self, key: str) -> Any:
        return self.file.metadata.get(f"tokenizer.ggml.{key}")


class TransformersCheckpoint(Checkpoint):
    def __init__(self, engine: TransformersEngine) -> None:
        self.weights, self.tokenizer = engine.weights, engine.weights.tokenizer
        self.config = engine.weights.config.get_text_config()
        self.bos = self.tokenizer.bos_token_id

    @cached_property
    def vocabulary(self) -> Sequence[str | None]:
        return self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer)))

    @cached_property
    def added_tokens(self) -> Mapping[int, bool]:
        return {token: added.special for token, added in self.tokenizer.added_tokens_decoder.items()}

    @property
    def declared_stops(self) -> Mapping[str, set[int]]:
        return {**self.stops, "its config.json": _as_set(getattr(self.config, "eos_token_id", None))}

    @cached_property
    def stops(self) -> Mapping[str, set[int]]:
        """transformers reads the first alone, and other servers the second."""
        source = self.weights.source
        file = source and (source.base or source).folder / "generation_config.json"
        stated = read_json(file) if file and file.exists() else vars(self.weights.skeleton.generation_config)
        return {
            "its generation config": _as_set(stated.get("eos_token_id")),
            "its tokenizer": _as_set(self.tokenizer.eos_token_id),
        }

    def template(self, *, has_tools: bool = False) -> str | None:
        templates = self.tokenizer.chat_template
        if isinstance(templates, dict):
            return templates.get("tool_use" if has_tools else "default", templates.get("default"))
        return templates or getattr(self.weights.processor, "chat_template", None)

    @property
    def _template_variables(self) -> Mapping[str, Any]:
        return self.tokenizer.special_tokens_map


def open_checkpoint(model: LanguageModel) -> Checkpoint | None:
    """None for a model whose files are out of reach, as on a server."""
    if model.source and model.source.gguf:
        return GgufCheckpoint(model.source.gguf_file, model.engine.tokenizer)
    return TransformersCheckpoint(model.engine) if isinstance(model.engine, TransformersEngine) else None


def _as_set(tokens: int | Sequence[int] | None) -> set[int]:
    return set() if tokens is None else {tokens} if isinstance(tokens, int) else set(tokens)
