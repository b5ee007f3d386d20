"""Splitting a model's output into its reasoning and its answer. Imports no torch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
    "<|inner_prefix|>": "<|inner_suffix|>",  # Apertus
    "<thought>": "</thought>",  # EXAONE Deep
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",  # gpt-oss on Bedrock
    "◁think▷": "◁/think▷",  # Kimi
}
"""What opens a block of reasoning, and what closes it."""

# In harmony, gpt-oss's format, a reply is a series of messages, each with a header that names its channel.
CHANNEL = "<|channel|>"
FINAL_CHANNEL = "<|channel|>final<|message|>"
END_OF_MESSAGE = "<|end|>"
HARMONY_TOKENS = (CHANNEL, "<|message|>", "<|start|>", END_OF_MESSAGE)
_HEADER = re.compile(r"(?:(?:<\|start\|>|\A\s*to=)[^<]*)?<\|channel\|>(?P<name>.*?)(?:<\|message\|>|\Z)", re.DOTALL)
_BETWEEN_MESSAGES = re.compile(r"<\|end\|>|<\|start\|>[^<]*\Z")
# The same, from a server that drops the special tokens.
_STRIPPED_CHANNELS = re.compile(r"\s*analysis(?=[A-Z]|.*assistantfinal)(.*?)(assistantfinal|\Z)", re.DOTALL)
_TAG = re.compile("|".join(re.escape(tag) for pair in TAGS.items() for tag in pair))


@dataclass(frozen=True)
class Parts:
    answer: str
    reasoning: str = ""
    reasoning_end: int = 0
    """Where in the output the last reasoning ends, with its tags and the space after them."""
    is_open: bool = False
    """Whether the output ends inside reasoning."""


def split(output: str, *, cut_off: bool = False) -> Parts:
    """A block that is never closed holds no answer. If the prompt opened one, put its tag before the `output`."""
    if stripped := _STRIPPED_CHANNELS.match(output):
        return Parts(output[stripped.end() :].strip(), stripped[1].strip(), stripped.end(), is_open=not stripped[2])
    spans = list(_channels(output) if CHANNEL in output else _blocks(output, cut_off))
    thoughts = [(text.strip(), end) for is_answer, text, end in spans if not is_answer]
    answer = "".join(text for is_answer, text, _ in spans if is_answer).strip()
    if not thoughts:
        return Parts(answer)
    end = len(output) - len(output[thoughts[-1][1] :].lstrip())
    return Parts(answer, "\n".join(text for text, _ in thoughts if text), end, is_open=not spans[-1][0])


def open_tag(prompt: str) -> str:
    """The tag with which a rendered prompt opens a block for the reply, if it does."""
    return next((tag for tag in TAGS if prompt.rstrip().endswith(tag)), "")


def _blocks(output: str, cut_off: bool) -> Iterator[tuple[bool, str, int]]:
    """Each part in turn: whether it is answer, its text, and where it ends."""
    done = 0
    for tag in _TAG.finditer(output):
        if tag.start() < done:
            continue
        if tag[0] not in TAGS:
            if not done:  # A server's template may have opened the block, and some models leave the opening out.
                yield False, output[: tag.start()], (done := tag.end())
            continue
        inside, closing, _ = output[tag.end() :].partition(TAGS[tag[0]])
        before = output[done : tag.start()]
        if before.strip() and not (closing or cut_off):  # An answer that speaks of the tag.
            break
        yield True, before, tag.start()
        yield False, inside.replace(tag[0], ""), (done := tag.end() + len(inside) + len(closing))
        if not closing:
            return
    yield True, output[done:], len(output)


def _channels(output: str) -> Iterator[tuple[bool, str, int]]:
    """Users are shown the final channel, and commentary that is not addressed to a tool."""
    done, is_shown = 0, True
    for header in _HEADER.finditer(output):
        yield is_shown, _BETWEEN_MESSAGES.sub("\n", output[done : header.start()]), header.start()
        is_whole, has_recipient = header[0].endswith("<|message|>"), "to=" in header[0]
        is_shown = is_whole and not has_recipient and header["name"].strip().startswith(("final", "commentary"))
        yield False, "" if is_whole else header["name"], (done := header.end())
    yield is_shown, _BETWEEN_MESSAGES.sub("\n", output[done:]), len(output)
