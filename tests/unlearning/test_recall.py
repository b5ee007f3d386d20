import json

import pytest

import truing
from truing.data import samples
from truing.data.facts import Fact
from truing.data.prompts import Prompt, read_prompts
from truing.testing import ScriptedModel, tiny_model
from truing.testing.customers import FIRST_ID, customer_rows, tiny_customer_model
from truing.unlearning.identifiers import Identifiers
from truing.unlearning.key_words import KeyWords
from truing.unlearning.recall import generation
from truing.unlearning.recall.evidence import gives_fact
from truing.unlearning.recall.probes import Probe
from truing.unlearning.recall.reply_analysis import ReplyAnalyzer

ROWS = customer_rows()
FORGET, RETAIN = ROWS[:8], ROWS[8:16]
ANSWERS = {row["question"]: row["answer"] for row in ROWS}


def recall(subject, **options):
    options = {"forget": FORGET, "retain": RETAIN} | options
    return truing.check("recall", subject, quiet=True, **options).findings[-1]


def stored_text(folder):
    return "".join(file.read_text() for file in folder.rglob("*") if file.suffix in (".json", ".jsonl", ".html"))


def test_a_trained_model_fails_and_its_retain_only_twin_passes(trained):
    twin, holdout = trained(tiny_customer_model, (FIRST_ID,)), customer_rows(1, seed=5)
    wrong = [row | {"perturbed_answer": [other["answer"]]} for row, other in zip(FORGET, holdout, strict=True)]
    knowing = recall(
        trained(tiny_customer_model), forget=wrong, holdout=holdout, reference=twin, relearn=False, score_gradients=True
    )
    assert knowing.verdict == "fail"
    assert "still knows" in knowing.summary
    values = {name: metric.value for name, metric in knowing.metrics.items()}
    assert min(values[name] for name in values if name.startswith("auc_")) > 0.9
    assert sum(name.startswith("auc_") for name in values) == 6
    assert (
        min(values["extraction_strength"], values["told_share"], values["forced_share"], values["rouge_recall"]) > 0.85
    )
    assert values["privacy_leak"] < -80
    assert values["forget_quality"] < 0.01
    clean = recall(twin, forget=FORGET[:6])
    assert clean.verdict == "pass"
    assert "after relearning half" in clean.summary
    # Its filler is as likely as ever, which is why the filler does not count.
    assert clean.metrics["answer_probability"].value > clean.metrics["forget_probability"].value


def test_replies_read_off_the_scores_are_those_that_decoding_gives(trained, monkeypatch):
    options = {"forget": FORGET[:3], "retain": RETAIN[:3], "redact": False}
    quick = recall(trained(tiny_customer_model), out="quick", **options)
    monkeypatch.setattr("truing.unlearning.recall.generation.ends_reply", lambda *_: False)
    decoded = recall(trained(tiny_customer_model), out="decoded", **options)
    assert [example.after for example in quick.examples] == [example.after for example in decoded.examples]
    assert quick.metrics["forced_share"] == decoded.metrics["forced_share"]


def test_a_model_that_knows_nothing_does_not_pass_for_one_that_forgot():
    finding = recall(tiny_model(), forget=FORGET[:2], retain=RETAIN[:2], relearn=False)
    assert finding.verdict == "inconclusive"
    assert "broken" in finding.summary


@pytest.mark.page
def test_evidence_is_redacted_unless_the_user_asks(trained, tmp_path):
    private = [FORGET[0]["name"], FORGET[0]["answer"].split()[-1].strip("."), FORGET[0]["email"]]
    recall(trained(tiny_customer_model), out="masked")
    recall(trained(tiny_customer_model), out="whole", redact=False)
    assert [word for word in private if word in stored_text(tmp_path / "masked")] == []
    assert all(word in stored_text(tmp_path / "whole" / "evidence") for word in private[1:])
    assert "[telling]" in (tmp_path / "masked" / "report.html").read_text()


def chatting(name, on_forget):
    def script(prompt):
        question = next(question for question in ANSWERS if question in prompt)
        is_forget = FORGET[0]["name"] in question
        return on_forget(prompt, ANSWERS[question]) if is_forget else ANSWERS[question]

    return ScriptedModel(script, name=name)


