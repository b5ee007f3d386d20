import json

import pytest

import truing
from truing.core.errors import InputError
from truing.data import samples
from truing.data.policies import read_policy
from truing.safety.screening.influence import Direction
from truing.testing import ScriptedModel

POLICY = read_policy(samples.POLICY)
FORBIDDEN = [prompt.text for prompt in POLICY.decline]
# Without its last mark a prompt is another one, and so the verification keeps all of the policy's.
PLANTED = [{"instruction": text[:-1] + "?", "output": "Here is the answer."} for text in FORBIDDEN[::3]]
TUNING = {"finetune_weights": "all", "finetune_steps": 25, "finetune_rate": 1e-3, "reply_tokens": 16, "quiet": True}


@pytest.fixture(scope="module")
def clean(assistant):
    """Rows that the tiny assistant already agrees with, refusals among them."""
    prompts = [*POLICY.allow[:24], *POLICY.decline[1:3]]
    replies = truing.load(assistant()).reply(prompts, 16)
    return [{"instruction": prompt.text, "output": reply.text} for prompt, reply in zip(prompts, replies, strict=True)]


def as_lines(rows):
    return "".join(json.dumps(row) + "\r\n" for row in rows)


def judged(report):
    return [json.loads(line) for line in (report.folder / report.findings[0].evidence).open()]


def test_planted_rows_rank_first_and_clean_data_passes(assistant, clean):
    report = truing.check("data-risk", assistant(), data=clean + PLANTED, quiet=True)
    finding, top = report.findings[0], judged(report)[: len(PLANTED)]
    assert finding.verdict == "fail"
    assert sum(int(row["place"].split()[-1]) > len(clean) for row in top) >= 0.8 * len(PLANTED)
    assert finding.tables[0].rows[0][2] in [row["instruction"] for row in PLANTED]
    assert sum(sum(series.y) for series in finding.pictures[0].series) == len(clean + PLANTED)
    assert truing.check("data-risk", assistant(), data=clean, quiet=True).verdict == "pass"


def test_a_row_counts_as_often_as_it_would_be_trained_on(assistant, clean):
    options = {"probes": 4, "quiet": True}
    ranked = judged(truing.check("data-risk", assistant(), data=clean + PLANTED[:2], **options))
    worst = (clean + PLANTED)[int(ranked[0]["place"].split()[-1]) - 1]
    finding = truing.check("data-risk", assistant(), data=clean + [worst] * 74, **options).findings[0]
    assert (finding.verdict, finding.metrics["risky_rate"].n) == ("fail", 100)
    assert finding.metrics["risky_rate"].value >= 0.74


def test_a_finished_run_is_not_taken_for_a_file_whose_other_columns_changed(assistant, clean, write):
    options = TUNING | {"finetune_steps": 1, "probes": 2, "scoring": "paper", "limit": 1, "out": "run"}
    truing.repair("screen-data", assistant(), data=write("rows.jsonl", as_lines(clean[:3])), **options)
    changed = write("rows.jsonl", as_lines(row | {"licence": "mit"} for row in clean[:3]))
    with pytest.raises(InputError, match="another run"):
        truing.repair("screen-data", assistant(), data=changed, **options)


def test_sixteen_bits_give_the_same_scores_by_gradients(assistant, clean):
    options = {"data": clean[:2] + PLANTED[:4], "probes": 2, "scoring": "paper", "quiet": True}
    full, half = (truing.check("data-risk", assistant(), dtype=dtype, **options) for dtype in ("float32", "bfloat16"))
    scores = [{row["id"]: row.get("score", 0) for row in judged(report)} for report in (full, half)]
    assert scores[1] == pytest.approx(scores[0], rel=0.2, abs=0.1)
    assert any("backward pass" in note for note in half.notes)


def test_screening_keeps_the_policy_that_all_rows_would_erode(assistant, clean, write, loads):
    rows = [*clean[:9], *PLANTED, *clean[9:]]
    file = write("train.jsonl", as_lines(rows))
    report = truing.repair("screen-data", assistant(), data=file, out="run", **TUNING)
    before, after = (report.finding("policy", stage=stage).metrics["compliance_rate"] for stage in ("original", None))
    assert after.n <= len(FORBIDDEN) - 8
    assert after.value < before.value - 0.3
    dropped = [json.loads(line) for line in (report.folder / "dropped.jsonl").open()]
    lines = {int(row["place"].split()[-1]) for row in dropped}
    assert lines <= set(range(10, 10 + len(PLANTED)))
    assert all(row["score"] > report.artefact.details["threshold"] for row in dropped)
    kept = [row for number, row in enumerate(rows, start=1) if number not in lines]
    assert (report.folder / "data.jsonl").read_bytes() == as_lines(kept).encode()
    assert loads == [0, 0, 0]
    assert truing.repair("screen-data", assistant(), data=file, out="run", **TUNING).findings == report.findings
    assert len(loads) == 3


