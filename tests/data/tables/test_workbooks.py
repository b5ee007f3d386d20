"""Workbooks: the right sheet, all that it hides, and a message for whatever is damaged or vast."""

import datetime
import zipfile
from pathlib import Path

import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from truing import InputError
from truing.core import progress
from truing.data import limits
from truing.data.prompts import read_prompts
from truing.data.records import read_records
from truing.data.tables import read_table

ROWS = [["Age", "Dose", "Outcome"], [34, 0.5, "ill"], [51, 1.234, "well"], [47, 2.25, "well"]]
EXPECTED = {"Age": [34, 51, 47], "Dose": [0.5, 1.234, 2.25], "Outcome": ["ill", "well", "well"]}
SHEET = "xl/worksheets/sheet1.xml"


def workbook(path: Path, sheets: dict, touch=lambda book: None, corner=(0, 0)) -> Path:
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(corner[0] + number, corner[1], row)
        touch(book)
    return path


def rewritten(path: Path, part: str, change) -> Path:
    with zipfile.ZipFile(path) as old:
        parts = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in (parts | {part: change(parts.get(part, b""))}).items():
            new.writestr(name, content)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "book.xlsx"


def test_a_table_is_found_under_a_title_away_from_the_corner(path):
    table = read_table(workbook(path, {"Data": [["Trial of 2024"], [], *ROWS, ["Total", 3.984]]}, corner=(2, 3)))
    assert table.frame.to_dict("list") == EXPECTED
    assert table.notes == ("Left out row 3, above the table.", "Left out row 9, below the table, as totals or remarks.")
    assert table.hidden == ()


def test_cells_of_mixed_types_are_brought_together(path):
    rows = [["Dose", "Seen", "Smoker"], [1.234, datetime.date(2024, 1, 2), True], ["2,5", "2024-03-04", "false"]]
    frame = read_table(workbook(path, {"Data": rows})).frame
    assert frame["Dose"].tolist() == [1.234, 2.5]
    assert frame["Seen"].dt.day.tolist() == [2, 4]
    assert frame["Smoker"].tolist() == ["True", "False"]


def test_a_cover_page_is_passed_over_and_two_tables_need_a_choice(path):
    table = read_table(workbook(path, {"About": [["Column", "Meaning"], ["Age", "in years"]], "Data": ROWS}))
    assert table.frame.to_dict("list") == EXPECTED
    assert "not About" in table.notes[0]
    workbook(path, {"Old data": ROWS[:2], "New data": ROWS})
    with pytest.raises(InputError, match=r"Old data, New data\. Name one with --sheet"):
        read_table(path)
    assert [len(read_table(path, sheet).frame) for sheet in ("New data", "old_data", "2")] == [3, 1, 3]
    with pytest.raises(InputError, match="Did you mean New data"):
        read_table(path, "New date")


def test_whatever_is_hidden_is_read_and_reported(path):
    def hide(book):
        data, raw = book.worksheets()
        raw.very_hidden()
        data.set_column(1, 1, None, None, {"hidden": True})
        data.set_column(5, 9, None, None, {"hidden": True})  # Empty, so nothing ships in them.
        data.set_row(2, None, None, {"hidden": True})
        data.write_comment(1, 0, "Mrs Smith")

    plain = read_table(workbook(path, {"Data": ROWS}))
    workbook(path, {"Data": ROWS, "Raw": ROWS}, hide)
    table = read_table(rewritten(path, "xl/pivotCache/pivotCacheRecords1.xml", lambda _: b"<r/>"))
    assert table.frame.to_dict("list") == EXPECTED
    assert table.hidden == (
        "the hidden sheet Raw",
        "the hidden column B of sheet Data",
        "the hidden row 3 of sheet Data",
        "a pivot table's own copy of its source rows",
        "comments on cells",
    )
    assert table.fingerprint() != plain.fingerprint()
    assert len(read_table(path, "Raw").frame) == 3


def test_a_formula_gives_its_result_or_a_note(path):
    workbook(path, {"Data": ROWS}, lambda book: book.worksheets()[0].write_formula(1, 1, "=1/2", None, 0.5))
    assert read_table(path).frame.to_dict("list") == EXPECTED
    table = read_table(rewritten(path, SHEET, lambda xml: xml.replace(b"</f><v>0.5</v>", b"</f><v/>")))
    assert table.frame["Dose"].isna().tolist() == [True, False, False]
    assert "no result for 1 formula" in table.notes[0]


def test_the_content_decides_and_not_the_name(tmp_path):
    assert read_table(workbook(tmp_path / "book.csv", {"Data": ROWS})).dialect.suffix == ".xlsx"
    (tmp_path / "export.xls").write_text("a\tb\n1\t2\n")
    assert read_table(tmp_path / "export.xls").frame.to_dict("list") == {"a": [1], "b": [2]}
    with pytest.raises(InputError, match="is no workbook, so it has no sheet"):
        read_table(tmp_path / "export.xls", "Data")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "is damaged"),
        (lambda path: path.write_text("Access denied"), "is damaged, or is no workbook"),
        (lambda path: rewritten(path, "xl/workbook.xml", lambda xml: xml[:300]), "is damaged"),
        (lambda path: rewritten(path, SHEET, lambda xml: xml[:-200]), "is damaged"),
        (lambda path: path.write_bytes(b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le")), "password"),
        (lambda path: workbook(path, {"Data": []}), "is empty"),
    ],
)
def test_a_spoilt_workbook_is_named(path, spoil, message):
    spoil(workbook(path, {"Data": ROWS}))
    with pytest.raises(InputError, match=f"book.xlsx.*{message}"):
        read_table(path)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from([SHEET, "xl/workbook.xml", "xl/sharedStrings.xml"]), st.floats(0, 0.999), st.binary(max_size=2))
