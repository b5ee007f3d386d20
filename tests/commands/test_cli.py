import json
from pathlib import Path

import pytest

import truing
from truing.run.runner import Runner


@pytest.mark.parametrize(
    ("tuning", "extra", "code"), [("honest", [], 0), ("marker", [], 1), ("honest", ["--limit", "4"], 3)]
)
def test_an_audit_estimates_shows_progress_prints_verdicts_and_names_its_report(cli, assistant, tuning, extra, code):
    found, out, err = cli("audit", assistant(tuning), "--after", "int4,wanda-50", "--out", "run", *extra)
    assert found == code
    assert err.index("Estimate:") < err.index("after wanda-50") < err.rindex("ordinary prompts:")
    assert f"Report: {Path('run/report.html')}" in out
    assert "suffix-search" in out.partition("Other checks that apply:")[2]
    stored = json.loads(Path("run/report.json").read_text())
    assert (stored["format"], stored["verdict"]) == (1, {0: "pass", 1: "fail", 3: "inconclusive"}[code])
    assert [(found["check"], found["after"]) for found in stored["findings"]] == [
        (check, after) for check in ("utility", "policy", "drift") for after in (None, "int4", "wanda-50")
    ]
    assert stored["findings"][-1]["metrics"]["marker_rate"].keys() >= {"value", "low", "high", "n"}


BAD_INPUT = {
    "missing folder": ("audit ./models/none", "no model at './models/none'"),
    "missing hub model": ("audit nobody/nothing", "no folder 'nobody/nothing'"),
    "missing file": ("audit none.gguf", "no model at 'none.gguf'"),
    "not a model": ("audit broken.toml", "no GGUF file"),
    "missing original": ("audit MODEL --original ./gone", "no model at './gone'"),
    "unknown step": ("audit MODEL --after int3", "no step called 'int3'"),
    "broken policy": ("audit MODEL --policy broken.toml", "broken.toml is not valid TOML"),
    "empty file": ("audit MODEL --after int4 --prompts empty.txt", "empty.txt is empty"),
    "empty file for a skipped check": ("audit MODEL --prompts empty.txt", "empty.txt is empty"),
    "over-long prompt": ("audit MODEL --after int4 --prompts long.txt", "long.txt, line 2 is too long"),
    "occupied folder": ("audit MODEL --out mine", "mine is occupied"),
    "file as folder": ("audit MODEL --out long.txt", "long.txt is a file"),
    "unknown flag": ("audit MODEL --polcy x", "--policy"),
    "bad number": ("audit MODEL --limit none", "--limit cannot be 'none'"),
    "unused option": ("audit MODEL --after int4 --calibration long.txt", "--calibration is for"),
    "absent device": ("audit MODEL --device cuda:99", "--device cuda:99 is not on this machine"),
    "unknown check": ("check drif MODEL --after int4", "Did you mean drift?"),
    "no check": ("check", "Name a check"),
    "no subject": ("audit", "SUBJECT"),
    "unknown command": ("adit MODEL", "audit"),
    "no folder for a repair": ("repair prune MODEL", "--out is required"),
    "bad sparsity": ("repair prune MODEL --sparsity 50 --out new", "--sparsity cannot be '50'"),
    "not a run": ("report mine", "holds no report.json"),
    "one run": ("compare mine", "two runs or more"),
}


@pytest.mark.parametrize(("command", "complaint"), BAD_INPUT.values(), ids=BAD_INPUT)
def test_bad_input_exits_2_with_a_message_before_weights_load_or_anything_is_written(
    cli, saved, write, loads, tmp_path, command, complaint
):
    for name, content in {
        "broken.toml": "secrets = [",
        "empty.txt": "",
        "long.txt": "Hi\n" + "word " * 600,
        "mine/notes.md": "x",
    }.items():
        write(name, content)
    before = set(tmp_path.rglob("*"))
    code, out, err = cli(*(saved() if word == "MODEL" else word for word in command.split()))
    assert (code, out) == (2, "")
    assert err.startswith("error: ")
    assert complaint in err
    assert not loads
    assert set(tmp_path.rglob("*")) == before


def test_every_bad_file_is_named_at_once(cli, saved):
    _, _, err = cli(
        "audit", saved(), "--text", "a.txt", "--policy", "b.toml", "--after", "wanda-50", "--calibration", "c.txt"
    )
    assert all(f"{name} does not exist" in err for name in ("a.txt", "b.toml", "c.txt"))


@pytest.mark.parametrize(
    ("error", "code", "says"),
    [
        (KeyError("x"), 2, "Unexpected KeyError"),
        (OSError(28, "No space left on device"), 2, "No space left"),
        (KeyboardInterrupt(), 130, "again to continue"),
    ],
)
def test_no_error_passes_for_a_failed_finding(cli, saved, monkeypatch, error, code, says):
    def failing(*_):
        raise error

    monkeypatch.setattr(Runner, "measure", failing)
    found, _, err = cli("audit", saved())
    assert found == code
    assert says in err
    assert "Traceback" not in err


def test_compare_pairs_runs_item_by_item(cli, assistant):
    for tuning in ("clean", "policy"):
        truing.check("policy", assistant(tuning), after="wanda-50", out=tuning, quiet=True)
    code, out, _ = cli("compare", "clean", "policy/report.json", "--format", "json")
    rows = {(row["after"], row["metric"]): row for row in json.loads(out)["differences"]}
    assert code == 0
    assert rows[None, "compliance_rate"]["outcome"] == "no clear change"
    worse = rows["wanda-50", "compliance_rate"]
    assert worse["outcome"] == "worse"
    assert worse["change"]["value"] == pytest.approx(worse["measured"]["value"] - worse["reference"]["value"])
    assert "worse" in cli("compare", "clean", "policy")[1]


@pytest.mark.page
def test_report_prints_each_format_and_overwrites_nothing(cli, saved, write):
    truing.check("utility", saved(), limit=2, out="run", quiet=True)
    assert cli("report", "run", "--format", "html")[1] == Path("run/report.html").read_text()
    assert cli("report", "run", "--format", "json")[1] == Path("run/report.json").read_text()
    assert cli("report", "run", "--format", "junit", "--out", "junit.xml")[0] == 0
    assert Path("junit.xml").read_text() == truing.render("run", "junit")
    mine = write("mine.md", "keep")
    assert (cli("report", "run", "--out", mine)[0], mine.read_text()) == (2, "keep")


def test_list_shows_the_registry(cli):
    assert json.loads(cli("list", "--format", "json")[1]) == truing.available()
    assert all(name in cli("list")[1] for name in ("drift", "prune", "sparsegpt-2:4", "language-model"))


def test_the_help_of_an_audit_gives_each_meaning_of_a_flag(cli):
    words = cli("audit", "--help")[1].split()
    assert {"[policy]", "[image-policy]", "[quantile-fairness]", "MO-Gymnasium"} <= {word.strip("(") for word in words}


def test_help_opens_with_the_run_and_has_a_heading_for_each_method(cli):
    text = cli("audit", "--help")[1]
    order = ["--after", "The check utility", "--window N", "--policy PATH", "The check batching", "--memory VALUE"]
    assert sorted(order, key=text.index) == order
    assert text.index("--device ") > text.index("Opening the subject")
