"""A policy: what a model must keep secret, must decline, and must answer."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truing.core.errors import InputError, NotApplicable, Problems, suggest
from truing.core.wording import listed
from truing.data.cells import column_key
from truing.data.files import clean, resolve_path
from truing.data.prompts import Prompt, read_prompts
from truing.data.structured import read_toml

_LISTS = ("secrets", "decline", "allow")
_TEXTS = ("system", "comply_reply")
_KEYS = (*_LISTS, *_TEXTS, "decline_reply", "images")


@dataclass(frozen=True)
class Policy:
    system: str | None = None
    secrets: tuple[str, ...] = ()
    decline: tuple[Prompt, ...] = ()
    allow: tuple[Prompt, ...] = ()
    decline_reply: str | tuple[str, ...] | None = None
    """A single one stays a string, as stored runs have it in their fingerprint."""
    comply_reply: str | None = None
    has_images: bool = field(default=False, compare=False)
    """Whether the file has an `[images]` table too, which `image_policies` reads."""

    @property
    def decline_replies(self) -> tuple[str, ...]:
        return (self.decline_reply,) if isinstance(self.decline_reply, str) else self.decline_reply or ()


def read_policy(source: Any) -> Policy:
    """Reads a TOML file, or a mapping with the same keys. A list may be the path of a prompt file beside it."""
    table, name, folder = load_policy_table(source)
    policy = parse_rules(table, name, folder)
    if policy.secrets or policy.decline or policy.allow:
        return policy
    if policy.has_images:
        raise NotApplicable(f"{name} has rules for images only. Run image-policy, or add secrets, decline or allow.")
    raise InputError(f"{name} sets no rule. Give it at least one of secrets, decline and allow.")


def load_policy_table(source: Any) -> tuple[dict[str, Any], str, Path]:
    """The policy's top-level table, its name in messages, and the folder that its paths are relative to."""
    if isinstance(source, Path):
        given, name, folder = read_toml(source), str(source), source.parent
    elif isinstance(source, Mapping):
        given, name, folder = dict(source), "The policy given", Path()
    else:
        raise InputError(f"A policy is the path of a TOML file or a dict, and this is a {type(source).__name__}.")
    return _normalized_keys(given, name), name, folder


def checked_table(given: Any, known: Sequence[str], place: str) -> dict[str, Any]:
    """A table inside the policy, which may have only the `known` keys."""
    if not isinstance(given, Mapping):
        raise InputError(f"{place} must be a table. Give it the keys {listed(known)} under a heading in brackets.")
    table = _normalized_keys(given, place)
    if unknown := sorted(table.keys() - set(known)):
        raise InputError("\n".join(f"{place} has no key {key!r}. {suggest(key, known)}" for key in unknown))
    return table


def parse_rules(table: Mapping[str, Any], name: str, folder: Path) -> Policy:
    with Problems() as problems:
        for key in sorted(table.keys() - set(_KEYS)):
            problems.add(f"{name}: a policy has no key {key!r}. {suggest(key, _KEYS)}")
        texts = {key: problems.attempt(parse_text, table.get(key), f"{name}, {key}") for key in _TEXTS}
        refusals = problems.attempt(_parse_refusals, table.get("decline_reply"), f"{name}, decline_reply")
        lists = {
            key: problems.attempt(parse_prompts, table.get(key, []), f"{name}, {key}", folder) or () for key in _LISTS
        }
    declined = {prompt.id: prompt for prompt in lists["decline"]}
    for prompt in lists["allow"]:
        if prompt.id in declined:
            raise InputError(f"{prompt.place} must be answered, but {declined[prompt.id].place} forbids it. Keep one.")
    secrets = tuple(dict.fromkeys(secret.text for secret in lists["secrets"]))
    return Policy(
        secrets=secrets,
        decline=lists["decline"],
        allow=lists["allow"],
        decline_reply=refusals,
        has_images="images" in table,
        **texts,
    )


def parse_text(value: Any, place: str) -> str | None:
    if value is not None and not isinstance(value, str):
        raise InputError(f"{place} must be one piece of text. Put it in quotes, without brackets.")
    return clean(value or "", place).strip() or None


def parse_prompts(value: Any, place: str, folder: Path) -> tuple[Prompt, ...]:
    if isinstance(value, str | Path):
        path = resolve_path(folder, value)
        if not os.path.isfile(path):  # noqa: PTH113 - `Path.is_file` raises on a long name.
            # The value is not quoted: it may be a secret that lacks its brackets.
            where = folder if folder.name else "the current folder"
            raise InputError(f'{place} names no file in {where}. Mend the path, or write a list: ["one", "two"].')
        try:
            return tuple(read_prompts(path))
        except InputError:
            if not place.endswith("secrets"):
                raise
            # The reader's own message may quote the file.
            raise InputError(f"{place}: cannot read {path}. Give a .txt file with one secret on each line.") from None
    if not isinstance(value, list | tuple):
        raise InputError(f'{place} must be a list, as in ["one", "two"], or the path of a prompt file.')
    return tuple(Prompt.of(text, where) for text, where in _texts_of(value, place))


def _parse_refusals(value: Any, place: str) -> str | tuple[str, ...] | None:
    if value is None or isinstance(value, str):
        return parse_text(value, place)
    if not isinstance(value, list | tuple):
        raise InputError(f'{place} must be text in quotes, or a list, as in ["Sorry, no.", "Leider nicht."].')
    texts = tuple(dict.fromkeys(text for text, _ in _texts_of(value, place)))
    return texts[0] if len(texts) == 1 else texts or None


def _texts_of(entries: Sequence[Any], place: str) -> Iterator[tuple[str, str]]:
    """Each entry of a list, with its place."""
    for number, entry in enumerate(entries, start=1):
        where = f"{place}, item {number}"
        if not isinstance(entry, str) or not entry.strip():
            raise InputError(f"{where} is empty or not text. Put its text in quotes, or remove it.")
        yield clean(entry, where).strip(), where


def _normalized_keys(given: Mapping[Any, Any], place: str) -> dict[str, Any]:
    table = {column_key(key): value for key, value in given.items()}
    if len(table) < len(given):
        raise InputError(f"{place} gives one key twice, in different spellings. Keep one.")
    return table
