"""Delimited text: an ordinary file gives what a clean one gives, and an ambiguous one says why."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truing import InputError
from truing.data import limits
from truing.data.tables import Table, read_table

HEADER = ["Patient ID", "Age", "Income", "Visit", "City", "Smoker", "Outcome"]
ROWS = [
    ["P1", "34", "41200.5", "2024-01-15", "Zürich", "true", "0"],
    ["P2", "51", "-1380.25", "2024-02-03", "Köln, Deutz", "false", "1"],
    ["P3", "47", "", "2024-03-28", "Paris", "false", "0"],
    ["P4", "29", "1250000.75", "2024-04-09", "", "true", "0"],
]
CLEAN = pd.DataFrame(
    {
        "Patient ID": ["P1", "P2", "P3", "P4"],
        "Age": [34, 51, 47, 29],
        "Income": [41200.5, -1380.25, np.nan, 1250000.75],
        "Visit": pd.to_datetime(["2024-01-15", "2024-02-03", "2024-03-28", "2024-04-09"]).as_unit("us"),
        "City": ["Zürich", "Köln, Deutz", "Paris", None],
        "Smoker": ["True", "False", "False", "True"],
        "Outcome": [0, 1, 0, 0],
    }
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "table.csv"

    def read(content: str | bytes) -> Table:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path)

    return read


def saved(rows, separator=",", **options) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **({"lineterminator": "\n"} | options)).writerows(rows)
    return text.getvalue()


def with_column(name, cells):
    place = HEADER.index(name)
    return [HEADER, *([*row[:place], cell, *row[place + 1 :]] for row, cell in zip(ROWS, cells, strict=True))]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    separator=st.sampled_from(",;\t|~"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    decimal=st.sampled_from(".,"),
    trailing=st.sampled_from([[], [""]]),
)
def test_every_dialect_gives_the_same_table(read, separator, encoding, line_end, quoting, decimal, trailing):
    rows = [[*row, *trailing] for row in with_column("Income", [row[2].replace(".", decimal) for row in ROWS])]
    table = read(saved(rows, separator, lineterminator=line_end, quoting=quoting).encode(encoding))
    pd.testing.assert_frame_equal(table.frame, CLEAN)
    assert (table.notes, table.dialect.separator, table.dialect.decimal) == ((), separator, decimal)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=20), st.sampled_from(".,"))
def test_numbers_are_read_to_the_last_bit(read, values, decimal):
    values = [0.5, *values]
    table = read(saved([["x", "y"], *([repr(value).replace(".", decimal), "a"] for value in values)], ";"))
    assert table.frame["x"].tolist() == values


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.text(alphabet=',;\t\n\n"  ..--0123459aeNA/:%(é', max_size=60))
def test_any_text_is_read_or_refused_in_words(read, text):
    try:
        frame = read(text).frame
    except InputError as error:
        refusal = str(error)
    else:
        assert len(frame)
        assert frame.columns.is_unique
        return
    assert "table.csv" in refusal


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        ([["Survey, 2024"], [], HEADER, *ROWS], "line 1, above"),
        ([["Exported", "2024-05-01"], ["Rows", "4"], HEADER, *ROWS], "lines 1 and 2, above"),
        ([["Who", "Who", "Money", "When", "Who", "Health", "Health"], HEADER, *ROWS], "line 1, above"),
        ([HEADER, ["", "years", "EUR", "", "", "", ""], *ROWS], "line 2, under the header"),
        ([HEADER, ["-"] * 7, *ROWS], "line 2, under the header"),
        ([HEADER, *ROWS[:2], HEADER, *ROWS[2:]], "line 4, where the header is repeated"),
        ([HEADER, *ROWS, ["Total", "161", "1289821", "", "", "", "1"], [], ["Source: us"]], "lines 6 and 8, below"),
    ],
)
def test_what_surrounds_the_table_is_left_out_and_named(read, rows, note):
    table = read(saved(rows))
    pd.testing.assert_frame_equal(table.frame, CLEAN)
    assert len(table.notes) == 1
    assert note in table.notes[0]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("Income", ["41,200.50", "-1,380.25", "n/a", "1,250,000.75"]),
        ("Income", ["41.200,5", "1.380,25-", "#DIV/0!", "1.250.000,75"]),
        ("Income", ["41\u00a0200,5", "\u22121 380,25", "?", "1\u202f250\u202f000,75"]),
        ("Income", ["$41'200.50", "($1380.25)", "-", "$12,50,000.75"]),
        ("Income", ["4.12005E+04", "-1380.25 €", "NaN", "+1250000.75"]),
        ("Age", ["34.0", " 51 ", "\uff14\uff17", "2.9e1"]),
        ("Visit", ["15/01/2024", "03/02/2024", "28/03/2024", "09/04/2024"]),
        ("Visit", ["1/15/2024", "2/3/2024", "3/28/2024", "4/9/2024"]),
        ("Visit", ["15 Jan 2024", "February 3, 2024", "2024/03/28", "2024-04-09T02:00:00+02:00"]),
        ("City", ["Zu\u0308rich", "Köln, Deutz ", "Paris", "NA"]),
        ("Smoker", ["TRUE", "False", "FALSE", "true"]),
    ],
)
def test_other_spellings_give_the_same_values(read, name, cells):
    table = read(saved(with_column(name, cells), ";"))
    pd.testing.assert_frame_equal(table.frame, CLEAN)
    assert table.notes == ()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sep=;\na;b\n1,5;x\n\n;\n2,5;y\n", {"a": [1.5, 2.5], "b": ["x", "y"]}),
        ("a  b\n1.5   x\n 2.5 y\n", {"a": [1.5, 2.5], "b": ["x", "y"]}),
        ("# by Ann, Bo\na,b\n1,2\n3,4\n", {"a": [1, 3], "b": [2, 4]}),
        ("0,1,2\n.5,.2,0\n.3,.4,1\n", {"0": [0.5, 0.3], "1": [0.2, 0.4], "2": [0, 1]}),
        ("M,0.4\nF,0.5\nM,0.2\n", {"column 1": ["M", "F", "M"], "column 2": [0.4, 0.5, 0.2]}),
        (",a,b\n0,x,5\n1,y,6\n", {"column 1": [0, 1], "a": ["x", "y"], "b": [5, 6]}),
        ('"a","b"\n"r1",0.5,"x"\n"r2",0.7,"y"\n', {"column 1": ["r1", "r2"], "a": [0.5, 0.7], "b": ["x", "y"]}),
        ("a,a\n1,2\n", {"a": [1], "a (2)": [2]}),
        ("zip,n\n01234,9007199254740993\n12345,1\n", {"zip": ["01234", "12345"], "n": [9007199254740993, 1]}),
        ("land,n\nNA,1\nDE,2\n", {"land": ["NA", "DE"], "n": [1, 2]}),
        ("knee,n\nTotal,1\nPart,2\nTotal,3\n", {"knee": ["Total", "Part", "Total"], "n": [1, 2, 3]}),
        ("y,x\nother,a\n2,b\n1,c\n1,d\n", {"y": ["other", "2", "1", "1"], "x": ["a", "b", "c", "d"]}),
        ("a;b\n1.234;0,5\n2.345;1,5\n", {"a": [1234, 2345], "b": [0.5, 1.5]}),
        ("a;b\n1.234;0.5\n2.345;1.5\n", {"a": [1.234, 2.345], "b": [0.5, 1.5]}),
        ('a,b\n"1,234",x\n987,y\n', {"a": [1234, 987], "b": ["x", "y"]}),
    ],
)
def test_small_files(read, text, expected):
    assert read(text).frame.to_dict("list") == expected


def test_a_stray_word_is_a_gap_whose_place_is_named_and_whose_value_is_not(read):
    table = read(saved(with_column("Income", ["41200.5", "-1380.25", "about 9", "1250000.75"])))
    pd.testing.assert_frame_equal(table.frame, CLEAN)
    assert table.notes == ("The column Income has no number at line 4, which counts as missing.",)


def test_dates_of_unknown_order_stay_text_unless_another_column_tells(read):
    alone = read("born,n\n01/02/2024,1\n03/04/2024,2\n")
    assert alone.frame["born"].tolist() == ["01/02/2024", "03/04/2024"]
    assert "whether the day or the month comes first" in alone.notes[0]
    told = read("born,seen\n01/02/2024,31/12/2024\n03/04/2024,30/12/2024\n")
    assert told.frame["born"].dt.month.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1,234;x\n2,345;y\n", "line 2, column a: 1,234 is either 1234 or a number with three decimals"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: 3 cells under 2 column names"),
        ('a,b\n1,"open\n2,x\n', "line 2: a cell that opens with a quote"),
        ("a,b\n", "has no rows of data"),
        (",,\n,,\n", "separators and no cells"),
        ("", "is empty"),
        ('[{"a": 1}]', "holds JSON"),
        ("<html><table>", "holds a web page"),
        (b"\x1f\x8b\x08\x00", "is a gzip archive"),
        ("a,b\n1,2\n" + "," * limits.MAX_COLUMNS + "x\n", "the limit is 32,000,000 cells"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_refused_with_their_place(read, content, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read(content)


def test_lines_keep_their_numbers_in_a_long_file(read):
    rows = [f"{number}.5,{number % 2}" for number in range(12_000)]
    rows[11_000] = "oops,1"
    table = read("x,y\n" + "\n".join(rows))
    assert table.frame["x"].iloc[-1] == 11_999.5
    assert "line 11002" in table.notes[0]


def test_a_missing_file_and_a_folder_are_named(tmp_path: Path):
    with pytest.raises(InputError, match=r"absent\.xlsx does not exist"):
        read_table(tmp_path / "absent.xlsx")
    with pytest.raises(InputError, match="is a folder"):
        read_table(tmp_path)


@pytest.mark.parametrize(
    ("saved", "written"), [("utf-8", "utf-8"), ("utf-8-sig", "utf-8-sig"), ("cp1252", "utf-8-sig")]
)
def test_a_table_is_written_with_a_byte_order_mark_unless_it_was_plain_utf8(write, saved, written):
    assert read_table(write("t.csv", "town,size\nKöln,1\nBonn,2\n".encode(saved))).dialect.encoding == written