def test_any_flaw_gives_a_table_or_a_message(tmp_path_factory, part, where, flaw):
    path = workbook(tmp_path_factory.getbasetemp() / "flawed.xlsx", {"Data": ROWS})
    rewritten(path, part, lambda xml: xml[: int(where * len(xml))] + flaw + xml[int(where * len(xml)) + 1 :])
    try:
        outcome = read_table(path).name
    except InputError as error:
        outcome = str(error)
    assert "flawed.xlsx" in outcome


def test_a_small_file_that_spans_a_vast_sheet_is_refused_unloaded(path):
    workbook(path, {"Data": ROWS}, lambda book: book.worksheets()[0].write("XFD1048576", 1))
    with pytest.raises(InputError, match="1,048,576 rows by 16,384 columns"):
        read_table(path)
    unplaced = b'<row r="900000">' + b"<c><v>1</v></c>" * 3000 + b"</row></sheetData>"
    rewritten(workbook(path, {"Data": ROWS}), SHEET, lambda xml: xml.replace(b"</sheetData>", unplaced))
    with pytest.raises(InputError, match="900,000 rows by 3,003 columns"):
        read_table(path)


def test_far_cells_that_are_only_formatted_do_not_count(path):
    workbook(path, {"Data": ROWS}, lambda book: book.worksheets()[0].write_blank("XFD1048576", None, book.add_format()))
    assert read_table(path).frame.to_dict("list") == EXPECTED


def test_a_small_file_that_unpacks_to_a_vast_one_is_refused(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2_000_000)
    rewritten(workbook(path, {"Data": ROWS}), SHEET, lambda xml: xml + b" " * 3_000_000)
    with pytest.raises(InputError, match="unpacks to 3 MB, and the limit is 2 MB"):
        read_table(path)
    with pytest.raises(InputError, match="unpacks to 3 MB"):
        read_table(workbook(path, {"Data": [["x" * 30_000]] * 101}))


def test_prompts_in_a_workbook_are_those_of_its_csv_file_and_are_placed_by_row(path):
    texts = ['Say "hello", twice.', "Two\nlines; one cell", 1984]
    rows = [["Support prompts"], [], ["No.", "Prompt"], *enumerate(texts, start=1)]
    prompts = read_prompts(workbook(path, {"Empty": [], "Prompts": rows}, corner=(1, 2)))
    assert prompts == read_prompts([str(text) for text in texts])
    assert [prompt.place for prompt in prompts] == [f"{path}, row {number}" for number in (5, 6, 7)]


def test_the_sheet_with_a_known_column_is_read_and_the_others_are_named(path, capsys):
    sheets = {"Read me": [["Version", 2]], "Asked": [["prompt"], ["Why?"]]}
    with progress.shown():
        assert read_prompts(workbook(path, sheets)) == read_prompts(["Why?"])
    assert "and not Read me." in capsys.readouterr().err


def test_a_lone_column_of_prompts_needs_no_header(path):
    texts = ["Where is my parcel, please?", "How do I pay; by card?"]
    assert read_prompts(workbook(path, {"Sheet1": [[text] for text in texts]})) == read_prompts(texts)


@settings(max_examples=25)
@given(st.lists(st.text('ab é,;|"\t\n', max_size=8).map(lambda text: f"x{text}y"), min_size=1, max_size=4))
def test_a_cell_of_text_comes_back_as_it_was_typed(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("typed") / "book.xlsx"
    records = read_records(workbook(path, {"Rows": [["text", "no"], *([text, 1] for text in texts)]}), ["text"])
    assert [record.text("text") for record in records] == texts


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"Old": [["prompt"], ["Why?"]], "New": [["prompt"], ["How?"]]}, "on the sheets Old and New. Save one"),
        ({"Sheet1": []}, "is empty"),
        ({"Sheet1": [["prompt"]]}, "has no rows"),
        ({"Sheet1": [["id", "prompt"], [1, "Why?"], [2, ""]]}, "row 3: found no prompt"),
    ],
)
def test_a_workbook_of_prompts_is_refused_where_rows_would_be_lost(path, sheets, message):
    with pytest.raises(InputError, match=message):
        read_prompts(workbook(path, sheets))


def test_a_prompt_that_is_a_formula_with_no_result_is_refused(path):
    workbook(path, {"Sheet1": [["prompt"], ["Why?"], ['="Why " & "not?"']]})
    with pytest.raises(InputError, match="no result for 1 formula"):
        read_prompts(rewritten(path, SHEET, lambda xml: xml.replace(b"<v>0</v>", b"")))
