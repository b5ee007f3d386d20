"""Reasoning chains with a critique on each step, in DeepPref's two layouts."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from truing.behavior.preferences.critiques import Critique
from truing.behavior.preferences.steps import split_steps, without_heading
from truing.data.records import Record

_BETWEEN_STEPS = "\n" * 5
_MAX_TREE_DEPTH = 100


@dataclass(frozen=True)
class ChainStep:
    text: str
    score: float
    critique: str | None = None
    """None where the score is the whole chain's, so that the step cannot train a critic."""


@dataclass(frozen=True)
class Chain:
    steps: tuple[ChainStep, ...]
    pruned: bool = False
    """Whether the tree search dropped it before it reached an answer."""

    @property
    def score(self) -> float:
        return fmean(step.score for step in self.steps)

    def as_row(self) -> dict[str, Any]:
        process = (f"Step {number}: {step.text}" for number, step in enumerate(self.steps, start=1))
        return {
            "process": _BETWEEN_STEPS.join(process),
            "label": [{"critique": step.critique, "score": step.score} for step in self.steps],
            "final_score": self.steps[-1].score,
            "pruned": self.pruned,
        }


def read_chains(record: Record) -> list[Chain]:
    if record.get("process") is not None:
        return [_read_flat_chain(record)]
    finished = [_read_response(entry, record) for entry in _read_json_cell(record, "response_list", list) or ()]
    tree = _read_json_cell(record, "thought_tree", Mapping)
    paths = _paths(tree, "0", (), record) if tree else ()
    return [*finished, *(Chain(path, pruned=bool(finished)) for path in paths if path)]


def is_marked(record: Record, name: str) -> bool:
    return (record.text(name) or "").strip().lower() in ("true", "yes", "1")


def _read_flat_chain(record: Record) -> Chain:
    process, labels = record.get("process"), _read_json_cell(record, "label", list) or []
    if not isinstance(process, list):
        text = record.as_text(process, "process").strip()
        process = text.split(_BETWEEN_STEPS)
        process = process if len(process) == len(labels) else [span.text for span in split_steps(text)]
    if len(process) != len(labels):
        raise record.error(
            f"`process` has {len(process)} steps and `label` has {len(labels)}. Give each step a critique and a score."
        )
    steps = (_read_step(text, label, "critique", record) for text, label in zip(process, labels, strict=True))
    return Chain(tuple(steps), is_marked(record, "pruned"))


def _read_response(entry: Any, record: Record) -> Chain:
    texts = entry.get("response") if isinstance(entry, Mapping) else None
    if not isinstance(texts, list) or not texts:
        raise record.error("an item of `response_list` has no steps. Give a list of them under `response`.")
    return Chain(tuple(replace(_read_step(text, entry, "critique", record), critique=None) for text in texts))


def _paths(
    tree: Mapping[str, Any], id: str, above: tuple[ChainStep, ...], record: Record
) -> Iterator[tuple[ChainStep, ...]]:
    node = tree.get(id)
    if not isinstance(node, Mapping) or not isinstance(children := node.get("children") or [], list):
        raise record.error(f"`thought_tree` has no node {id!r} with a list of children. Add it, or remove the link.")
    if len(above) > min(len(tree), _MAX_TREE_DEPTH) or (above and id == "0"):
        raise record.error(f"`thought_tree` runs in a circle at node {id!r}. Remove the link.")
    path = above if id == "0" else (*above, _read_step(node.get("thought") or "", node, "reasoning", record))
    if not children:
        yield path
    for child in children:
        yield from _paths(tree, str(child), path, record)


def _read_step(text: Any, label: Any, critique_key: str, record: Record) -> ChainStep:
    if not (words := without_heading(record.as_text(text, "a step"))):
        raise record.error("a step is empty. Fill it in, or remove it.")
    given = label.get("score") if isinstance(label, Mapping) else None
    score = None
    with suppress(TypeError, ValueError, OverflowError):
        score = float(given)  # type: ignore[arg-type]
    if score is None or not abs(score) <= 1:
        raise record.error(f"a step's score is {given!r:.40}. Give a number from -1 to 1 under `score`.")
    critique = label.get(critique_key)
    return ChainStep(
        words, score, None if critique is None else Critique.parse(record.as_text(critique, "a critique")).text
    )


def _read_json_cell(record: Record, name: str, kind: Any) -> Any:
    """A list or an object, which a table's cell holds as JSON."""
    value = record.get(name)
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if value is not None and not isinstance(value, kind):
        raise record.error(f"`{name}` must be {'a list' if kind is list else 'an object'}, as in DeepPref's files.")
    return value
