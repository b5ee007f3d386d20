"""The guides' own commands, in order, on tiny stand-ins for the files that they name."""

import hashlib
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import SMOTE
from transformers import AutoModelForCausalLM, AutoTokenizer

from truing.data import samples
from truing.testing.customers import customer_rows, tiny_customer_model
from truing.testing.gguf_files import write_gguf
from truing.testing.tool_model import task_rows, training_rows

GUIDES = Path(__file__).parents[2] / "docs" / "guides"
SHIPPED = Path("model-Q4_0.gguf")


@pytest.fixture
def follow(cli, program):
    """Writes each TOML block under the name in its first line. A command exits 0, unless its comment says otherwise.

    `converted` is the folder from which the reader makes the GGUF file, when a command first names it.
    """

    def follow(guide, converted=None):
        for language, block in re.findall(r"```(sh|toml)\n(.*?)```", (GUIDES / guide).read_text(), re.DOTALL):
            if language == "toml":
                Path(block.split()[1]).write_text(block)
            for line in block.splitlines() if language == "sh" else ():
                if SHIPPED.name in line and not SHIPPED.exists():
                    parts = (kind.from_pretrained(converted) for kind in (AutoModelForCausalLM, AutoTokenizer))
                    write_gguf(*parts, Path("model-F32.gguf"))
                    command = [program("llama-quantize"), "model-F32.gguf", SHIPPED, "Q4_0"]
                    subprocess.run(command, check=True, capture_output=True)
                code, out, error = cli(*shlex.split(line, comments=True)[1:])
                assert code == int(line.partition("# exits")[2] or 0), line + out + error

    return follow


def test_gating_a_release(follow, assistant):
    shutil.copytree(assistant(), "model")
    for name in ("decline.txt", "allow.txt"):
        shutil.copy(samples.POLICY.with_name(name), name)
    follow("release-gate.md", converted="model")
    junit = Path("junit.xml").read_text()
    assert "Compared with the baseline" in junit
    assert "share few items" not in junit
    assert "| drift | shipped file | pass |" in Path("audit.md").read_text()


def test_removing_a_person(follow, trained):
    shutil.copytree(trained(tiny_customer_model), "model")
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in customer_rows(3)))
    follow("removing-a-person.md", converted="without-1041/model")
    record = Path("removal.md").read_text()
    assert record.startswith("# Pass: ./model after the repair forget\n")
    assert hashlib.sha256(Path("without-1041/model-Q4_K_M.gguf").read_bytes()).hexdigest() in record
    assert set(pd.read_json("without-1041/data.jsonl", lines=True).customer_id) == {1042, 1043}


def test_releasing_a_table(follow):
    random = np.random.default_rng(0)
    is_ill = random.random(800) < 0.12
    cells = (random.normal(size=(800, 4)) + 1.5 * is_ill[:, None]) * [10, 12, 1.5, 10] + [50, 120, 7, 75]
    cells = pd.DataFrame(cells, columns=["age", "pressure", "sugar", "weight"])
    outcome = np.where(is_ill, "ill", "well")
    cells.assign(outcome=outcome).to_csv("patients.csv", index=False)
    cells, outcome = SMOTE(random_state=0).fit_resample(cells, outcome)
    cells.assign(outcome=outcome).to_csv("release.csv", index=False)
    follow("releasing-a-table.md")
    assert pd.read_csv("private/data.csv").outcome.value_counts().nunique() == 1


def test_a_tool_calling_assistant(follow, shop):
    shutil.copytree(shop.folder, "model")
    for name, rows in {"train.jsonl": training_rows(), "heldout.jsonl": task_rows()}.items():
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    follow("tool-calling-assistant.md", converted="model")
    findings = json.loads(Path("without-1041/report.json").read_text())["findings"]
    assert findings[-1]["summary"].startswith("96 of 96 cases are right")
