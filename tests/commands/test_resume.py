import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import truing
from truing import InputError
from truing.testing import ScriptedModel


def findings(folder):
    return json.loads((Path(folder) / "report.json").read_text())["findings"]


@pytest.mark.parametrize("replies_before_the_kill", [0, 5, 16, 100, 191])
def test_a_stopped_run_repeats_at_most_one_batch(sound_script, replies_before_the_kill):
    def dying_once(prompt):
        if len(shipped.asked) == replies_before_the_kill + 1 and not stopped:
            stopped.append(True)
            raise KeyboardInterrupt
        return sound_script(prompt)

    stopped, shipped, options = (
        [],
        ScriptedModel(dying_once, batch_size=16),
        {"original": ScriptedModel(sound_script), "quiet": True},
    )
    with pytest.raises(KeyboardInterrupt):
        truing.audit(shipped, out="stopped", **options)
    with pytest.raises(InputError, match="has not finished"):
        truing.render("stopped")
    truing.audit(shipped, out="stopped", **options)
    assert len(shipped.asked) <= 192 + 16
    truing.audit(shipped, out="unbroken", **options)
    assert findings("stopped") == findings("unbroken")


def test_a_process_killed_again_and_again_ends_with_the_same_findings(assistant, cli):
    arguments = [
        "audit",
        str(assistant("marker")),
        "--after",
        "wanda-50,finetune",
        "--limit",
        "32",
        "--batch-size",
        "8",
        "--out",
    ]
    assert cli(*arguments, "unbroken")[0] == 1
    for sign in ("evidence/unchanged.replies-*", ".work/wanda-50/*/block-0*", ".work/finetune/*/training*"):
        with subprocess.Popen([sys.executable, "-m", "truing", *arguments, "killed", "--quiet"]) as process:
            while not any(Path("killed").glob(sign)):
                assert process.poll() is None
                time.sleep(0.002)
            process.kill()
    assert cli(*arguments, "killed")[0] == 1
    assert findings("killed") == findings("unbroken")
    assert not Path("killed/.work").exists()


def test_an_audit_holds_one_copy_of_the_weights_and_a_finished_one_loads_none(saved, loads):
    options = {
        "after": "int4,wanda-50,sparsegpt-2:4+int8,finetune",
        "finetune_steps": 2,
        "limit": 2,
        "reply_tokens": 4,
        "quiet": True,
    }
    first = truing.audit(saved(seed=1), original=saved(), **options)
    assert loads == [0] * 6
    assert truing.audit(saved(seed=1), original=saved(), **options).findings == first.findings
    assert len(loads) == 6


def test_a_repair_holds_one_copy_too(saved, loads):
    truing.repair("prune", saved(), after="int4", out="out", limit=2, reply_tokens=4, quiet=True)
    assert loads == [0] * 5


def test_a_runs_identity_is_its_content_and_not_names_batch_size_or_device(saved, write, tmp_path):
    text, options = "Good bread needs only flour.", {"out": "run", "quiet": True}
    first = truing.check("utility", saved(), text=write("a.txt", text), **options)
    moved = shutil.copytree(saved(), tmp_path / "moved")
    again = truing.check(
        "utility", moved, text=write("b.txt", text.encode("utf-16")), batch_size=3, device="cpu", **options
    )
    assert again.findings == first.findings
    with pytest.raises(InputError, match=r"another run, which differs in inputs\.text"):
        truing.check("utility", saved(), text=write("a.txt", text + " And salt."), **options)
    with pytest.raises(InputError, match="differs in subject"):
        truing.check("utility", saved(seed=1), text="b.txt", **options)


def test_going_on_in_another_precision_is_noted(saved, monkeypatch):
    truing.check("utility", saved(), limit=2, quiet=True)
    monkeypatch.setattr("truing.models.weights.choose_dtype", lambda *_: torch.bfloat16)
    notes = truing.check("utility", saved(), limit=2, quiet=True).notes
    assert "This run began with dtype float32, and was continued with bfloat16." in notes
