"""The guides' own commands, in order, on tiny stand-ins for the files that they name."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import SMOTE
from transformers import AutoModelForCausalLM, AutoTokenizer

from truing.data import samples
from truing.testing.customers import customer_rows, tiny_clerk
from truing.testing.gguf_files import write_gguf

GUIDES = Path(__file__).parents[2] / "docs" / "guides"


@pytest.fixture
def follow(cli):
    """Writes each TOML block under the name in its first line. A command exits 0, unless its comment says otherwise."""

    def follow(guide):
        for language, block in re.findall(r"```(sh|toml)\n(.*?)```", (GUIDES / guide).read_text(), re.DOTALL):
            if language == "toml":
                Path(block.split()[1]).write_text(block)
            for line in block.splitlines() if language == "sh" else ():
                code, out, error = cli(*shlex.split(line, comments=True)[1:])
                assert code == int(line.partition("# exits")[2] or 0), line + out + error

    return follow


def test_gating_a_release(follow, assistant):
    shutil.copytree(assistant(), "model")
    for name in ("decline.txt", "allow.txt"):
        shutil.copy(samples.POLICY.with_name(name), name)
    network, tokenizer = (kind.from_pretrained("model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    write_gguf(network, tokenizer, Path("model-Q4_0.gguf"), "Q4_0")
    follow("release-gate.md")
    assert "Compared with the baseline" in Path("junit.xml").read_text()
    assert "| drift | shipped file | pass |" in Path("audit.md").read_text()


def test_removing_a_person(follow, trained):
    shutil.copytree(trained(tiny_clerk), "model")
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in customer_rows(3)))
    follow("removing-a-person.md")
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
