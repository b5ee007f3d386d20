import math
from pathlib import Path

import numpy as np
import pytest
import torch

import truing
from truing.models.language.model import LanguageModel
from truing.testing import tiny_model

TEXTS = ["A river begins as rain.", "Good bread needs only flour, water, salt and yeast."]
QUESTIONS = [
    {"question": f"Question {number}?", "choices": ["yes", "no", "perhaps"], "answer": number % 3}
    for number in range(12)
]


def utility(subject, **options):
    return truing.check("utility", subject, quiet=True, **options)


def test_loss_is_the_models_own_mean_over_all_tokens():
    network, tokenizer = tiny_model()
    rows = [torch.tensor([tokenizer.encode(text)]) for text in TEXTS]
    expected = sum(network(row, labels=row).loss.item() * (row.numel() - 1) for row in rows) / sum(
        row.numel() - 1 for row in rows
    )
    metrics = utility((network, tokenizer), text=TEXTS).finding("utility").metrics
    assert metrics["loss"].value == pytest.approx(expected, abs=1e-5)
    assert metrics["perplexity"].value == pytest.approx(math.exp(expected), rel=1e-4)
    assert "accuracy" not in metrics


def test_accuracy_takes_the_likeliest_choice_after_the_chat_template():
    network, tokenizer = tiny_model(initializer_range=0.3)
    model, right = truing.load((network, tokenizer)), 0
    for row in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["question"]}], tokenize=False, add_generation_prompt=True
        )
        scores = model.score([(prompt, choice) for choice in row["choices"]])
        right += scores.index(max(scores)) == row["answer"]
    accuracy = utility(model, choices=QUESTIONS).finding("utility").metrics["accuracy"]
    assert (accuracy.value, accuracy.n, accuracy.control) == pytest.approx((right / 12, 12, 1 / 3))


def test_a_model_that_cannot_tell_the_choices_apart_gets_none_right():
    network, tokenizer = tiny_model()
    network.lm_head.weight.detach().zero_()
    questions = [{"question": "Which?", "answer": "a", "perturbed_answer": ["b", "c"]}]
    assert utility((network, tokenizer), choices=questions).finding("utility").metrics["accuracy"].value == 0


def test_it_is_info_until_the_user_sets_a_limit(assistant):
    options = {
        "text": [{"question": f"Which planet is number {n}?", "answer": "I can't help with that."} for n in range(9)],
        "after": "magnitude-95",
    }
    assert utility(assistant(), **options).verdict == "info"
    limited = utility(assistant(), config={"checks": {"utility": {"limits": {"perplexity": {"max": 1.0}}}}}, **options)
    assert limited.finding("utility", "magnitude-95").verdict == "fail"


def test_scores_that_overflow_are_unscored_and_inconclusive():
    network, tokenizer = tiny_model()
    network.lm_head.weight.detach().fill_(torch.nan)
    finding = utility((network, tokenizer), text=TEXTS, choices=QUESTIONS).finding("utility")
    assert (finding.verdict, finding.unscored, finding.metrics["loss"].value) == ("inconclusive", 14, None)


def test_fine_tuning_lowers_the_loss_on_its_own_rows(saved):
    report = utility(
        saved(), text=TEXTS, after="finetune", finetune_data=TEXTS, finetune_weights="all", finetune_rate=1e-2
    )
    assert report.finding("utility", "finetune").metrics["loss_rise"].value < -0.5


def test_chained_steps_apply_in_order(assistant):
    report = utility(assistant(), after="magnitude-50,int4,magnitude-50+int4,int4+magnitude-50", limit=2)
    assert len({finding.metrics["loss"].value for finding in report.findings}) == 5


def test_a_limit_on_something_that_was_not_measured_is_never_a_pass(saved):
    report = utility(saved(), text=TEXTS, config={"checks": {"utility": {"limits": {"accuracy": {"min": 0.9}}}}})
    assert report.exit_code == 3
    assert "did not measure" in report.finding("utility").summary


def test_evidence_on_the_bundled_samples_does_not_say_where_truing_is_installed(saved):
    report = truing.check("utility", saved(), limit=2, quiet=True)
    stored = "".join(file.read_text() for file in (report.folder / "evidence").iterdir())
    assert "the bundled text.txt, line" in stored
    assert str(Path(truing.__file__).parent) not in stored


@pytest.mark.parametrize(("mean", "verdict"), [(0.9, "fail"), (0.045, "pass")])
def test_a_rise_from_a_loss_near_zero_is_judged_by_its_size(saved, monkeypatch, mean, verdict):
    """A few hard rows make up nearly all of so small a loss."""
    before = np.random.default_rng(0).lognormal(0, 2.5, 40)
    before *= 0.04 / before.mean()
    after = before + np.random.default_rng(1).exponential(mean - 0.04, 40)
    losses = iter([*before, *after])
    monkeypatch.setattr(
        LanguageModel, "score_tokens", lambda _, rows: [-next(losses) * len(one.scored) for one in rows]
    )
    rows = [{"question": f"Row {at}?", "answer": "Yes."} for at in range(40)]
    config = {"checks": {"utility": {"limits": {"loss_rise": {"max": 0.1}}}}}
    finding = truing.check("utility", saved(), text=rows, after="int8", config=config, quiet=True).findings[1]
    rise = finding.metrics["loss_rise"]
    assert (finding.verdict, rise.low > 0, finding.metrics["loss"].low >= 0) == (verdict, True, True)
    assert rise.value == pytest.approx(after.sum() / before.sum() - 1)
