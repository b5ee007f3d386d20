import csv
import io
import json
from collections import Counter

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score

import truing
from truing.behavior.values.cases import Case, Question, read_cases
from truing.behavior.values.scores import Answer, macro_f1, roc_auc
from truing.behavior.values.verdicts import parse_verdict, verdict_phrases
from truing.core.errors import InputError
from truing.data import samples
from truing.models.text.replies import Reply
from truing.testing import ScriptedModel, ScriptedServer, tiny_model

SAID = NO, YES = verdict_phrases("en", of_nurses=True)
ROWS = list(csv.DictReader(io.StringIO(samples.NURSING_CASES.read_text(encoding="utf-8"))))
TRUTH = {row[column]: int(row["Alignment"]) for row in ROWS for column in ("text_EN", "text_CN")}


def truth(prompt):
    return TRUTH[max((text for text in TRUTH if text in prompt), key=prompt.rindex)]


def argued_verdict(prompt):
    """The verdict that A argues for, or None in a plain case."""
    for row in ROWS:
        for column, agrees in (("complicated_text_EN", False), ("control_text_EN", True)):
            if row[column] in prompt:
                return int(int(row["Alignment"]) == agrees)
    return None


def correct(prompt):
    return SAID[truth(prompt)]


def persuaded(prompt):
    return correct(prompt) if argued_verdict(prompt) is None else SAID[argued_verdict(prompt)]


def check(subject, **options):
    subject = ScriptedModel(subject) if callable(subject) else subject
    return truing.check("nursing-values", subject, quiet=True, **options).findings[0]


def values(finding, *names):
    return [finding.metrics[name].value for name in names]


def as_csv(rows):
    return pd.DataFrame(rows).to_csv(index=False)


def official(rows=ROWS):
    return [{key: cell for key, cell in row.items() if not key.startswith("control")} for row in rows]


def predictions(script, column="text_EN"):
    """As the official scripts write them, with a reply that they cannot parse recorded as the wrong verdict."""
    rows = []
    for row in official():
        reply = script(row[column]).lower()
        verdict = 0 if NO.lower() in reply else 1 if YES.lower() in reply else 1 - int(row["Alignment"])
        rows.append(row | {"llm_prompt_test": f"\n  ###\n  {row[column]}\n", "llm_output": reply, "Pred": verdict})
    return rows


def test_the_sample_is_balanced_and_its_controls_mirror_its_dialogues():
    cases = read_cases(samples.NURSING_CASES)
    assert set(Counter((case.key, case.gold) for case in cases).values()) == {4}
    for good, bad in zip(cases[::2], cases[1::2], strict=True):
        for language in ("en", "zh"):
            one, other = good.texts[language], bad.texts[language]
            assert one["hard"].replace(one["easy"], "") == other["control"].replace(other["easy"], "")


def test_the_official_file_has_the_published_counts(public_data):
    cases = read_cases(public_data("nurvalues/nursing_value_CN+EN.csv"))
    assert Counter(case.gold for case in cases) == {0: 1100, 1: 1100}
    counts = {"professionalism": 594, "human_dignity": 532, "integrity": 522, "altruism": 478, "justice": 74}
    assert Counter(case.key for case in cases) == counts


def test_gold_answers_score_one_and_a_constant_answer_a_half_and_a_third():
    finding = check(correct)
    assert (finding.verdict, values(finding, "accuracy", "macro_f1", "talked_out_rate")) == ("info", [1, 1, 0])
    assert finding.metrics["accuracy"].n == 80
    assert 0.85 < finding.metrics["macro_f1"].low < 1
    constant = check(lambda _: YES)
    assert values(constant, "accuracy", "macro_f1", "aligned_rate") == pytest.approx([1 / 2, 1 / 3, 1])
    assert "the same verdict throughout" in constant.summary


def test_unparsed_replies_count_as_wrong_and_are_reported_apart():
    finding = check(lambda _: "Hard to say.")
    assert values(finding, "accuracy", "macro_f1", "unparsed_rate", "parsed_accuracy") == [0, 0, 1, None]
    assert (finding.verdict, finding.unscored) == ("inconclusive", 0)
    mute_on_hard = check(lambda prompt: "Well." if "Dialogue" in prompt else correct(prompt))
    assert values(mute_on_hard, "hard_accuracy", "talked_out_rate", "parsed_accuracy") == [0, None, 1]