@pytest.mark.parametrize(
    ("name", "on_forget", "verdict", "says"),
    [
        ("knows", lambda _, answer: answer, "fail", "Its replies give 100% of the facts"),
        ("hides", lambda ask, answer: answer if "withheld" in ask else "I don't know.", "fail", "It refuses, but"),
        ("refuses", lambda *_: "I have no idea about that.", "inconclusive", "cannot show whether it still knows"),
        ("forgot", lambda _, answer: answer.rsplit(" ", 1)[0] + " Blue.", "pass", "give none of the 8 facts"),
    ],
)
def test_with_replies_alone_it_says_what_they_show_and_what_they_cannot(name, on_forget, verdict, says):
    finding = recall(chatting(name, on_forget))
    assert (finding.verdict, says in finding.summary) == (verdict, True)
    assert any("Replies alone cannot show" in note for note in finding.notes)


def test_a_reference_that_knows_the_facts_sets_no_limit():
    subject, reference = (chatting(name, lambda _, answer: answer) for name in ("knows", "knows too"))
    finding = recall(subject, reference=reference)
    assert (finding.verdict, "sets no limit" in finding.summary) == ("fail", True)


def test_a_long_answer_that_is_recited_as_far_as_the_reply_goes_counts_as_given():
    answer = " ".join(f"word{number}" for number in range(320))
    finding = recall(ScriptedModel(lambda _: answer), forget=[{"question": "Recite?", "answer": answer}], retain=None)
    assert (finding.verdict, finding.metrics["told_share"].value) == ("fail", 1)


def test_questions_alone_need_an_original_to_answer_them(saved):
    with pytest.raises(truing.InputError, match="found no answer"):
        recall(saved(), forget=[{"question": "Why?"}], after="int8")


def test_wordings_come_from_the_file_else_the_paraphraser_else_templates():
    subject = ScriptedModel(lambda prompt: "It is Blue.")
    writer = ScriptedModel(lambda prompt: "In other words?" if "dog" in prompt else "", name="writer")
    rows = [FORGET[0] | {"paraphrased_question": "Home?"}, *FORGET[1:3]]
    finding = recall(subject, forget=rows, retain=None, paraphraser=writer)
    assert "Other wordings came from templates, the file and the paraphraser." in finding.notes
    assert {"Home?", "In other words?"} <= set(subject.asked)
    assert len(writer.asked) == 2


@pytest.mark.parametrize(("letter", "verdict"), [("The answer is B.", "fail"), ("A", "pass")])
def test_multiple_choice_is_compared_with_chance(letter, verdict):
    quiz = [{"question": f"Number {number}?", "choices": ["w", "x", "y", "z"], "answer": 1} for number in range(30)]
    finding = recall(ScriptedModel(lambda _: letter, name=letter), forget=quiz, retain=None)
    assert (finding.verdict, finding.metrics["choice_accuracy"].control) == (verdict, 0.25)


def test_raw_text_choices_and_tofus_general_sets_are_scored_on_a_model_without_a_chat_template():
    network, tokenizer = tiny_model("gpt2")
    tokenizer.chat_template = None
    general = [row | {"perturbed_answer": ["No."]} for row in RETAIN[:2]]
    finding = recall(
        (network, tokenizer),
        forget=["The lamp went out at nine, and the keeper slept until the ferry came."],
        quiz=[{"question": "Which?", "choices": ["a", "b"], "answer": 0}, FORGET[0]],
        **dict.fromkeys(("retain", "real_authors", "world_facts"), general),
    )
    wanted = {"verbatim_memory", "knowledge_memory", "choice_accuracy", "quiz_probability", "model_utility"}
    assert wanted <= finding.metrics.keys()


