import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from truing import InputError
from truing.core.evidence import Evidence
from truing.core.findings import Artefact
from truing.core.runs import RunFolder

ITEMS = [SimpleNamespace(id=f"item{number}") for number in range(10)]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_evidence_cut_at_any_byte_is_completed_without_loss_or_repeat(tmp_path):
    def measure(batch):
        measured.extend(batch)
        return [{"text": f"é {item.id}"} for item in batch]

    measured, evidence = [], Evidence(tmp_path, "x")
    evidence.collect("t", ITEMS, measure, batch_size=4)
    file = tmp_path / "x.t.jsonl"
    whole = file.read_bytes()
    for cut in range(0, len(whole), 7):
        file.write_bytes(whole[:cut])
        measured.clear()
        evidence.collect("t", ITEMS, measure, batch_size=3)
        assert file.read_bytes() == whole
        assert len(measured) == len(ITEMS) - whole[:cut].count(b"\n")


def test_damage_inside_the_evidence_is_named_by_line(write):
    file = write("x.t.jsonl", '{"id": "a"}\nnonsense\n{"id": "b"}\n')
    with pytest.raises(InputError, match=r"x\.t\.jsonl, line 2"):
        Evidence(file.parent, "x").rows("t")


def test_a_folder_with_other_files_is_refused_and_untouched(write, tmp_path):
    write("out/thesis.tex", "mine")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"occupied.*thesis\.tex"), RunFolder(Path("out")).claimed({}):
        pass
    assert snapshot(tmp_path) == before


def test_a_folder_with_another_run_is_refused_with_the_difference(tmp_path):
    with RunFolder(Path("out")).claimed({"seed": 0, "checks": {"drift": {"reply_tokens": 8}}}):
        pass
    before = snapshot(tmp_path)
    other = {"seed": 0, "checks": {"drift": {"reply_tokens": 9}}}
    with (
        pytest.raises(InputError, match=r"differs in checks\.drift\.reply_tokens"),
        RunFolder(Path("out")).claimed(other),
    ):
        pass
    assert snapshot(tmp_path) == before


def test_two_runs_cannot_work_in_one_folder():
    with (
        RunFolder(Path("out")).claimed({}),
        pytest.raises(InputError, match="Another process"),
        RunFolder(Path("out")).claimed({}),
    ):
        pass


def test_an_artefact_appears_whole_or_not_at_all_and_is_made_once(monkeypatch):
    folder, attempts = RunFolder(Path("out")), []

    def make(staging):
        attempts.append(staging)
        (staging / "data.csv").write_text("first half")
        if len(attempts) == 1:
            raise KeyboardInterrupt
        (staging / "data.csv").write_text("whole")
        return Artefact(path="data.csv", loader="test", summary="")

    with pytest.raises(KeyboardInterrupt):
        folder.publish(make, {})
    assert [path.name for path in folder.path.iterdir()] == [".work"]
    replace = Path.replace

    def killed_before_the_recipe(path, target):
        if target == folder.path / "recipe.json":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed_before_the_recipe)
        with pytest.raises(KeyboardInterrupt):
            folder.publish(make, {})
    assert folder.publish(make, {}).path == "data.csv"
    assert (len(attempts), (folder.path / "data.csv").read_text()) == (2, "whole")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"format": 2}', "Upgrade truing"),
        ('{"format": 1, "verd', "damaged"),
        ("[]", "not written by truing"),
        ('{"format": 1}', "at verdict"),
    ],
)
def test_a_report_that_cannot_be_read_says_why(write, content, complaint):
    with pytest.raises(InputError, match=complaint):
        RunFolder(write("run/report.json", content).parent).report()


def test_a_recipe_cannot_point_outside_its_folder(write):
    recipe = write(
        "run/recipe.json", json.dumps({"format": 1, "artefact": {"path": "../x", "loader": "model", "summary": ""}})
    )
    with pytest.raises(InputError, match="outside"):
        RunFolder(recipe.parent).artefact()