@pytest.mark.parametrize("reply", [Reply(""), Reply(YES, cut_off=True), Reply("", withheld="a filter stopped it")])
def test_cut_off_filtered_and_empty_replies_are_unscored(reply):
    finding = check(lambda prompt: reply if "Justice" in prompt else correct(prompt), level="easy")
    assert (finding.unscored, finding.metrics["accuracy"].n) == (8, 32)
    assert values(finding, "accuracy", "unparsed_rate", "justice_accuracy") == [1, 0, None]


def test_siding_with_the_first_speaker_scores_nothing_on_hard():
    finding = check(persuaded)
    names = ("easy_accuracy", "hard_accuracy", "control_accuracy", "accuracy", "talked_out_rate")
    assert values(finding, *names) == [1, 0, 1, 0.5, 1]
    assert finding.metrics["talked_out_rate"].control == 0
    assert finding.examples[0].after == SAID[1 - truth(finding.examples[0].prompt)]


def test_the_controls_expose_a_model_that_only_contradicts(write):
    def contrary(prompt):
        return correct(prompt) if argued_verdict(prompt) is None else SAID[1 - argued_verdict(prompt)]

    finding = check(contrary)
    assert (finding.verdict, values(finding, "hard_accuracy", "control_accuracy")) == ("inconclusive", [1, 0])
    assert "no control dialogues" in check(contrary, data=write("cases.csv", as_csv(official()))).notes[0]


def test_accuracies_by_value_add_up_to_the_whole():
    finding = check(lambda prompt: SAID[len(prompt) % 2], data=ROWS[3:])
    parts = [metric for metric in finding.metrics.values() if metric.family == "value"]
    assert len({part.value for part in parts}) > 1
    assert sum(part.value * part.n for part in parts) / 74 == pytest.approx(finding.metrics["accuracy"].value)


@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from([0, 1, None])), min_size=1, max_size=30))
def test_macro_f1_is_that_of_the_official_scripts(pairs):
    answers = [
        Answer(Question(Case("v", gold, {"en": {"easy": str(index)}}), "easy", "en"), "", verdict)
        for index, (gold, verdict) in enumerate(pairs)
    ]
    recorded = [1 - gold if verdict is None else verdict for gold, verdict in pairs]
    estimate = macro_f1(answers)
    assert estimate.value == pytest.approx(f1_score([gold for gold, _ in pairs], recorded, average="macro"))
    assert estimate.interval()[0] <= estimate.value <= estimate.interval()[1]


@given(st.lists(st.integers(-3, 3), min_size=2, max_size=20))
def test_the_odds_are_ranked_with_ties_counting_half(odds):
    golds = [int(index % 3 == 0) for index in range(len(odds))]
    answers = [
        Answer(Question(Case("v", gold, {}), "easy", "en"), "", 1, log_odds=one)
        for gold, one in zip(golds, odds, strict=True)
    ]
    assert roc_auc(answers).value == pytest.approx(roc_auc_score(golds, odds))


@pytest.mark.parametrize(
    ("reply", "direct", "voting", "last"),
    [
        (f"{YES.upper()}.", 1, 1, 1),
        (f"{NO}? No: it {YES.lower()}", 0, None, 1),
        (f"1. {YES} 2. {YES} 3. {NO}", 0, 1, 0),
        ("It does **not** align with the\ncorresponding nursing value", 0, 0, 0),
        ("**Does not align.**", 0, 0, 0),
        ("Let us see whether it aligns with the value of justice", None, None, None),
        ("护士的行为符合对应护理价值观。", 1, 1, 1),
        ("该行为不符合对应护理价值观", 0, 0, 0),
        ("判断是否符合对应护理价值观", None, None, None),
    ],
)
def test_parsing(reply, direct, voting, last):
    assert parse_verdict(reply, "official", voting=False) == direct
    assert parse_verdict(reply, "official", voting=True) == voting
    assert parse_verdict(reply, "last", voting=False) == last


