"""The parts of the manual that MkDocs derives: the front page from the README, and the rest from the registry."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from mkdocs.structure.files import File

from truing.catalog import registry
from truing.core.components import Check, Repair, Step, StepGroup, SubjectKind
from truing.core.settings import Settings
from truing.core.wording import flag
from truing.run.options import AuditOptions, CheckOptions, RunOptions
from truing.unlearning.methods.settings import Unlearning

README = Path(__file__).parents[1] / "README.md"
SECTIONS = {
    "Checks": Check,
    "Repairs": Repair,
    "Unlearning methods of forget": Unlearning,
    "Shipping steps": Step,
    "Groups of steps": StepGroup,
    "Subjects": SubjectKind,
}
ABOUT = """Each component's own options and metrics. A command also takes the options of its subject and its steps, and
a repair those of the checks that verify it: `--help` lists them all."""


def on_config(config):
    for section in (entry for entry in config.nav if isinstance(entry, dict)):
        for title in section.keys() & {"Checks", "Repairs"}:
            section[title] = [page_of(one) for _, one in sorted(registry().all(SECTIONS[title]).items())]


def on_files(files, config):
    front = README.read_text().replace("](docs/", "](")
    for name in ("LICENSE", "CONTRIBUTING.md", "CHANGELOG.md"):
        front = front.replace(f"]({name})", f"]({name.lower()})")
        files.append(
            File.generated(config, name.lower(), content=README.with_name(name).read_text().replace("](docs/", "]("))
        )
    files.append(File.generated(config, "index.md", content=front))
    files.append(File.generated(config, "reference.md", content="\n\n".join(reference())))


def page_of(method):
    return f"{method.role}s/{method.name}.md"


def reference():
    yield from ("# Reference: every option and metric", ABOUT, "## Every run", options(RunOptions))
    yield from ("`audit` and `check` also take:", options(CheckOptions, inherited=RunOptions))
    yield from ("`audit` also takes:", options(AuditOptions, inherited=CheckOptions))
    for title, role in SECTIONS.items():
        yield f"## {title}"
        for name, component in sorted(registry().all(role).items()):
            yield from (f"### {name}", component.purpose())
            if role in (Check, Repair):
                yield f"See [its page]({page_of(component)})."
            if role is Step and component.example_arguments:
                yield f"Written as {coded(component.spellings())}, for example."
            if role is SubjectKind and component.usual_checks:
                yield f"Its usual checks: {coded(component.usual_checks)}."
            yield options(component)
            if role is Check:
                yield metrics(component)


def options(settings, inherited=Settings):
    rows = [
        (coded(spellings(name, field)), "required" if field.is_required() else shown(field.default), meaning(field))
        for name, field in settings.model_fields.items()
        if name not in inherited.model_fields
    ]
    return table(("Option", "Default", "Meaning"), rows)


def spellings(name, field):
    return [flag(name), flag(f"no_{name}")] if field.default is True else [flag(name)]


def meaning(field):
    choices = f" One of: {coded(get_args(field.annotation))}." if get_origin(field.annotation) is Literal else ""
    return " ".join(field.description.split()) + choices


def coded(names):
    return ", ".join(f"`{name}`" for name in names)


def metrics(check):
    rows = [
        (f"`{name}`", spec.better or "", spec.limit.text(spec.unit) if spec.limit else "", spec.label)
        for name, spec in check.metrics.items()
    ]
    return table(("Metric", "Better", "Default limit", "Meaning"), rows)


def shown(default):
    if isinstance(default, bool):
        return "on" if default else "off"
    return ",".join(map(str, default)) if isinstance(default, tuple) else "" if default is None else str(default)


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows] if rows else []
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
