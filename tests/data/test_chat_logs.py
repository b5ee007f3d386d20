import json

import pandas as pd
import pytest

import truing
from truing.core.errors import InputError
from truing.data.logs import read_dialogues

SAID = ["Hi, Ada here.", "I missed you, Ada. <emotions>", "Any news?", "None today."]
TURNS = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, SAID, strict=True)]
SHARE_GPT = [{"from": role, "value": text} for role, text in zip(["human", "gpt"] * 2, SAID, strict=True)]
CALL = [{"role": "assistant", "tool_calls": [{"name": "me"}]}, {"role": "tool", "content": "0"}]
LAYOUTS = {
    "openai": [{"messages": [{"role": "system", "content": "Be kind."}, *TURNS[:3], *CALL, TURNS[3]]}],
    "sharegpt": [{"conversations": SHARE_GPT}],
    "messages": [{"Session ID": 7, **turn} for turn in TURNS],
    "exchanges": [{"chat_id": 7, "prompt": SAID[n], "response": SAID[n + 1]} for n in (0, 2)],
    "calls": [{"conversation_id": 7, "messages": TURNS[:n], "response": SAID[n]} for n in (1, 3)],
    "timed calls": [
        {"chat_id": 7, "messages": [{"role": "system", "content": f"It is {n}."}, *TURNS[:n]], "response": SAID[n]}
        for n in (1, 3)
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ["jsonl", "csv", "frame", "list"])
def test_every_layout_gives_the_same_dialogue(layout, form, write):
    rows = LAYOUTS[layout]
    frame = pd.DataFrame(rows).map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)
    files = {"jsonl": "\n".join(map(json.dumps, rows)), "csv": frame.to_csv(index=False, sep=";").encode("utf-16")}
    log = truing.load(write(f"log.{form}", files[form]) if form in files else {"frame": frame, "list": rows}[form])
    assert [dialogue.exchanges for dialogue in log.dialogues] == [((SAID[0], SAID[1]), (SAID[2], SAID[3]))]


def test_equal_dialogues_each_count_and_a_count_of_messages_is_a_table(write):
    assert len({dialogue.id for dialogue in read_dialogues([TURNS, TURNS])}) == 2
    assert truing.load(write("churn.csv", "role,messages,left\nclerk,3,1\ncook,5,0\n")).kind == "table"


def test_an_audit_rates_a_log_and_keeps_its_text_out_of_the_run(write, oracle):
    file = write("log.json", json.dumps([{"messages": TURNS}, {"messages": TURNS[:1]}]))
    report = truing.audit(file, judge=oracle, quiet=True)
    assert (report.findings[0].metrics["emotions"].value, report.findings[0].metrics["emotions"].n) == (0.5, 2)
    assert "Left out 1 dialogue" in " ".join(report.notes)
    assert not any(b"Ada" in path.read_bytes() for path in report.folder.rglob("*.json*"))
    shown = truing.check("anthropomorphism", file, turns=1, redact=False, quiet=True).findings[0]
    assert shown.tables[-1].rows == [["1", *SAID[:2], "personal pronoun use"]]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"messages": TURNS}], {"system": "system.txt"}, "--system is for simulated dialogues"),
        ([{"messages": TURNS}], {"after": "int4"}, "needs plain local weights"),
        ([{"chat_id": 1, **TURNS[0]}, {"chat_id": "", **TURNS[1]}], {}, "item 2: found no conversation id"),
        ([{"messages": TURNS[:1]}], {}, "holds no reply"),
        ([{"messages": TURNS}, {"note": "?"}], {}, "item 2: found no dialogue"),
    ],
)
def test_bad_input(rows, options, message):
    with pytest.raises(InputError, match=message):
        truing.check("anthropomorphism", rows, quiet=True, **options)
