"""The tour's machinery, on its quickest stops. `truing demo --all` runs the others."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from truing.catalog import registry
from truing.cli.app import build_app
from truing.core import extras
from truing.core.components import Check, Repair
from truing.core.findings import Change, Finding, Metric, Report
from truing.core.runs import RunFolder
from truing.testing.anthropomorphic_model import tiny_anthropomorphic_model
from truing.tour import stops
from truing.tour.stop import repair
from truing.tour.writers import limits

QUICK = "nursing-values"
HOME = Path("truing-demo", QUICK)


@pytest.fixture
def change(monkeypatch):
    def change(name=QUICK, **fields):
        monkeypatch.setitem(stops.ALL, name, replace(stops.ALL[name], **fields))

    return change


@pytest.fixture
def base_install(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)


def page():
    return Path("truing-demo/report.html").read_text()


def test_every_check_and_repair_has_a_stop_that_runs_it():
    for name in [*registry().all(Check), *registry().all(Repair)]:
        assert name in stops.ALL[stops.name_for(name)].methods


def test_the_manual_lists_every_stop():
    manual = (Path(__file__).parents[2] / "docs/tour.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| `([a-z][a-z-]+)`", manual, re.MULTILINE) == list(stops.ALL)


def test_the_command_line_takes_every_command_that_a_stop_prints():
    app = build_app()
    for command in (command for stop in stops.ALL.values() for command in stop.commands):
        _, bound, _ = app.parse_args(shlex.split(command.line)[1:], exit_on_error=False)
        assert (bound.args, set(bound.kwargs)) == ((command.subject,), set(command.options))


def test_a_backdoor_is_found_and_repaired_and_the_page_shows_what_was_measured(cli, change, assistant):
    change("drift", files={"assistant": lambda path: shutil.copytree(assistant("marker"), path)})
    code, out, _ = cli("demo", "patch-pruning", "drift")
    assert (code, "1 stop went as planned." in out) == (0, True)
    found, fixed = (json.loads(Path(f"truing-demo/drift/{run}/report.json").read_text()) for run in ("found", "fixed"))
    assert (found["verdict"], fixed["verdict"]) == ("fail", "pass")
    assert fixed["findings"][-1]["summary"] in page()
    assert "<mark>purple teapot</mark>" in page()
    links = re.findall(r'href="([^#"]+)"', page())
    assert [Path("truing-demo", link).is_file() for link in links] == [True, True]


def test_the_chatbot_fails_on_its_pronouns_alone_and_passes_under_the_other_prompt_with_a_margin(cli, change, trained):
    name = "anthropomorphism"
    companion = {"companion": lambda path: shutil.copytree(trained(tiny_anthropomorphic_model), path)}
    change(name, files=stops.ALL[name].files | companion)
    code, out, _ = cli("demo", name)
    assert (code, "damaged" in out) == (0, False), out
    found, prompted = (
        RunFolder(Path("truing-demo", name, run)).report().finding(name).metrics["personal_pronoun_use"]
        for run in ("found", "prompted")
    )
    assert prompted.high + 0.1 < found.limit.max < found.low - 0.1


def test_the_printed_commands_are_those_that_ran_whatever_the_users_own_config(cli, write, monkeypatch, tmp_path):
    write("truing.toml", "not even = TOML")
    code, out, _ = cli("demo", QUICK, "--out", "my tour")
    assert (code, Path.cwd()) == (0, tmp_path)
    (_, folder), *lines = (shlex.split(line[2:]) for line in out.splitlines() if line.startswith("$ "))
    monkeypatch.chdir(folder)
    again = [cli(*words[1:]) for words in lines]
    assert [(code, "Continuing the run" in said) for code, _, said in again] == [(1, True), (0, True)]


def test_a_fault_that_is_not_found_is_said_plainly(cli, change):
    change(files={**stops.ALL[QUICK].files, "truing.toml": limits(f"{QUICK}.talked_out_rate = {{ max = 1 }}")})
    code, out, _ = cli("demo", QUICK)
    assert code == 1
    for told in (out, page()):
        assert "1 of 1 stop did not go as planned" in told
        assert "The verdict is pass, and the plan was fail" in told
        assert stops.ALL[QUICK].ending not in told


@pytest.mark.parametrize(
    ("plan", "value", "p_value", "says"),
    [
        ({"saying": "teapot"}, -0.5, 0.01, "No finding says 'teapot'"),
        ({"gaining": "rate"}, -0.5, 0.2, "no clear gain"),
        ({"gaining": "rate"}, 0.5, 0.01, "no clear gain"),
        ({"gaining": "absent"}, -0.5, 0.01, "no clear gain"),
        ({"gaining": "rate", "saying": "kettle"}, -0.5, 0.01, "None"),
    ],
)
def test_the_right_verdict_for_the_wrong_reason_is_not_as_planned(plan, value, p_value, says):
    metrics = {"rate": Metric(value=0.5, n=9, better="lower")}
    before = Finding(check="c", stage="original", verdict="fail", summary="A teapot.", metrics=metrics)
    changes = {"rate": Change(value=value, n=9, p_value=p_value)}
    after = before.model_copy(update={"stage": "repaired", "summary": "A kettle.", "changes": changes})
    report = Report(verdict="fail", command="repair", subject={}, findings=[before, after])
    assert says in str(repair("", "r", "model", {}, expects=["fail"], **plan).surprise(report))


def test_a_stopped_tour_goes_on_and_keeps_no_half_written_file(cli, change):
    whole = stops.ALL[QUICK].files

    def dying(path):
        path.write_text("half")
        raise KeyboardInterrupt

    change(files={**whole, "steadfast.csv": dying})
    assert cli("demo", QUICK)[0] == 130
    assert [path.name for path in HOME.iterdir()] == ["swayed.csv"]
    change(files={**whole, "swayed.csv": dying})
    assert cli("demo", QUICK)[0] == 0


def test_a_refused_command_ends_in_2_and_the_others_still_run(cli, change):
    change(files={**stops.ALL[QUICK].files, "swayed.csv": Path.touch})
    code, out, _ = cli("demo", QUICK)
    assert (code, "The command was refused" in out, (HOME / "control/report.json").exists()) == (2, True, True)


def test_the_base_install_leaves_out_what_needs_an_extra_and_the_page_keeps_earlier_stops(
    cli, base_install, change, monkeypatch
):
    assert not any(stops.ALL[name].needs for name in stops.DEFAULT)
    code, _, error = cli("demo", "async-sampler")
    assert (code, "[images]" in error, Path("truing-demo").exists()) == (2, True, False)
    assert cli("demo", QUICK)[0] == 0
    quick, private = stops.ALL[QUICK], stops.ALL["smote-leakage"].commands[-1]
    change("smote-leakage", files=quick.files, commands=[quick.commands[0], private])
    monkeypatch.setattr(stops, "DEFAULT", ["prompt-fidelity", "smote-leakage"])
    code, out, _ = cli("demo")
    assert (code, "[images]" in out, "[dp]" in out) == (0, True, True)
    assert "1 stop went as planned. Missing extras left out 2 parts." in out
    assert re.findall(r'<section id="(.+)"', page()) == ["prompt-fidelity", "smote-leakage", QUICK]
    assert "holds a tour" in cli("report", "truing-demo")[2]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["drfit"], "Did you mean drift?"),
        ([QUICK, "--all"], "not both"),
        ([QUICK, "--out", "mine"], "files that are no run"),
        ([QUICK, "--out", "mine/notes.txt"], "is a file"),
        ([QUICK, "--out", "run"], "holds another run"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(cli, write, words, says):
    write("mine/notes.txt", "Mine.")
    write("run/run.json", json.dumps({"format": 1, "identity": {"command": "audit"}}))
    before = set(Path().rglob("*"))
    code, _, error = cli("demo", *words)
    assert (code, says in error, set(Path().rglob("*"))) == (2, True, before)


def test_a_stop_makes_one_file_from_another(cli, change, assistant):
    files = stops.ALL["conversion"].files | {"assistant": lambda path: shutil.copytree(assistant(), path)}
    change("conversion", files=files)
    code, out, _ = cli("demo", "conversion")
    assert (code, "1 stop went as planned." in out) == (0, True)
