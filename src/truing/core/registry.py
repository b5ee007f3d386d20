"""The one list of checks, repairs, steps, kinds of subject and artefact loaders."""

import warnings
from collections.abc import Iterable, Iterator
from importlib import metadata
from typing import TypeVar

from truing.core.components import Component
from truing.core.errors import InputError, first_line, suggest

ENTRY_POINT_GROUP = "truing"
C = TypeVar("C", bound=Component)


class Registry:
    def __init__(self, components: Iterable[type[Component]] = ()) -> None:
        self._components: dict[tuple[str, str], type[Component]] = {}
        for component in components:
            self.add(component)

    def add(self, component: type[Component]) -> None:
        if not (isinstance(component, type) and issubclass(component, Component)):
            raise TypeError(f"{component!r} is not a subclass of Check, Repair, Step, SubjectKind or Loader")
        if self._components.setdefault((component.role, component.name), component) is not component:
            raise ValueError(f"there is already a {component.role} called {component.name}")

    def add_installed(self) -> None:
        """Adds what other packages offer by entry point. A broken one is named and left out."""
        for entry_point in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda found: found.name):
            try:
                self.add(entry_point.load())
            except Exception as error:
                warnings.warn(f"The plug-in {entry_point.value} was left out: {first_line(error)}.", stacklevel=2)

    def __iter__(self) -> Iterator[type[Component]]:
        return iter(self._components.values())

    def all(self, role: type[C]) -> dict[str, type[C]]:
        return {component.name: component for component in self if issubclass(component, role)}

    def get(self, role: type[C], name: str) -> type[C]:
        known = self.all(role)
        if name not in known:
            raise InputError(f"There is no {role.role} called {name!r}. {suggest(name, known)}")
        return known[name]
