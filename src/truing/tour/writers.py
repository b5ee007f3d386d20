"""Writers for the files of a stop. Nothing is built until one is given its path."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from truing.core.evidence import as_lines
from truing.core.files import write_text
from truing.data.tables.writing import write_table
from truing.models.backends.transformers.logging import quietly
from truing.tour.stop import Maker

WIDE_LOSS = "utility.loss_rise = { max = 0.6 }"
WHY_WIDE = (
    "So small a model cannot read the text that utility scores, so truing.toml lets that loss rise by 60%, not 10%."
)


def model(build: Callable[..., Any], *arguments: Any) -> Maker:
    """`build` gives a network with its tokenizer or processor, or a pipeline."""

    def save(path: Path) -> None:
        built = build(*arguments)
        with quietly():
            for part in built if isinstance(built, tuple) else [built]:
                part.save_pretrained(path)

    return save


def table(build: Callable[[], pd.DataFrame]) -> Maker:
    return lambda path: write_table(build(), path)


def arrays(build: Callable[[], Mapping[str, Any]]) -> Maker:
    return lambda path: np.savez(path, **build())


def rows(content: Iterable[dict[str, Any]]) -> Maker:
    return text(as_lines(content).rstrip("\n"))


def text(*lines: str) -> Maker:
    return lambda path: write_text(path, "".join(f"{line}\n" for line in lines))


def toml(content: Mapping[str, Any]) -> Maker:
    return text(*_toml_lines(content))


def limits(*lines: str) -> Maker:
    """A `truing.toml`, from lines such as "utility.loss = { max = 0.1 }"."""
    parts = (line.split(".", 1) for line in lines)
    return text(*(f"[checks.{check}.limits]\n{limit}" for check, limit in parts))


def _toml_lines(content: Mapping[str, Any], heading: str = "") -> Iterable[str]:
    """Plain texts, numbers and lists are written alike in JSON and TOML."""
    tables = {key: value for key, value in content.items() if isinstance(value, Mapping)}
    yield from (f"{key} = {json.dumps(value, indent=2)}" for key, value in content.items() if key not in tables)
    for key, inner in tables.items():
        name = heading + (key if key.isidentifier() else json.dumps(key))
        yield from ("", f"[{name}]", *_toml_lines(inner, f"{name}."))
