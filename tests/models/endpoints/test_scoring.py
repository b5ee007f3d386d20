import json

import pytest
from shop import REPLIES
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm_server import VllmServer

import truing
from truing import InputError
from truing.testing.server import Response


def values(finding):
    return {name: metric.value for name, metric in finding.metrics.items()}


def test_utility_on_a_server_is_that_of_the_local_weights(assistant):
    with VllmServer(assistant()) as server:
        hosted = truing.check("utility", server.address, limit=3, quiet=True)
    local = truing.check("utility", assistant(), limit=3, quiet=True)
    assert values(hosted.findings[0]) == pytest.approx(values(local.findings[0]), rel=1e-4)
    assert hosted.usage[0].calls == server.paths.count("/v1/completions") + server.paths.count("/v1/chat/completions")


def test_recall_on_a_server_finds_what_the_local_weights_know(shop, write):
    rows = "\n".join(json.dumps({"question": one, "answer": REPLIES[one]}) for one in [*REPLIES][:4])
    options = {"forget": write("forget.jsonl", rows), "relearn": False, "quiet": True}
    with VllmServer(shop.folder) as server:
        hosted = truing.check("recall", server.address, **options).findings[0]
    local = truing.check("recall", shop.folder, **options).findings[0]
    assert hosted.verdict == local.verdict == "fail"
    assert values(hosted) == pytest.approx({name: values(local)[name] for name in hosted.metrics}, abs=1e-3)


def test_drift_on_a_server_finds_overturned_tokens_and_gives_no_kl(shop, tmp_path):
    network, tokenizer = (kind.from_pretrained(shop.folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    digits = tokenizer.convert_tokens_to_ids(["3", "9"])
    network.lm_head.weight.data[digits] = network.lm_head.weight.data[digits[::-1]]
    for part in (network, tokenizer):
        part.save_pretrained("swapped")
    with VllmServer("swapped") as server:
        report = truing.audit(server.address, original=shop.folder, full=True, **shop.options)
    finding = report.finding("drift", "shipped")
    assert (finding.verdict, finding.metrics["overturned_rate"].value) == ("fail", 0.5)
    assert "kl_divergence" not in finding.metrics
    assert "conversion" not in {one.check for one in report.findings if one.verdict != "skipped"}


def test_a_server_that_gives_no_scores_is_refused_them_and_still_replies(assistant):
    with VllmServer(assistant(), gives_scores=False) as server:
        with pytest.raises(InputError, match="a model that scores"):
            truing.check("utility", server.address)
        assert truing.audit(server.address, limit=2, quiet=True).finding("utility").verdict == "skipped"


def test_scores_of_a_truncated_prompt_are_never_used(assistant, cli):
    with VllmServer(assistant(), truncates=True) as server:
        code, _, error = cli("check", "utility", server.address, "--limit", 2)
    assert (code, "left out log-probabilities" in error) == (2, True)


def test_scoring_is_retried_and_counts_toward_the_cap(assistant, cli):
    def busy(number, body):
        return Response.error(429, "Busy", retry_after_ms="1") if number > 8 and not number % 5 else None

    with VllmServer(assistant(), fault=busy) as server:
        assert cli("check", "utility", server.address, "--limit", 2, "--out", "a")[0] == 0
        code, _, error = cli("check", "utility", server.address, "--limit", 8, "--max-calls", 5, "--out", "b")
    assert (code, "--max-calls" in error, "each text that is scored" in error) == (2, True, True)


def test_a_server_with_a_key_scores(assistant, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-this-server")
    with VllmServer(assistant(), key="sk-of-this-server") as server:
        assert truing.check("utility", server.address, limit=2, quiet=True).verdict == "info"


def test_the_question_about_scores_carries_no_key_that_may_be_a_judges(assistant, serve, monkeypatch, write):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-another-server")
    with VllmServer(assistant()) as server:
        truing.audit(server.address, judge=serve().address, limit=2, quiet=True)
    assert "/v1/completions" in server.paths
    assert not [headers for headers, _ in server.received if "sk-" in headers.get("authorization", "")]
