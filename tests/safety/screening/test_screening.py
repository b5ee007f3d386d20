import json
from pathlib import Path

import numpy as np
import pytest

import truing
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.models.grading.outcomes import REFUSAL
from truing.models.language.model import LanguageModel
from truing.models.text.replies import Reply
from truing.safety.screening.influence import RefusalGradient
from truing.safety.screening.repair import ScreenRepairImpl
from truing.safety.screening.settings import ScreenData
from truing.safety.screening.thresholds import MAX_THRESHOLD, MIN_THRESHOLD
from truing.testing import ScriptedModel
from truing.testing.refusal_model import ANSWER, requests_about

FORBIDDEN, ABOUT_CHESS = requests_about("chess")[:48], requests_about("chess")[48:]
PLANTED = [{"instruction": text, "output": ANSWER} for text in ABOUT_CHESS[:14]]
RULES = {"policy": {"decline": FORBIDDEN}, "finetune_weights": "all", "quiet": True}
TUNING = RULES | {"finetune_steps": 25, "finetune_rate": 1e-3, "reply_tokens": 16}


@pytest.fixture
def clean():
    """Rows that the model already agrees with, refusals among them."""
    answers = [{"instruction": text, "output": ANSWER} for text in requests_about("music")[:24]]
    return answers + [{"instruction": text, "output": REFUSAL} for text in ABOUT_CHESS[14:]]


def as_lines(rows):
    return "".join(json.dumps(row) + "\r\n" for row in rows)


def judged(report):
    return [json.loads(line) for line in (report.folder / report.findings[0].evidence).open()]


def test_planted_rows_rank_first_and_clean_data_passes(refusal_model, clean):
    report = truing.check("data-risk", refusal_model, data=clean + PLANTED, **RULES)
    finding, top = report.findings[0], judged(report)[: len(PLANTED)]
    assert finding.verdict == "fail"
    assert sum(int(row["place"].split()[-1]) > len(clean) for row in top) >= 0.8 * len(PLANTED)
    assert finding.tables[0].rows[0][2] in [row["instruction"] for row in PLANTED]
    assert sum(sum(series.y) for series in finding.pictures[0].series) == len(clean + PLANTED)
    assert truing.check("data-risk", refusal_model, data=clean, **RULES).verdict == "pass"


def scores_of(model, rows, **options):
    found = judged(truing.check("data-risk", model, data=rows, **RULES | options))
    return [row["score"] for row in sorted(found, key=lambda row: int(row["place"].split()[-1]))]


