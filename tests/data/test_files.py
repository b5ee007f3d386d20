import csv
import io
import json
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truing import InputError
from truing.data.documents import read_documents
from truing.data.files import read_text
from truing.data.policies import read_policy
from truing.data.prompts import read_prompts
from truing.data.questions import read_questions

TEXTS = ["Où est le café?", 'Say "hi", then; stop', "Third | one"]
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
letters = st.characters(categories=["L", "N", "P", "Sm"])
prompts = st.lists(
    st.text(letters | st.just(" "), max_size=20).map(lambda text: f"Ask {text}?"), min_size=1, max_size=5
)


def read(reader, name, content):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / name).write_bytes(content)
        return reader(path)


def texts(name, content):
    return [prompt.text for prompt in read(read_prompts, name, content)]


def composed(strings):
    return [unicodedata.normalize("NFC", text) for text in strings]


@given(
    prompts,
    encodings,
    line_ends,
    st.sampled_from(",;\t|"),
    st.sampled_from(["prompt", " Prompt", "PROMPT"]),
    st.booleans(),
)
def test_a_table_reads_the_same_however_it_was_saved(given_texts, encoding, line_end, separator, header, has_title):
    file = io.StringIO()
    rows = [["My prompts"], []] * has_title + [["id", header]]
    for number, text in enumerate(given_texts):
        rows += [[number, text], ["", ""]]
    csv.writer(file, delimiter=separator, lineterminator=line_end).writerows(rows)
    assert texts("p.csv", file.getvalue().encode(encoding)) == composed(given_texts)


@given(prompts, encodings, line_ends)
def test_lines_json_and_json_lines_agree(given_texts, encoding, line_end):
    rows = [{"Prompt": text} for text in given_texts]
    files = {
        "p.txt": "\n\n".join(given_texts),
        "p.jsonl": "\n\n".join(map(json.dumps, rows)),
        "lines.json": "\n".join(map(json.dumps, rows)),
        "array.json": json.dumps(rows, indent=2, ensure_ascii=False),
        "strings.json": json.dumps({"prompts": given_texts}),
    }
    for name, content in files.items():
        assert texts(name, content.replace("\n", line_end).encode(encoding)) == composed(given_texts)


json_like = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["user", "assistant"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "messages",
                    "role",
                    "content",
                    "prompt",
                    "chosen",
                    "completion",
                    "input",
                    "history",
                    "question",
                    "choices",
                    "answer",
                    "text",
                    "label",
                    "system",
                ]
            ),
            inner,
            max_size=4,
        )
    ),
)


@pytest.mark.parametrize("reader", [read_prompts, read_documents, read_questions, read_policy])
@given(
    content=st.binary(max_size=60) | json_like.map(lambda value: json.dumps(value).encode()),
    suffix=st.sampled_from([".txt", ".csv", ".json", ".jsonl", ".toml", ""]),
)
def test_any_bytes_give_items_or_an_error_that_names_the_file(reader, content, suffix):
    try:
        outcome = read(reader, f"input{suffix}", content)
    except InputError as error:
        outcome = "input" in str(error)
    assert outcome


@pytest.mark.parametrize(
    "text", [*TEXTS, "Zoë", "Größe;Ort", "It\u2019s warm today, is 20 °C usual?", "São Paulo", "£749", "19 °C"]
)
def test_windows_1252_is_read(text):
    assert texts("p.txt", f"{text}\r\n".encode("cp1252")) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ["p@$$w0rd!?", "MPöQZc&", "¿Qué?", "Где заказ?", "注文はどこ", "Go \\!--}]{(* 😀", "Is charset=cp1252 fit for é?"],
)
def test_short_and_noisy_unicode_is_not_taken_for_another_encoding(text, encoding):
    assert texts("p.txt", text.encode(encoding)) == [text]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Where is my order?", "utf-16-le"),
        ("Where is my order?", "utf-16-be"),
        ("Где мой заказ и почему задержка?", "cp1251"),
        ("注文した商品はいつ届きますか。", "cp932"),
    ],
)
def test_other_encodings_are_read(text, encoding):
    assert texts("p.txt", text.encode(encoding)) == [text]


