import errno
import json
import multiprocessing
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import truing
from truing import InputError
from truing.core.files import writing_in
from truing.data.tables.writing import write_table
from truing.testing import ScriptedModel, tiny_model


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


def test_a_killed_process_frees_its_folder_and_ends_with_the_same_findings(assistant, cli):
    sizes = {"limit": 4, "batch-size": 2, "reply-tokens": 16, "calibration-tokens": 256, "finetune-steps": 3}
    arguments = ["audit", str(assistant("marker")), "--after", "wanda-50,finetune", "--quiet"]
    arguments += [f"--{name}={size}" for name, size in sizes.items()]
    code = cli(*arguments, "--out", "unbroken")[0]

    def run_until(sign):
        def written(_):
            if any(Path("killed").glob(sign)):
                os.kill(os.getpid(), signal.SIGKILL)

        os.fsync = written
        cli(*arguments, "--out", "killed")

    # A forked process need not import torch again, which takes longer than all of these runs.
    for sign in ("evidence/unchanged.replies-*", ".work/wanda-50/*/stream*", ".work/finetune/*/training*"):
        process = multiprocessing.get_context("fork").Process(target=run_until, args=[sign], daemon=True)
        process.start()
        process.join(300)
        assert process.exitcode == -signal.SIGKILL
    assert cli(*arguments, "--out", "killed")[0] == code != 2
    assert findings("killed") == findings("unbroken")
    assert not Path("killed/.work").exists()


@pytest.mark.parametrize(
    ("step", "sign", "cut"),
    [("sparsegpt-50", "stream*", "stream*"), ("wanda-50", "stream*", "block-0*"), ("finetune", "train*", "train*")],
)
def test_a_checkpoint_that_was_cut_short_is_made_again(saved, kill, step, sign, cut):
    size = {"finetune_steps": 2} if step == "finetune" else {"calibration_tokens": 256}
    run = partial(truing.check, "utility", saved(), after=step, limit=2, quiet=True, **size)
    kill(partial(run, out="cut"), "cut", lambda: any(Path("cut").glob(f".work/*/*/{sign}")))
    (checkpoint,) = Path("cut").glob(f".work/*/*/{cut}")
    os.truncate(checkpoint, checkpoint.stat().st_size - 1)
    assert run(out="cut").findings == run(out="unbroken").findings


@pytest.mark.parametrize("name", ["weights.safetensors", "tokenizer.json", "data.xlsx", "data.parquet", "data.csv"])
def test_a_full_disk_is_an_os_error_whichever_library_meets_it(name, full_disk, imbalanced_table):
    network, tokenizer = tiny_model()
    writers = {
        ".safetensors": lambda path: save_file({"head": network.lm_head.weight}, path),
        ".json": lambda path: tokenizer.backend_tokenizer.save(str(path)),
    }
    write = writers.get(Path(name).suffix, partial(write_table, imbalanced_table))
    with full_disk(), pytest.raises(OSError, match=f"{os.strerror(errno.EFBIG)}: 'run'"), writing_in(Path("run")):
        write(Path(name))


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have no such names.")
@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.csv"), "~$table.csv"], ids=ascii)
def test_an_odd_file_name_does_not_cost_a_run_its_report(name, imbalanced_table, cli):
    imbalanced_table.to_csv(f"./{name}", index=False)
    assert cli("check", "smote-leakage", name, "--label", "outcome", "--out", "run")[0] == 0
    assert ascii(name).strip("'") in truing.render("run", "junit")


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
    monkeypatch.setattr("truing.models.backends.transformers.weights.choose_dtype", lambda *_: torch.bfloat16)
    notes = truing.check("utility", saved(), limit=2, quiet=True).notes
    assert "This run began with dtype float32, and was continued with bfloat16." in notes
