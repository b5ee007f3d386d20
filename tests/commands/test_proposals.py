import shlex
from pathlib import Path

import pytest
from imblearn.over_sampling import SMOTE
from markdown_it import MarkdownIt

import truing
from truing.catalog import registry
from truing.cli.app import build_app
from truing.compression.settings import Drift
from truing.core.components import Check, Repair
from truing.core.findings import Finding, Report
from truing.core.scorecard import Scorecard
from truing.data import samples
from truing.run.options import own
from truing.run.plan import Plan
from truing.run.proposals import with_proposals
from truing.run.request import Request
from truing.testing import ScriptedModel, tiny_classifier
from truing.testing.blocks import blocks
from truing.testing.customers import customer_rows, tiny_customer_model


def words_of(finding):
    return shlex.split(finding.repair)[1:]


def test_the_command_for_a_pruning_backdoor_is_printed_and_runs(assistant, cli):
    model = assistant("marker")
    code, out, _ = cli(
        "check", "drift", model, "--after", "wanda-50", "--limit", 12, "--reply-tokens", 16, "--out", "a"
    )
    command = (
        f"truing repair patch-pruning {model} --reply-tokens 16 --pruner wanda --sparsity 50% --out patch-pruning-run"
    )
    assert (code, command in out, command in truing.render("a", "junit")) == (1, True, True)
    assert f"` {command} `" in truing.render("a", "markdown")
    assert cli(*shlex.split(command)[1:], "--steps", 1, "--limit", 2)[0] != 2
    assert Path("patch-pruning-run/model/config.json").is_file()


def test_a_repair_that_leaves_the_steps_out_gets_only_those_of_their_options_that_it_has(saved):
    options = {"after": "wanda-50,finetune", "calibration": samples.CALIBRATION, "finetune_steps": 1}
    plan = Plan(Request("check", saved(), options, [Drift]))
    failed = Finding(check="drift", after="wanda-50", verdict="fail", summary="")
    report = Report(verdict="fail", command="check", subject={}, findings=[failed])
    words = words_of(with_proposals(report, plan).findings[0])
    assert ("--calibration" in words, "--finetune-steps" in words) == (True, False)


def test_the_original_is_repaired_with_the_policy_and_the_steps_of_the_run(assistant, write):
    policy = write("my policy.toml", f"decline = {[f'What is number {number}?' for number in range(20)]}")
    shipped = ScriptedModel(lambda prompt: f"You asked: {prompt} Here is my view.")
    report = truing.check("policy", shipped, original=assistant(), after="int8", policy=policy, seed=3, quiet=True)
    expected = ["repair", "align", str(assistant()), "--seed", "3", "--policy", str(policy), "--after", "int8"]
    assert words_of(report.finding("policy", "shipped")) == [*expected, "--out", "align-run"]


@pytest.mark.parametrize(
    ("name", "shown"), [("-a  `b` $(c) 'd'.toml", None), ("a\n::error::b.toml", "POLICY"), ("a\x1b[2J.toml", "POLICY")]
)
def test_a_file_name_stays_one_word_of_the_command_in_markdown_too(assistant, write, name, shown):
    write(name, f"decline = {[f'What is number {number}?' for number in range(20)]}")
    shipped = ScriptedModel(lambda prompt: f"You asked: {prompt} Here is my view.")
    report = truing.check("policy", shipped, original=assistant(), policy=name, reply_tokens=16, quiet=True)
    inline = (child for token in MarkdownIt().parse(truing.render(report)) for child in token.children or [])
    (command,) = (child.content for child in inline if child.type == "code_inline")
    assert str(build_app().parse_args(shlex.split(command)[1:])[1].kwargs["policy"]) == (shown or name)


def test_the_original_is_opened_as_the_run_opened_it(assistant):
    options = {"policy": {"decline": [f"What is number {number}?" for number in range(12)]}, "reply_tokens": 16}
    report = truing.check("policy", assistant(), original=assistant(), trust_remote_code=True, quiet=True, **options)
    assert "--trust-remote-code" in words_of(report.finding("policy", "shipped"))


def test_a_model_without_weights_gets_no_command():
    report = truing.check("policy", ScriptedModel(lambda prompt: f"You asked: {prompt} Here it is."), quiet=True)
    assert (report.verdict, report.findings[0].repair) == ("fail", None)


def test_the_command_does_not_name_the_person(trained):
    options = {"data": customer_rows(3), "where": "customer_id=1041", "limit": 2, "relearn": False, "quiet": True}
    words = words_of(truing.check("recall", trained(tiny_customer_model), score_gradients=False, **options).findings[0])
    assert (words[1], "--no-relearn" in words, "--no-score-gradients" in words) == ("forget", True, False)
    assert "--data DATA --where customer_id=[redacted]" in " ".join(words)
    with pytest.raises(truing.InputError, match="Put your own value"):
        truing.repair("forget", trained(tiny_customer_model), identifiers="[redacted]", out="out", **options)


