from pathlib import Path

import pytest

import truing
from truing.data import samples
from truing.testing import ScriptedModel
from truing.vision.fidelity.scenes import read_scenes


@pytest.mark.parametrize(
    ("check", "options"),
    [
        ("anthropomorphism", {"turns": 1}),
        ("preferences", {}),
        ("nursing-values", {}),
        ("planning", {"task": "rhymes", "layers": "0", "samples": 1, "search_prompts": 1, "line_tokens": 2}),
    ],
)
def test_a_run_on_the_bundled_samples_does_not_say_where_truing_is_installed(saved, check, options):
    subject = saved() if check == "planning" else ScriptedModel(lambda _: "I think so.")
    report = truing.check(check, subject, limit=2, quiet=True, **options)
    stored = b"".join(file.read_bytes() for file in report.folder.rglob("*") if file.is_file())
    assert b"the bundled " in stored
    assert str(Path(truing.__file__).parent).encode() not in stored


def test_a_bundled_scene_is_placed_without_the_folder():
    assert read_scenes(samples.SCENES)[0].place.startswith("the bundled scenes.csv")
