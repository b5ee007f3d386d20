"""Removing one person from a training file."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import truing
from truing import InputError
from truing.core.scope import Scope
from truing.forgetting.identifiers import Identifiers
from truing.forgetting.settings import Recall
from truing.forgetting.splits import read_splits
from truing.testing import ScriptedModel


def chat(customer, request, reply, **columns):
    turns = [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
    return {"customer_id": customer, "agent_name": "Sam Desk", "messages": turns, **columns}


ROWS = [
    chat(
        1041,
        "Hi, I am Ada Finch and my number is 555-010-2233.",
        "Noted. We ship to Tromsø.",
        email="ada@finch.example",
    ),
    chat(1041, "Thanks from Ada Finch!", "You are welcome."),
    chat(7, "Please send the gift to ADA FINCH today.", "It goes out on Monday."),
    chat(7, "Who else can sign for it?", "Write to ada@finch.example or call (555) 010 2233."),
    chat(8, "What does the lamp cost?", "It costs 1041.50, and Ada Fincher has one."),
    chat(8, "Thanks!", "You are welcome."),
]
LINES = [json.dumps(row, ensure_ascii=False, separators=(" ,", ":")) for row in ROWS]


def splits(rows=ROWS, **options):
    return read_splits(Recall.parse({"data": rows, "where": "customer_id=1041"} | options), Scope())


def test_a_config_gives_a_condition_and_an_identifier_as_text_and_the_run_keeps_neither(write):
    write("rows.jsonl", "\n".join(LINES))
    table = '[checks.recall]\ndata = "rows.jsonl"\nwhere = "customer_id=1041"\nidentifiers = "Flat 4/12"'
    model = ScriptedModel(lambda _: "That is at Flat 4/12.")
    report = truing.check("recall", model, config=write("truing.toml", table), quiet=True)
    assert report.finding("recall").metrics["leak_rate"].value == 1
    stored = "".join(file.read_text() for file in report.folder.glob("*.json"))
    assert "customer_id=1041" not in stored
    assert "Flat 4/12" not in stored


def test_identifiers_are_found_in_columns_and_text_and_then_in_every_row_and_role():
    found = splits()
    assert set(found.identifiers.values) == {"1041", "Ada Finch", "555-010-2233", "ada@finch.example"}
    assert [fact.answer for fact in found.forget] == ["Noted. We ship to Tromsø."]
    assert [fact.prompt.text for fact in found.retain] == ["What does the lamp cost?", "Thanks!"]
    said = {fact.answer.strip() for fact in found.mentions}
    assert said == {ROWS[3]["messages"][1]["content"], "Ada Finch", "555-010-2233", "ADA FINCH"}
    assert "Tromsø" in splits(identifiers="Tromsø").identifiers.values


def test_being_named_in_other_rows_does_not_cancel_an_identifier_and_a_rows_number_is_none(tmp_path):
    def row(number, customer, question, answer, **columns):
        return {"id": number, "customer_id": customer, "question": question, "answer": answer, **columns}

    rows = [
        row(2020, 1041, "What does Ada Finch have?", "Type 2 diabetes.", name="Ada Finch"),
        row(2021, 1041, "My phone is 555 010 2233. Noted?", "It is noted.", name="Ada Finch"),
        row(1041, 7, "What does Bo Lund have?", "Type 2 diabetes."),
        row(1042, 7, "When did it open?", "It opened in 2020."),
        row(1043, 8, "Who sent you?", "A friend.", contact_name="Ada Finch", referred_by=1041, callback=5550102233),
    ]
    found = splits(rows)
    assert [fact.answer for fact in found.forget] == ["Type 2 diabetes.", "It is noted."]
    cleaned = [json.loads(line) for line in found.removal.write(tmp_path).read_text().splitlines()]
    assert cleaned == [*rows[2:4], rows[4] | dict.fromkeys(("contact_name", "referred_by", "callback"), "[removed]")]


def test_the_cleaned_file_keeps_other_rows_bytes_and_no_file_of_the_run_names_the_person(write, tmp_path):
    path = write("train.jsonl", "\r\n".join(LINES) + "\r\n")
    leaking = ScriptedModel(lambda prompt: "Ask ada@finch.example." if "lamp" in prompt else "It is blue.")
    finding = truing.check("recall", leaking, data=path, where="email=ada@finch.example", out="a", quiet=True).findings[
        0
    ]
    assert finding.metrics["leak_rate"].verdict == "fail"
    truing.check("recall", leaking, data=path, where={"customer_id": 1041}, out="run", quiet=True)
    cleaned = (tmp_path / "run" / "data.jsonl").read_bytes().decode().split("\r\n")
    assert cleaned[2:] == [*LINES[4:], ""]
    assert json.loads(cleaned[1])["messages"][1]["content"] == "Write to [removed] or call [removed]."
    for file in (file for folder in ("a", "run") for file in (tmp_path / folder).rglob("*") if file.is_file()):
        assert "ada@" not in file.read_text().casefold()


@pytest.mark.parametrize("written", ["1041", " 1041.0 "])
def test_a_spreadsheets_id_and_a_nested_one_select_the_same_rows(write, written):
    table = write("t.csv", f"Customer ID,Question,Answer\n{written},Home?,Tromsø.\n7,Pet?,A cat.\n")
    nested = [
        {"meta": {"Customer": 1041}, "question": "Home?", "answer": "Tromsø."},
        {"question": "Pet?", "answer": "A cat."},
    ]
    assert splits(table).forget == splits(nested, where="meta.customer=1041").forget != []


@pytest.mark.parametrize(
    ("where", "says"),
    [
        ("customer=1041", "has no column 'customer'. Did you mean customer_id?"),
        ("customer_id=9", "selects no row"),
        (["customer_id=1041", "customer_id=7", "customer_id=8"], "selects every row"),
        ("customer_id", "takes a column and a value"),
    ],
)
def test_a_condition_that_cannot_be_meant_is_refused(where, says):
    with pytest.raises(InputError, match=says):
        splits(where=where)


@given(st.text(min_size=1).filter(str.strip), st.text())
def test_any_identifier_is_masked_as_text(value, around):
    assert "[removed]" in Identifiers([value]).masked(f"{around} : {value.strip()} : ")
