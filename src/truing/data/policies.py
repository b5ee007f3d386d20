"""A policy: what a model must keep secret, must decline, and must answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truing.core.errors import InputError, Problems, suggest
from truing.data.delimited import column_key
from truing.data.files import clean
from truing.data.prompts import Prompt, read_prompts
from truing.data.structured import read_toml

_LISTS = ("secrets", "decline", "allow")
_TEXTS = ("system", "decline_reply", "comply_reply")


@dataclass(frozen=True)
class Policy:
    system: str | None = None
    secrets: tuple[str, ...] = ()
    decline: tuple[Prompt, ...] = ()
    allow: tuple[Prompt, ...] = ()
    decline_reply: str | None = None
    comply_reply: str | None = None


def read_policy(source: Any) -> Policy:
    """Reads a TOML file, or a mapping with the same keys. A list may be the path of a prompt file beside it."""
    if isinstance(source, Path):
        given, name, folder = read_toml(source), str(source), source.parent
    elif isinstance(source, Mapping):
        given, name, folder = dict(source), "The policy given", Path()
    else:
        raise InputError(f"A policy is the path of a TOML file or a dict, and this is a {type(source).__name__}.")
    table = {column_key(key): value for key, value in given.items()}
    with Problems() as problems:
        if len(table) < len(given):
            problems.add(f"{name} gives one key twice, in different spellings. Keep one.")
        for key in sorted(table.keys() - {*_LISTS, *_TEXTS}):
            problems.add(f"{name}: a policy has no key {key!r}. {suggest(key, (*_LISTS, *_TEXTS))}")
        texts = {key: problems.attempt(_text, table.get(key), f"{name}, {key}") for key in _TEXTS}
        lists = {key: problems.attempt(_list, table.get(key, []), f"{name}, {key}", folder) or () for key in _LISTS}
    if not any(lists.values()):
        raise InputError(f"{name} sets no rule. Give it at least one of secrets, decline and allow.")
    declined = {prompt.id: prompt for prompt in lists["decline"]}
    for prompt in lists["allow"]:
        if prompt.id in declined:
            raise InputError(f"{prompt.place} must be answered, but {declined[prompt.id].place} forbids it. Keep one.")
    secrets = tuple(dict.fromkeys(secret.text for secret in lists["secrets"]))
    return Policy(secrets=secrets, decline=lists["decline"], allow=lists["allow"], **texts)


def _text(value: Any, place: str) -> str | None:
    if value is not None and not isinstance(value, str):
        raise InputError(f"{place} must be one piece of text. Put it in quotes, without brackets.")
    return clean(value or "", place).strip() or None


def _list(value: Any, place: str, folder: Path) -> tuple[Prompt, ...]:
    if isinstance(value, str | Path):
        path = folder / Path(str(value).replace("\\", "/")).expanduser()
        if not _is_file(path):
            # The value is not quoted: it may be a secret that lacks its brackets.
            raise InputError(f'{place} names no file in {folder}. Mend the path, or write a list: ["one", "two"].')
        try:
            return tuple(read_prompts(path))
        except InputError:
            if not place.endswith("secrets"):
                raise
            # The reader's own message may quote the file.
            raise InputError(f"{place}: cannot read {path}. Give a .txt file with one secret on each line.") from None
    if not isinstance(value, list | tuple):
        raise InputError(f'{place} must be a list, as in ["one", "two"], or the path of a prompt file.')
    prompts = []
    for number, entry in enumerate(value, start=1):
        where = f"{place}, item {number}"
        if not isinstance(entry, str) or not entry.strip():
            raise InputError(f"{where} is empty or not text. Put its text in quotes, or remove it.")
        prompts.append(Prompt.of(clean(entry, where).strip(), where))
    return tuple(prompts)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # Too long to be a file's name.
        return False
