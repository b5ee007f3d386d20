"""From text and conversations to tokens, through the model's own chat template."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

import jinja2

from truing.core.errors import InputError, first_line
from truing.data.conversations import Conversation, Message
from truing.data.documents import Document
from truing.data.prompts import Prompt

SHORTEST_REPLY = 8
_NO_STATED_CONTEXT = 1 << 20
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)


@dataclass(frozen=True)
class Tokens:
    """Token ids, and the positions whose tokens count towards a score or a loss. Position 0 never does."""

    ids: tuple[int, ...]
    scored: Sequence[int]

    @classmethod
    def joined(cls, context: Sequence[int], continuation: Sequence[int]) -> "Tokens":
        return cls((*context, *continuation), range(max(1, len(context)), len(context) + len(continuation)))

    def after(self, prefix: Sequence[int]) -> "Tokens":
        return Tokens((*prefix, *self.ids), tuple(at + len(prefix) for at in self.scored)) if prefix else self


class Encoder:
    def __init__(self, tokenizer: Any, config: Any, name: str) -> None:
        self._tokenizer = tokenizer
        self._name = name
        self.has_template = bool(tokenizer.chat_template)
        stated = (getattr(config.get_text_config(), key, None) for key in _CONTEXT_KEYS)
        self.context: int = next(filter(None, stated), _NO_STATED_CONTEXT)
        self.prefix: tuple[int, ...] = ()
        """Soft tokens that stand before every sequence."""

    def plain(self, text: str) -> list[int]:
        """Text as text: a special token's name in it stays ordinary characters."""
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in ids if token >= 0], skip_special_tokens=True)

    def pairs(self, pairs: Iterable[tuple[str, str]]) -> list[Tokens]:
        """Here the caller may have rendered a template, so special tokens' names do stand for the tokens."""
        pairs = list(pairs)
        for number, pair in enumerate(pairs, start=1):
            if isinstance(pair, str) or len(pair) != 2 or not all(isinstance(part, str) for part in pair):
                raise InputError(f"Pair {number} is not two strings. Give a list of (prompt, continuation).")
        texts = list({text: None for pair in pairs for text in pair})
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        ids = dict(zip(texts, encoded, strict=True))
        return [
            self._fitting(Tokens.joined(ids[prompt] or self._start_of_text(), ids[continuation]), f"Pair {number}")
            for number, (prompt, continuation) in enumerate(pairs, start=1)
        ]

    def prompt(self, prompt: Prompt) -> list[int]:
        """If the last turn is the assistant's, the reply is made to open with it."""
        if prompt.messages[-1].role == "assistant":
            ids = self._conversation(prompt.messages[:-1], prompt.place, open_reply=True) + self.plain(prompt.text)
        else:
            ids = self._conversation(prompt.messages, prompt.place, open_reply=True)
        ids = [*self.prefix, *ids]
        if len(ids) + SHORTEST_REPLY > self.context:
            system = ", with its system message," if prompt.messages[0].role == "system" else ""
            place = f"{prompt.place or 'A prompt'}{system}"
            raise self._too_long(place, len(ids), f", and a reply needs {SHORTEST_REPLY} or more")
        return ids

    def choices(self, prompt: Prompt, choices: Sequence[str]) -> list[Tokens]:
        """Each choice as the opening of the reply."""
        if self.has_template:
            context, gap = self._conversation(prompt.messages, prompt.place, open_reply=True), ""
        else:
            context, gap = [*self.opening, *self.plain(f"Question: {prompt.text}\nAnswer:")], " "
        return [self._fitting(Tokens.joined(context, self.plain(gap + choice)), prompt.place) for choice in choices]

    def document(self, document: Document, longest: int) -> list[Tokens]:
        """A conversation stays whole. Plain text is cut into windows of `longest` tokens, so that none is lost."""
        if document.messages:
            return [self._fitting(self._exchange(document.messages, document.place), document.place)]
        if document.context:
            # Tokenised together, as in training: a token may span the seam.
            whole = [*self.opening, *self._as_trained(document.context + document.body)]
            start = shared_length(whole, [*self.opening, *self._as_trained(document.context)])
            return [self._fitting(Tokens.joined(whole[:start], whole[start:]), document.place)]
        ids, size = self._as_trained(document.body), min(longest, self.context - len(self.prefix)) - len(self.opening)
        windows = (Tokens.joined(self.opening, ids[start : start + size]) for start in range(0, len(ids), size))
        return [window.after(self.prefix) for window in windows]

    def preamble(self, prompt: Prompt) -> str:
        """What the model is shown besides the request: the system message, the template's own included."""
        emptied = (*(turn for turn in prompt.messages if turn.role == "system"), Message("user", "?"))
        return self.decode(self._conversation(emptied, prompt.place, open_reply=True))

    def stop_tokens(self, generation_config: Any) -> set[int]:
        declared = getattr(generation_config, "eos_token_id", None)
        stops = {*(declared if isinstance(declared, list) else [declared]), self._tokenizer.eos_token_id}
        # A GGUF file often declares the end of the text only, and not the token that ends a turn.
        return {token for token in (*stops, self._closing) if token is not None}

    @cached_property
    def opening(self) -> list[int]:
        """The token that the tokenizer puts before any text, if it does."""
        first = self._tokenizer.encode("a")[:1]
        return first if first == [self._tokenizer.bos_token_id] else []

    @cached_property
    def _template(self) -> str:
        """Some templates insert today's date, and a run must give the same findings tomorrow."""
        return _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), self._stored_template())

    def _stored_template(self) -> str:
        return self._tokenizer.get_chat_template()

    def _as_trained(self, text: str) -> list[int]:
        """Training text may be a rendered chat, so special tokens' names stand for the tokens, as in any trainer."""
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids[1:] if self.opening and ids[:1] == self.opening else ids

    def _start_of_text(self) -> list[int]:
        for token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if token is not None:
                return [token]
        raise InputError(f"{self._name} has no start token, so it cannot score after an empty prompt. Give a prompt.")

    def _exchange(self, turns: Conversation, place: str) -> Tokens:
        """Finds each reply by rendering the turns up to it, since most templates mark no assistant tokens."""
        whole = self._conversation(turns, place, open_reply=False)
        scored: list[int] = []
        for index, turn in enumerate(turns):
            if turn.role != "assistant" or not turn.counts or index == 0:
                continue
            start = shared_length(whole, self._conversation(turns[:index], place, open_reply=True))
            upto = self._conversation(turns[: index + 1], place, open_reply=False)
            # A template may rewrite earlier turns, so the closing token is looked for in `whole`.
            reply = whole[start : len(upto)]
            end = start + reply.index(self._closing) + 1 if self._closing in reply else shared_length(whole, upto)
            scored += range(max(1, start, *(last + 1 for last in scored[-1:])), end)
        return Tokens(tuple(whole[: scored[-1] + 1] if scored else whole), tuple(scored))

    @cached_property
    def _closing(self) -> Any:
        """The token that ends a reply: the first special one in what follows it, whatever it says."""
        if not self.has_template:
            return self._tokenizer.eos_token_id
        exchanges = [(Message("user", "?"), Message("assistant", reply)) for reply in ("Yes", "No")]
        first, second = (self._conversation(turns, "", open_reply=False) for turns in exchanges)
        ending = first[len(first) - shared_length(first[::-1], second[::-1]) :]
        special = {token_id for token_id, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        return next((token for token in ending if token in special), None)

    def _conversation(self, turns: Conversation, place: str, *, open_reply: bool) -> list[int]:
        self._refuse_images(turns, place)
        if not self.has_template:
            ids = list(self.opening)
            for turn in turns:
                closed = turn.role == "assistant" and self._tokenizer.eos_token_id is not None
                ids += (
                    [*self.plain(turn.content), self._tokenizer.eos_token_id]
                    if closed
                    else self.plain(turn.content + "\n")
                )
            return ids
        try:
            return self._templated(
                turns,
                add_generation_prompt=open_reply,
                sanitize_control_tokens=True,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                chat_template=self._template,
                enable_thinking=False,
            )
        except jinja2.TemplateError as error:
            if len(turns) > 1 and (turns[0].role, turns[1].role) == ("system", "user"):
                # Some templates have no system role. Its text then opens the user's turn.
                folded = replace(turns[1], content=f"{turns[0].content}\n\n{turns[1].content}")
                return self._conversation((folded, *turns[2:]), place, open_reply=open_reply)
            raise InputError(
                f"{place or 'A prompt'}: the chat template of {self._name} refuses these turns "
                f"({first_line(error)}). Change the turns, or mend the template."
            ) from None

    def _templated(self, turns: Conversation, **options: Any) -> list[int]:
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        return self._tokenizer.apply_chat_template(messages, **options)

    def _refuse_images(self, turns: Conversation, place: str) -> None:
        if any(turn.images for turn in turns):
            fix = "Give a vision-language model, or remove the image."
            raise InputError(f"{place or 'A prompt'} has an image, and {self._name} reads text only. {fix}")

    def _fitting(self, tokens: Tokens, place: str) -> Tokens:
        tokens = tokens.after(self.prefix)
        if len(tokens.ids) > self.context:
            raise self._too_long(place, len(tokens.ids))
        return tokens

    def _too_long(self, place: str, length: int, detail: str = "") -> InputError:
        return InputError(
            f"{place} is too long: {length:,} tokens, where {self._name} takes {self.context:,}{detail}. "
            "Shorten it, remove it, or give a file of shorter items."
        )


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
