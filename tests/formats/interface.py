"""Adds new public names to interface.txt, and removes none: python tests/formats/interface.py"""

import inspect
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

from truing.catalog import registry
from truing.cli.app import build_app
from truing.core.wording import flag
from truing.run.options import AuditOptions, RepairOptions

RECORD = Path(__file__).with_suffix(".txt")
_OWN_FLAGS = ("demo", "compare", "report", "list", "schema", "completion")


def recorded():
    return set(RECORD.read_text(encoding="utf-8").splitlines()) if RECORD.exists() else set()


def current():
    return {*_of_the_registry(), *_of_the_other_commands(), *_of_python()}


def _of_the_registry():
    owners = {"audit": AuditOptions, "repair": RepairOptions} | {f"{one.role} {one.name}": one for one in registry()}
    for place, owner in owners.items():
        yield place
        yield from (f"{place} metric {name}" for name in getattr(owner, "metrics", ()))
        for name, field in owner.model_fields.items():
            yield from _with_choices(f"{place} {flag(name)}", field.annotation)


def _of_the_other_commands():
    app = build_app()
    for command in _OWN_FLAGS:
        for name, parameter in inspect.signature(app[command].default_command).parameters.items():
            written = flag(name) if parameter.kind is parameter.KEYWORD_ONLY else name.upper()
            yield from _with_choices(f"{command} {written}", parameter.annotation)


def _of_python():
    for module in map(import_module, ("truing", "truing.plugins", "truing.testing")):
        for name in module.__all__:
            yield (place := f"python {module.__name__}.{name}")
            if inspect.isfunction(member := getattr(module, name)):
                yield from (f"{place}({argument})" for argument in inspect.signature(member).parameters)


def _with_choices(place, annotation):
    yield place
    if get_origin(annotation) is Literal:
        yield from (f"{place} {choice}" for choice in get_args(annotation))
    else:
        for part in get_args(annotation):
            yield from _with_choices(place, part)


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | current())), encoding="utf-8")
