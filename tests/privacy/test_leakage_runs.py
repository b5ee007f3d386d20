import io
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from rich.console import Console

import truing
from truing.privacy.leakage.class_audit import ClassAudit
from truing.report.terminal import print_report


@pytest.fixture
def release(patients, oversample, tmp_path):
    path = tmp_path / "release.csv"
    oversample(patients).to_csv(path, index=False)
    return path


@pytest.fixture
def audit(tmp_path):
    def audit(subject, **options):
        return truing.audit(subject, **{"label": "Outcome", "out": tmp_path / "run", "quiet": True} | options)

    return audit


def test_no_file_of_the_run_holds_a_value(patients, release, audit, monkeypatch):
    monkeypatch.setattr("truing.privacy.leakage.membership.SHADOW_CLASSIFIERS", 2)
    report = audit(release, real=patients, limit=1, redact=False)
    text = "".join(path.read_text() for path in report.folder.rglob("*") if path.is_file())
    assert "25 real rows" in text
    assert not [income for income in patients["income"] if f"{income:.2f}".rstrip("0") in text]
    assert [(picture.x_label, picture.y_label) for picture in report.findings[0].pictures] == [("", "")]


def test_a_finished_run_is_not_measured_again(release, audit, monkeypatch):
    first = audit(release)
    monkeypatch.setattr(ClassAudit, "of", lambda *_, **__: pytest.fail("it was measured again"))
    assert audit(release).findings == first.findings


def test_the_order_of_the_rows_changes_no_figure(patients, oversample, leakage):
    release = oversample(patients, mixed=False).round(3)
    (first, records), (second, again) = leakage(release), leakage(release.iloc[::-1])
    assert (first.metrics, first.pictures) == (second.metrics, second.pictures)
    pd.testing.assert_frame_equal(records, again)


def test_records_are_written_when_a_finished_run_is_asked_for_them(release, audit, tmp_path):
    path = tmp_path / "private" / "records.csv"
    audit(release)
    audit(release, save_records=path)
    content = path.read_bytes()
    assert len(pd.read_csv(path)) == 25
    assert os.name == "nt" or path.stat().st_mode & 0o077 == 0
    audit(release, save_records=path)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("notes.csv", "already exists"),
        ("release.csv", "already exists"),
        (".", "is a folder"),
        ("records.xlsx", "comma-separated"),
        ("notes.csv/records.csv", "cannot write in"),
    ],
)
def test_a_bad_place_for_records_is_refused_before_the_run(name, message, release, audit, tmp_path):
    (tmp_path / "notes.csv").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(truing.InputError, match=message):
        audit(release, save_records=tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_config_file_cannot_ask_for_the_records(release, audit):
    with pytest.raises(truing.InputError, match="cannot come from a config file"):
        audit(release, config={"checks": {"smote-leakage": {"save_records": "records.csv"}}})


def test_records_are_plain_whatever_the_dialect_of_the_release(patients, oversample, audit, tmp_path):
    rows = oversample(patients).assign(remark="=1+1")
    rows.to_csv(tmp_path / "release.csv", sep=";", decimal=",", index=False)
    audit(tmp_path / "release.csv", save_records=tmp_path / "records.csv")
    records = pd.read_csv(tmp_path / "records.csv")
    assert sorted(records["income"]) == sorted(patients["income"][patients["Outcome"] == "rare"])
    assert not records["remark"].str.startswith("=").any()


def test_what_a_workbook_hides_and_how_it_was_read_are_reported(patients, audit, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet("Data")
        for line, cells in enumerate([["Patients"], [], patients.columns, *patients.to_numpy()]):
            sheet.write_row(line, 0, cells)
        book.add_worksheet("Raw").hide()
    report = audit(tmp_path / "book.xlsx")
    notes = " ".join(report.findings[0].notes)
    assert "hidden sheet Raw" in notes
    assert "above the table" in notes
    console = Console(file=io.StringIO(), width=400)
    print_report(report, console)
    assert "hidden sheet Raw" in console.file.getvalue()


@pytest.mark.parametrize(
    ("change", "label", "message"),
    [
        (lambda rows: rows, "outcom", "Did you mean Outcome"),
        (lambda rows: rows, None, "needs --label.*It could be Outcome"),
        (lambda rows: rows, "income", "too many to be classes.*It could be Outcome"),
        (lambda rows: rows.assign(Outcome="same"), "Outcome", "only one class"),
        (lambda rows: rows.assign(Outcome=np.nan), "Outcome", "is empty"),
        (lambda rows: rows[["Outcome"]].assign(ward="north"), "Outcome", "no numeric column"),
        (lambda rows: rows.head(9), "Outcome", "too few rows"),
    ],
)
def test_a_table_that_cannot_be_tested_gets_a_clear_message(change, label, message, patients, tmp_path):
    with pytest.raises(truing.InputError, match=message):
        truing.check("smote-leakage", change(patients), label=label, out=tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()


def test_the_command_fails_a_leak_and_imports_no_torch(patients, release, tmp_path):
    patients.to_csv(tmp_path / "real.csv", index=False)
    script = (
        "import sys; from truing.cli import run; from truing.privacy.leakage import membership;"
        "membership.SHADOW_CLASSIFIERS = 2; code = run(sys.argv[1:]); print(code, 'torch' in sys.modules)"
    )
    arguments = [
        "audit",
        release,
        "--label",
        "outcome",
        "--real",
        "real.csv",
        "--limit",
        "1",
        "--save-records",
        "r.csv",
    ]
    result = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines()[-1] == "1 False", result.stderr
