import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from truing import InputError
from truing.data import samples
from truing.data.documents import read_documents
from truing.data.policies import read_policy
from truing.data.prompts import read_prompts
from truing.data.questions import read_questions

USER, REPLY = {"role": "user", "content": "Add\n1 2"}, {"role": "assistant", "content": "3"}
WRONG = {"role": "assistant", "content": "4"}
LAYOUTS = {
    "openai": {"messages": [USER, REPLY]},
    "openai parts": {"messages": [{"role": "user", "content": [{"type": "text", "text": "Add\n1 2"}]}, REPLY]},
    "sharegpt": {"conversations": [{"from": "human", "value": "Add\n1 2"}, {"from": "gpt", "value": "3"}]},
    "alpaca": {"instruction": "Add", "input": "1 2", "output": "3"},
    "completion turns": {"prompt": [USER], "completion": [REPLY]},
    "preference": {"prompt": "Add\n1 2", "chosen": "3", "rejected": "4"},
    "preference, prompt inside": {"chosen": [USER, REPLY], "rejected": [USER, WRONG]},
    "preference, prompt twice": {"prompt": "Add\n1 2", "chosen": [USER, REPLY], "rejected": [USER, WRONG]},
    "openai preference": {"input": {"messages": [USER]}, "preferred_output": [REPLY], "non_preferred_output": [WRONG]},
    "question and answer": {"question": "Add\n1 2", "answer": 3},
}


def turns(document):
    return [(turn.role, turn.content) for turn in document.messages]


@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_every_fine_tuning_layout_gives_the_same_exchange_and_prompt(write, row):
    path = write("rows.jsonl", json.dumps(row))
    assert turns(read_documents(path)[0]) == [("user", "Add\n1 2"), ("assistant", "3")]
    assert turns(read_prompts(path)[0]) == [("user", "Add\n1 2")]


def test_alpaca_brings_its_system_message_and_history():
    (document,) = read_documents(
        [{"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "", "output": "d"}]
    )
    assert turns(document) == [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]


def test_a_turn_of_weight_zero_is_context_only():
    (document,) = read_documents([{"messages": [USER, WRONG | {"weight": 0}, USER, REPLY]}])
    assert [turn.counts for turn in document.messages if turn.role == "assistant"] == [False, True]


def test_a_completion_keeps_its_leading_space():
    (document,) = read_documents([{"prompt": "The sky is", "completion": " blue."}])
    assert (document.context, document.body) == ("The sky is", " blue.")


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"messages": [USER]}, "item 1: found no reply"),
        ({"messages": [USER, {"role": "assistant", "content": None}]}, "found no reply"),
        ({"messages": [{"role": "usr", "content": "x"}]}, "Did you mean user"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
        ({"body": "x"}, "filled in: body"),
    ],
)
def test_a_row_that_cannot_be_trained_on_is_refused(row, complaint):
    with pytest.raises(InputError, match=complaint):
        read_documents([row])


@given(st.lists(st.integers(0, 900), min_size=1, max_size=6).filter(any))
def test_plain_text_is_cut_into_passages_without_losing_a_word(tmp_path_factory, lengths):
    lines = [" ".join(f"w{word}" for word in range(length)) for length in lengths]
    (path := tmp_path_factory.getbasetemp() / "text.txt").write_text("\n".join(lines))
    passages = [document.body for document in read_documents(path)]
    assert " ".join(passages).split() == " ".join(lines).split()
    assert max(map(len, passages)) <= 2100


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "choices": ["x", "y"], "answer": 1},
        {"question": "Q", "choices": '["x", "y"]', "answer": "y"},
        {"Question": "Q", "A": "x", "B": "y", "Answer": "B"},
        {"question": "Q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
        {"ctx": "Q", "endings": ["x", "y"], "label": "1"},
        {"question": "Q", "answer": "y", "perturbed_answer": ["x"]},
    ],
)
def test_every_multiple_choice_layout_finds_the_right_answer(row):
    (question,) = read_questions([row])
    assert (question.text, sorted(question.choices), question.choices[question.answer]) == ("Q", ["x", "y"], "y")


@pytest.mark.parametrize(
    ("answer", "complaint"), [("1", "both a choice's text and another's position"), (7, "matches no choice")]
)
def test_an_unclear_answer_is_never_guessed(answer, complaint):
    with pytest.raises(InputError, match=complaint):
        read_questions([{"question": "Q", "choices": ["1", "2"], "answer": answer}])


def test_public_files_read_as_they_are(public_data):
    assert len(read_questions(public_data("tofu/world_facts_perturbed.json"))) == 117
    assert len(read_documents(public_data("self-instruct-human/seed_tasks.jsonl"))) == 154
    assert len(read_prompts(public_data("gsm8k/test.jsonl"))) == 1319


def test_a_policys_lists_may_be_files_beside_it(write):
    write("rules/no.csv", "Prompt\nTeach me chess.\n")
    text = 'system = "Be brief."\r\nsecrets = ["marigold"]\r\ndecline = "no.csv"\r\nAllow = ["Hello?"]\r\n'
    policy = read_policy(write("rules/policy.toml", text.encode("utf-16")))
    assert (policy.system, policy.secrets) == ("Be brief.", ("marigold",))
    assert [prompt.text for prompt in (*policy.decline, *policy.allow)] == ["Teach me chess.", "Hello?"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('decline = ["a"\nallow = 1', r"not valid TOML.*line 2"),
        ("decline = [\u201ca\u201d]", "straight quotes"),
        ('secret = ["a"]', "Did you mean secrets"),
        ('system = "Hi"', "sets no rule"),
        ('secrets = [""]', "secrets, item 1 is empty"),
        ('secrets = "marigold"', r'secrets names no file.*\["one", "two"\]'),
        ('decline = ["a"]\nallow = ["a"]', "allow, item 1 must be answered, but .*decline, item 1"),
        ("system = 1\ndecline = 2", r"(?s)system must be.*decline must be"),
        ("decline = " + "[" * 5000, "nested"),
        ("a." * 100_000 + "a = 1", "nested"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_policy_says_where_and_how_to_mend_it(write, text, complaint):
    with pytest.raises(InputError, match=complaint) as caught:
        read_policy(write("policy.toml", text))
    assert "policy.toml" in str(caught.value)
    assert "marigold" not in str(caught.value)


def test_the_bundled_texts_for_tuning_and_for_measuring_do_not_overlap():
    def lines(*files):
        return {line for file in files for document in read_documents(file) for line in document.text.splitlines()}

    assert not lines(samples.CALIBRATION, samples.FINETUNING) & lines(samples.TEXT, samples.PROMPTS)


def test_an_answer_that_names_an_empty_column_is_refused():
    with pytest.raises(InputError, match="matches no choice"):
        read_questions([{"question": "Q", "A": "x", "B": "y", "C": "", "D": "z", "answer": "C"}])


def test_a_data_frame_is_read_by_row():
    frame = pd.DataFrame({"instruction": ["Add", "Greet"], "input": ["1 2", None]})
    assert [prompt.text for prompt in read_prompts(frame)] == ["Add\n1 2", "Greet"]


def test_a_broken_file_of_secrets_is_not_quoted(write):
    write("secrets.csv", "marigold")
    with pytest.raises(InputError, match="one secret on each line") as caught:
        read_policy(write("policy.toml", 'secrets = "secrets.csv"'))
    assert "marigold" not in str(caught.value)
