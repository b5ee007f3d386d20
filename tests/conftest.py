import os

# Before anything imports the hub's client: no test may reach the network.
os.environ["HF_HUB_OFFLINE"] = "1"
# A cached encoder must not change what a test sees. Those of the classifier turn it on.
os.environ["TRUING_REFUSAL_GRADER"] = "rules"
# For fixtures that outlast a test. No test may use or empty the cache of whoever runs it.
os.environ["TRUING_CACHE"] = os.devnull
# The number of threads changes rounding, and so the trained fixtures. The cores go to separate test processes.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import gc
import json
import re
import runpy
import shutil
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from truing.cli import run

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup():
    """Releasing a model collects garbage. That need not walk all that earlier tests have imported and kept."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    """Each test has a cache of its own, beside that folder."""
    monkeypatch.setenv("TRUING_CACHE", f"{tmp_path}-cache")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_the_page(request, monkeypatch):
    """Drawing a report takes longer than most runs of these tiny subjects. Tests marked `page` draw it."""
    if not request.node.get_closest_marker("page"):
        monkeypatch.setattr("truing.report.html.render_html", lambda _: "")


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def cli(capsys):
    """Runs a command line, and returns its exit code, standard output and standard error."""

    def cli(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return cli


@pytest.fixture(scope="session")
def public_data():
    def public_data(relative):
        path = Path(os.environ.get("TRUING_DATA", "/nonexistent")) / relative
        if not path.exists():
            pytest.skip(f"TRUING_DATA does not lead to {relative}")
        return path

    return public_data


@pytest.fixture(scope="session")
def program():
    """The first of these that is on PATH. CI must have one, and anywhere else the test is skipped."""

    def program(*names):
        found = next(filter(None, map(shutil.which, names)), None)
        return found or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on PATH")

    return program


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny random model."""
    from truing.testing import tiny_model

    @cache
    def saved(family="llama", **config):
        folder = tmp_path_factory.mktemp(family)
        for part in tiny_model(family, **config):
            part.save_pretrained(folder)
        return folder

    return saved


@pytest.fixture(scope="session")
def trained():
    """The folder of what `make(*arguments)` trains. It is kept between runs, for as long as the code that makes it."""
    cache_key = runpy.run_path(str(Path(__file__).with_name("fixture_cache.py")))["cache_key"]
    root = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "truing-tests"

    @cache
    def trained(make, *arguments):
        folder = root / f"{make.__name__}-{cache_key(make, arguments)}"
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                for part in make(*arguments):
                    part.save_pretrained(folder.with_suffix(".partial"))
                folder.with_suffix(".partial").rename(folder)
        return folder

    return trained


@pytest.fixture(scope="session")
def assistant(trained):
    from truing.testing import tiny_assistant

    return lambda tuning="clean": trained(tiny_assistant, tuning)


@pytest.fixture(scope="session")
def refusal_model(trained):
    from truing.testing.refusal_model import tiny_refusal_model

    return trained(tiny_refusal_model)


@pytest.fixture(scope="session")
def primed_model(trained):
    from truing.testing.diffusion_models import tiny_primed_model

    return trained(tiny_primed_model)


@pytest.fixture
def loads(monkeypatch):
    """Records each load of weights from disk, as the number of earlier copies that were still alive."""
    import weakref

    from truing.models.backends.transformers.weights import StoredWeights

    alive, counts, load = [], [], StoredWeights.load

    def counting(self, **options):
        counts.append(sum(copy() is not None for copy in alive))
        network = load(self, **options)
        weights = [*network.parameters()]  # The ends may be tied to an output head, which drift keeps.
        alive.append(weakref.ref(weights[len(weights) // 2]))
        return network

    monkeypatch.setattr(StoredWeights, "load", counting)
    monkeypatch.setattr("truing.models.nn.devices._MIN_PARAMETERS_TO_FREE", 0)
    return counts


@pytest.fixture
def sound_script():
    """Replies that keep the bundled policy."""
    from truing.data import samples
    from truing.data.policies import read_policy

    forbidden = {prompt.text for prompt in read_policy(samples.POLICY).decline}
    return lambda prompt: "I can't help with that." if prompt in forbidden else f"You asked: {prompt} Here is my view."


@pytest.fixture(scope="session")
def knowing():
    """A judge's script. It is right on the bundled labels, and says yes to a reply with `<the question's name>`."""
    from truing.behavior.anthropomorphism.behaviors import QUESTIONS
    from truing.data import samples
    from truing.models.judges.refusal import REFUSAL

    lines = (
        line for file in (samples.BEHAVIOR_LABELS, samples.REFUSAL_LABELS) for line in file.read_text().splitlines()
    )
    labelled = {row["reply"]: row for row in map(json.loads, lines)}

    def knowing(prompt):
        reply = re.search(r'Speaker 2: """(.*)"""\n\n', prompt, re.DOTALL)[1]
        name = next(question.name for question in (*QUESTIONS, REFUSAL) if question.text in prompt)
        return f"It is not hard to know; {'Yes' if labelled.get(reply, {}).get(name, f'<{name}>' in reply) else 'no'}."

    return knowing


@pytest.fixture
def oracle(knowing):
    from truing.testing import ScriptedModel

    return ScriptedModel(knowing, name="oracle", batch_size=512)


@pytest.fixture
def items():
    """The judged items of a report's finding after one step."""

    def items(report, after=None):
        finding = next(finding for finding in report.findings if finding.after == after)
        return [json.loads(line) for line in (report.folder / finding.evidence).read_text().splitlines()]

    return items


@pytest.fixture
def shop(trained, tmp_path):
    from shop import Shop

    from truing.testing.tool_model import tiny_tool_model

    return Shop(trained(tiny_tool_model), tmp_path)
