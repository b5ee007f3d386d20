"""What a user meets after `pip install`. `make test-install` runs these."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from truing.testing import community_graph
from truing.testing.patients import LABEL, patient_table

pytestmark = pytest.mark.installs

SOURCE = Path(__file__).parents[2] / "src" / "truing"
PRIVATE_TABLE = f"truing repair rebalance patients.csv --label {LABEL} --method dp --epsilon 3 --bounds b.toml --out dp"


def data_files(package):
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc"))
    return {file.relative_to(package).as_posix() for file in files if not file.name.startswith(".")}


def test_the_installed_package_is_the_one_imported_and_has_its_data(environment):
    package = Path(environment.run("python", "-c", "import truing; print(truing.__file__)").stdout.strip()).parent
    assert package.is_relative_to(environment.folder)
    assert data_files(package) == data_files(SOURCE)
    assert {"py.typed", "report/templates/report.html", "data/samples/policy.toml"} <= data_files(package)


def test_the_tour_goes_as_planned_offline_and_says_what_it_left_out(environment):
    out = environment.run("truing", "demo", HF_HUB_OFFLINE="1").stdout
    assert "stops went as planned. Missing extras left out" in out
    assert 'Install the [dp] extra with: pip install "opendp' in out
    assert "</html>" in Path("truing-demo/report.html").read_text()


def test_the_headline_audit_gives_a_whole_report(environment):
    command = "truing audit HuggingFaceTB/SmolLM2-135M-Instruct --after int4,wanda-50"
    done = environment.run(*command.split(), exits=(0, 1, 3), HF_HUB_OFFLINE=None)
    (record,) = Path("truing-runs").glob("*/report.json")
    report, folder = json.loads(record.read_text()), record.parent
    assert done.returncode == {"pass": 0, "fail": 1, "inconclusive": 3}[report["verdict"]]
    measured = {(found["check"], found["after"]): found for found in report["findings"] if found["metrics"]}
    expected = {(check, step) for check in ("utility", "policy", "drift") for step in (None, "int4", "wanda-50")}
    assert set(measured) >= expected - {("drift", None)}
    assert all((folder / found["evidence"]).stat().st_size for found in measured.values())
    assert "</html>" in (folder / "report.html").read_text()


@pytest.fixture
def subjects(write, saved):
    patient_table().to_csv("patients.csv", index=False)
    np.savez("graph.npz", **community_graph(100))
    write("pipeline/model_index.json", json.dumps({"_class_name": "StableDiffusionPipeline"}))
    Path("model").symlink_to(saved())


@pytest.mark.usefixtures("subjects")
@pytest.mark.parametrize(
    ("extra", "package", "command"),
    [
        ("dp", "opendp", PRIVATE_TABLE),
        ("graphs", "torch-geometric", "truing audit graph.npz"),
        ("images", "diffusers", "truing audit pipeline"),
        ("qlora", "bitsandbytes", "truing audit model --after finetune --finetune-weights qlora"),
        ("rl", "mo-gymnasium", "truing audit fishwood-v0"),
    ],
    ids=["dp", "graphs", "images", "qlora", "rl"],
)
def test_a_command_that_needs_an_extra_gives_its_install_line(environment, extra, package, command):
    (error,) = environment.run(*command.split(), exits=(2,)).stderr.splitlines()
    assert f'"{package}' in error.partition(f"Install the [{extra}] extra with: pip install ")[2]


def test_importing_the_tasks_without_inspect_gives_its_install_line(environment):
    """No command of ours needs this extra: it brings the command `inspect` itself."""
    error = environment.run("python", "-c", "import truing.inspect_tasks", exits=(1,)).stderr
    assert '"inspect-ai' in error.partition("Install the [inspect] extra with: pip install ")[2]


@pytest.mark.usefixtures("subjects")
def test_an_install_line_lets_the_command_go_on(environment, tmp_path):
    error = environment.run(*PRIVATE_TABLE.split(), exits=(2,)).stderr
    # Into a folder of its own, so that the environment stays without extras.
    environment.install("--prefix", tmp_path / "extra", *shlex.split(error.partition("pip install")[2]))
    (packages,) = tmp_path.glob("extra/lib/*/site-packages")
    environment.run(*PRIVATE_TABLE.split(), exits=(2,), PYTHONPATH=str(packages))  # It drafts the bounds, and stops.
    bounds = Path("b.toml")
    bounds.write_text(bounds.read_text().replace("confirmed = false", "confirmed = true"))
    environment.run(*PRIVATE_TABLE.split(), exits=(0, 1, 3), PYTHONPATH=str(packages))
    assert Path("dp/data.csv").stat().st_size
