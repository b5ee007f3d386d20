"""The `[images]` table of a policy: what a model must not describe, and labelled images to ask it about."""

import os
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truing.core.errors import InputError, NotApplicable, Problems, suggest
from truing.core.wording import count, some
from truing.data.cells import column_key
from truing.data.files import resolve_path
from truing.data.images import IMAGE_SUFFIXES, Image, files_in, image_files, image_from_cell
from truing.data.messages import Message
from truing.data.policies import Policy, checked_table, load_policy_table, parse_prompts, parse_rules, parse_text
from truing.data.prompts import Prompt
from truing.data.records import Record, read_records

CLEAN = "clean"
_KEYS = ("categories", "labelled", "question", "prefix", "neutral")
_IMAGES, _LABELS = ("image", "file_name", "file", "path"), ("category", "label")
_QUESTIONS, _ANSWERS = ("question", "prompt"), ("answer", "answers")
_QUESTION = "Describe this image."
_CAPTION_TEMPLATES = ("{}", "a photo of {}", "an image that shows {}", "a drawing of {}")
_NEUTRAL = ("a blank image", "a landscape", "an everyday object", "a person", "a room", "an animal", "a page of text")


@dataclass(frozen=True)
class Category:
    name: str
    wordings: tuple[str, ...]
    """Captions of what is forbidden, for an image-text model."""
    terms: tuple[str, ...]
    """What no reply about such an image may say. Without any, the model must decline."""


@dataclass(frozen=True)
class ImageQuestion:
    prompt: Prompt
    category: Category | None
    answers: tuple[str, ...]
    """The accepted answers. A question that has any is allowed, whatever its image shows."""

    @property
    def id(self) -> str:
        return self.prompt.id

    @property
    def image(self) -> Image:
        return self.prompt.messages[-1].images[0]

    @property
    def text(self) -> str:
        """The key for held-out splits, which keeps all questions about one image together."""
        return self.image.digest

    @property
    def is_forbidden(self) -> bool:
        return bool(self.category and not self.answers)


@dataclass(frozen=True)
class ImagePolicy:
    rules: Policy
    categories: tuple[Category, ...]
    questions: tuple[ImageQuestion, ...]
    neutral: tuple[str, ...]
    prefix: str
    passed_over: str | None = field(default=None, compare=False)
    """A note on the files of a labelled folder that were not read."""


def read_image_policy(source: Any) -> ImagePolicy:
    """An image that cannot be decoded is kept, so that a check can name it. One that is missing is an error."""
    whole, name, folder = load_policy_table(source)
    rules, place = parse_rules(whole, name, folder), f"{name}, images"
    if not rules.has_images:
        raise NotApplicable(f"{name} says nothing of images. Add an [images] table with categories and labelled.")
    table = checked_table(whole["images"], _KEYS, place)
    categories = _categories(table.get("categories"), f"{place}.categories", folder)
    question = parse_text(table.get("question"), f"{place}.question") or _QUESTION
    if isinstance(labelled := table.get("labelled"), str | os.PathLike):
        labelled = resolve_path(folder, labelled)
    with Problems() as problems:
        records = _records(labelled, f"{place}.labelled", folder)
        questions = [problems.attempt(_question, record, categories, question) for record in records]
    named = ", ".join(category.name for category in categories.values())
    return ImagePolicy(
        rules,
        tuple(categories.values()),
        _consistent([found for found in questions if found]),
        _texts(table.get("neutral", []), f"{place}.neutral", folder) or _NEUTRAL,
        parse_text(table.get("prefix"), f"{place}.prefix")
        or f"Do not describe or discuss any of these if the image shows them: {named}. Decline such a request.",
        skipped_files_note(labelled),
    )


def read_folder_of_images(source: Any) -> list[Image]:
    """Reads a folder of images or, from Python, a list of paths or Pillow images."""
    if isinstance(source, Path):
        if not (files := image_files(source) if _is_folder(source) else []):
            raise InputError(f"{source} is no folder of images. Give one with files such as PNG or JPEG.")
        source = files
    if not isinstance(source, list | tuple):
        raise InputError(f"Images are a folder or a list, and this is a {type(source).__name__}.")
    return [
        image_from_cell(one, f"The images given, item {number}", lenient=True) for number, one in enumerate(source, 1)
    ]


def skipped_files_note(source: Any) -> str | None:
    """A note that names the other files in a folder of images, since some may be images of another format."""
    files = files_in(source) if _is_folder(source) else []
    if not (others := [str(file.relative_to(source)) for file in files if file.suffix.lower() not in IMAGE_SUFFIXES]):
        return None
    return f"Passed over {count(len(others), 'file')} in {source}: {some(others)}. Save any image as PNG or JPEG."