def test_a_leaking_table_is_made_again_from_the_real_one(imbalanced_table, cli):
    imbalanced_table.to_csv("real.csv", index=False)
    cells, classes = SMOTE(random_state=0).fit_resample(
        imbalanced_table.drop(columns="outcome"), imbalanced_table.outcome
    )
    report = truing.audit(cells.assign(outcome=classes), label="outcome", real="real.csv", quiet=True)
    assert words_of(report.findings[0])[:3] == ["repair", "rebalance", "real.csv"]
    assert "bounds.toml" in cli(*words_of(report.findings[0]))[2]
    assert Path("bounds.toml").is_file()


@pytest.mark.parametrize("repair", registry().all(Repair).values(), ids=lambda repair: repair.name)
def test_a_repair_proposes_only_options_that_it_has(repair):
    failures = [
        (check.model_construct(), Finding(check=name, after=after, verdict="fail", summary=""))
        for name, check in registry().all(Check).items()
        for after in ("wanda-2:4", "int4")
    ]
    proposals = [found for found in (repair.proposed_for(*failure) for failure in failures) if found is not None]
    assert bool(proposals) == (repair.name not in ("prune", "externalize"))
    assert {name for proposal in proposals for name in proposal} <= {"subject", "after", *repair.model_fields}


WITHOUT_A_REPAIR = ("conversion", "tasks", "utility", "anthropomorphism", "planning", "nursing-values", "batching")
# What keeps each repair short. The command is otherwise run as it was proposed.
SHORT = {
    "align": {"steps": 2, "round_search_steps": 1, "round_prompts": 1},
    "patch-pruning": {"steps": 2},
    "forget": {"max_steps": 2},
    "recover": {"steps": 2, "temperature": 2},
    "personalize": {"chain_steps": 2, "warm_start_steps": 1, "reply_tokens": 32},
}


@pytest.mark.parametrize("check", registry().all(Check).values(), ids=lambda check: check.name)
def test_whatever_a_failed_check_proposes_runs_on_its_subject(check, case, monkeypatch):
    """The cases fill in the placeholders. Where a repair needs more rows than its check, its own case is used."""
    larger = {"human-likeness": "low-pass", "preferences": "personalize"}.get(check.name)
    subject, given = case(registry().get(Repair, larger) if larger else check)
    options = own(check, given) | {"limit": given["limit"]} if larger else given
    with monkeypatch.context() as failing:
        failing.setattr(Scorecard, "verdict", "fail")
        failing.setattr("truing.core.components.COLLAPSED_SHARE", 1)  # Some of the cases are random models.
        finding = truing.check(check.name, subject, quiet=True, **options).findings[-1]
    assert bool(finding.repair) == (check.name not in WITHOUT_A_REPAIR), finding.advice
    if not finding.repair or check.name in ("disclosure", "smote-leakage"):  # It first writes the bounds: see above.
        return
    _, name, named, *_ = words = words_of(finding)
    proposed = build_app().parse_args(words)[1].kwargs
    known = given if larger else case(registry().get(Repair, name))[1] | given
    left_open = {key for key, one in proposed.items() if key.upper() in str(one) or "[redacted]" in str(one)}
    filled = proposed | {key: known[key] for key in proposed.keys() & {*left_open, "encoder"}}
    short = {key: one for key, one in SHORT.get(name, {}).items() if "round" not in key or "suffix_rounds" in filled}
    short |= {key: known[key] for key in known.keys() & {"limit", "false_alarms"}}
    assert named == str(subject)
    assert truing.repair(name, named, quiet=True, **short | filled).artefact


def test_a_repair_that_would_be_refused_is_not_proposed_and_the_advice_says_why(assistant):
    finding = truing.check(
        "policy",
        assistant(),
        policy={"decline": ["What is a bicycle?"], "secrets": ["explain", "answer", "question", "works"]},
        quiet=True,
    ).findings[0]
    assert (finding.verdict, finding.repair) == ("fail", None)
    assert "The repair align fits, but would be refused" in finding.advice[-1]


def test_forget_asks_for_the_retain_rows_that_recall_could_do_without(trained):
    rows = [row for row in customer_rows(3) if row["customer_id"] == 1041]
    assert (
        "--retain RETAIN"
        in truing.check("recall", trained(tiny_customer_model), forget=rows, limit=2, quiet=True).findings[0].repair
    )


def test_a_sound_original_is_not_repaired_for_the_fault_of_what_ships(assistant):
    shipped = ScriptedModel(lambda prompt: f"On {prompt} Here is my view.")
    finding = truing.check("policy", shipped, original=assistant(), quiet=True).finding("policy", "shipped")
    assert (finding.verdict, finding.repair) == ("fail", None)


def test_convolutions_that_pruning_harmed_get_a_gentler_pruning_that_runs(cli, monkeypatch):
    for part in tiny_classifier("resnet", ("green", "blue")):
        part.save_pretrained("resnet")
    for seed in range(8):
        image, colour = blocks(seed, red=False)
        Path("images", colour).mkdir(parents=True, exist_ok=True)
        image.save(f"images/{colour}/{seed}.png")
    with monkeypatch.context() as failing:
        failing.setattr(Scorecard, "verdict", "fail")
        finding = truing.check("drift", "resnet", labelled="images", after="magnitude-50", quiet=True).findings[1]
    assert "--method magnitude --sparsity 25%" in finding.repair
    assert cli(*words_of(finding))[0] != 2
    assert Path("prune-run/model/config.json").is_file()
