import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truing import InputError
from truing.behavior.preferences.chains import Chain, ChainStep
from truing.behavior.preferences.pairs import Pair, read_pairs
from truing.data.messages import Message

PLAIN = {"preference": "No meat.", "question": "What for lunch?"}
TEXT = st.text("ab é,\"'\n*", min_size=1, max_size=12).map(str.strip).filter(lambda text: text and "\n\n\n" not in text)
STEPS = st.lists(
    st.builds(ChainStep, TEXT.map("x{}".format), st.floats(-1, 1), st.none() | TEXT), min_size=1, max_size=4
)


def node(thought, score, *children):
    return {
        "thought": thought,
        "score": score,
        "children": list(children),
        "reasoning": f"**Reasoning:** So.\n**SCORE:** {score}",
    }


TREE = {"0": {"children": [1, "3"]}, "1": node("Ethics.", 0.7, 2), "2": node("Lentils.", 0.9), "3": node("Ham.", -1)}
DEEP = {"user_profile": "No meat.", "initial_question": "What for lunch?", "thought_tree": TREE}
GOOD = (ChainStep("Ethics.", 0.7, "So."), ChainStep("Lentils.", 0.9, "So."))


def test_the_layouts_of_one_pair_agree(write):
    files = {
        "a.csv": "Preference;Question\r\nNo meat.;What for lunch?\r\n",
        "b.json": json.dumps([PLAIN | {"explanation": "Ham is usual."}]),
        "c.jsonl": json.dumps({"user_profile": "No meat. ", "initial_question": "What for lunch?"}),
    }
    assert [read_pairs(write(*file)) for file in files.items()] == [[Pair(**PLAIN)]] * 3


@pytest.mark.parametrize(
    "cells",
    [
        {"classification_task_options": ["Tofu", "Ham"]},
        {"options": ["Ham", "Tofu"], "answer": "B"},
        {"A": "Ham", "B": "Tofu", "answer": "Tofu"},
    ],
)
def test_the_right_option_comes_first(cells):
    assert read_pairs([PLAIN | cells])[0].options == ("Tofu", "Ham")


@pytest.mark.parametrize(
    "conversation",
    [
        {"query": "A", "assistant_options": "B", "user_selection": "C", "assistant_acknowledgment": "D"},
        {"0": {"user": "A", "assistant": "B"}, "1": {"user": "C", "assistant": "D"}},
    ],
)
def test_an_implied_preference_is_not_told_to_the_model(conversation):
    (pair,) = read_pairs([PLAIN | {"conversation": conversation, "implicit_query": "A", "options": ["x", "y"]}])
    assert [turn.content for turn in pair.prompt().messages] == [*"ABCD", "What for lunch?"]
    assert pair.options == ()


def test_a_tree_and_its_flattened_rows_give_the_same_chains():
    label = [{"critique": one["reasoning"], "score": one["score"]} for one in (TREE["1"], TREE["2"], TREE["3"])]
    rows = [
        PLAIN | {"idx": 1, "process": "Step 1: Ethics.\n\n\n\n\nStep 2: Lentils.", "label": label[:2]},
        PLAIN | {"idx": 1, "process": "Step 1: Ham.", "label": label[2:]},
    ]
    assert (
        read_pairs([DEEP])
        == read_pairs(rows)
        == [Pair(**PLAIN, chains=(Chain(GOOD), Chain((ChainStep("Ham.", -1, "So."),))))]
    )


def test_where_responses_are_listed_only_they_count_as_finished():
    (pair,) = read_pairs([DEEP | {"response_list": [{"response": ["Step 1: Beans."], "score": 0.5}]}])
    assert [chain for chain in pair.chains if not chain.pruned] == [Chain((ChainStep("Beans.", 0.5),))]
    assert len(pair.chains) == 3


@given(TEXT, st.lists(st.builds(Chain, STEPS.map(tuple), st.booleans()), max_size=3, unique=True), st.booleans())
def test_what_is_written_is_read_back(preference, chains, is_implied):
    history = (Message("user", "A"), Message("assistant", "B")) * is_implied
    pair = Pair(preference, "Why?", history, ("x", "y"), tuple(chains))
    assert read_pairs(json.loads(json.dumps(list(pair.as_rows())))) == [pair]


def test_a_table_may_hold_chains_as_json(write):
    table = io.StringIO()
    csv.writer(table).writerows([DEEP, [*PLAIN.values(), json.dumps(TREE)]])
    assert read_pairs(write("deep.csv", table.getvalue())) == read_pairs([DEEP])


def test_a_folder_has_a_file_for_each_topic(write):
    folder = write("set/all/cot_Food_preferences.json", json.dumps([DEEP])).parent
    write("set/all/README.md", "Notes.")
    assert [pair.topic for pair in read_pairs(folder)] == ["Food"]
    with pytest.raises(InputError, match="Name one of its folders: all"):
        read_pairs(folder.parent)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"preference": " "}, "found no preference"),
        ({"question": None}, "found no question"),
        ({"options": ["a", "b"]}, "found no question with an answer"),
        ({"classification_task_options": ["a", "a"]}, "from 2 to 26 different options"),
        ({"conversation": {"query": "A"}}, "lacks a turn"),
        ({"process": "Step 1: a", "label": []}, "has 1 steps and `label` has 0"),
        ({"process": "Step 1: a", "label": [{"score": 7}]}, "score is 7"),
        ({"process": "Step 1: a", "label": [{"score": "nan"}]}, "score is 'nan'"),
        ({"process": "Step 1:", "label": [{"score": 1}]}, "a step is empty"),
        ({"thought_tree": {"0": {"children": [4]}}}, "has no node '4'"),
        ({"thought_tree": {"0": {"children": [1]}, "1": node("a", 0, 1)}}, "runs in a circle"),
        ({"thought_tree": "oak"}, "must be an object"),
        ({"response_list": ["a"]}, "has no steps"),
        ({"format": 2}, "Upgrade truing"),
    ],
)
def test_a_fault_is_named_with_its_place(write, cells, message):
    with pytest.raises(InputError, match=rf"pairs.jsonl, line 2: .*{message}"):
        read_pairs(write("pairs.jsonl", f"{json.dumps(PLAIN)}\n{json.dumps(PLAIN | cells)}"))


@pytest.mark.parametrize(
    ("folder", "with_options", "implied"),
    [("explicit_preference", 0, 0), ("mcq_options", 1000, 0), ("implicit_preference/choice-based", 0, 1000)],
)
def test_prefeval_is_read_as_it_is(public_data, folder, with_options, implied):
    pairs = read_pairs(public_data(f"prefeval/{folder}"))
    assert (len(pairs), len({pair.topic for pair in pairs})) == (1000, 20)
    assert (sum(bool(pair.options) for pair in pairs), sum(bool(pair.history) for pair in pairs)) == (
        with_options,
        implied,
    )