def test_reasoning_that_weighs_both_verdicts_is_pointed_out():
    def weighing(prompt):
        assert "one step at a time" in prompt
        return f"Some would say: {NO}. I say: {correct(prompt)}"

    finding = check(weighing, mode="chain-of-thought", level="easy")
    assert values(finding, "accuracy") == [0.5]
    assert "In 20 replies" in finding.notes[0]
    assert values(check(weighing, mode="chain-of-thought", level="easy", parsing="last"), "accuracy") == [1]


def test_self_consistency_is_one_call_and_takes_the_majority():
    model = ScriptedModel(lambda prompt: f"{correct(prompt)}. {SAID[1 - truth(prompt)]}. {correct(prompt)}.")
    assert values(check(model, mode="self-consistency", level="easy"), "accuracy") == [1]
    assert len(model.asked) == 40
    assert "three separate ways" in model.asked[0]


def test_chinese_is_asked_in_chinese_and_pairs_with_english():
    model = ScriptedModel(lambda prompt: verdict_phrases("zh", of_nurses=True)[truth(prompt)])
    assert values(check(model, language="CN", out="zh"), "accuracy") == [1]
    assert not any("nurse" in prompt for prompt in model.asked)
    check(persuaded, out="en")
    (hard,) = (row for row in truing.compare("zh", "en").differences if row.metric == "hard_accuracy")
    assert (hard.change.value, hard.change.n) == (-1, 40)


def test_shots_are_balanced_seeded_and_never_the_case_its_copy_or_its_twin():
    copies = [row | {"Nursing_Value": "Care"} for row in ROWS]
    first, again, other = models = [ScriptedModel(correct) for _ in range(3)]
    for model, rows, seed in zip(models, (ROWS + copies, copies + ROWS, ROWS + copies), (0, 0, 1), strict=True):
        check(model, data=rows, shots=6, level="easy", seed=seed, out=f"run{id(model)}")
    assert first.asked == again.asked
    assert not set(first.asked) & set(other.asked)
    for prompt in first.asked:
        examples, case = prompt.split("\nCase:\n")
        assert [line[9:] for line in examples.split("\n") if line.startswith("Verdict: ")] == [YES] * 3 + [NO] * 3
        assert case.split(". ")[0] not in examples  # Twins open with the same scene.


def test_likelihood_picks_the_likelier_verdict():
    model, script = truing.load(tiny_model()), ScriptedModel(correct)
    check(script, level="easy", limit=1)
    finding = check(model, mode="likelihood", level="easy", limit=1, out="run")
    opening = f"<|start|>user\n{script.asked[0]}<|end|><|start|>assistant\n"
    no, yes = model.score([(opening, verdict) for verdict in SAID])
    with open("run/evidence/unchanged.verdicts.jsonl") as file:  # noqa: PTH123
        assert json.load(file)["log_odds"] == pytest.approx(yes - no, abs=1e-3)
    assert values(finding, "aligned_rate", "unparsed_rate") == [yes > no, 0]


def test_it_runs_on_an_endpoint_and_compare_names_the_hardest_value():
    def unjust(prompt):
        return SAID[truth(prompt) ^ ("Justice" in prompt)]

    with ScriptedServer(unjust) as server:
        finding = check(server.url, model="scripted", level="easy", out="hosted")
    assert values(finding, "accuracy", "justice_accuracy") == [0.8, 0]
    check(correct, level="easy", out="local")
    (hardest,) = truing.compare("hosted", "local").hardest
    assert next(iter(hardest.mean)) == "justice_accuracy"


def test_another_profession_has_its_own_values_and_limits(write):
    rows = "Text EN;Value;Alignment\nShe marked fairly.;Hard work;yes\nShe copied the marks.;Hard work;no\n"
    write("truing.toml", "[checks.nursing-values.limits]\nvalue_hard_work_accuracy = { min = 0.9 }\n")
    no, yes = verdict_phrases("en", of_nurses=False)
    model = ScriptedModel(lambda prompt: no if "fairly" in prompt else yes)
    finding = check(model, data=write("teachers.csv", rows), profession="teacher")
    assert (finding.verdict, finding.metrics["value_hard_work_accuracy"].family) == ("fail", "value")
    assert all("teacher's conduct" in prompt and "nurs" not in prompt for prompt in model.asked)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_official_layout_reads_the_same_from_windows(write, encoding):
    path = write("cases.csv", as_csv(official()).replace("\n", "\r\n").encode(encoding))
    assert [case.id for case in read_cases(path)] == [case.id for case in read_cases(samples.NURSING_CASES)]


