"""The parts of the manual that MkDocs derives: the front page from the README, and the rest from the registry."""

from pathlib import Path

from mkdocs.structure.files import File

from truing.catalog import registry
from truing.commands.options import AuditOptions
from truing.core.components import Check, Repair, Step, SubjectKind
from truing.core.wording import flag

README = Path(__file__).parents[1] / "README.md"
SECTIONS = {"Checks": Check, "Repairs": Repair, "Shipping steps": Step, "Subjects": SubjectKind}


def on_config(config):
    for section in (entry for entry in config.nav if isinstance(entry, dict)):
        for title in section.keys() & {"Checks", "Repairs"}:
            section[title] = [{name: page_of(one)} for name, one in sorted(registry().all(SECTIONS[title]).items())]


def on_files(files, config):
    front = README.read_text().replace("](docs/", "](")
    for name in ("LICENSE", "CONTRIBUTING.md"):
        front = front.replace(f"]({name})", f"]({name.lower()})")
        files.append(File.generated(config, name.lower(), content=README.with_name(name).read_text()))
    files.append(File.generated(config, "index.md", content=front))
    files.append(File.generated(config, "reference.md", content="\n\n".join(reference())))


def page_of(method):
    return f"{method.role}s/{method.name}.md"


def reference():
    yield from ("# Reference", "## Every run", options(AuditOptions))
    for title, role in SECTIONS.items():
        yield f"## {title}"
        for name, component in sorted(registry().all(role).items()):
            yield from (f"### {name}", component.purpose())
            if role in (Check, Repair):
                yield f"See [its page]({page_of(component)})."
            if role is SubjectKind and component.usual_checks:
                yield f"Its usual checks: {', '.join(component.usual_checks)}."
            yield options(component)
            if role is Check:
                yield metrics(component)


def options(settings):
    rows = [
        (f"`{flag(name)}`", "required" if field.is_required() else shown(field.default), field.description)
        for name, field in settings.model_fields.items()
    ]
    return table(("Option", "Default", "Meaning"), rows)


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
