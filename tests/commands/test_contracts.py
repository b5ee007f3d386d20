"""What every registered component must do. Registering one enrols it here."""

import copy
import inspect
import pkgutil
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError

import truing
from truing.catalog import registry
from truing.commands.options import fields_of
from truing.core.components import Check, Repair, Step, StepGroup
from truing.core.subjects import Capability
from truing.testing import tiny_model

DOCS = Path(__file__).parents[2] / "docs"
CASES = Path(__file__).parent / "cases"
COMPONENTS = list(registry())
UNBATCHED = {Capability.ROWS, Capability.REWARDS, Capability.GRAPH}


def each(*roles):
    return pytest.mark.parametrize(
        "component", [found for found in COMPONENTS if issubclass(found, roles)], ids=lambda found: found.name
    )


@pytest.fixture
def case(request):
    """A small subject that offers what the component needs, and options that keep the run short."""

    def case(component):
        file = CASES / f"{component.name.replace('-', '_')}.py"
        make = runpy.run_path(file if file.exists() else CASES / "default.py")["case"]
        return make(*map(request.getfixturevalue, inspect.signature(make).parameters))

    return case


def measured(report):
    return [
        (found.check, found.after, found.stage, found.verdict, found.summary, found.metrics)
        for found in report.findings
    ]


def files_of(path):
    return {file: file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file()}


@each(object)
def test_settings_are_described_frozen_and_name_an_implementation(component):
    assert component.purpose()
    assert all(field.description for field in component.model_fields.values())
    with pytest.raises(ValidationError, match="frozen"):
        component.model_construct().anything = 1
    assert issubclass(component, StepGroup) or callable(pkgutil.resolve_name(component.implementation))


@each(Check, Repair)
def test_its_page_names_every_option_and_metric(component):
    page = (DOCS / f"{component.role}s" / f"{component.name}.md").read_text()
    names = [f"--{name.replace('_', '-')}" for name in fields_of([component])] + list(getattr(component, "metrics", ()))
    assert [name for name in names if f"`{name}" not in page] == []


@each(Check)
@pytest.mark.page
def test_a_check_repeats_itself_keeps_its_input_and_stores_its_report(component, case):
    subject, options = case(component)
    before = files_of(subject)
    first, second = (truing.check(component.name, subject, out=out, quiet=True, **options) for out in "ab")
    assert measured(first) == measured(second)
    assert files_of(subject) == before
    assert truing.render("a", "json") == first.as_json()
    for finding in first.findings:
        assert finding.summary.endswith(".")
        assert (first.folder / finding.evidence).is_file()
        assert all(
            metric.low <= metric.value <= metric.high for metric in finding.metrics.values() if metric.low is not None
        )


@pytest.mark.parametrize(
    "component", [found for found in registry().all(Check).values() if not found.needs & UNBATCHED]
)
def test_batch_size_barely_matters(component, case):
    subject, options = case(component)
    reports = [
        truing.check(component.name, subject, out=f"run{size}", batch_size=size, quiet=True, **options)
        for size in (1, 7)
    ]
    one, seven = (
        [metric.value for found in report.findings for metric in found.metrics.values() if metric.value is not None]
        for report in reports
    )
    assert one == pytest.approx(seven, rel=1e-4, abs=1e-6)


@each(Repair)
@pytest.mark.page
def test_a_repair_repeats_itself_keeps_its_input_and_its_artefact_reloads(component, case):
    subject, options = case(component)
    before = files_of(subject)
    first, second = (truing.repair(component.name, subject, out=out, quiet=True, **options) for out in "ab")
    assert measured(first) == measured(second)
    assert {finding.stage for finding in first.findings} == {"original", "repaired"}
    assert truing.load("a").fingerprint() == truing.load("b").fingerprint() != first.subject["fingerprint"]
    assert files_of(subject) == before


@each(Step)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_step_changes_a_copy_in_the_same_way_each_time_and_never_the_live_model(component, family):
    network, tokenizer = tiny_model(family)
    before = copy.deepcopy(network.train().state_dict())
    options = {"after": component.spellings(), "limit": 2, "quiet": True}
    options |= {
        name: value
        for name, value in {"finetune_steps": 2, "calibration_tokens": 256}.items()
        if name in component.model_fields
    }
    first, second = (truing.check("utility", network, tokenizer=tokenizer, out=out, **options) for out in "ab")
    assert measured(first) == measured(second)
    assert all(finding.metrics["loss_rise"].value != 0 for finding in first.findings[1:])
    assert all(torch.equal(weight, before[name]) for name, weight in network.state_dict().items())
    assert all(module.training for module in network.modules())
    assert all(parameter.requires_grad for parameter in network.parameters())


def test_listing_the_registry_and_asking_for_help_import_nothing_heavy():
    script = (
        "import sys; from truing.cli import run; run(['list']); run(['audit', '--help']);"
        "sys.exit(str(sorted({'torch', 'transformers', 'scipy', 'pandas', 'matplotlib'} & set(sys.modules))))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.strip() == "[]"
