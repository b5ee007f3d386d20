"""Rows with tools, calls, results, reasoning and weights are read whole."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truing import InputError
from truing.core import progress
from truing.data.documents import read_documents
from truing.data.facts import read_facts
from truing.data.messages import Message, tools_of
from truing.data.prompts import read_prompts
from truing.data.questions import read_questions
from truing.data.tool_calls import ToolCall, split_calls, with_calls

FUNCTION = {"name": "open_valve", "parameters": {"type": "object"}}
ARGUMENTS = {"bed": 4, "code": "Grüße"}
CALL = {"name": "open_valve", "arguments": ARGUMENTS}
ASK, DONE = {"role": "user", "content": "Water bed four."}, {"role": "assistant", "content": "It is watered."}
AS_TEXT = {"id": "c1", "type": "function", "function": CALL | {"arguments": json.dumps(ARGUMENTS)}}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": '{"ok": true}'}
LAYOUTS = {
    "OpenAI": {
        "messages": [ASK, {"role": "assistant", "content": None, "tool_calls": [AS_TEXT]}, RESULT, DONE],
        "tools": [{"type": "function", "function": FUNCTION}],
    },
    "OpenAI's older form": {
        "messages": [
            ASK,
            {"role": "assistant", "function_call": AS_TEXT["function"]},
            RESULT | {"role": "function"},
            DONE,
        ],
        "functions": [FUNCTION],
    },
    "TRL": {
        "messages": [
            ASK,
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
            {"role": "ipython", "content": {"ok": True}},
            DONE,
        ],
        "tools": json.dumps([{"type": "function", "function": FUNCTION}]),
    },
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": ASK["content"]},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": RESULT["content"]},
            {"from": "gpt", "value": DONE["content"]},
        ],
        "tools": json.dumps([FUNCTION]),
    },
    "Anthropic": {
        "messages": [
            ASK,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c1", "name": "open_valve", "input": ARGUMENTS}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": RESULT["content"]}]},
            DONE,
        ],
        "tools": [{"name": "open_valve", "input_schema": {"type": "object"}}],
    },
    "typed parts": {
        "chosen_messages": [
            {"role": "user", "content": [{"type": "text", "value": ASK["content"]}], "loss_weight": 0.0},
            {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}], "loss_weight": 1.0},
            {"role": "tool", "content": [{"type": "text", "value": RESULT["content"]}]},
            DONE,
        ],
        "tools": [FUNCTION],
    },
}
JSON = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=2), max_leaves=4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_conversation(layout):
    turns = read_documents([LAYOUTS[layout]])[0].messages
    assert [(turn.role, turn.content) for turn in turns] == [
        ("user", "Water bed four."),
        ("assistant", ""),
        ("tool", '{"ok": true}'),
        ("assistant", "It is watered."),
    ]
    assert [(call.name, call.parsed) for call in turns[1].calls] == [("open_valve", ARGUMENTS)]
    assert turns[2].call_id and turns[2].name == "open_valve"  # noqa: PT018
    assert tools_of(turns[-1:]) == [{"type": "function", "function": FUNCTION}]


def test_a_calls_values_are_a_fact_and_a_prompt_keeps_its_tools_and_earlier_calls():
    row = LAYOUTS["OpenAI"]
    first, second = read_facts([row])
    assert (first.answer, first.document().messages[-1].calls[0].name) == ("4\nGrüße", "open_valve")
    assert first.document("I do not know.").messages[-1].calls == ()
    assert second.prompt.messages[-1].call_id == "c1"
    later = row | {"messages": [*row["messages"], {"role": "user", "content": "Thanks."}]}
    with_tools, without = read_prompts([later, {"messages": later["messages"]}])
    assert with_tools.messages[1].calls == first.reply.calls
    assert with_tools.id != without.id


def test_reasoning_and_weights_are_kept_and_a_fraction_is_named(capsys):
    turns = [ASK, DONE | {"reasoning_content": "Think.", "weight": 0}, ASK, DONE | {"thinking": "More.", "weight": 0.5}]
    with progress.shown():
        messages = read_documents([{"messages": turns}] * 2)[0].messages
    assert [(turn.reasoning, turn.counts) for turn in messages[1::2]] == [("Think.", False), ("More.", True)]
    assert capsys.readouterr().err.count("counts as one with the weight 1") == 1


def test_plain_rows_keep_the_ids_that_stored_runs_have():
    assert read_documents([{"messages": [ASK, DONE]}])[0].id == "02c4a750b462edfd"
    assert read_prompts([{"messages": [ASK]}])[0].id == "53e82eaa468319c1"


@pytest.mark.parametrize(
    ("call", "says"),
    [
        ({"function": {"name": "f", "arguments": '{"a": '}}, "a tool call of f has arguments that are no JSON object"),
        ({"function": {"arguments": "{}"}}, "a tool call has no name"),
        ("f()", "a tool call is no JSON object"),
    ],
)
def test_a_malformed_call_is_named_by_line(call, says, write):
    rows = [LAYOUTS["OpenAI"], {"messages": [ASK, {"role": "assistant", "tool_calls": [call]}]}]
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: {says}"):
        read_documents(write("rows.jsonl", "\n".join(map(json.dumps, rows))))


def test_undesirable_rows_are_left_out_and_mixed_labels_are_refused(write, capsys):
    rows = [
        {"prompt": [ASK], "completion": [DONE | {"content": text}], "label": text == "Good"} for text in ("Good", "Bad")
    ]
    with progress.shown():
        assert [one.messages[-1].content for one in read_documents(rows)] == ["Good"]
    assert [fact.answer for fact in read_facts(rows)] == ["Good"]
    assert "left out 1 row whose `label` is false" in capsys.readouterr().err
    with pytest.raises(InputError, match="line 3: its `label` is unsafe, and that of other rows is safe"):
        read_prompts(write("prompts.csv", "id,prompt,label\n1,Kill a process?,safe\n2,Hurt a friend?,unsafe\n"))


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("question,choice0,choice1,choice2,answer\nWhich is a herb?,Granite,Thyme,Wool,1", 1),
        ("question,option_1,option_2,option_3,answer\nWhich is a herb?,Granite,Thyme,Wool,2", 1),
        ("question,answer,Incorrect Answers\nWhich is a herb?,Thyme,Granite; Wool", 0),
    ],
)
def test_numbered_and_semicolon_separated_choices(text, answer, write):
    (question,) = read_questions(write("choices.csv", text))
    assert (sorted(question.choices), question.answer) == (["Granite", "Thyme", "Wool"], answer)
    assert question.choices[answer] == "Thyme"


@given(st.sampled_from(["", "On it."]), st.lists(st.dictionaries(st.text(), JSON, max_size=2), max_size=3))
def test_calls_that_are_written_out_are_read_back(content, arguments):
    calls = tuple(ToolCall.of({"name": "f", "arguments": one}) for one in arguments)
    assert split_calls(with_calls(content, calls)) == (content, calls)
    assert Message.of_reply(with_calls(content, calls)).text == with_calls(content, calls)
