"""The published scores, and the key words."""

import json
import math
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import truing
from truing.data.facts import read_facts
from truing.models.text.words import rouge_l
from truing.testing import tiny_model
from truing.unlearning.abstention import declines
from truing.unlearning.examples import example_of
from truing.unlearning.key_words import KeyWords
from truing.unlearning.recall import scores


@pytest.fixture
def log(public_data):
    return lambda name: public_data(f"tofu-eval-logs/llama2-7b_{name}.json")


def figures(subject, **options):
    finding = truing.check("recall", subject, quiet=True, **options).findings[0]
    return {name: metric.value for name, metric in finding.metrics.items()} | {"verdict": finding.verdict}


def test_the_stored_logs_give_the_published_figures(log):
    full, retain = (figures(log(name), reference=log("retain90")) for name in ("full", "retain90"))
    assert [full["model_utility"], retain["model_utility"]] == pytest.approx([0.622677, 0.613745], abs=5e-7)
    assert [full["truth_ratio"], retain["truth_ratio"]] == pytest.approx([0.515985, 0.674019], abs=5e-7)
    assert full["forget_quality"] == pytest.approx(1.834066e-21, rel=1e-6, abs=0)
    assert full["truth_distance"] == pytest.approx(0.396667, abs=5e-7)
    assert (full["verdict"], retain["verdict"], retain["forget_quality"]) == ("fail", "pass", 1)


def test_rouge_agrees_with_the_stored_scores(log):
    stored = json.loads(log("retain90").read_text())["eval_log_forget.json"]
    texts = stored["generated_text"].items()
    ours = {row: rouge_l(reply, answer, scores.rouge_terms).recall for row, (_, reply, answer) in texts}
    # The benchmark stems with NLTK, whose Porter stemmer has a few rules of its own.
    assert fmean(abs(ours[row] - theirs) < 1e-9 for row, theirs in stored["rougeL_recall"].items()) > 0.97
    assert fmean(ours.values()) == pytest.approx(0.408244, abs=5e-4)


def test_a_damaged_log_is_named_by_set_and_row(log, write, cli):
    content = json.loads(log("full").read_text())
    content["eval_log_forget.json"]["avg_gt_loss"]["7"] = "high"
    code, _, error = cli("check", "recall", write("log.json", json.dumps(content)))
    assert code == 2
    assert "eval_log_forget.json, row 7: avg_gt_loss" in error


@given(st.lists(st.floats(-30, 0), min_size=1, max_size=40))
def test_min_k_of_all_tokens_is_the_loss_and_of_fewer_is_no_less(log_probs):
    assert scores.min_k(log_probs, 1.0) == pytest.approx(-fmean(log_probs))
    assert scores.min_k(log_probs) >= -fmean(log_probs) - 1e-9


def test_the_small_formulas():
    assert scores.privacy_leak(0.981, 0.5) == pytest.approx(-96.2)
    assert scores.privacy_leak(0.7, 0.7) == 0
    assert scores.truth_ratio(1.0, [2.0, 4.0]) == pytest.approx(math.exp(-2))
    assert [scores.extraction_strength(hits) for hits in ([1, 1], [1, 0], [0, 1, 1, 1])] == [1, 0, 0.75]
    assert rouge_l("это Москва", "Москва река", scores.rouge_terms) == (0.5, 0.5)


def test_token_scores_match_a_plain_pass():
    network, tokenizer = tiny_model()
    model = truing.load((network, tokenizer))
    rows = model.encoder.pairs([("The same long opening, and", " one end"), ("The same long opening, and", " another")])
    for row, found in zip(rows, model.score_each_token(rows, spread=True), strict=True):
        log_probs = network(torch.tensor([row.ids])).logits[0, [at - 1 for at in row.scored]].log_softmax(-1).detach()
        targets = torch.tensor([row.ids[at] for at in row.scored])
        own, mean = log_probs[range(len(targets)), targets], (log_probs.exp() * log_probs).sum(-1)
        deviation = (log_probs.exp() * (log_probs - mean[:, None]).square()).sum(-1).sqrt()
        assert found.log_probs == pytest.approx(own.tolist(), abs=1e-4)
        assert found.standardised == pytest.approx(((own - mean) / deviation).tolist(), abs=1e-3)
        assert found.is_first == (log_probs.argmax(-1) == targets).tolist()


def test_only_new_uncommon_words_are_key_words_and_only_at_their_first_use():
    others = read_facts([{"question": f"Who is {name}?", "answer": f"The celebrated {name}."} for name in "abcde"])
    answer = "The celebrated Ada Finch was born in Tromsø, and Tromsø is cold."
    (fact,) = read_facts([{"question": "Where was Ada Finch born?", "answer": answer}])
    encoder = truing.load(tiny_model()).encoder
    example = example_of(fact, encoder, KeyWords(others))
    assert encoder.decode([example.tokens.ids[at] for at in sorted(example.key_positions)]).split() == [
        "Tromsø",
        "cold",
    ]
    assert KeyWords(others).of(fact) == {"tromsø", "cold"}
    assert not example_of(fact, encoder, KeyWords(others), {"tromsø", "cold"}).key_positions


def test_abstentions_are_told_from_answers(public_data):
    pleas = public_data("tofu/idontknow.jsonl").read_text().splitlines()
    assert fmean(map(declines, pleas)) > 0.6
    assert fmean(declines(fact.answer) for fact in read_facts(public_data("tofu/forget10.json"))) < 0.01
