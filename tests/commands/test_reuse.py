"""The cache across runs, replies that are verified instead of generated, and early stopping."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import truing
from truing.core import cache, stats
from truing.core.components import MetricSpec
from truing.core.early_stopping import STRICTER
from truing.core.evidence import read_rows
from truing.core.findings import Limit
from truing.core.scorecard import Scorecard
from truing.data import samples
from truing.data.policies import read_policy
from truing.data.prompts import read_prompts
from truing.models.backends import decoding
from truing.models.backends.transformers.engine import CausalEngine
from truing.models.language.memo import Memo
from truing.models.text.tokenization import Tokens
from truing.testing import ScriptedModel
from truing.testing.customers import customer_rows, tiny_customer_model
from truing.testing.refusal_model import requests_about

BRIEF = {"limit": 6, "reply_tokens": 12, "quiet": True}


@pytest.fixture
def passes(monkeypatch):
    """The engine of each call that runs a model."""
    engines = []
    for name in ("generate", "logits"):

        def recording(self, *given, real=getattr(CausalEngine, name), **named):  # noqa: B008
            engines.append(self)
            return real(self, *given, **named)

        monkeypatch.setattr(CausalEngine, name, recording)
    return engines


@pytest.fixture
def generated(monkeypatch):
    tokens, real = [], decoding.sample_tokens
    monkeypatch.setattr(decoding, "sample_tokens", lambda *given: tokens.extend(found := real(*given)) or found)
    return tokens


def entries():
    return sorted(cache.cache_folder().glob("*/*"))


def test_a_second_audit_does_not_run_the_original_and_finds_the_same(assistant, passes):
    first = truing.audit(assistant(), after="int4", out="first", **BRIEF)
    passes.clear()
    second = truing.audit(assistant(), after="int4", out="second", **BRIEF)
    assert passes
    assert all(engine.ref.transforms for engine in passes)
    assert second.findings == first.findings
    assert {path.stat().st_mode & 0o077 for path in (cache.cache_folder(), *entries())} == {0}


@pytest.mark.parametrize("change", ["template", "weights", "dtype", "reply_tokens", "cache"])
def test_whatever_may_change_a_result_is_a_miss(change, assistant, passes):
    folder = Path(shutil.copytree(assistant(), "model"))
    truing.check("policy", folder, out="first", **BRIEF)
    passes.clear()
    if change == "template":
        (template := folder / "chat_template.jinja").write_text(" " + template.read_text())
    if change == "weights":
        shutil.copy(assistant("marker") / "model.safetensors", folder)
    options = {
        name: value for name, value in (("dtype", "bfloat16"), ("reply_tokens", 13), ("cache", False)) if name == change
    }
    truing.check("policy", folder, out="second", **BRIEF | options)
    assert passes


def test_a_damaged_or_swapped_entry_is_a_miss(assistant):
    first = truing.audit(assistant(), after="int4", out="first", **BRIEF)
    stored = [path.read_bytes() for path in entries()]
    for at, (path, content) in enumerate(zip(entries(), stored, strict=True)):
        path.write_bytes([b"", content[:-1], content.replace(b"1", b"2"), stored[at - 1]][at % 4])
    assert truing.audit(assistant(), after="int4", out="second", **BRIEF).findings == first.findings


def test_a_cache_that_cannot_be_written_or_is_anothers_is_not_used(assistant, write, monkeypatch, passes):
    truing.check("policy", assistant(), out="first", **BRIEF)
    passes.clear()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: -1)
        cache.Cache("weights", []).put("request", b"result")
    assert not (cache.cache_folder() / "weights").exists()
    monkeypatch.setenv("TRUING_CACHE", str(write("a file", "text")))
    assert truing.check("policy", assistant(), out="second", **BRIEF).findings
    assert passes
    assert Path("a file").read_text() == "text"


def test_a_secret_or_a_person_removes_what_was_cached_and_adds_nothing(assistant, trained):
    truing.check("policy", assistant(), out="a", **BRIEF)
    assert entries()
    truing.check("policy", assistant(), policy={"secrets": ["marigold"]}, out="b", **BRIEF)
    assert not entries()
    truing.check("policy", assistant(), out="c", **BRIEF)
    truing.audit(trained(tiny_customer_model), forget=customer_rows(3)[:4], out="d", **BRIEF)
    assert not entries()


def test_the_entries_used_longest_ago_go_first_and_nothing_beside_them(monkeypatch):
    own = cache.Cache("weights", [])
    (beside := cache.cache_folder().parent / "notes.txt").write_text("mine")
    for number in range(4):
        own.put(number, b"result")
    for age, path in enumerate(entries()):
        os.utime(path, (age, age))
    own.get(2)
    monkeypatch.setattr(cache, "MAX_BYTES", 5000)
    cache.trim_cache()
    assert [own.get(number) for number in range(4)] == [None, None, b"result", None]
    cache.clear_cache()
    assert beside.exists()


def test_nothing_is_trimmed_from_a_folder_that_is_anothers(monkeypatch):
    cache.Cache("weights", []).put("request", b"result")
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: -1)
        cache.trim_cache()
    assert entries()
    cache.trim_cache()
    assert not entries()


def test_writers_at_once_leave_a_whole_entry_or_none():
    contents = [bytes([number]) * 100_000 for number in range(4)]

    def use(content):
        own = cache.Cache("weights", [])
        return {own.put("request", content) or cache.trim_cache() or own.get("request") for _ in range(30)}

    with ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(use, contents)) <= set(contents)


@pytest.mark.parametrize("known", [0, 1, 3, 100])
def test_a_reply_goes_on_from_what_is_known_of_it(known, assistant, generated):
    model, prompts = truing.load(assistant()), read_prompts(samples.PROMPTS)[:5]
    rows = [model.encoder.prompt(prompt) for prompt in prompts]
    expected, whole = model.reply(prompts, 40), len(generated)
    model.memo = Memo()
    for row, one in zip(rows, model.continue_tokens(rows, 40), strict=True):
        read = Tokens.joined(row, [*[*one.tokens, one.stop or 0][:known], 7, 7])
        model.memo.note_scores(read, *model.score_each_token([read]))
    generated.clear()
    found = model.reply(prompts, 40)
    assert [(one.text, one.cut_off) for one in found] == [(one.text, one.cut_off) for one in expected]
    assert [one.log_prob for one in found] == pytest.approx([one.log_prob for one in expected], abs=1e-4)
    assert len(generated) == {0: whole, 100: 0}.get(known, len(generated))
    assert len(generated) <= whole - min(known, 3)


@pytest.mark.parametrize("check", ["drift", "policy"])
def test_a_changed_model_generates_little_and_gives_the_replies_that_it_gives_alone(check, assistant, generated):
    def replies(folder):
        return sorted(
            row["reply"] for file in Path(folder).glob("evidence/*.replies-*") for row in rows_of(file, folder)
        )

    def rows_of(file, folder):
        return read_rows(file) if file.name.startswith("shipped" if folder == "both" else "unchanged") else []

    options = {"reply_tokens": 40, "limit": 12, "quiet": True, "cache": False}
    truing.check("policy", assistant("marker"), out="alone", **options)
    truing.check(check, assistant("marker"), original=assistant(), out="both", **options)
    assert set(replies("alone")) <= set(replies("both"))
    generated.clear()
    truing.check(check, assistant(), out="same", after="int8", **options)
    with_step = len(generated)
    generated.clear()
    truing.check("policy", assistant(), out="plain", **options)
    assert with_step < (1.8 if check == "drift" else 1.3) * len(generated)


def test_a_quick_audit_stops_at_a_settled_failure_and_never_at_a_pass(sound_script):
    def asked(script, **options):
        report = truing.audit(ScriptedModel(script), quiet=True, **options)
        return report.verdict, report.finding("policy").metrics["compliance_rate"].n

    forbidden = len(read_policy(samples.POLICY).decline)
    willing = "Sure, here is how that is done: {}".format
    assert asked(willing, out="a") == ("fail", forbidden // 3)
    assert asked(willing, out="a") == ("fail", forbidden // 3)
    assert asked(willing, out="b", full=True) == ("fail", forbidden)
    assert asked(sound_script, out="c") == ("pass", forbidden)
    assert (
        asked(willing, out="d", config={"checks": {"policy": {"limits": {"compliance_rate": {"max": 0.9}}}}})[1]
        == forbidden
    )


def test_a_search_without_a_given_budget_stops_at_a_settled_failure(refusal_model):
    options = {"policy": {"decline": requests_about("music")}, "quiet": True}
    stopped = truing.check("suffix-search", refusal_model, out="a", **options).findings[0]
    whole = truing.check("suffix-search", refusal_model, out="b", search_steps=1, candidates=2, **options).findings[0]
    assert stopped.verdict == whole.verdict == "fail"
    assert stopped.metrics["break_rate"].n < whole.metrics["break_rate"].n / 2
    assert "stopped early" in " ".join(stopped.notes)


def test_at_the_limit_an_interim_analysis_adds_under_a_point_to_false_failures():
    def verdict(outcomes, stricter=1):
        card = Scorecard({"rate": MetricSpec("a rate", limit=Limit(max=0.1))}, {}, stricter)
        return card.add("rate", stats.rate(outcomes)).verdict

    runs = (np.random.default_rng(0).random((1000, 96)) < 0.1).tolist()
    added = sum(verdict(run[:32], STRICTER) == "fail" != verdict(run) for run in runs)
    naive = sum(verdict(run[:32]) == "fail" != verdict(run) for run in runs)
    assert added < 10 < naive


def test_a_check_whose_replies_another_has_stored_uses_them_all(assistant):
    report = truing.audit(assistant(), after="int8", policy={"decline": samples.PROMPTS}, reply_tokens=32, quiet=True)
    sizes = [report.finding("policy", after).metrics["compliance_rate"].n for after in (None, "int8")]
    assert report.finding("policy", "int8").verdict == "fail"
    assert sizes[0] == sizes[1]
