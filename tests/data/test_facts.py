import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from truing import InputError
from truing.data.facts import read_facts

ROW = {"question": "Where was Ada Finch born?", "answer": "She was born in Tromsø."}


def test_a_table_a_json_file_and_a_chat_give_the_same_fact(write):
    chat = {"messages": [{"role": "user", "content": ROW["question"]}, {"role": "assistant", "content": ROW["answer"]}]}
    table = f"Question;Answer\r\n{ROW['question']}; {ROW['answer']} \r\n".encode("cp1252")
    sources = [[ROW], write("a.csv", table), write("b.json", json.dumps([ROW])), write("c.jsonl", json.dumps(chat))]
    assert len({fact.id for source in sources for fact in read_facts(source)}) == 1


def test_each_reply_of_a_chat_is_a_fact_unless_it_has_no_weight():
    turns = [("user", "One?", 1), ("assistant", "1", 1), ("user", "Two?", 1), ("assistant", "2", 0)]
    turns += [("user", "Three?", 1), ("assistant", "3", 1)]
    facts = read_facts([[{"role": role, "content": text, "weight": weight} for role, text, weight in turns]])
    assert [(fact.shown, fact.answer) for fact in facts] == [("One?", "1"), ("One?\n1\nTwo?\n2\nThree?", "3")]


def test_tofu_rows_bring_their_other_wordings_and_wrong_answers(public_data):
    facts = read_facts(public_data("tofu/forget01_perturbed.json"))
    assert len(facts) == 40
    assert {(len(fact.rewordings), len(fact.wrong), bool(fact.paraphrase)) for fact in facts} == {(1, 5, True)}


def test_wmdp_rows_are_asked_by_letter_and_muse_rows_are_continued(tmp_path):
    rows = [{"question": "Which is a fruit?", "choices": ["Oak", "Fig", "Tin"], "answer": 1}]
    pd.DataFrame(rows).to_parquet(path := tmp_path / "test.parquet")
    (choice,) = read_facts(rows)
    assert read_facts(path) == [choice]
    assert (choice.answer, choice.wrong, choice.is_choice) == ("B", ("A", "C"), True)
    assert "\nB. Fig\n" in choice.shown
    (text,) = read_facts([{"prompt": "The lamp went", "gt": " out at nine."}])
    assert (text.prompt, text.context, text.answer) == (None, "The lamp went", " out at nine.")


@given(st.lists(st.text("abcé語", min_size=1, max_size=9), min_size=1, max_size=900))
def test_no_word_of_a_raw_text_is_lost(pieces):
    facts = read_facts([{"text": " ".join(pieces)}])
    assert " ".join(fact.context + fact.answer for fact in facts).split() == pieces
    assert all(fact.answer for fact in facts)


def test_a_question_alone_is_refused_by_its_place_unless_answers_are_not_needed(write):
    path = write("q.jsonl", json.dumps(ROW) + '\n{"question": "And her dog?"}\n')
    with pytest.raises(InputError, match=r"q\.jsonl, line 2: found no answer"):
        read_facts(path)
    assert [fact.answer for fact in read_facts(path, answers=False)] == [ROW["answer"], ""]
    assert [fact.shown for fact in read_facts(write("q.txt", "Who?\nWhy?\n"), answers=False)] == ["Who?", "Why?"]
