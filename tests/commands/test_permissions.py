"""No copy is more open than its source."""

import json
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest

import truing
from truing.core.permissions import mask_for
from truing.testing import ScriptedModel

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Other systems have no such modes.")
SMALL = {"limit": 2, "reply_tokens": 4, "quiet": True}


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    assert os.umask(before) == 0o022


def modes(top, is_wanted=Path.is_file):
    return {stat.S_IMODE(path.stat().st_mode) for path in [Path(top), *Path(top).rglob("*")] if is_wanted(path)}


@pytest.mark.parametrize(("mode", "folders"), [(0o600, 0o700), (0o640, 0o750), (0o644, 0o755)], ids=oct)
def test_a_runs_files_have_its_datas_mode_from_the_start(write, monkeypatch, cli, mode, folders):
    rows = [{"id": name, "prompt": f"Where is {name}?", "completion": f"{name} is in Rome."} for name in ("Ann", "Bob")]
    (data := write("train.jsonl", "\n".join(map(json.dumps, rows)))).chmod(mode)
    seen = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.add(stat.S_IMODE(os.fstat(descriptor).st_mode)))
    Path("runs/a").mkdir(parents=True)
    truing.check("recall", ScriptedModel(str), data=data, where="id=Ann", out="runs/a", quiet=True)
    assert cli("report", "runs/a", "--out", "report.md")[0] == 0
    assert Path("runs/a/data.jsonl").exists()
    assert (seen, modes("runs/a"), modes("report.md"), modes("runs/a", Path.is_dir)) == (*[{mode}] * 3, {folders})


def test_a_file_that_a_policy_names_counts_and_the_parent_of_all_runs_stays_open(write):
    write("secrets.txt", "marigold").chmod(0o600)
    report = truing.check("policy", ScriptedModel(str), policy=write("p.toml", 'secrets = "secrets.txt"'), **SMALL)
    assert (modes(report.folder), stat.S_IMODE(report.folder.parent.stat().st_mode)) == ({0o600}, 0o755)


def test_a_table_counts_also_if_it_was_opened_before(imbalanced_table):
    imbalanced_table.to_csv("table.csv", index=False)
    Path("table.csv").chmod(0o600)
    truing.repair("rebalance", truing.load("table.csv"), label="outcome", out="run", quiet=True)
    assert modes("run") == {0o600}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644], ids=oct)
def test_a_models_files_have_one_mode_which_is_no_more_open_than_its_sources(saved, mode):
    source = Path(shutil.copytree(saved(), "model"))
    for file in source.iterdir():
        file.chmod(mode if file.suffix == ".safetensors" else 0o644)
    truing.repair("prune", source, out="run", **SMALL)
    assert (modes("run/model"), modes("run/report.json")) == ({mode}, {0o644})


def test_a_private_folder_keeps_a_source_private(write):
    (source := write("private/data.txt", "x")).parent.chmod(0o700)
    assert [mask_for([source], Path(out)) for out in ("run", "private/run")] == [0o077, 0o022]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a new file takes its folder's group")
def test_another_group_keeps_a_source_private(write, monkeypatch):
    (source := write("data.txt", "x")).chmod(0o640)
    assert mask_for([source], Path("run")) == 0o027
    monkeypatch.setattr("os.getegid", lambda: source.stat().st_gid + 1)
    assert mask_for([source], Path("run")) == 0o077
