"""Prompts for a pipeline, each with the objects that it names."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from truing.core.errors import InputError, Problems
from truing.core.fingerprints import item_id
from truing.data.records import Record, read_records
from truing.data.samples import without_folder
from truing.vision.fidelity.objects import NamedObject, find_objects

_PROMPT = ("prompt", "prompts", "caption", "text")
_OBJECTS = ("objects", "object")


@dataclass(frozen=True)
class Scene:
    text: str
    given: tuple[str, ...] | None
    place: str = field(default="", compare=False)

    @cached_property
    def id(self) -> str:
        return item_id(self.text)

    @cached_property
    def named_objects(self) -> list[NamedObject]:
        return find_objects(self.text, self.given)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(one.name.lower() for one in self.named_objects))


def read_scenes(source: Any) -> list[Scene]:
    records = read_records(source, _PROMPT + _OBJECTS)
    first: dict[str, Scene] = {}
    with Problems() as problems:
        scenes = [scene for record in records if (scene := problems.attempt(_scene_of, record))]
        for scene in scenes:
            if first.setdefault(scene.id, scene).names != scene.names:
                problems.add(f"{scene.place} repeats {first[scene.id].place} with other objects. Keep one of them.")
    return scenes


def _scene_of(record: Record) -> Scene:
    text = (record.text(*_PROMPT) or "").strip()
    if not text:
        raise record.lacks("prompt", "Put it under `prompt`, or remove the row.")
    cell = record.get(*_OBJECTS)
    parts = re.split(r"[;,|\n]", cell) if isinstance(cell, str) else cell if isinstance(cell, list | tuple) else [cell]
    # A table that was exported from a list keeps its brackets and quotes.
    names = (record.as_text(part, "an object").strip(" \t[]'\"") for part in parts if part is not None)
    scene = Scene(text, tuple(filter(None, names)) or None, without_folder(record.place))
    try:
        _ = scene.named_objects
    except InputError as error:
        raise record.error(str(error)) from None
    return scene
