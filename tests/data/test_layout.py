"""The reader of prompts and the reader of tables see the same table in a file."""

import subprocess
import sys

import pytest
import xlsxwriter

from truing import InputError
from truing.core import progress
from truing.data.prompts import read_prompts
from truing.data.rewriting import RowFile
from truing.data.tables import read_table

ROWS = [["prompt", "weight"], ["Say hello", 1], ["Say bye", 2], ["Ask why", 3]]
PROMPTS = [row[0] for row in ROWS[1:]]


@pytest.fixture
def saved(tmp_path, write):
    def saved(rows, form=","):
        if form != "xlsx":
            return write("rows.csv", "".join(form.join(map(str, row)) + "\n" for row in rows))
        with xlsxwriter.Workbook(path := tmp_path / "rows.xlsx") as book:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
        return path

    return saved


def prompts(path):
    return [prompt.text for prompt in read_prompts(path)]


@pytest.mark.parametrize("form", [*",;\t|~^", "xlsx"])
@pytest.mark.parametrize(
    "rows",
    [ROWS, [["Survey", ""], [], *ROWS], [*ROWS[:2], ROWS[0], *ROWS[2:]], [*ROWS, ["Total", 6]]],
    ids=["plain", "title", "repeated header", "total"],
)
def test_both_readers_find_the_same_rows(saved, rows, form):
    path = saved(rows, form)
    assert prompts(path) == read_table(path).frame["prompt"].tolist() == PROMPTS


def test_both_readers_obey_a_declared_separator(saved):
    path = saved([["sep=!"], *ROWS], "!")
    assert prompts(path) == read_table(path).frame["prompt"].tolist() == PROMPTS


@pytest.mark.parametrize(("cells", "total"), [("123", "6"), (["0,5", "1,25", "2"], "3,75"), ("abc", "3")])
def test_a_total_that_is_left_out_of_prompts_is_named(saved, cells, total, capsys):
    with progress.shown():
        assert prompts(saved([ROWS[0], *zip(PROMPTS, cells, strict=True), ["Total", total]], ";")) == PROMPTS
    assert "rows.csv: left out line 5, which is the total" in capsys.readouterr().err


@pytest.mark.parametrize("last", [["Total", 7], ["Sum", "maths"], ["Count"], ["Tell me a joke", ""], ["Add it", 6]])
def test_a_last_prompt_that_only_resembles_a_footer_is_kept(saved, last):
    assert prompts(saved([*ROWS, last])) == [*PROMPTS, last[0]]


def test_rows_under_a_total_are_refused(saved):
    with pytest.raises(InputError, match="line 5: a total with more rows under it"):
        prompts(saved([*ROWS, ["Total", 6], ["One more", ""]]))


def test_a_total_is_written_back_only_with_all_its_rows(saved):
    source = RowFile(path := saved([*ROWS, ["Total", 6]]))
    assert source.content(range(3)) == path.read_bytes()
    assert source.content([0, 2]) == b"prompt,weight\nSay hello,1\nAsk why,3\n"


@pytest.mark.parametrize("lines", [["Question: why so?", "Question: how so?"], ["Answer this now", "Tell a joke"]])
def test_colons_and_spaces_do_not_split_prompts(saved, lines):
    assert prompts(saved([[line] for line in lines])) == lines


def test_reading_prompts_imports_no_pandas(saved):
    code = (
        "import pathlib, sys; from truing.data.prompts import read_prompts;"
        "[read_prompts(pathlib.Path(name)) for name in sys.argv[1:]]; assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, saved(ROWS), saved(ROWS, "xlsx")], check=True)