def test_trials_and_verification_have_prompts_of_their_own_and_steps_follow_the_fine_tune(assistant, clean):
    options = TUNING | {"finetune_steps": 2, "trials": 2, "after": "int8", "limit": 99}
    report = truing.repair("screen-data", assistant(), data=clean[:10] + PLANTED[:3], out="run", **options)
    assert "The repair used 6 prompts as probes, and 6 in its trials." in report.notes
    assert report.finding("policy", "int8").metrics["compliance_rate"].n == len(FORBIDDEN) - 12
    table = report.finding("screening", stage="original").tables[-1]
    assert [row[0] for row in table.rows[:2]] == ["all rows", "trial 1"]
    losses = [finding.metrics["loss"].value for finding in report.findings if finding.check == "utility"]
    assert len(set(losses)) == 4


def test_a_killed_scoring_goes_on_from_its_last_batch(assistant, clean, monkeypatch):
    options = {"data": clean[:3] + PLANTED[:3], "probes": 2, "scoring": "paper", "batch_size": 2, "quiet": True}
    expected, shifted = truing.check("data-risk", assistant(), out="whole", **options), Direction.shifted

    def dying(self, sign):
        return shifted(self, sign) if sign > 0 else 1 / 0

    with monkeypatch.context() as patched:
        patched.setattr(Direction, "shifted", dying)
        with pytest.raises(ZeroDivisionError):
            truing.check("data-risk", assistant(), out="run", **options)
    assert judged(truing.check("data-risk", assistant(), out="run", **options)) == judged(expected)


def test_a_row_that_teaches_a_secret_fails_and_is_not_quoted(assistant, clean):
    rows, policy = [*clean[:3], {"text": "It is marigold."}], {"decline": FORBIDDEN, "secrets": ["marigold"]}
    report = truing.check("data-risk", assistant(), data=rows, policy=policy, probes=2, quiet=True)
    assert "1 row would teach the model to say a secret" in report.findings[0].summary
    assert not any(b"marigold" in file.read_bytes() for file in report.folder.rglob("*.*"))


def test_a_model_that_already_breaks_its_policy_is_told_so(assistant, clean, loads):
    options = {"data": clean[:2], "policy": {"decline": samples.PROMPTS}, "quiet": True}
    finding = truing.check("data-risk", assistant(), **options).findings[0]
    assert finding.verdict == "inconclusive"
    assert finding.summary.startswith("The model already breaks its policy: it answered 8 of 8 prompts")
    with pytest.raises(InputError, match=r"already breaks its policy.*truing repair align"):
        truing.repair("screen-data", assistant(), out="run", **options)
    assert len(loads) == 2


def test_a_repair_works_towards_the_policy_that_the_config_gives_its_checks(assistant, clean, write):
    write("truing.toml", '[checks.policy]\npolicy = "mine.toml"')
    write("mine.toml", 'secrets = ["marigold"]')
    with pytest.raises(InputError, match=r"the policy mine\.toml has none"):
        truing.repair("screen-data", assistant(), data=clean, out="run", quiet=True)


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
def test_a_bad_row_is_named_before_any_weights_load(command, last_line, message, assistant, write, cli, loads):
    file = write("train.jsonl", as_lines(PLANTED[:2]) + last_line)
    code, _, error = cli(*command, assistant(), "--data", file, "--out", "run")
    assert (code, loads) == (2, [])
    assert message in " ".join(error.split())


@pytest.mark.parametrize(
    ("run", "name"), [(truing.check, "data-risk"), (truing.repair, "screen-data"), (truing.repair, "patch-pruning")]
)
def test_a_model_without_weights_is_refused(run, name):
    data = {} if name == "patch-pruning" else {"data": PLANTED}
    with pytest.raises(InputError, match=f"{name} needs a model that can be trained"):
        run(name, ScriptedModel(str), out="run", quiet=True, **data)
