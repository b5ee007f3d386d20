"""Adds the names that the user docs show to interface.txt, and removes none: python tests/formats/interface.py

A member that a page shows only in prose or in a table, and not as `owner.member`, is added to the file by hand.
"""

import inspect
import re
import runpy
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

from truing import load, plugins
from truing.catalog import registry
from truing.cli.app import build_app
from truing.core.evidence import Evidence, Trial
from truing.core.findings import Finding, Metric, Report, Usage
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.wording import flag
from truing.data.tables.table import Table
from truing.fairness.mixtures import Mixture
from truing.models.image_text.model import ImageTextModel
from truing.models.language.model import LanguageModel
from truing.models.packed.files import PackedModel
from truing.models.pipelines.model import TextToImage
from truing.models.text.replies import Reply
from truing.privacy.rebalancing.artefact import ClassWeights
from truing.run.options import AuditOptions, RepairOptions
from truing.safety.images.model import GuardedModel
from truing.testing import ScriptedModel, ScriptedServer, tiny_pipeline
from truing.unlearning.methods.tasks import Predictions
from truing.vision.fidelity.sampling.sampler import Trace
from truing.vision.likeness.filtering.filtered import FilteredModel

RECORD = Path(__file__).with_suffix(".txt")
ROOT = Path(__file__).parents[2]
OTHER_COMMANDS = ("demo", "compare", "report", "list", "schema", "completion")
EXPORTING = ("truing", "truing.plugins", "truing.testing")
FUNCTIONS = {"truing.testing.server": "one_in", "truing.models.packed.files": "read_packed"}
# What the docs call an object, its class (or one such object), and the pages that show its members.
OBJECTS = {
    "scope": (Scope, "extending"),
    "evidence": (Evidence, "extending"),
    "trial": (Trial, "extending"),
    "card": (Scorecard, "extending"),
    "reply": (Reply, "extending"),
    "forget": (Predictions, "extending"),
    "implementation": (CheckImpl, "extending"),
    "Check": (plugins.Check, "extending"),
    "Objective": (plugins.Objective, "extending"),
    "Capability": (plugins.Capability, "extending"),
    "ScriptedModel": (ScriptedModel, "extending"),
    "model": (LanguageModel, "extending", "commands", "runs"),
    "server": (ScriptedServer, "endpoints"),
    "report": (Report, "commands", "runs", "endpoints"),
    "finding": (Finding, "commands", "runs"),
    "metric": (Metric, "commands", "runs"),
    "usage": (Usage, "endpoints"),
    "table": (Table, "tables"),
    "image_text_model": (ImageTextModel, "images"),
    "packed": (PackedModel, "packed-models"),
    "balance": (ClassWeights, "repairs/rebalance"),
    "policy": (Mixture, "repairs/fair-policy"),
    "guard": (GuardedModel, "repairs/guard-images"),
    "low_pass": (FilteredModel, "repairs/low-pass"),
    "sampler": (TextToImage, "repairs/async-sampler"),
    "pipeline": (load(ROOT / "tests/formats/stored/sampler").apply(tiny_pipeline()), "repairs/async-sampler"),
    "trace": (Trace, "repairs/async-sampler"),
}


def recorded():
    return set(RECORD.read_text(encoding="utf-8").splitlines())


@cache
def current():
    """Every name that the code has, and whether the docs show it."""
    return dict([*_of_the_registry(), *_of_the_other_commands(), *_of_modules(), *_of_objects()])


def promised():
    """The names that must be on record. A member counts only where it is written with its owner."""
    members = {name: f"{owner}.{member}" for name, owner, member, _ in _members()}
    code = _code(_manual())
    return {name for name, is_shown in current().items() if is_shown and _has(code, members.get(name, ""))}


def _page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


@cache
def _manual():
    """architecture.md is for contributors, and promises nothing."""
    pages = [ROOT / "README.md", *(page for page in ROOT.glob("docs/**/*.md") if page.name != "architecture.md")]
    return "\n".join(page.read_text(encoding="utf-8") for page in pages)


