"""Files that an earlier version wrote. They are never made again: if one fails to open, the code is at fault."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import truing
from truing import InputError
from truing.catalog import registry
from truing.core.components import Check, Loader
from truing.core.registry import Registry
from truing.fairness.recognition import LAYOUT
from truing.models.sources.files import PACKED_FILE

HERE = Path(__file__).parent
BEHAVIOR = json.loads((HERE / "behavior.json").read_bytes())
USES = runpy.run_path(str(HERE / "uses.py"))


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path):
    shutil.copytree(HERE / "stored", tmp_path, dirs_exist_ok=True)


def use(name):
    return USES[name.replace("-", "_")](name)


def recorded(name):
    return [pytest.approx(one, rel=1e-4, abs=1e-5) if isinstance(one, float) else one for one in BEHAVIOR[name]]


def edit(file, change):
    file = Path(file)
    file.write_text(change(file.read_text(encoding="utf-8")), encoding="utf-8")


@pytest.mark.parametrize("name", sorted(path.name for path in (HERE / "stored").iterdir()))
def test_a_stored_folder_behaves_as_recorded(name):
    assert use(name) == recorded(name)


def test_every_loader_has_a_stored_artefact():
    stored = {json.loads(recipe.read_bytes())["artefact"]["loader"] for recipe in Path().glob("*/recipe.json")}
    assert stored == set(registry().all(Loader)), "Add one with tests/formats/make.py."


@pytest.mark.parametrize("run", ["check-run", "repair-run"])
def test_no_field_of_a_stored_report_is_lost_and_it_renders_in_every_format(run):
    def holds(now, then):
        if isinstance(then, dict):
            return all(key in now and holds(now[key], part) for key, part in then.items())
        return len(now) == len(then) and all(map(holds, now, then)) if isinstance(then, list) else now == then

    stored = json.loads(Path(run, "report.json").read_bytes())
    assert holds(json.loads(truing.render(run, "json")), stored)
    assert all(stored["findings"][-1]["check"] in truing.render(run, form) for form in ("markdown", "card", "junit"))


def test_a_stored_run_continues_without_measuring_again_although_its_check_has_a_new_option(loads, monkeypatch):
    class Later(registry().get(Check, "utility")):
        novelty: int = 3

    later = [Later if issubclass(Later, one) else one for one in registry()]
    monkeypatch.setattr(Registry, "__iter__", lambda _: iter(later))
    stored = json.loads(Path("check-run/report.json").read_bytes())
    report = truing.check("utility", "model", config="config/truing.toml", out="check-run", quiet=True)
    assert report.settings["checks"]["utility"]["novelty"] == 3
    assert ([found.verdict for found in report.findings], loads) == ([one["verdict"] for one in stored["findings"]], [])


def test_a_stored_run_is_a_baseline_and_only_while_its_evidence_is_whole():
    options = {"config": "config/truing.toml", "baseline": "check-run", "quiet": True}
    assert any("Compared with" in note for note in truing.check("utility", "model", **options).findings[1].notes)
    edit("check-run/evidence/int4.utility.judged.jsonl", lambda text: text[: text.rstrip().rfind("\n") + 1])
    with pytest.raises(InputError, match=r"judged\.jsonl has \d+ of its \d+ items"):
        truing.check("utility", "model", **options)
    with pytest.raises(InputError, match=r"judged\.jsonl has \d+ of its \d+ items"):
        use("check-run")


@pytest.mark.parametrize(
    "file",
    [
        "config/truing.toml",
        "check-run/report.json",
        "model/recipe.json",
        "model/memories/ada.safetensors",
        "class-weights/weights.json",
        "chains/chains.jsonl",
        "low-pass/filter.safetensors",
        "image-guard/guard.json",
        "sampler/sampler/sampler.json",
        "mixture/policy.npz",
        f"packed/{PACKED_FILE}",
    ],
)
def test_a_newer_format_asks_for_an_upgrade(file):
    if file.endswith(".safetensors"):
        with safe_open(file, "pt") as stored:
            newer = {key: text.replace("1", "2", 1) for key, text in stored.metadata().items() if "truing" in key}
        save_file({name: tensor.clone() for name, tensor in load_file(file).items()}, file, newer)
    elif file.endswith(".npz"):
        arrays = dict(np.load(file))
        layout = arrays[LAYOUT].tobytes().replace(b'"format": 1', b'"format": 2')
        np.savez(file, **arrays | {LAYOUT: np.frombuffer(layout, np.uint8)})
    else:
        edit(file, lambda text: text.replace('"format": 1', '"format": 2').replace("format = 1", "format = 2"))
    with pytest.raises(InputError, match=rf"{Path(file).name}.* format .*Upgrade truing"):
        use(Path(file).parts[0])


def test_an_artefact_of_a_later_kind_asks_for_an_upgrade():
    edit("table/recipe.json", lambda text: text.replace('"loader": "table"', '"loader": "tables"'))
    with pytest.raises(InputError, match=r"names the loader 'tables'.*Upgrade truing"):
        truing.load("table")


@pytest.mark.parametrize(
    ("name", "file", "key", "model"),
    [
        ("memories", "recipe.json", "model", "../model/model"),
        ("image-guard", "guard.json", "encoder", "../low-pass/encoder"),
        ("low-pass", "recipe.json", "model", "./encoder"),
    ],
)
def test_an_artefact_whose_model_has_moved_says_what_to_do_and_that_works(name, file, key, model):
    moved = Path(name, model).rename("moved").resolve()
    advice = f'If it has moved, put its new place under "{key}" in {Path(name, file)}.'
    if name == "low-pass":  # It can still be applied, so it is refused only as a subject.
        assert advice in truing.load(name).name
    else:
        with pytest.raises(InputError, match=advice):
            use(name)
    edit(Path(name, file), lambda text: text.replace(f'"{key}": "{model}"', f'"{key}": {json.dumps(str(moved))}'))
    assert use(name) == recorded(name)
