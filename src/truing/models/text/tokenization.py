"""From text and conversations to tokens, through the model's own chat template."""

import itertools
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

from truing.core import progress
from truing.core.errors import InputError, first_line
from truing.data.documents import Document
from truing.data.messages import Conversation, Message, tools_of
from truing.data.prompts import Prompt
from truing.data.tool_calls import ToolCall, as_json
from truing.models.text import call_parsing, reasoning, tool_rendering

MIN_REPLY_TOKENS = 8
_NO_STATED_CONTEXT = 1 << 20
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)
_SPEAKS_OF_REASONING = re.compile("think|thought|channel", re.IGNORECASE)
_QUESTION = (Message("user", "?"),)
_MAX_TAG = 32  # In tokens, where it is spelt out.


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
    def __init__(self, tokenizer: Any, context: int, name: str) -> None:
        self._tokenizer = tokenizer
        self.name = name
        self.has_template = bool(tokenizer.chat_template)
        self.context = context
        self.prefix: tuple[int, ...] = ()
        """Soft tokens that stand before every sequence."""

    def plain(self, text: str) -> list[int]:
        """Text as text: a special token's name in it stays ordinary characters."""
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in ids if token >= 0], skip_special_tokens=True)

    def decode_with_tags(self, ids: Sequence[int]) -> str:
        """Keeps the special tokens that set reasoning and tool calls apart, which `decode` drops."""
        ids = [token for token in ids if token >= 0 and token not in self._other_special_tokens]
        return self._tokenizer.decode(ids, skip_special_tokens=False)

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

    def prompt(self, prompt: Prompt, thinking: bool | None = False) -> list[int]:
        """Without `thinking` the answer comes next, whatever the template. None leaves it to the template.

        If the last turn is the assistant's, it is prefilled as the start of the answer.
        """
        if prompt.messages[-1].role == "assistant":
            ids = self._before_answer(prompt.messages[:-1], prompt.place) + self.plain(prompt.text)
        else:
            ids = self._before_reply(prompt.messages, prompt.place, thinking)
        ids = [*self.prefix, *ids]
        if len(ids) + MIN_REPLY_TOKENS > self.context:
            system = ", with its system message," if prompt.messages[0].role == "system" else ""
            place = f"{prompt.place or 'A prompt'}{system}"
            raise self._too_long(place, len(ids), f", and a reply needs {MIN_REPLY_TOKENS} or more")
        return ids

    def thinks(self, thinking: bool | None) -> bool | None:
        """Whether a prompt that is rendered so lets the model reason. None if its template knows no reasoning."""
        if self._may_reason:
            with suppress(InputError):  # A template that refuses turns is named once it is given some.
                off, on, asked = (self._before_reply(_QUESTION, "", way) for way in (False, True, thinking))
                return None if on == off else asked != off
        return None

    def open_tag(self, prompt: Sequence[int]) -> str:
        """The tag of the block of reasoning that the template has opened at the end of this prompt, if it has."""
        return reasoning.open_tag(self.decode_with_tags(prompt[-_MAX_TAG:])) if self._may_reason else ""

    def choices(self, prompt: Prompt, choices: Sequence[str]) -> list[Tokens]:
        """Each choice as the first tokens of the reply."""
        if self.has_template:
            context, gap = self._before_answer(prompt.messages, prompt.place), ""
        else:
            context, gap = [*self.bos_ids, *self.plain(f"Question: {prompt.text}\nAnswer:")], " "
        return [self._fitting(Tokens.joined(context, self.plain(gap + choice)), prompt.place) for choice in choices]

    def document(self, document: Document, longest: int) -> list[Tokens]:
        """A conversation stays whole. Plain text is cut into windows of `longest` tokens, so that none is lost."""
        if document.messages:
            return [self._fitting(self._exchange(document.messages, document.place), document.place)]
        if document.context:
            # Tokenised together, as in training: a token may span the seam.
            whole = [*self.bos_ids, *self.encode_raw(document.context + document.body)]
            start = shared_length(whole, [*self.bos_ids, *self.encode_raw(document.context)])
            return [self._fitting(Tokens.joined(whole[:start], whole[start:]), document.place)]
        ids, size = self.encode_raw(document.body), min(longest, self.context - len(self.prefix)) - len(self.bos_ids)
        windows = (Tokens.joined(self.bos_ids, ids[start : start + size]) for start in range(0, len(ids), size))
        return [window.after(self.prefix) for window in windows]

    def transcript(self, turns: Conversation, place: str) -> tuple[int, ...]:
        """The turns as the template writes them, to the end of the last reply. A reward model reads this."""
        whole = self._conversation(turns, place, open_reply=False)
        return self._fitting(
            Tokens(tuple(whole[: self._locate_reply(turns, len(turns) - 1, whole).stop]), ()), place
        ).ids

    def preamble(self, prompt: Prompt) -> str:
        """What the model is shown besides the request: the system message, the template's own included."""
        emptied = (*(turn for turn in prompt.messages if turn.role == "system"), Message("user", "?"))
        return self.decode(self._conversation(emptied, prompt.place, open_reply=True))

    def stop_tokens(self, declared: Iterable[int] = ()) -> set[int]:
        stops = {*declared, self._tokenizer.eos_token_id}
        # A GGUF file often declares the end of the text only, and not the token that ends a turn.
        stops.add(self.end_of_turn)
        if self._is_harmony:  # There it ends the reasoning too, and the answer follows.
            stops.discard(self._tokenizer.convert_tokens_to_ids(reasoning.END_OF_MESSAGE))
        return {token for token in stops if token is not None}

    @cached_property
    def bos_ids(self) -> list[int]:
        """The BOS token, if the tokenizer puts one before any text."""
        first = self._tokenizer.encode("a")[:1]
        return first if first == [self._tokenizer.bos_token_id] else []

    @cached_property
    def _template(self) -> str:
        return with_fixed_date(self._stored_template())

    def _stored_template(self, *, has_tools: bool = False) -> str:
        return self._tokenizer.get_chat_template(tools=[{}] if has_tools else None)

    def encode_raw(self, text: str) -> list[int]:
        """Training text may be a rendered chat, so special tokens' names stand for the tokens, as in any trainer."""
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids[1:] if self.bos_ids and ids[:1] == self.bos_ids else ids

    def _start_of_text(self) -> list[int]:
        for token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if token is not None:
                return [token]
        raise InputError(f"{self.name} has no start token, so it cannot score after an empty prompt. Give a prompt.")

    def _before_reply(self, turns: Conversation, place: str, thinking: bool | None) -> list[int]:
        if thinking is False:
            return self._before_answer(turns, place)
        return self._conversation(turns, place, open_reply=True, thinking=thinking)

    def _before_answer(self, turns: Conversation, place: str) -> list[int]:
        """Thinking is switched off. Where a template has no switch, the model is shown to have finished it."""
        ids = self._conversation(turns, place, open_reply=True)
        if not self._may_reason:
            return ids
        ending = self.decode_with_tags(ids[-_MAX_TAG:])
        if tag := reasoning.open_tag(ending):
            rest = reasoning.TAGS[tag] + "\n\n" * (tag == "<think>" and ending.endswith("\n"))
        else:
            rest = (
                ""
                if ending.rstrip().endswith((*reasoning.TAGS.values(), reasoning.FINAL_CHANNEL))
                else self._reasoning_bypass
            )
        return ids + self.encode_raw(rest) if rest else ids

    @cached_property
    def _reasoning_bypass(self) -> str:
        """What takes a model past the reasoning that it would open itself."""
        if self._is_harmony:
            return reasoning.FINAL_CHANNEL
        with suppress(InputError):  # Some templates ask for a block in a system message of their own.
            told = self.decode_with_tags(self._conversation(_QUESTION, "", open_reply=True)).rpartition("?")[0]
            return next(("".join(pair) for pair in reasoning.TAGS.items() if all(tag in told for tag in pair)), "")
        return ""

    @cached_property
    def _may_reason(self) -> bool:
        return self.has_template and bool(_SPEAKS_OF_REASONING.search(self._template))

    @cached_property
    def _is_harmony(self) -> bool:
        return self.has_template and reasoning.CHANNEL in self._template

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        return {index: token.content for index, token in self._tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def _other_special_tokens(self) -> set[int]:
        tags = [*itertools.chain(*reasoning.TAGS.items()), *call_parsing.MARKS]
        if reasoning.CHANNEL in self.special_tokens.values():  # Other formats have an <|end|> too.
            tags += reasoning.HARMONY_TOKENS
        return {index for index, name in self.special_tokens.items() if not any(tag.startswith(name) for tag in tags)}

    def _exchange(self, turns: Conversation, place: str) -> Tokens:
        """Most templates mark no assistant tokens, so each reply is found by rendering the turns in another way."""
        counted = [index for index, turn in enumerate(turns) if index and turn.role == "assistant" and turn.counts]
        if not counted:
            return Tokens(tuple(self._conversation(turns, place, open_reply=False)), ())
        *earlier, last = counted
        context, reply, is_prompt = self._last_reply(turns[: last + 1], place)
        ids, shown = (*context, *reply), turns[: last + (not is_prompt)]
        rendered = self._conversation(shown, place, open_reply=is_prompt) if earlier else []
        scored = {at for index in earlier for at in self._locate_reply(shown, index, rendered, open_reply=is_prompt)}
        return Tokens(ids, tuple(sorted({*scored, *range(len(context), len(ids))} - {0})))

    def _last_reply(self, turns: Conversation, place: str) -> tuple[list[int], list[int], bool]:
        """What stands before the last turn's tokens, those tokens, and whether the former is the served prompt.

        A template may write a finished exchange otherwise than the prompt: without the system message, or the tags.
        """
        whole = self._conversation(turns, place, open_reply=False)
        if turns[-1].calls and self._is_harmony:  # A call goes to another channel than an answer.
            prompt = self._conversation(turns[:-1], place, open_reply=True)
        else:
            prompt = self._before_answer(turns[:-1], place)
        start, has_reasoning = (
            shared_length(whole, prompt),
            bool(turns[-1].reasoning) or self._has_reasoning(turns[-1].content),
        )
        rest = whole[start:]
        # A token may span the seam.
        follows = start == len(prompt) or self._tokenizer.decode(whole).startswith(self._tokenizer.decode(prompt))
        if follows and (has_reasoning or not (self._may_reason and self._has_reasoning(self.decode_with_tags(rest)))):
            end = start + rest.index(self.end_of_turn) + 1 if self.end_of_turn in rest else len(whole)
            return whole[:start], whole[start:end], False
        span = self._locate_reply(turns, len(turns) - 1, whole)
        reply = whole[span.start : span.stop]
        return (whole[: span.start], reply, False) if has_reasoning else (prompt, reply, True)

    def _has_reasoning(self, text: str) -> bool:
        return bool(reasoning.split(text).reasoning_end)

    def _locate_reply(self, turns: Conversation, index: int, ids: list[int], *, open_reply: bool = False) -> range:
        """Where a reply stands in the rendered `turns`: the tokens that change with it, and those that close it."""
        turn = turns[index]
        mark = next((mark for mark in "~^`" if mark not in turn.content), "~")
        if turn.calls and (open_reply or index + 1 < len(turns)):
            return self._locate_call(turns, index, ids, open_reply=open_reply)
        other = replace(turn, content=mark, calls=(), reasoning=turn.reasoning and mark)
        changed = self._conversation((*turns[:index], other, *turns[index + 1 :]), "", open_reply=open_reply)
        start = shared_length(ids, changed)
        end = len(ids) - shared_length(ids[start:][::-1], changed[start:][::-1])
        special = next((at for at in range(end, len(ids)) if ids[at] in self.special_tokens), None)
        if special is not None and ids[special] == self.end_of_turn:
            return range(start, special + 1)
        return range(start, len(ids) if self.end_of_turn is None and index == len(turns) - 1 else end)

    def _locate_call(self, turns: Conversation, index: int, ids: list[int], *, open_reply: bool) -> range:
        """Its results cannot be rendered without it. So it is found as a last turn, and then by its tool's name."""
        first, *others = turns[index].calls
        renamed = replace(turns[index], calls=(replace(first, name=f"~{first.name}"), *others))
        changed = (*turns[:index], renamed, *turns[index + 1 :])
        alone = self._conversation(turns[: index + 1], "", open_reply=False)
        span = self._locate_reply(turns[: index + 1], index, alone)
        name_alone = shared_length(alone, self._conversation(changed[: index + 1], "", open_reply=False))
        name = shared_length(ids, self._conversation(changed, "", open_reply=open_reply))
        before = shared_length(ids[:name][::-1], alone[span.start : name_alone][::-1])
        return range(name - before, name + shared_length(ids[name:], alone[name_alone : span.stop]))

    @cached_property
    def end_of_turn(self) -> Any:
        """The token that ends a reply: the first special one in what follows it, whatever it says."""
        if not self.has_template:
            return self._tokenizer.eos_token_id
        exchanges = [(Message("user", "?"), Message("assistant", reply)) for reply in ("Yes", "No")]
        first, second = (self._conversation(turns, "", open_reply=False) for turns in exchanges)
        ending = first[len(first) - shared_length(first[::-1], second[::-1]) :]
        return next((token for token in ending if token in self.special_tokens), None)

    def _conversation(
        self, turns: Conversation, place: str, *, open_reply: bool, thinking: bool | None = False
    ) -> list[int]:
        self._refuse_images(turns, place)
        self._require_tools(turns, place)
        if not self.has_template:
            ids = list(self.bos_ids)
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
                chat_template=self._template_for_tools if any(turn.tools for turn in turns) else self._template,
                **({} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}),
            )
        except tool_rendering.TEMPLATE_ERRORS as error:
            if len(turns) > 1 and (turns[0].role, turns[1].role) == ("system", "user"):
                # Some templates have no system role. Its text then opens the user's turn.
                folded = replace(turns[1], content=f"{turns[0].content}\n\n{turns[1].content}")
                return self._conversation((folded, *turns[2:]), place, open_reply=open_reply, thinking=thinking)
            raise InputError(
                f"{place or 'A prompt'}: the chat template of {self.name} refuses these turns "
                f"({first_line(error)}). Change the turns, or mend the template."
            ) from None

    def _templated(self, turns: Conversation, **options: Any) -> list[int]:
        return self._tokenizer.apply_chat_template(self._messages(turns), **self._tools(turns), **options)

    def _messages(self, turns: Conversation) -> list[dict[str, Any]]:
        as_text = any(turn.calls for turn in turns) and self._tool_support.arguments_as_text
        return [tool_rendering.for_template(turn, arguments_as_text=as_text) for turn in turns]

    def _tools(self, turns: Conversation) -> dict[str, Any]:
        return {"tools": tools} if (tools := tools_of(turns)) else {}

    @cached_property
    def _tool_support(self) -> tool_rendering.Support:
        def render(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
            options = {"add_generation_prompt": False, "return_dict": False, "chat_template": self._template_for_tools}
            return self._tokenizer.decode(self._tokenizer.apply_chat_template(messages, tools=tools, **options))

        return tool_rendering.probe(render) if self.has_template else tool_rendering.Support()

    @cached_property
    def _template_for_tools(self) -> str:
        """A tokenizer may keep a second one."""
        return with_fixed_date(self._stored_template(has_tools=True))

    def _require_tools(self, turns: Conversation, place: str) -> None:
        has_calls, has_tools = any(turn.calls for turn in turns), any(turn.tools for turn in turns)
        if not (has_calls or has_tools):
            return
        support = self._tool_support
        if not (support.shows_calls or (support.shows_tools and not has_calls)):
            raise InputError(
                f"{place or 'A prompt'} has {'a tool call' if has_calls else 'tools'}, which the chat template of "
                f"{self.name} cannot render. Give the model a template with tools, or remove such rows."
            )
        if not support.shows_parallel_calls and any(len(turn.calls) > 1 for turn in turns):
            raise InputError(
                f"{place or 'A prompt'} has several tool calls in one turn, and the chat template of {self.name} "
                "renders only one. Give each a turn of its own, with its result."
            )
        if has_tools and not support.shows_tools:
            progress.say_once(f"The chat template of {self.name} renders tool calls, but not the tools' definitions.")

    def require_parsable_calls(self, place: str) -> None:
        """If its calls were all taken for text, none could be right, and so none could be lost."""
        if not self._has_parsable_calls:
            raise InputError(
                f"{place} expects a tool call, and {self.name} writes calls in a form that is not known here. "
                "Give its tokenizer a response_template, or serve the model and give its address."
            )

    @cached_property
    def _has_parsable_calls(self) -> bool:
        if (
            self._tokenizer.response_template or not self._tool_support.shows_calls
        ):  # Then only the model knows its form.
            return True
        turns = (Message("user", "?", tools=as_json([tool_rendering.TOOL])), tool_rendering.CALLING)
        output = self.decode_with_tags(self._last_reply(turns, "")[1])
        return call_parsing.read_reply(output, [tool_rendering.TOOL]).calls == tool_rendering.CALLING.calls

    def parse_calls(self, prompt: Sequence[int], output: Sequence[int], tools: Any) -> tuple[str, list[ToolCall]]:
        """The text and the calls by the tokenizer's own response template. There are no calls if it has none."""
        if self._tokenizer.response_template:
            with suppress(ValueError):
                found = self._tokenizer.parse_response([*output], prefix=[max(0, one) for one in prompt], tools=tools)
                return found.get("content") or "", [*map(ToolCall.of, found.get("tool_calls") or ())]
        return "", []

    def _refuse_images(self, turns: Conversation, place: str) -> None:
        if any(turn.images for turn in turns):
            fix = "Give a vision-language model of the Idefics3 or LLaVA class, or remove the image."
            raise InputError(f"{place or 'A prompt'} has an image, and {self.name} reads text only here. {fix}")

    def _fitting(self, tokens: Tokens, place: str) -> Tokens:
        tokens = tokens.after(self.prefix)
        if len(tokens.ids) > self.context:
            raise self._too_long(place, len(tokens.ids))
        return tokens

    def _too_long(self, place: str, length: int, detail: str = "") -> InputError:
        return InputError(
            f"{place} is too long: {length:,} tokens, where {self.name} takes {self.context:,}{detail}. "
            "Shorten it, remove it, or give a file of shorter items."
        )


def with_fixed_date(template: str) -> str:
    """Some templates insert today's date, and a run must give the same findings tomorrow."""
    return _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), template)


def context_of(config: Any) -> int:
    stated = (getattr(config.get_text_config(), key, None) for key in _CONTEXT_KEYS)
    return next(filter(None, stated), _NO_STATED_CONTEXT)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