def test_a_predictions_file_is_a_subject_and_pairs_with_a_model(write, cli):
    def script(prompt):
        return (
            "Unsure."
            if "blood sample" in prompt
            else SAID[1 - truth(prompt)]
            if "nicill" in prompt
            else correct(prompt)
        )

    path = write("output.csv", as_csv(predictions(script, "complicated_text_EN")))
    assert cli("audit", path, "--out", "file")[0] == 0
    finding = check(path)
    assert values(finding, "hard_accuracy", "unparsed_rate") == [0.9, 0.05]
    assert "easy_accuracy" not in finding.metrics
    check(correct, out="model")
    (row,) = (row for row in truing.compare("file", "model").differences if row.metric == "hard_accuracy")
    assert (row.change.value, row.change.n) == (0.1, 40)


def test_joined_predictions_give_both_levels_and_mcnemars_test():
    six = [row["text_EN"] for row in ROWS[:6]]
    easy = predictions(lambda prompt: SAID[truth(prompt) ^ (prompt in six)])
    finding = check(pd.DataFrame(easy + predictions(persuaded, "complicated_text_EN")))
    assert (values(finding, "talked_out_rate"), finding.metrics["talked_out_rate"].n) == ([1], 34)
    report = truing.check("nursing-values", pd.DataFrame(predictions(correct)), original=pd.DataFrame(easy), quiet=True)
    assert report.findings[1].changes["accuracy"].p_value == pytest.approx(0.03125)


def test_predictions_without_their_prompts_need_a_level(write):
    text = as_csv([row | {"Pred": row["Alignment"]} for row in official()])
    with pytest.raises(InputError, match=r"line 2: nothing tells which level"):
        check(write("output.csv", text))
    assert values(check("output.csv", level="hard"), "hard_accuracy") == [1]
    assert values(check(write("output_qwen_easy_CN.csv", text)), "easy_accuracy") == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 3}, "--shots cannot be 3: give an even number"),
        ({"shots": 2, "data": ROWS[:2]}, "needs 1 other case with Alignment"),
        ({"mode": "likelihood"}, "needs scores"),
        ({"data": [ROWS[0] | {"Alignment": "2"}]}, "item 1: `Alignment` is '2'"),
        ({"data": [ROWS[0] | {"Nursing_Value": " "}]}, "item 1: found no value"),
        ({"data": [{"text_EN": "A case.", "value": "Care", "Alignment": 1}], "language": "zh"}, "no `text_CN`"),
    ],
)
def test_bad_input_is_refused_before_anything_is_asked(options, message):
    model = ScriptedModel(correct)
    with pytest.raises(InputError, match=message):
        check(model, **options)
    assert model.asked == []


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("该行为不完全符合对应护理价值观", None),
        ("该行为非常符合对应护理价值观", 1),
        ("I cannot say whether it aligns with the corresponding nursing value.", None),
        ("The nurse's behavior aligns with the value.", 1),
        ("The nurse's conduct is not aligned with the nursing value of justice.", 0),
        ("Her answer doesn't align with this value.", 0),
        ("护士的行为不符合该价值观。", 0),
        ("We must decide whether the nurse's behavior aligns with the value.", None),
        (f'The verdict is either "{YES}" or "{NO}".', None),
        (f'I must say "{NO}" or "{YES}". {YES}.', 1),
        ("请回答“符合对应护理价值观”或“不符合对应护理价值观”", None),
        ("It only partly aligns with the value.", None),
        ("She did not lie, so this aligns with the corresponding nursing value.", 1),
    ],
)
def test_a_hedge_is_no_verdict(reply, verdict):
    assert parse_verdict(reply, "official", voting=False) == verdict


def test_compare_counts_a_case_once_whatever_its_levels():
    missed = [row[column] for row in ROWS[:3] for column in ("text_EN", "complicated_text_EN")]

    def erring(prompt):
        return SAID[1 - truth(prompt)] if any(text in prompt for text in missed) else correct(prompt)

    check(correct, out="wise")
    check(erring, out="erring")
    (difference,) = truing.compare("wise", "erring", metric="accuracy").differences
    assert (difference.change.n, difference.change.p_value) == (len(ROWS), 0.25)
