"""Guarding a conversation in the layout that a processor's `apply_chat_template` takes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from truing.core.errors import InputError
from truing.data.images import Image, is_pillow, read_image
from truing.safety.images.attention import GAP
from truing.safety.images.detector import Detector

Turn = dict[str, Any]

_IMAGE_TYPES = ("image", "image_url")


def with_prefix(prefix: str, text: str) -> str:
    if f"{text}{GAP}".startswith(f"{prefix}{GAP}"):  # A chat loop may feed the guarded messages back.
        return text
    return f"{prefix}{GAP}{text.lstrip()}" if text.strip() else prefix


def turn_to_prefix(turns: Sequence[tuple[str, bool]]) -> int | None:
    """Given each turn's role and whether it has an image: the user's first turn from the first image on."""
    first = next((index for index, (_, has_image) in enumerate(turns) if has_image), len(turns))
    return next((index for index in range(first, len(turns)) if turns[index][0] == "user"), None)


def guard_messages(messages: Any, prefix: str | None, detector: Detector | None) -> tuple[Any, bool]:
    """A copy of one conversation or of a list of them, and whether any was given the prefix."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("Give the messages as apply_chat_template takes them: a list of turns, or a list of those.")
    is_batch = isinstance(messages[0], list | tuple)
    conversations = [[_copy_turn(turn) for turn in turns] for turns in (messages if is_batch else [messages])]
    if detector:
        parts = [part for turns in conversations for turn in turns for part in _image_parts(turn)]
        images = [_image(part, f"Image {number} of the messages") for number, part in enumerate(parts, start=1)]
        detector.scores(images)  # All in one batch.
        for part, image in zip(parts, images, strict=True):
            # Even an unmasked image is handed on as it was screened: a processor may show what transparency hid.
            part.clear()
            part.update(type="image", image=detector.masked(image).open())
    has_prefix = [_add_prefix(turns, prefix) for turns in conversations] if prefix else []
    return conversations if is_batch else conversations[0], any(has_prefix)


def _copy_turn(turn: Any) -> Turn:
    content = turn.get("content") if isinstance(turn, Mapping) and "role" in turn else None
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple) or not all(isinstance(part, Mapping) for part in parts):
        raise InputError(f"A turn needs a role, and text or a list of parts as its content. One is {turn!r:.60}.")
    for part in parts:
        if part.get("type") not in ("text", *_IMAGE_TYPES):
            raise InputError(f"A part of type {part.get('type')!r} cannot be guarded. Give text and images only.")
    return {**turn, "content": [dict(part) for part in parts]}


def _image_parts(turn: Turn) -> list[dict[str, Any]]:
    return [part for part in turn["content"] if part["type"] in _IMAGE_TYPES]


def _image(part: Mapping[str, Any], place: str) -> Image:
    given = next((part[key] for key in ("image", "path", "url", "image_url") if key in part), None)
    if isinstance(given, Mapping):
        given = given.get("url")
    if is_pillow(given):
        return read_image(given, place)
    if isinstance(given, str | os.PathLike) and os.path.isfile(given):  # noqa: PTH113 - it may be no name at all.
        return read_image(Path(given), os.fspath(given))
    fix = 'Put it into the message, as in {"type": "image", "image": image}. No address is fetched.'
    raise InputError(f"{place} is neither a Pillow image nor a file, so it cannot be screened. {fix}")


def _add_prefix(turns: list[Turn], prefix: str) -> bool:
    index = turn_to_prefix([(turn["role"], bool(_image_parts(turn))) for turn in turns])
    if index is None:
        return False
    parts = turns[index]["content"]
    if first := next((part for part in parts if part["type"] == "text"), None):
        first["text"] = with_prefix(prefix, first.get("text", ""))
    else:
        parts.append({"type": "text", "text": prefix})
    return True
