"""DataFrames, Parquet files, writing, and the table as a subject."""

import csv
import subprocess
import sys
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import truing
from truing import InputError
from truing.data import limits
from truing.data.tables import Table, read_table, write_table

SUFFIXES = [".csv", ".tsv", ".xlsx", ".parquet"]


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "Blood Pressure": [120.5, None, 99.25],
            "visits": [1.0, 2.0, 3.0],
            "=note": ["=1+1", "@home", None],
            "seen": pd.to_datetime(["2024-01-31 08:30", None, "1899-05-06 00:00"]),
            "smoker": [True, False, True],
            "Outcome": pd.Categorical(["-ve", "+ve", "-"]),
        },
        index=[7, 7, 2],
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_format_gives_back_what_was_written(frame, tmp_path, suffix):
    table, path = read_table(frame), tmp_path / f"data{suffix}"
    write_table(table.frame, path)
    again = truing.load(path)
    pd.testing.assert_frame_equal(again.frame, table.frame)
    assert again.fingerprint() == table.fingerprint()
    assert list(tmp_path.iterdir()) == [path]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.text("'=+-@{}\",;\n é_x01", max_size=6), min_size=1, max_size=4), st.sampled_from(SUFFIXES))
def test_any_text_survives_writing(tmp_path_factory, texts, suffix):
    words = [*texts, "one", "two", "three", "four", "five", "six"]
    table = read_table(pd.DataFrame({"n": np.arange(len(words)) + 0.5, "text": words}))
    path = tmp_path_factory.getbasetemp() / f"text{suffix}"
    write_table(table.frame, path)
    pd.testing.assert_frame_equal(read_table(path).frame, table.frame)


def test_no_spreadsheet_would_run_the_text(frame, tmp_path):
    for name in ("data.xlsx", "data.csv"):
        write_table(read_table(frame).frame, tmp_path / name)
    sheet = zipfile.ZipFile(tmp_path / "data.xlsx").read("xl/worksheets/sheet1.xml")
    assert b"<t>=1+1</t>" in sheet
    assert b"<f" not in sheet
    cells = pd.read_csv(tmp_path / "data.csv")
    assert cells["'=note"].tolist()[:2] == ["'=1+1", "'@home"]
    assert cells["Outcome"].tolist() == ["'-ve", "'+ve", "-"]


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_a_formula_cannot_break_out_of_its_cell(tmp_path, suffix):
    texts = [f"a{gap}=1+1" for gap in ("\r", "\n", "\r\n", "\t", ",", '",')]
    write_table(pd.DataFrame({"text": texts, "n": 1}), path := tmp_path / f"data{suffix}")
    with path.open(newline="") as file:
        assert [row[0] for row in csv.reader(file, "excel" if suffix == ".csv" else "excel-tab")] == ["text", *texts]


def test_a_copy_keeps_the_dialect_only_when_asked(tmp_path):
    (source := tmp_path / "in.csv").write_bytes("Größe;Ort\r\n-1,5;Köln\r\n".encode("cp1252"))
    table, copy = read_table(source), tmp_path / "out.csv"
    write_table(table.frame, copy, like=table)
    assert copy.read_bytes() == "Größe;Ort\r\n-1,5;Köln\r\n".encode("utf-8-sig")
    write_table(table.frame, copy)
    assert copy.read_bytes() == "Größe,Ort\n-1.5,Köln\n".encode()


def test_a_live_frame_is_never_changed(frame):
    before = frame.copy()
    table = truing.load(frame)
    table.frame.iloc[0, 0] = -1
    pd.testing.assert_frame_equal(frame, before)
    assert truing.load(table) is table
    assert table.fingerprint() != read_table(frame).fingerprint()


def test_every_kind_of_column_becomes_one_of_the_few():
    given = {
        "nullable": pd.array([1, None], dtype="Int64"),
        "short": np.float32([0.1, np.inf]),
        "money": [Decimal("1.1"), Decimal(2)],
        "coded": pd.Categorical([1, 2]),
        "typed": ["1.5", "2"],
        "zoned": pd.date_range("2020", periods=2, tz="CET"),
        "span": pd.to_timedelta([1, 2], unit="D"),
        "nested": [[1], b"\xff"],
        7: [None, None],
    }
    frame = read_table(pd.DataFrame(given, index=pd.Index([5, 6], name="id"))).frame
    assert frame.dtypes.astype(str).to_dict() == {
        "id": "int64",
        "nullable": "float64",
        "short": "float32",
        "money": "float64",
        "coded": "int64",
        "typed": "float64",
        "zoned": "datetime64[us]",
        "span": "str",
        "nested": "str",
        "7": "float64",
    }
    assert frame["short"].isna().tolist() == [False, True]


def test_a_damaged_or_vast_parquet_file_is_refused(tmp_path, monkeypatch):
    pd.DataFrame({"text": ["x" * 30_000] * 101}).to_parquet(path := tmp_path / "data.parquet")
    assert len(read_table(path).frame) == 101
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2_000_000)
    with pytest.raises(InputError, match="unpacks to 3 MB"):
        read_table(path)
    monkeypatch.setattr(limits, "MAX_CELLS", 100)
    with pytest.raises(InputError, match="101 rows by 1 columns"):
        read_table(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"data\.parquet is damaged"):
        read_table(path)


def test_a_column_is_found_in_any_case_and_a_wrong_one_names_the_nearest(frame):
    table = read_table(frame)
    assert {table.column(name) for name in ("blood_pressure", "BLOODPRESSURE", " Blood Pressure")} == {"Blood Pressure"}
    for wrong in ("Outcom", "OUTCOMES"):
        with pytest.raises(InputError, match=f"no column called '{wrong}'. Did you mean Outcome?"):
            table.column(wrong)
    twins = Table("twins", pd.DataFrame(columns=["age", "Age"]))
    assert twins.column("Age") == "Age"
    with pytest.raises(InputError, match="several columns like 'AGE'"):
        twins.column("AGE")


def test_identifiers_are_told_from_measurements():
    random, size = np.random.default_rng(0), 100
    identifiers = {
        "PatientID": random.integers(0, 40, size),
        "row": random.permutation(size) + 1000,
        "contact": [f"p{number % 30}@example.org" for number in range(size)],
        "code": [f"K{number}" for number in range(size)],
        "Last name": [f"N{number % 50}" for number in range(size)],
    }
    others = {
        "lipid": random.normal(size=size),
        "income": random.choice(10**6, size, replace=False),
        "age": random.integers(18, 90, size),
        "class_id": random.integers(0, 3, size),
        "phone_minutes": random.integers(0, 900, size),
        "city": random.choice(["Paris", "Rome"], size),
    }
    assert read_table(pd.DataFrame(identifiers | others)).identifiers == tuple(identifiers)


def test_a_missing_file_is_taken_for_a_table_by_its_name(tmp_path):
    with pytest.raises(InputError, match=r"release\.XLSX does not exist"):
        truing.audit(tmp_path / "release.XLSX", label="Outcome")


def test_listing_imports_no_pandas():
    script = (
        "import sys; from truing.cli import run; run(['list']); run(['--help']); assert 'pandas' not in sys.modules"
    )
    assert (
        "rebalance" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )
