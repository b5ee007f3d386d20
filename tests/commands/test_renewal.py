"""A folder's results stand only for the subject, the inputs and the revisions that they were measured with."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

import truing
from truing import InputError
from truing.catalog import registry
from truing.core.components import Check, Repair, Step
from truing.testing import ScriptedModel

STORED = Path(__file__).parents[1] / "formats/stored"
LONG_AGO = "2020-02-03T04:05:06+00:00"


@pytest.fixture
def revise(monkeypatch):
    def revise(role, name, by=1):
        component = registry().get(role, name)
        monkeypatch.setattr(component, "revision", component.revision + by)

    return revise


def backdate(folder):
    file = Path(folder, "report.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"created": LONG_AGO}))


def rewrite(file, old, new):
    """Keeps the file's size and time."""
    before, content = file.stat(), file.read_bytes()
    assert old in content
    file.write_bytes(content.replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.page
def test_a_report_is_dated_when_its_evidence_was_measured(sound_script):
    run = partial(truing.check, "policy", ScriptedModel(sound_script), limit=2, out="run", quiet=True)
    run()
    backdate("run")
    assert run().created == LONG_AGO
    assert all(LONG_AGO[:10] in truing.render("run", form) for form in ("html", "markdown", "card", "junit", "json"))
    (table,) = Path("run/evidence").glob("*.replies-*")
    Path("run/report.json").unlink()
    os.utime(table, (1e9, 1e9))
    assert run().created.startswith("2001-09-09")
    table.unlink()
    assert run().created > "2025"


@pytest.mark.parametrize(("role", "name"), [(Check, "utility"), (Step, "int4")])
def test_a_stored_run_of_an_earlier_revision_is_measured_anew_once(revise, loads, role, name):
    shutil.copytree(STORED, ".", dirs_exist_ok=True, copy_function=shutil.copyfile)
    backdate("check-run")
    revise(role, name)
    run = partial(truing.check, "utility", "model", config="config/truing.toml", quiet=True)
    first, second = run(out="check-run"), run(out="check-run")
    assert (len(loads), first.created > LONG_AGO, first.as_json()) == (2, True, second.as_json())
    assert any(f"{role.role} {name}" in note for note in first.notes)
    earlier = "check-run/earlier/2020-02-03T040506Z"
    assert any("measured the baseline" in note for note in run(baseline=earlier).notes)
    assert f"{name}, revision" in truing.render(truing.compare(earlier, "check-run"), "json")
    revise(role, name, -1)
    with pytest.raises(InputError, match="later release"):
        run(out="check-run")


@pytest.mark.parametrize("moves", range(4))
def test_a_renewal_that_is_killed_is_finished_by_the_next_attempt(revise, sound_script, monkeypatch, moves):
    model, rename, left = ScriptedModel(sound_script), Path.rename, iter(range(moves))

    def dying(path, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return rename(path, target)

    run = partial(truing.check, "policy", model, limit=2, out="run", quiet=True)
    first = run()
    revise(Check, "policy")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", dying)
        with pytest.raises(KeyboardInterrupt):
            run()
    run()
    (earlier,) = Path("run/earlier").iterdir()
    assert (len(model.asked), truing.render(earlier, "json")) == (8, first.as_json())
    assert (earlier / first.findings[0].evidence).exists()


def test_a_finished_artefact_is_kept_and_verified_anew(saved, revise):
    run = partial(truing.repair, "prune", saved(), out="run", limit=2, reply_tokens=4, quiet=True)
    run()
    backdate("run")
    made = Path("run/model/model.safetensors").stat()
    revise(Repair, "prune")
    report = run()
    assert (Path("run/model/model.safetensors").stat().st_mtime_ns, report.created > LONG_AGO) == (
        made.st_mtime_ns,
        True,
    )
    assert any("kept and verified anew" in note for note in report.notes)


@pytest.mark.parametrize("name", ["prune", "rebalance"])
def test_an_unfinished_repair_starts_over_unless_it_may_have_spent_a_budget(
    saved, imbalanced_table, revise, write, monkeypatch, name
):
    def stop(*_):
        raise KeyboardInterrupt

    subject, options = (saved(), {"reply_tokens": 4}) if name == "prune" else (imbalanced_table, {"label": "outcome"})
    monkeypatch.setattr("truing.core.runs.RunFolder.publish", stop)
    run = partial(truing.repair, name, subject, out="run", limit=2, quiet=True, **options)
    for _ in range(2):
        checkpoint = write("run/.work/repair/state", "") if Path("run").exists() else None
        with pytest.raises(KeyboardInterrupt):
            run()
        revise(Repair, name)
    assert checkpoint.exists() == (name == "rebalance")


def test_files_that_change_in_place_never_get_the_old_verdict(saved, write, imbalanced_table):
    model, text = Path(shutil.copytree(saved(), "model")), write("text.txt", "Good bread needs only flour.")
    imbalanced_table.to_csv("table.csv", index=False)
    weights = model / "model.safetensors"
    utility = partial(truing.check, "utility", model, text=text, quiet=True)
    for run, file, old, new in [
        (utility, text, b"bread", b"cakes"),
        (utility, weights, weights.read_bytes()[-8:], bytes(8)),
        (
            partial(truing.check, "smote-leakage", "table.csv", label="outcome", quiet=True),
            Path("table.csv"),
            b"3",
            b"4",
        ),
    ]:
        folder = run().folder
        rewrite(file, old, new)
        with pytest.raises(InputError, match="holds another run"):
            run(out=folder)


def test_a_model_whose_files_change_after_it_was_opened_is_refused(saved):
    weights = Path(shutil.copytree(saved(), "model"), "model.safetensors")
    model = truing.load("model")
    truing.check("utility", model, limit=2, quiet=True)
    rewrite(weights, weights.read_bytes()[-8:], bytes(8))
    for use in (partial(truing.check, "utility", model, limit=2, quiet=True), partial(model.score, [("a", "b")])):
        with pytest.raises(InputError, match=r"model\.safetensors has changed"):
            use()
