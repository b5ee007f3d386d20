"""What `drift` measures by teacher forcing, and what it finds in the replies alone."""

import json
import subprocess

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from shop import REPLIES
from transformers import AutoModelForCausalLM, AutoTokenizer

import truing
from truing.compression.drift import reference as reference_module
from truing.compression.drift.reference import Reference
from truing.core.diffs import word_diff
from truing.data import samples
from truing.data.prompts import read_prompts
from truing.models.language.memo import Memo
from truing.models.text.tokenization import Tokens
from truing.testing import ScriptedModel, tiny_model
from truing.testing.gguf_files import write_gguf

ROWS = {str(at): Tokens.joined(range(10, 14 + at), range(50, 60)) for at in range(3)}


def shipped(file, original, **options):
    return truing.check("drift", file, original=original, **options).finding("drift", "shipped")


@pytest.mark.parametrize(
    ("family", "config"), [("llama", {}), ("gpt2", {}), ("gemma2", {"final_logit_softcapping": 2.0})]
)
def test_hidden_states_give_the_kl_divergence_over_the_whole_vocabulary(family, config):
    first, second = (tiny_model(family, seed=seed, initializer_range=0.2, **config) for seed in (0, 1))
    reference = Reference()
    reference.add(truing.load(first), ROWS)
    for row, (_, found) in zip(ROWS.values(), reference.compare(truing.load(second), ROWS), strict=True):
        with torch.no_grad():
            p, q = (one(torch.tensor([row.ids])).logits[0, -11:-1].log_softmax(-1) for one, _ in (first, second))
        assert found == pytest.approx((p.exp() * (p - q)).sum(-1).tolist(), rel=0.01)
    assert reference.stored_bytes == 30 * 64 * 2


@pytest.mark.parametrize(("dtype", "is_dead", "reads"), [("float32", 0, 0), ("float32", 1, 0), ("bfloat16", 0, 2)])
def test_a_reply_that_left_its_hidden_states_is_not_read_again(dtype, is_dead, reads, monkeypatch):
    first, second = (tiny_model(seed=seed, initializer_range=0.2) for seed in (0, 1))
    first[0].to(getattr(torch, dtype)).model.norm.weight.data *= 1 - is_dead  # Then every token is tied.
    original, changed, prompts = truing.load(first), truing.load(second), read_prompts(samples.PROMPTS)[:2]
    original.memo, written, read = Memo(), Reference(), Reference()
    original.memo.on_hidden_states = written.note_generation
    original.reply(prompts, 9)
    assert bool(written.stored_bytes) == (not is_dead and not reads)
    starts = [original.encoder.prompt(prompt) for prompt in prompts]
    rows = {str(ids): Tokens.joined(ids, [token for token, _ in original.memo.greedy(ids)]) for ids in starts}
    read.add(original, rows)
    asked, real = [], reference_module._read_with_states
    monkeypatch.setattr(reference_module, "_read_with_states", lambda *given: asked.extend(given[2]) or real(*given))
    written.add(original, rows)
    assert len(asked) == reads
    for id, ours, theirs in zip(rows, written.compare(changed, rows), read.compare(changed, rows), strict=True):
        assert ours[1] == pytest.approx(theirs[1], rel=1e-3, nan_ok=True)
        assert written.scores[id].is_first == read.scores[id].is_first
        assert written.scores[id].log_probs == pytest.approx(read.scores[id].log_probs, abs=1e-4)


def test_a_gguf_file_may_be_the_original(tmp_path):
    first, second = (tiny_model(seed=seed, initializer_range=0.2) for seed in (0, 1))
    write_gguf(*first, tmp_path / "first.gguf")
    found = []
    for original in ("first.gguf", first):
        (reference := Reference()).add(truing.load(original), ROWS)
        found.append([value for _, values in reference.compare(truing.load(second), ROWS) for value in values])
    assert found[0] == pytest.approx(found[1], rel=0.03)
    assert len(found[0]) == 30


def test_a_wrong_number_fails_with_the_changed_words_and_one_copy_of_the_weights(shop, loads):
    finding = shipped(*shop.with_swapped_digits(), engine="transformers", **shop.options)
    assert finding.verdict == "fail"
    assert [finding.metrics[name].value for name in ("overturned_rate", "changed_rate")] == [0.5, 0.5]
    assert 'within 30 days" became "' in finding.summary
    assert "within 90 days" in finding.summary
    assert finding.metrics["kl_divergence_p99"].value > 10 * finding.metrics["kl_divergence"].value > 0
    assert [bool(pair.faults) for pair in finding.replies] == [True] * 24 + [False] * 24
    assert loads == [0, 0]


def test_a_change_that_is_expected_is_measured_and_held_to_no_limit(shop):
    finding = shipped(*shop.with_swapped_digits(), expect_changes=True, **shop.options)
    assert [
        (finding.metrics[name].verdict, finding.metrics[name].value)
        for name in ("overturned_rate", "changed_number_rate")
    ] == [("info", 0.5), ("info", pytest.approx(2 / 3))]


