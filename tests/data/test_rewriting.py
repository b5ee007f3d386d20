import csv
import io
import json
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from truing.core.errors import InputError
from truing.data.conversations import COLUMNS
from truing.data.records import read_records
from truing.data.rewriting import RowFile

ROWS = [
    {"instruction": "Who is Zoë?", "output": 'Zoë said "hi",\nand left.'},
    {"instruction": "List: a, b]", "output": "{a} \\ b"},
    {"instruction": "And Zoë's cat?", "output": "It sleeps."},
]


def as_csv(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([ROWS[0], *(row.values() for row in rows)])
    return text.getvalue()


FORMATS = {
    "a.jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows),
    "b.jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "c.json": lambda rows: json.dumps(rows, indent=3, ensure_ascii=False),
    "d.json": lambda rows: json.dumps({"about": {"tags": ["x"]}, "data": rows, "version": 1.50}, indent=1) + "\n",
    "e.csv": as_csv,
    "f.CSV": lambda rows: "My rows\n\n" + as_csv(rows, ";"),
    "g.tsv": lambda rows: as_csv(rows, "\t"),
    "i.csv": lambda rows: f"```csv\n{as_csv(rows)}```\n",
    "j.txt": lambda rows: as_csv(rows, "\t"),
    "h.txt": lambda rows: "".join(f"  {json.dumps(row, ensure_ascii=False)}\n" for row in rows),
}


def saved_as(text, encoding, line_end):
    mark = "\ufeff" if encoding.startswith("+") else ""
    return (mark + text.replace("\n", line_end)).encode(encoding.lstrip("+"))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("+utf-8", "\r\n"), ("+utf-16-be", "\r\r\n"), ("cp1252", "\r")]
)
def test_the_result_is_the_file_as_it_would_have_been_without_the_other_rows(name, encoding, line_end, write, tmp_path):
    source = RowFile(write(name, saved_as(FORMATS[name](ROWS), encoding, line_end)))
    for keep in ([0, 1, 2], [0], [1, 2], [2, 0], [1]):
        written = source.write(tmp_path / "out", keep)
        assert written.name == "data" + Path(name).suffix
        assert written.read_bytes() == saved_as(FORMATS[name]([ROWS[i] for i in sorted(keep)]), encoding, line_end)


@pytest.mark.parametrize("name", FORMATS)
def test_an_edit_changes_the_values_of_the_named_rows_alone(name, write, tmp_path):
    source = RowFile(write(name, FORMATS[name](ROWS)))
    written = source.write(tmp_path, range(3), edit=lambda text: text.replace("Zoë", "[name]"), edited=[0, 1])
    masked = {key: value.replace("Zoë", "[name]") for key, value in ROWS[0].items()}
    assert written.read_text(encoding="utf-8") == FORMATS[name]([masked, *ROWS[1:]])


def test_an_edit_reaches_keys_and_sees_composed_accents(write, tmp_path):
    source = RowFile(write("rows.jsonl", '{"text": "Zoe\\u0308", "Zoë": ["Zoë"]}\n'))
    written = source.write(tmp_path, [0], edit=lambda text: text.replace("Zoë", "X"), edited=[0])
    assert written.read_text(encoding="utf-8") == '{"text": "X", "X": ["X"]}\n'


@pytest.mark.parametrize("make", [list, iter, pd.DataFrame])
def test_rows_from_python_become_json_lines(make, tmp_path):
    written = RowFile(make(ROWS)).write(tmp_path, [0, 2])
    assert written.name == "data.jsonl"
    assert [json.loads(line) for line in written.read_bytes().splitlines()] == [ROWS[0], ROWS[2]]


def test_blank_entries_and_joined_files_shift_no_row(write, tmp_path):
    assert json.loads(RowFile(write("a.json", '["one", " ", "two"]')).write(tmp_path, [1]).read_text()) == ["two"]
    joined = write("b.csv", "\ufefftext\r\none\r\n\r\n\ufefftext\r\ntwo\r\nthree\r\n")
    assert RowFile(joined).write(tmp_path, [1]).read_bytes() == "\ufefftext\r\ntwo\r\n".encode()


def test_what_cannot_be_written_is_refused(write, tmp_path):
    source = RowFile(write("rows.txt", "Zoë is here.\n".encode("cp1252")))
    with pytest.raises(InputError, match=r"No row of .*rows\.txt"):
        source.write(tmp_path, [])
    with pytest.raises(InputError, match="Save it as UTF-8"):
        source.write(tmp_path, [0], edit=lambda _: "█", edited=[0])


words = st.text('ab ,;"\\\n]}:é', min_size=1).map(lambda text: f"x{text}x")


@given(st.sampled_from(list(FORMATS)), st.lists(st.tuples(words, words, st.booleans()), max_size=5))
def test_the_written_file_reads_as_the_kept_records(name, drawn):
    rows = [ROWS[0], *({"instruction": first, "output": second} for first, second, _ in drawn)]
    keep = [0, *(index for index, (*_, is_kept) in enumerate(drawn, start=1) if is_kept)]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / name).write_bytes(saved_as(FORMATS[name](rows), "utf-8", "\r\n"))
        source = RowFile(path)
        again = read_records(source.write(Path(folder), keep), COLUMNS)
    assert [record.cells for record in again] == [source.records[index].cells for index in keep]
