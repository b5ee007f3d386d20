"""Finding the model that an artefact names and does not hold."""

import os
from dataclasses import dataclass
from pathlib import Path

from truing.core.errors import InputError
from truing.core.runs import RECIPE, RunFolder


@dataclass(frozen=True)
class BaseModelRef:
    """The value of `key` in a JSON `file`: a hub id, or a path, which may be relative to that file."""

    name: str
    file: Path
    key: str

    @property
    def if_moved(self) -> str:
        return f'If it has moved, put its new place under "{self.key}" in {self.file}.'

    @property
    def is_gone(self) -> bool:
        return not self._is_on_disk and (Path(self.name).is_absolute() or self.name.startswith("."))

    def find(self) -> str:
        if self.is_gone:
            raise InputError(f"{self.file} names {self.name}, which is not to be found. {self.if_moved}")
        return str(self.file.parent / self.name) if self._is_on_disk else self.name

    @property
    def _is_on_disk(self) -> bool:
        return os.path.exists(self.file.parent / self.name)  # noqa: PTH110 - `Path.exists` raises on a long name.


def model_of_recipe(run: Path) -> BaseModelRef | None:
    """For an artefact of tensors, which nobody could edit. None if it was made for a live model."""
    name = RunFolder(run).artefact()[0].details.get("model")
    return BaseModelRef(name, run / RECIPE, "model") if name and isinstance(name, str) else None