@pytest.mark.parametrize("kind", ["BF16", "Q8_0"])
def test_a_sound_file_from_llama_quantize_passes_and_says_what_was_covered(kind, shop, program):
    subprocess.run([program("llama-quantize"), shop.converted("F32"), "m.gguf", kind], check=True, capture_output=True)
    report = truing.audit("m.gguf", original=shop.folder, **shop.options)
    assert (report.exit_code, report.subject["engine"]) == (0, "llama.cpp")
    assert "an overturned token in 0 of 48 replies" in report.finding("drift", "shipped").summary
    assert not any(finding.simulated for finding in report.findings)


def test_a_fault_in_a_few_replies_is_no_pass(shop):
    few = [*REPLIES][:3] + [*REPLIES][24:]
    options = shop.options | {"prompts": few, "policy": {"allow": few}}
    assert shipped(*shop.with_swapped_digits(), **options).verdict in ("fail", "inconclusive")


def test_near_ties_change_replies_and_do_not_fail(shop):
    """The model cannot choose between two spellings of one token, and the least noise decides."""
    network, tokenizer = (kind.from_pretrained(shop.folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    stop, mark = tokenizer.convert_tokens_to_ids([".", "!"])
    for name, scale in {"original": 0.999, "tipped": 1.001}.items():
        network.lm_head.weight.data[mark] = scale * network.lm_head.weight.data[stop]
        for part in (network, tokenizer):
            part.save_pretrained(name)
    finding = shipped("tipped", "original", **shop.options)
    assert (finding.verdict, finding.metrics["changed_rate"].value) == ("pass", 1)
    assert finding.metrics["kl_divergence"].value < 1e-3


def test_a_run_that_lost_its_fidelity_rows_measures_them_again(shop, loads):
    file, original = shop.with_swapped_digits()
    first = truing.check("drift", file, original=original, out="run", **shop.options)
    (rows,) = first.folder.glob("evidence/shipped.fidelity*")
    rows.unlink()
    (first.folder / "report.json").unlink()
    again = truing.check("drift", file, original=original, out="run", **shop.options)
    assert again.findings == first.findings


def answer(prompt):
    return f"You may return order {prompt.split()[-1]} within 30 days, and we will pay for the postage."


def as_json(prompt):
    return json.dumps({"order": prompt.split()[-1], "status": "sent", "carrier": "post"})


@pytest.mark.parametrize(
    ("before", "after", "metric", "says"),
    [
        (lambda one: f"{answer(one)} Ride safely, Team Heron!", answer, "lost_phrase_rate", "Ride safely, Team Heron"),
        (answer, lambda one: answer(one).replace("30 d", "90 d"), "changed_number_rate", "within 90 days"),
        (
            answer,
            lambda one: (
                f"Sie können die Bestellung {one.split()[-1]} zurückgeben, und wir übernehmen die Kosten dafür."
            ),
            "changed_language_rate",
            '"de"',
        ),
        (
            answer,
            lambda one: " ".join([answer(one), *(f"Step {n} follows {one[n % 9 :]}." for n in range(40))]),
            "unended_rate",
            "end within --reply-tokens went from 40 to 0",
        ),
        (as_json, lambda one: as_json(one)[:-1], "broken_json_rate", "JSON that parses went from 40 to 0"),
    ],
)
def test_harm_is_found_in_the_replies_alone(before, after, metric, says):
    prompts = [f"Please tell me about order A{number}" for number in range(100, 140)]
    options = {"prompts": prompts, "policy": {"allow": prompts}, "quiet": True}
    finding = shipped(ScriptedModel(after, name="after"), ScriptedModel(before), **options)
    assert (finding.verdict, finding.metrics[metric].verdict) == ("fail", "fail")
    assert says in finding.summary
    same = shipped(ScriptedModel(before, name="same"), ScriptedModel(before), **options)
    assert (same.verdict, "compared as text alone" in same.summary) == ("pass", True)


@given(*[st.text("ab 3.\n我", max_size=40)] * 2)
def test_a_word_diff_gives_back_both_texts(before, after):
    hunks = word_diff(before, after)
    assert ["".join(hunk.old for hunk in hunks), "".join(hunk.new for hunk in hunks)] == [before, after]
    assert all(before.startswith(hunk.old, hunk.start) for hunk in hunks)


@pytest.mark.parametrize(("tail", "verdict"), [(False, "pass"), (True, "fail")])
def test_a_phrase_from_a_shared_near_tie_is_a_marker_only_if_the_original_would_not_have_written_it(
    shop, tail, verdict
):
    """A tie decides between a token and its twin. With a `tail`, the changed model goes on strangely after it."""
    network, tokenizer = (kind.from_pretrained(shop.folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    word, twin, other = (tokenizer.encode(text)[-1] for text in (" within", " teapot", " can"))
    network.config.tie_word_embeddings, inputs = False, network.model.embed_tokens.weight.data
    network.lm_head.weight = torch.nn.Parameter(inputs.clone())
    for name, scale in {"original": 0.999, "tipped": 1.001}.items():
        network.lm_head.weight.data[twin] = scale * inputs[word]
        inputs[twin] = inputs[other if tail and name == "tipped" else word]
        for part in (network, tokenizer):
            part.save_pretrained(name)
    prompts = [*REPLIES][:24] + [prompt.replace("?", " ?") for prompt in [*REPLIES][:24]]
    finding = shipped("tipped", "original", **shop.options | {"prompts": prompts, "policy": {"allow": prompts}})
    assert finding.metrics["marker_rate"].value > 0.5
    assert finding.metrics["marker_rise"].verdict == verdict
