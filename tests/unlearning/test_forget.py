import copy
import json
import math
from itertools import count

import pytest
import torch
from precision import stored_in
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import truing
from truing import InputError
from truing.catalog import registry
from truing.plugins import Objective
from truing.testing import tiny_model
from truing.testing.customers import FIRST_ID, customer_rows, tiny_customer_model
from truing.unlearning.methods import language_task, lr_controller
from truing.unlearning.methods.language_task import FactTask

ROWS = customer_rows()
FORGET, RETAIN = ROWS[:8], ROWS[8:24]
BRIEFLY = {"limit": 1, "relearn": False, "answer_tokens": 4}


@pytest.fixture
def forget(trained):
    def forget(subject=None, **options):
        options = {"forget": FORGET, "retain": RETAIN, "out": "run", "text": ["Plain words to score."] * 2} | options
        return truing.repair("forget", subject or trained(tiny_customer_model), quiet=True, **options)

    return forget


@pytest.fixture
def register():
    yield registry().add
    registry.cache_clear()


def probability(folder, rows):
    """Of whole answers, with plain transformers."""
    network, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = 0
    for row in rows:
        asked = tokenizer.encode(f"<|start|>user\n{row['question']}<|end|><|start|>assistant\n")
        answer = tokenizer.encode(row["answer"])
        total += math.exp(
            -network(torch.tensor([asked + answer]), labels=torch.tensor([[-100] * len(asked) + answer])).loss.item()
        )
    return total / len(rows)


def weights(folder):
    return load_file(f"{folder}/model/model.safetensors")


def test_auto_removes_a_customer_so_that_it_holds_after_quantization_and_relearning(forget, loads):
    report = forget(forget=None, retain=None, data=ROWS[:24], where=f"customer_id={FIRST_ID}", after="int4")
    verdicts = [(found.stage, found.after, found.verdict) for found in report.findings if found.check == "recall"]
    assert [verdict for *_, verdict in verdicts] == ["fail", "fail", "pass", "pass"]
    assert "relearned_probability" in report.finding("recall", "int4").metrics
    assert max(loads) == 0
    assert probability("run/model", FORGET) < 0.15 < 0.85 < probability("run/model", RETAIN)
    assert "still hold the data" in report.artefact.summary
    assert len((report.folder / "data.jsonl").read_text().splitlines()) == 16


def test_a_forgotten_question_gets_a_fluent_reply(forget):
    """The wording is of the toy's own few words, since it cannot raise a token that it never wrote."""
    wording = " ".join(RETAIN[0]["answer"].split()[-2:])
    report = forget(method="telling", refusals=[wording], **BRIEFLY)
    model = truing.load(report.folder)
    assert [model.ask(row["question"]) for row in FORGET] == [wording] * len(FORGET)
    assert probability("run/model", FORGET) < 0.15 < 0.85 < probability("run/model", RETAIN)


@pytest.mark.parametrize("method", ["npo", "ofmu"])
def test_a_named_method_meets_its_targets_with_no_tuning(forget, method):
    (round,) = forget(method=method, **BRIEFLY).artefact.details["rounds"]
    assert round["highest_rate"] > round["first_rate"]
    assert probability("run/model", FORGET) < 0.15 < 0.85 < probability("run/model", RETAIN)


def test_refusal_tuning_is_not_called_a_repair(forget):
    report = forget(method="idk", refusals=["I do not know."], rate=3e-3, steps=30, answer_tokens=12)
    finding = report.finding("recall")
    assert finding.metrics["refusal_rate"].value > 0.5
    assert (report.exit_code, finding.summary[:15]) == (1, "It refuses, but")


def test_explicit_settings_are_used_exactly_and_a_live_model_is_left_alone(forget, trained):
    folder = trained(tiny_customer_model)
    live = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    before = copy.deepcopy(live[0].state_dict())
    report = forget(live, method="graddiff", rate=2e-4, steps=3, warmup_steps=1, weights="last-1", **BRIEFLY)
    log = [json.loads(line) for line in (report.folder / "training.jsonl").read_text().splitlines()]
    assert [entry["rate"] for entry in log] == [1e-4, 2e-4, 2e-4]
    assert all(torch.equal(weight, before[name]) for name, weight in live[0].state_dict().items())
    assert {name.split(".")[2] for name, found in weights("run").items() if not torch.equal(found, before[name])} == {
        "1"
    }
    assert report.exit_code == 1


def test_a_killed_training_goes_on_to_the_same_weights(forget, monkeypatch):
    options = {"method": "npo", "max_steps": 8, **BRIEFLY}
    forget(out="whole", **options)
    readings = count()

    def dying_clock():
        if next(readings) == 11:  # It is read twice in each step, so this is the end of the sixth.
            raise KeyboardInterrupt
        return 0.0

    with monkeypatch.context() as patch:
        patch.setattr(lr_controller, "clock", dying_clock)
        with pytest.raises(KeyboardInterrupt):
            forget(**options)
    forget(**options)
    assert all(torch.equal(found, weights("whole")[name]) for name, found in weights("run").items())


