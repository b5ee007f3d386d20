"""A command's options are the fields of the components that take part in it, under one flat set of names."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic.fields import FieldInfo

from truing.catalog import registry
from truing.core.components import Check, Repair, Step, SubjectKind
from truing.core.errors import Problems, suggest
from truing.core.settings import Settings, Source, Trait, comma_separated
from truing.core.subjects import Capability
from truing.core.wording import flag


def _as_steps(value: Any) -> Any:
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise ValueError("name the steps, as in int4,wanda-50")
    return comma_separated(parts)


class RunOptions(Settings):
    after: Annotated[tuple[str, ...], BeforeValidator(_as_steps)] = ()
    """Shipping steps to simulate, separated by commas and chained with +, as in int4,wanda-50+int8."""
    out: Annotated[Path | None, Trait.NOT_IN_CONFIG] = None
    """The run's folder. By default, one under truing-runs/ that the same command finds again."""
    config: Annotated[Source, Trait.NOT_IN_CONFIG] = None
    """A file of options and limits. By default truing.toml, if the current folder has one."""
    limit: Annotated[int, Field(ge=1)] | None = None
    """Use at most this many items of each list, chosen by the seed."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides which items a sample holds, and the order of training."""
    redact: Annotated[bool, Trait.NOT_IN_CONFIG] = True
    """Keep secrets out of the evidence and the report."""
    cache: bool = True
    """Reuse a local model's replies and scores from earlier runs, and keep these for later ones."""
    quiet: bool = False
    """Show no progress."""


class CheckOptions(RunOptions):
    original: Annotated[Any, Trait.NOT_IN_CONFIG] = None
    """The model that the subject was made from. The subject is then judged against it, as the shipped file."""
    baseline: Source = None
    """The folder of an earlier run that was accepted. A finding fails if it is clearly worse than it was there."""


class AuditOptions(CheckOptions):
    full: bool = False
    """Use every item, instead of a quick sample."""


class RepairOptions(RunOptions):
    out: Annotated[Path, Trait.NOT_IN_CONFIG]
    """The folder for the artefact and its verification."""


def verifying_checks(repair: type[Repair]) -> list[type[Check]]:
    return [registry().get(Check, name) for name in dict.fromkeys(repair.improves + repair.preserves)]


def usual_checks() -> list[type[Check]]:
    """Those of chat models come first."""
    kinds = sorted(registry().all(SubjectKind).values(), key=lambda kind: Capability.GENERATE not in kind.offers)
    names = (name for kind in kinds for name in kind.usual_checks)
    return [registry().get(Check, name) for name in dict.fromkeys(names)]


def surroundings() -> list[type[Settings]]:
    """What may take part in any run, besides its checks and its repair."""
    return [*registry().all(Step).values(), *registry().all(SubjectKind).values()]


def fields_of(owners: Iterable[type[Settings]]) -> dict[str, FieldInfo]:
    """Where two owners share a name, the first one describes it."""
    fields: dict[str, FieldInfo] = {}
    for owner in owners:
        fields |= {name: field for name, field in owner.model_fields.items() if name not in fields}
    return fields


def helper_fields(owners: Iterable[type[Settings]]) -> dict[str, FieldInfo]:
    marks = (Trait.SOURCE, Trait.NOT_IN_CONFIG)
    return {name: field for name, field in fields_of(owners).items() if all(mark in field.metadata for mark in marks)}


def own(owner: type[Settings], options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in owner.model_fields}


def refuse_unused(options: Mapping[str, Any], owners: Iterable[type[Settings]]) -> None:
    """An option that nothing reads is a mistake, and ignoring it would hide that."""
    used = fields_of(owners)
    with Problems() as problems:
        for name in (name for name in options if name not in used):
            readers = [f"the {other.role} {other.name}" for other in registry() if name in other.model_fields]
            if readers:
                problems.add(
                    f"{flag(name)} is for {' or '.join(readers)}, and this run has none. Add it, or drop the option."
                )
            else:
                problems.add(f"There is no option {name!r}. {suggest(name, used)}")