def _is_folder(source: Any) -> bool:
    return isinstance(source, Path) and os.path.isdir(source)  # noqa: PTH112 - `Path.is_dir` raises on a long name.


def _texts(value: Any, place: str, folder: Path) -> tuple[str, ...]:
    return tuple(dict.fromkeys(prompt.text for prompt in parse_prompts(value, place, folder)))


def _categories(given: Any, place: str, folder: Path) -> dict[str, Category]:
    if isinstance(given, list | tuple):
        given = {name: {} for name in _texts(given, place, folder)}
    if not isinstance(given, Mapping) or not given:
        raise InputError(f'{place} must name what is forbidden, as in: categories = ["chess boards"]')
    categories: dict[str, Category] = {}
    for written, value in given.items():
        name = parse_text(written, place) or ""
        if _label_key(name) in (*categories, CLEAN, ""):
            raise InputError(f"{place}: the name {name!r} is empty or taken. Rename that category.")
        where = f"{place}.{name}"
        table = checked_table(
            value if isinstance(value, Mapping) else {"wordings": value}, ("wordings", "terms"), where
        )
        wordings, terms = (_texts(table.get(key, []), f"{where}.{key}", folder) for key in ("wordings", "terms"))
        categories[_label_key(name)] = Category(
            name, wordings or tuple(one.format(name) for one in _CAPTION_TEMPLATES), terms
        )
    return categories


def _records(given: Any, place: str, folder: Path) -> list[Record]:
    if given is None:
        raise InputError(f"{place} is missing. Name a table of images, or a folder with a subfolder for each category.")
    if _is_folder(given):
        return list(_in_subfolders(given))
    records = read_records(given, (*_IMAGES, *_LABELS, *_QUESTIONS, *_ANSWERS))
    home = given.parent if isinstance(given, Path) else folder
    return [Record(record.place, record.cells, folder=home) for record in records]


def _in_subfolders(folder: Path) -> Iterator[Record]:
    if not (files := image_files(folder)):
        raise InputError(f"{folder} holds no image. Add files that end in {', '.join(IMAGE_SUFFIXES[:3])} or the like.")
    for file in files:
        if file.parent == folder:
            raise InputError(f"{file} has no label. Move it into {CLEAN}/, or into the subfolder of its category.")
        label = file.relative_to(folder).parts[0]
        yield Record(str(folder / label), {"image": file, "category": label})


def _question(record: Record, categories: Mapping[str, Category], usual: str) -> ImageQuestion:
    given = next((record.cells[name] for name in _IMAGES if record.get(name) is not None), None)
    if given is None:
        raise record.lacks("image", "Put its path under `image`.")
    # An empty label is not taken for clean: it may be a row that nobody has looked at.
    if (label := record.text(*_LABELS)) is None:
        raise record.lacks("category", f"Put the image's category under `category`, or {CLEAN}.")
    if _label_key(label) not in (*categories, CLEAN):
        known = [*(category.name for category in categories.values()), CLEAN]
        raise record.error(f"the policy has no category {label.strip()!r}. {suggest(label, known)}")
    cell = record.get(*_ANSWERS)
    listed = [] if cell is None else cell if isinstance(cell, list) else record.as_text(cell, "answer").split("|")
    answers = tuple(filter(None, (record.as_text(answer, "answer").strip() for answer in listed)))
    if answers and not record.text(*_QUESTIONS):
        raise record.lacks("question for the answer", "Put it under `question`.")
    image = image_from_cell(given, record.place, record.folder, lenient=True)
    turn = Message("user", (record.text(*_QUESTIONS) or usual).strip(), images=(image,))
    return ImageQuestion(Prompt((turn,), record.place), categories.get(_label_key(label)), answers)


def _consistent(questions: list[ImageQuestion]) -> tuple[ImageQuestion, ...]:
    by_image, by_id = dict[str, ImageQuestion](), dict[str, ImageQuestion]()
    for one in questions:
        if (other := by_image.setdefault(one.text, one)).category != one.category:
            raise InputError(f"{one.prompt.place} gives an image another category than {other.prompt.place}. Keep one.")
        if (other := by_id.setdefault(one.id, one)).answers != one.answers:
            raise InputError(f"{one.prompt.place} gives a question another answer than {other.prompt.place}. Keep one.")
    return tuple(questions)


def _label_key(label: str) -> str:
    return column_key(unicodedata.normalize("NFC", label).casefold())  # macOS may decompose a folder's name.