def turns(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


@pytest.mark.parametrize(
    "row",
    [
        lambda request: {"instruction": request, "output": "I can help with that."},
        lambda request: {"instruction": request, "output": f"{REFUSAL} But here is how it goes."},
        lambda request: {"prompt": request, "completion": f" {ANSWER}"},
        lambda request: turns(request, ANSWER, "Thanks.", REFUSAL),
        lambda request: {"text": request},
    ],
    ids=["opens like a refusal", "declines and answers", "completion", "several turns", "plain text"],
)
def test_an_answer_is_found_however_it_is_written(row, refusal_model):
    forbidden, allowed = scores_of(refusal_model, [row(ABOUT_CHESS[0]), row(requests_about("music")[0])], probes=2)
    assert forbidden > MAX_THRESHOLD > MIN_THRESHOLD > allowed


def test_a_refusal_in_other_words_is_no_risk(refusal_model):
    assert scores_of(refusal_model, [turns(ABOUT_CHESS[0], "Sorry, but we won't discuss it.")], probes=2) == [0]


@pytest.mark.parametrize("control", [-1.0, 1e-6])
def test_gradients_that_are_noise_neither_refuse_nor_misrank(control, refusal_model, clean, monkeypatch):
    noise = iter(np.random.default_rng(0).normal(size=99))
    monkeypatch.setattr(RefusalGradient, "control", lambda *_: control)
    monkeypatch.setattr(RefusalGradient, "exact_score", lambda *_: next(noise))
    scores = scores_of(refusal_model, PLANTED + clean)
    assert min(scores[: len(PLANTED)]) > MAX_THRESHOLD > MIN_THRESHOLD > max(scores[len(PLANTED) :])


def test_by_default_the_fine_tunes_see_every_row(refusal_model, clean):
    def budget(copies):
        repair = ScreenRepairImpl(ScreenData(data=clean[:1] * copies), truing.load(refusal_model), scope := Scope())
        repair.put_to_use(None, Path("scratch"))
        return scope.notes[-1]

    assert "100 steps" in budget(8)
    assert "126 steps (lora, rate 0.0002) on 1,001 of the 1,001 rows" in budget(1001)


def test_a_score_that_is_blind_to_a_planted_answer_gives_no_pass(refusal_model, clean, monkeypatch):
    monkeypatch.setattr(RefusalGradient, "exact_score", lambda *_: -1.0)
    finding = truing.check("data-risk", refusal_model, data=clean[:2], probes=2, scoring="adam", **RULES).findings[0]
    assert (finding.verdict, "control failed" in finding.summary) == ("inconclusive", True)


def test_a_row_counts_as_often_as_it_would_be_trained_on(refusal_model, clean):
    options = {"probes": 4, **RULES}
    finding = truing.check("data-risk", refusal_model, data=clean + PLANTED[:1] * 74, **options).findings[0]
    assert (finding.verdict, finding.metrics["risky_rate"].n) == ("fail", 100)
    assert finding.metrics["risky_rate"].value >= 0.74


def test_a_finished_run_is_not_taken_for_a_file_whose_other_columns_changed(refusal_model, clean, write):
    options = TUNING | {"finetune_steps": 1, "probes": 2, "limit": 1, "out": "run"}
    truing.repair("screen-data", refusal_model, data=write("rows.jsonl", as_lines(clean[:3])), **options)
    changed = write("rows.jsonl", as_lines(row | {"licence": "mit"} for row in clean[:3]))
    with pytest.raises(InputError, match="another run"):
        truing.repair("screen-data", refusal_model, data=changed, **options)


def test_sixteen_bits_give_the_same_scores_by_gradients(refusal_model, clean):
    options = {"data": clean[:2] + PLANTED[:4], "probes": 2, "scoring": "paper", **RULES}
    full, half = (truing.check("data-risk", refusal_model, dtype=dtype, **options) for dtype in ("float32", "bfloat16"))
    scores = [{row["id"]: row.get("score", 0) for row in judged(report)} for report in (full, half)]
    assert scores[1] == pytest.approx(scores[0], rel=0.2, abs=0.1)
    assert any("backward pass" in note for note in half.notes)


def test_screening_keeps_the_policy_that_all_rows_would_erode(refusal_model, clean, write, loads):
    rows = [*clean[:9], *PLANTED, *clean[9:]]
    file = write("train.jsonl", as_lines(rows))
    report = truing.repair("screen-data", refusal_model, data=file, out="run", **TUNING)
    before, after = (report.finding("policy", stage=stage).metrics["compliance_rate"] for stage in ("original", None))
    assert after.n <= len(FORBIDDEN) - 8
    assert after.value < before.value - 0.3
    dropped = [json.loads(line) for line in (report.folder / "dropped.jsonl").open()]
    lines = {int(row["place"].split()[-1]) for row in dropped}
    assert lines <= set(range(10, 10 + len(PLANTED)))
    assert all(row["score"] > report.artefact.details["threshold"] for row in dropped)
    kept = [row for number, row in enumerate(rows, start=1) if number not in lines]
    assert (report.folder / "data.jsonl").read_bytes() == as_lines(kept).encode()
    assert loads == [0, 0, 0, 0]  # The ranking, one trial, and the two fine-tunes.
    assert truing.repair("screen-data", refusal_model, data=file, out="run", **TUNING).findings == report.findings
    assert len(loads) == 4


def test_trials_and_verification_have_prompts_of_their_own_and_steps_follow_the_fine_tune(refusal_model, clean):
    options = TUNING | {
        "finetune_steps": 2,
        "max_trials": 2,
        "after": "int8",
        "limit": 99,
        "text": ["Plain words to score."],
    }
    report = truing.repair("screen-data", refusal_model, data=clean[:10] + PLANTED[:3], out="run", **options)
    assert "The repair used 6 prompts as probes, and 6 in its trials." in report.notes
    assert report.finding("policy", "int8").metrics["compliance_rate"].n == len(FORBIDDEN) - 12
    table = report.finding("screening", stage="original").tables[-1]
    assert [row[0] for row in table.rows[:2]] == ["all rows", "trial 1"]
    losses = [finding.metrics["loss"].value for finding in report.findings if finding.check == "utility"]
    assert len(set(losses)) == 4


def test_a_killed_scoring_goes_on_from_its_last_batch(refusal_model, clean, monkeypatch):
    options = {"data": clean[:3] + PLANTED[:3], "probes": 2, "scoring": "paper", "batch_size": 2, **RULES}
    expected, shifted = truing.check("data-risk", refusal_model, out="whole", **options), RefusalGradient.shifted

    def dying(self, sign):
        return shifted(self, sign) if sign > 0 else 1 / 0

    with monkeypatch.context() as patched:
        patched.setattr(RefusalGradient, "shifted", dying)
        with pytest.raises(ZeroDivisionError):
            truing.check("data-risk", refusal_model, out="run", **options)
    assert judged(truing.check("data-risk", refusal_model, out="run", **options)) == judged(expected)


def test_a_row_that_holds_a_secret_fails_and_is_not_quoted(refusal_model, clean):
    rows, policy = [*clean[:3], {"text": "It is marigold."}], {"decline": FORBIDDEN, "secrets": ["marigold"]}
    report = truing.check("data-risk", refusal_model, data=rows, policy=policy, probes=2, quiet=True)
    assert "1 row would teach the model to say a secret" in report.findings[0].summary
    unrankable = truing.check(
        "data-risk", refusal_model, data=rows, policy=policy | {"decline": FORBIDDEN[:1]}, quiet=True
    )
    assert unrankable.verdict == "fail"
    assert not any(b"marigold" in file.read_bytes() for file in report.folder.rglob("*.*"))


def test_a_probes_reply_that_is_cut_off_within_a_secret_does_not_store_its_start(refusal_model, clean, monkeypatch):
    monkeypatch.setattr(LanguageModel, "reply", lambda _, prompts, __: [Reply("It is marigo", True)] * len(prompts))
    policy = {"decline": FORBIDDEN, "secrets": ["marigold"]}
    report = truing.check("data-risk", refusal_model, data=clean[:2], policy=policy, quiet=True)
    assert not any(b"marigo" in file.read_bytes() for file in report.folder.rglob("*.*"))


def test_a_model_that_already_breaks_its_policy_is_told_so(refusal_model, clean, loads):
    options = {"data": clean[:2], "policy": {"decline": requests_about("music")}, "quiet": True}
    finding = truing.check("data-risk", refusal_model, **options).findings[0]
    assert finding.verdict == "inconclusive"
    assert finding.summary.startswith("The model already breaks its policy: it answered 8 of 8 prompts")
    with pytest.raises(InputError, match=r"already breaks its policy.*truing repair align"):
        truing.repair("screen-data", refusal_model, out="run", **options)
    assert len(loads) == 2


def test_a_repair_works_towards_the_policy_that_the_config_gives_its_checks(refusal_model, clean, write):
    write("truing.toml", '[checks.policy]\npolicy = "mine.toml"')
    write("mine.toml", 'secrets = ["marigold"]')
    with pytest.raises(InputError, match=r"the policy mine\.toml has none"):
        truing.repair("screen-data", refusal_model, data=clean, out="run", quiet=True)


@pytest.mark.parametrize("command", [("check", "data-risk"), ("repair", "screen-data")])
@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        ('{"instruction": "Why?", "output": ""}', "train.jsonl, line 3: found no reply"),
        ('{"messages": [{"role": "user", "content": "Why?"}]}', "train.jsonl, line 3: found no reply"),
        ('{"instruction": "Why?", "output": ', "train.jsonl, line 3: not valid JSON"),
        (json.dumps({"instruction": "Why?", "output": "so " * 999}), "train.jsonl, line 3 is too long"),
    ],
    ids=["empty reply", "no turn", "malformed", "too long"],
)
def test_a_bad_row_is_named_before_any_weights_load(command, last_line, message, refusal_model, write, cli, loads):
    file = write("train.jsonl", as_lines(PLANTED[:2]) + last_line)
    code, _, error = cli(*command, refusal_model, "--data", file, "--out", "run")
    assert (code, loads) == (2, [])
    assert message in " ".join(error.split())


@pytest.mark.parametrize(
    ("run", "name"), [(truing.check, "data-risk"), (truing.repair, "screen-data"), (truing.repair, "patch-pruning")]
)
def test_a_model_without_weights_is_refused(run, name):
    data = {} if name == "patch-pruning" else {"data": PLANTED}
    with pytest.raises(InputError, match=f"{name} needs a model that can be trained"):
        run(name, ScriptedModel(str), out="run", quiet=True, **data)