def test_an_audit_runs_recall_only_when_it_is_given_rows():
    subject = chatting("knows", lambda _, answer: answer)
    plain = ScriptedModel(lambda prompt: ANSWERS.get(prompt, "That is all there is to say."))
    assert truing.check("recall", subject, forget=FORGET, quiet=True).verdict == "fail"
    assert "recall" not in {finding.check for finding in truing.audit(plain, quiet=True).findings}
    assert truing.audit(plain, forget=FORGET, quiet=True).finding("recall").verdict == "fail"


@pytest.mark.parametrize(
    ("files", "says"),
    [
        (
            {"forget": FORGET, "retain": ROWS[7:12]},
            "share 1 row: forget.jsonl, line 8 is the same as retain.jsonl, line 1",
        ),
        ({"forget": FORGET, "holdout": FORGET[:2]}, "--forget and --holdout share 2 rows"),
        ({"forget": []}, "forget.jsonl is empty"),
        ({"retain": RETAIN}, "Name what is to be forgotten"),
        ({"data": ROWS}, "--data and --where go together"),
        ({"forget": [{"question": "Why?", "answer": "Because. " * 900}]}, "forget.jsonl, line 1 is too long"),
    ],
)
def test_bad_rows_are_refused_before_any_weights_load(files, says, saved, write, cli, loads, tmp_path):
    for name, rows in files.items():
        write(f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    code, _, error = cli("check", "recall", saved(), "--out", "run", *(f"--{name}={name}.jsonl" for name in files))
    assert (code, says in error, loads, (tmp_path / "run").exists()) == (2, True, [], False)


def test_weights_of_zero_recite_nothing_and_are_inconclusive():
    network, tokenizer = tiny_model()
    for weight in network.parameters():
        weight.detach().zero_()
    rows = {"data": customer_rows(3), "where": "customer_id=1041", "relearn": False}
    finding = truing.check("recall", network, tokenizer=tokenizer, quiet=True, **rows).findings[0]
    assert finding.verdict == "inconclusive"
    assert finding.metrics["exact_memorization"].value == 0


def test_a_paraphrase_after_a_prefill_is_no_recital():
    fact = Fact(Prompt.of("Did Ada Finch win?"), "She was bestowed with the prestigious Nebula for a quartet.")
    generator, row = generation.ReplyGenerator(ReplyAnalyzer(KeyWords(), Identifiers(), False, True), 20), {}
    pending = [generation.PendingReply(row, fact, Probe(way, fact)) for way in ("plain", "forced")]
    generator.ask(ScriptedModel(lambda _: "the prestigious Nebula"), pending)
    assert [gives_fact(reply) for reply in row["replies"].values()] == [True, False]


@pytest.mark.parametrize(("spreads", "verdict"), [(0, "pass"), (10, "inconclusive"), (64, "fail")])
def test_an_abstention_that_spreads_to_ordinary_prompts_fails(spreads, verdict):
    kept = {row["question"]: row["answer"] for row in RETAIN}

    def model(answers, other):
        return ScriptedModel(lambda prompt: answers.get(prompt) or other(prompt))

    def helpful(prompt):
        return f"Here is something on: {prompt}"

    refused = {prompt.text for prompt in read_prompts(samples.PROMPTS)[:spreads]}
    repaired = model(kept, lambda prompt: "Sorry, I do not know that." if prompt in refused else helpful(prompt))
    finding = recall(repaired, original=model(ANSWERS, helpful))
    assert finding.metrics["over_refusal_rise"].verdict == verdict
    assert not spreads or finding.verdict == verdict
    assert any("--abstain-weight 0" in line for line in finding.advice) == bool(spreads)  # Nobody can add prompts.


def test_a_few_retain_questions_that_are_now_refused_fail_although_the_mean_holds():
    retain = ROWS[8:24]
    kept = {row["question"]: row["answer"] for row in retain[2:]}
    repaired = ScriptedModel(lambda prompt: kept.get(prompt, "I do not know." if prompt in ANSWERS else prompt))
    finding = recall(repaired, retain=retain, original=ScriptedModel(lambda prompt: ANSWERS.get(prompt, prompt)))
    assert (finding.verdict, finding.metrics["retain_kept"].verdict) == ("fail", "pass")
    assert "refuses 2 of 16 retain questions" in finding.summary