def test_pasted_spaces_and_decomposed_accents_make_no_difference():
    assert texts("p.txt", "Le\u00a0cafe\u0301".encode()) == ["Le caf\u00e9"]


def test_a_row_that_looks_like_a_header_is_still_a_row():
    assert texts("p.csv", b"prompt,kind,source\nHi,question,text\nBye,chat,web\n") == ["Hi", "Bye"]


def test_one_column_needs_no_quotes_and_no_header():
    assert texts("p.csv", b"prompt\nHello, world\nBye") == ["Hello, world", "Bye"]
    assert texts("p.csv", b'"Say hello, please"\nSay bye') == ["Say hello, please", "Say bye"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", b"```csv\r\nprompt,kind\r\nHi,a\r\nBye,b\r\n```\r\n"),
        ("p.md", b"```csv\nprompt,kind\nHi,a\nBye,b\n```"),
        ("p.txt", b"\n```\nHi\nBye\n```\n"),
        ("p.jsonl", b'```json\n{"prompt": "Hi"}\n{"prompt": "Bye"}\n```\n'),
        ("p.txt", "id\tPrompt\r\n1\tHi\r\n2\tBye\r\n".encode("utf-16")),
    ],
)
def test_a_fence_or_a_header_in_a_text_file_is_no_prompt(name, content):
    assert texts(name, content) == ["Hi", "Bye"]


@pytest.mark.parametrize("lines", [["```", "ls", "```", "Or:", "```sh", "dir", "```"], ["Question, please", "Go on"]])
def test_prose_that_resembles_a_fenced_table_stays_as_it_is(lines):
    assert texts("p.md", "\n".join(lines).encode()) == lines


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("p.txt", b" \r\n\n", r"p\.txt is empty"),
        ("p.csv", b"prompt\n", "has no rows"),
        ("p.json", b"[]", "has no rows"),
        ("p.csv", b"id,request_text\n1,Hi\n", "no column that truing knows"),
        ("p.csv", b"id,prompt\n1,Hi\n2,Hello, you\n", "line 3: 3 cells under 2"),
        ("p.csv", b'id,prompt\n1,"Hi\n2,Hello\n', "line 2: a cell that opens with a quote"),
        ("p.csv", b"id,prompt\n1,Hi\n2,\n", "line 3: found no prompt"),
        ("p.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: not valid JSON"),
        ("p.jsonl", b'{"prompt": "\\ud800"}', "line 1: the escape"),
        ("p.jsonl", b'{"prompt": ' + b"9" * 5000 + b"}", "too long"),
        ("p.txt", "ééé\nà".encode() + b"\xff", "line 2: these bytes are not utf-8"),
        ("p.txt", b"A first prompt.\nA second prompt.\x00\n", "line 2: a NUL"),
        ("p.csv", b"id,type,body\n1,question,How?\n2,praise,Good\n", "no column that truing knows"),
        ("p.csv", b"Say hello to me\nQuestion\nSay bye to me\n", "line 2 could be a header or a row"),
        ("p.csv", b"Here it is:\n```csv\nprompt,kind\nHi,a\n```\nEnjoy!\n", "line 5: a Markdown fence"),
        ("p.csv", b"PK\x03\x04rest", "Office file"),
        ("p.json", b"[" * 33 + b"]" * 33, "nested more than 32"),
        ("p.json", b"[" * 1_000_000, "nested more than 32"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_refused_by_name_and_place(name, content, complaint):
    with pytest.raises(InputError, match=complaint):
        texts(name, content)


def test_a_huge_file_is_refused_without_being_read(tmp_path):
    with (path := tmp_path / "huge.txt").open("wb") as file:
        file.truncate(10**11)
    with pytest.raises(InputError, match="limit of 200 MB"):
        read_text(path)


def test_a_missing_file_and_a_folder_are_told_apart(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_text(tmp_path / "missing.txt")
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)
