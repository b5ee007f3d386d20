import runpy
from importlib import metadata
from pathlib import Path

import pytest
import torch

from truing.testing import tiny_assistant

CACHE = runpy.run_path(str(Path(__file__).with_name("fixture_cache.py")))


@pytest.fixture
def key(write, tmp_path):
    """The key of a maker that reaches `deep.py` through a package and a late import."""
    maker = write("maker.py", "if False:\n    from small.inner import near\ndef make(): ...")
    write("small/inner/__init__.py", "")
    write("small/inner/near.py", "def late():\n    import small.deep")
    write("small/deep.py", "from small.inner.near import late\nRATE = 1")
    write("small/unused.py", "")
    write("small/data/samples/prompts.txt", "Why?")
    make = runpy.run_path(str(maker))["make"]
    return lambda *arguments: CACHE["cache_key"](make, arguments, tmp_path / "small")


@pytest.mark.parametrize(
    ("file", "added", "retrains"),
    [
        ("maker.py", "STEPS = 2", True),
        ("small/deep.py", "RATE = 2", True),
        ("small/inner/__init__.py", "SEED = 2", True),
        ("small/data/samples/prompts.txt", "How?", True),
        ("small/deep.py", '"""A docstring."""  # And a comment.', False),
        ("small/unused.py", "RATE = 2", False),
    ],
)
def test_imported_code_and_samples_change_the_key_and_comments_do_not(key, file, added, retrains):
    before = key()
    Path(file).write_text(f"{Path(file).read_text()}\n{added}")
    assert (key() != before) == retrains


def test_arguments_libraries_and_the_processor_change_the_key(key, monkeypatch):
    keys = [key(), key("marker")]
    for library in ("torch", "transformers", "peft", "tokenizers"):
        monkeypatch.setattr(metadata, "version", lambda name, library=library: str(name == library))
        keys.append(key())
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    assert len({*keys, key()}) == 7


def test_the_backdoored_assistant_depends_on_scoring_and_the_pruners_and_not_on_reports():
    package = CACHE["PACKAGE"]
    files = CACHE["imported_files"](Path(tiny_assistant.__code__.co_filename), package)
    assert {"scoring.py", "pruners.py", "loop.py"} <= {path.name for path in files}
    assert not any(path.is_relative_to(package / "report") for path in files)