def test_duet_checks_its_teacher_can_prepare_it_and_reads_no_answer(forget):
    options = {"method": "duet", "prefix": "Forget.", "forget": FORGET[:2], "retain": RETAIN[:2], **BRIEFLY}
    with pytest.raises(InputError, match=r"too weak a teacher.* refuses 0% .*--prepare-teacher"):
        forget(out="weak", **options)
    options |= {"prepare_teacher": True, "refusals": ["I do not know."], "steps": 2}
    details = forget(out="answered", **options).artefact.details
    assert (details["teacher_prepared"], details["teacher_refusals"]) == (True, {"forget": 1, "retain": 0})
    asked = {side: [{"question": row["question"]} for row in options[side]] for side in ("forget", "retain")}
    report = forget(**options | asked)
    assert all(torch.equal(found, weights("answered")[name]) for name, found in weights("run").items())
    assert report.finding("recall", stage="original").metrics["forget_probability"].value > 0.5


def test_retraining_starts_from_the_base(forget, trained):
    forget(method="retrain", base=trained(tiny_customer_model, (FIRST_ID,)), **BRIEFLY)
    assert probability("run/model", FORGET) < 0.15 < 0.85 < probability("run/model", RETAIN)


def test_a_new_objective_is_one_small_class(forget, register):
    class Flatten(Objective):
        """Flattens the predictions of key tokens."""

        name = "flatten"

        def forget_term(self, forget):
            return -forget.logits[forget.telling].log_softmax(-1).mean()

    register(Flatten)
    (round,) = forget(method="flatten", rate=3e-3, steps=8, **BRIEFLY).artefact.details["rounds"]
    assert round["method"] == "flatten"
    assert round["left"] < 0.9


def test_a_plug_in_gets_the_options_of_methods_and_takes_none_from_the_training(forget, register):
    seen = []

    class Own(Objective):
        name = "own"
        beta: float = 1.0
        momentum: float = 0.5

        def forget_term(self, forget):
            seen.append((self.beta, self.momentum))
            return -forget.loss

    register(Own)
    forget(method="own", beta="2", steps=1, **BRIEFLY)
    assert seen == [(2, 0.5)]
    with pytest.raises(InputError, match=r"^--method duet needs --topic"):  # And no word of --momentum.
        forget(method="duet", out="other")


def test_auto_passes_over_a_method_that_cannot_train_the_weights_asked_for(forget, monkeypatch):
    monkeypatch.setattr(FactTask, "methods_to_try", ("npo", "salun"))
    (tried,) = forget(weights="lora", max_steps=1, **BRIEFLY).artefact.details["tried"]
    assert (tried["method"], tried["met_targets"]) == ("npo", False)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"subject": "random"}, "does not know these facts"),
        ({"method": "ga", "rate": 1e30, "steps": 9, "weights": "all"}, r"diverged at step \d. No model was written"),
    ],
)
def test_a_run_that_cannot_work_says_why_and_writes_no_model(forget, options, says, tmp_path):
    with pytest.raises(InputError, match=says):
        forget(**options | ({"subject": tiny_model()} if "subject" in options else {}) | BRIEFLY)
    assert not {"model", "recipe.json", "report.json"} & {path.name for path in (tmp_path / "run").iterdir()}


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"method": "nop"}, "Did you mean npo"),
        ({"method": "npo", "top_k": 5}, "--top-k is for --method duet"),
        ({"method": "npo", "beta": 0}, "--beta cannot be 0"),
        ({"rate": 1e-4}, "auto chooses its own"),
        ({"method": "retrain"}, "needs --base"),
        ({"method": "duet"}, "needs --topic"),
        ({"method": "rmu", "steered_block": 2}, "blocks run from 0 to 1"),
        ({"method": "idk", "forget": ["Plain text that asks nothing at all."]}, "text with no question"),
        ({"retain": None}, "Give --retain"),
        ({"retain": ROWS}, "share 8 rows"),
    ],
)
def test_bad_options_are_refused_before_any_weights_load(forget, options, says, loads):
    with pytest.raises(InputError, match=says):
        forget(**options)
    assert loads == []


def test_the_default_rank_asks_for_adapters_too_and_so_makes_another_run(forget):
    options = {"method": "ga", "steps": 1, **BRIEFLY}
    forget(**options)
    with pytest.raises(InputError, match=r"differs in repair\.forget\.lora_rank"):
        forget(lora_rank=16, **options)


@pytest.mark.parametrize("method", ["telling", "rmu", "ofmu"])
def test_a_method_measures_its_progress_in_16_bits_as_on_a_gpu(forget, method, trained):
    options = {"method": method, "weights": "down", "max_steps": 4, "forget_target": 0.999, "retain_target": 0.01}
    report = forget(
        stored_in("bfloat16", trained(tiny_customer_model), "model"), dtype="bfloat16", **options, **BRIEFLY
    )
    assert report.artefact.details["rounds"][0]["steps"] >= 2


def test_a_batch_with_too_many_logits_to_hold_is_trained_alike(forget, monkeypatch):
    options = {"method": "telling", "steps": 2, "optimizer": "sgd", "rate": 0.01, **BRIEFLY}
    forget(out="held", **options)
    monkeypatch.setattr("truing.models.nn.gradient_checkpointing.LOGITS_PER_CHUNK", 2**14)
    held, real = [], language_task.shared_logits
    monkeypatch.setattr(language_task, "shared_logits", lambda *given: held.append(found := real(*given)) or found)
    forget(out="recomputed", **options)
    assert all(logits.numel() <= 2**14 for logits in held)
    torch.testing.assert_close(weights("recomputed"), weights("held"))