@cache
def _code(text):
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))


def _has(text, word):
    return not word or re.search(rf"(?<![\w-]){re.escape(str(word))}(?![\w-])", text) is not None


def _of_the_registry():
    reference = "\n\n".join(runpy.run_path(str(ROOT / "docs/generate.py"))["reference"]())
    every_run, *sections = re.split(r"^### ", reference, flags=re.MULTILINE)
    owners = {"audit": AuditOptions, "repair": RepairOptions} | {f"{one.role} {one.name}": one for one in registry()}
    for place, owner in owners.items():
        if place in ("audit", "repair"):
            text = every_run
        else:
            text = "".join(one for one in sections if one.startswith(f"{owner.name}\n\n{owner.purpose()}"))
        yield place, bool(text)
        yield from ((f"{place} metric {name}", _has(text, name)) for name in getattr(owner, "metrics", ()))
        for name, field in owner.model_fields.items():
            yield from _with_choices(place, flag(name), field.annotation, text)


def _of_the_other_commands():
    app = build_app()
    for command in OTHER_COMMANDS:
        text = "".join(part for part in re.split(r"^#+ ", _manual(), flags=re.MULTILINE) if f"truing {command}" in part)
        own_lines = "\n".join(line for line in text.splitlines() if f"truing {command}" in line or line[:4] == "| `-")
        yield command, bool(text)
        for name, parameter in inspect.signature(app[command].default_command).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                yield from _with_choices(command, flag(name), parameter.annotation, _code(own_lines))
            else:
                yield from ((f"{command} {one}", _has(own_lines, one)) for one in _choices(parameter.annotation))


def _with_choices(place, option, annotation, text):
    yield f"{place} {option}", (is_shown := _has(text, option))
    lines = "\n".join(line for line in f"{text}\n{_manual()}".splitlines() if option in line)
    yield from ((f"{place} {option} {one}", is_shown and _has(lines, one)) for one in _choices(annotation))


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _of_modules():
    exported = [(module, name) for module in EXPORTING for name in import_module(module).__all__]
    for module, name in [*exported, *FUNCTIONS.items()]:
        yield (place := f"python {module}.{name}"), _has(_code(_manual()), name)
        yield from _arguments(place, name, getattr(import_module(module), name), _manual())


def _of_objects():
    for place, owner, member, text in _members():
        yield place, _has(_code(text), member)
        yield from _arguments(place, member, getattr(OBJECTS[owner][0], member, None), text)


def _members():
    for owner, (kind, *pages) in OBJECTS.items():
        text = "\n".join(map(_page, pages))
        names = _own_names(kind) if inspect.isclass(kind) else dir(kind)
        yield from ((f"python {owner}.{name}", owner, name, text) for name in names if not name.startswith("_"))


def _own_names(kind):
    """Its methods, fields and attributes, without those of pydantic and other libraries."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("truing.")]
    attributes = re.findall(r"self\.(\w+)", "".join(map(inspect.getsource, bases)))
    return {*attributes, *(name for base in bases for name in (*vars(base), *inspect.get_annotations(base)))}


def _arguments(place, name, function, text):
    """An argument is shown if a line that calls the function passes it by keyword, or writes out a signature."""
    if inspect.isfunction(function) or (inspect.isclass(function) and not issubclass(function, Exception)):
        lines = [line for line in text.splitlines() if re.search(rf"\b{name}\(", line)]
        signatures = " ".join(found for line in lines for found in re.findall(rf"^\|.*?`[\w.]*\b{name}\((.*?)\)", line))
        for argument in inspect.signature(function).parameters:
            by_keyword = any(re.search(rf"\b{argument}=", line) for line in lines)
            yield f"{place}({argument})", by_keyword or _has(signatures, argument)


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | promised())), encoding="utf-8")
