"""The `disclosure` check: releases that expose people fail, and sound ones pass."""

import hashlib
import subprocess
import sys
from itertools import count, product

import numpy as np
import pandas as pd
import pytest

import truing
from truing import InputError
from truing.core import stats
from truing.privacy.disclosure import comparison, controls, matching

SIZE = 500
NUMBERS = ["age", "weight", "pulse", "sodium", "glucose"]


def people(seed, size=SIZE):
    rng = np.random.default_rng(seed)
    age = rng.normal(60, 14, size)
    return pd.DataFrame(
        {
            "age": age.round(1),
            "weight": rng.normal(60 + age / 4, 11).round(1),
            "pulse": rng.normal(80, 14, size).round(),
            "sodium": rng.normal(138, 5, size).round(),
            "glucose": np.where(rng.random(size) < 0.2, np.nan, rng.lognormal(1.7, 0.3, size).round(2)),
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=size), "D"),
            "sex": rng.choice(["female", "male"], size),
            "ward": rng.choice(list("abcdef"), size),
            "outcome": np.where(rng.random(size) < 0.12, "ill", "well"),
        }
    )


REAL, OTHERS, HOLDOUT = people(0), people(1), people(2)
EMAILS = [f"person{number}@example.org" for number in range(SIZE)]


def noisy(frame, share):
    noise = np.random.default_rng(0).normal(size=(len(frame), len(NUMBERS))) * share * REAL[NUMBERS].std().to_numpy()
    return frame.assign(**frame[NUMBERS] + noise)


@pytest.fixture
def disclosure(tmp_path):
    runs = count()

    def disclosure(release, real=REAL, **options):
        out = tmp_path / str(next(runs))
        return truing.check("disclosure", release, real=real, out=out, quiet=True, **options).findings[0]

    return disclosure


@pytest.mark.parametrize(
    ("release", "says"),
    [
        (REAL, "exact copies of 500 of 500"),
        (pd.concat([OTHERS[25:], REAL[:25]]), "exact copies of 25 of 500"),
        (pd.concat([OTHERS, REAL[7:8]]), "near copies of 1 of 500"),
        (REAL[REAL.outcome == "well"].drop(columns="seen"), "exact copies"),
        (pd.concat([OTHERS, noisy(REAL[:40], 0.02)]), "near copies"),
        (OTHERS.assign(**REAL[["weight", "pulse", "sodium"]]), "the very weight, pulse and sodium"),
        (REAL.assign(weight=REAL.weight * 2.2, sex=REAL.sex.str.upper()).rename(columns=str.title), "copies of 500"),
        (OTHERS.assign(contact=EMAILS), "direct identifiers: contact"),
    ],
)
def test_a_release_that_exposes_people_fails(disclosure, release, says):
    finding = disclosure(release)
    assert finding.verdict == "fail"
    assert says in finding.summary
    assert "repair rebalance REAL_TABLE --method dp" in finding.repair


@pytest.mark.parametrize("holdout", [None, HOLDOUT], ids=["peers", "holdout"])
@pytest.mark.parametrize("release", [people(3, 1500), people(3, 150), OTHERS.assign(id=range(SIZE))], ids=len)
def test_other_people_pass(disclosure, release, holdout):
    finding = disclosure(release, holdout=holdout)
    assert finding.verdict == "pass"
    assert finding.metrics["membership_auc"].value == pytest.approx(0.5, abs=0.06)


def test_every_attack_succeeds_on_a_copy(disclosure):
    metrics = disclosure(REAL, holdout=HOLDOUT).metrics
    for name in ("membership_auc", "singling_out", "linkability_risk", "inference_risk"):
        assert (metrics[name].value, metrics[name].verdict) == (pytest.approx(1, abs=0.02), "fail")


def test_known_columns_show_which_secret_they_give_away(disclosure):
    finding = disclosure(OTHERS.assign(**REAL[["age", "seen", "ward"]]), known="Age,seen")
    assert "it gives away ward" in finding.summary
    assert {row[1] for row in finding.tables[0].rows[1:]} == {"age and seen"}


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_equal_rows_are_natural_among_few_categories(disclosure, is_one_hot):
    grid = pd.DataFrame(product("abcd", "abcd", "abcd", "abc", "abc", "abc")).add_prefix("c")
    grid = pd.get_dummies(grid, dtype=int) if is_one_hot else grid
    real = grid.sample(SIZE, random_state=0)
    finding = disclosure(grid.sample(SIZE, replace=True, random_state=1), real)
    assert finding.verdict == "pass"
    assert finding.metrics["exact_copies"].value > 0.2
    assert disclosure(real, real).verdict == "fail"


def test_a_table_of_common_rows_fails_only_as_itself(disclosure):
    columns = ["sex", "ward", "outcome"]
    assert disclosure(OTHERS[columns], REAL[columns]).verdict == "pass"
    assert disclosure(REAL[columns], REAL[columns]).verdict == "fail"


def test_shuffled_columns_still_list_who_was_there(disclosure):
    numbers = np.random.default_rng(0).choice(10**8, SIZE, replace=False)
    assert "own value of chart" in disclosure(OTHERS.assign(chart=numbers[::-1]), REAL.assign(chart=numbers)).summary


def test_people_who_repeat_in_the_real_rows_are_no_excuse(disclosure):
    assert "exact copies" in disclosure(pd.concat([OTHERS, REAL[:25]]), pd.concat([REAL, REAL])).summary
    visits = pd.concat([REAL, noisy(REAL, 0.01)]).assign(patient_id=[*range(SIZE)] * 2)
    assert "near copies" in disclosure(pd.concat([OTHERS, noisy(REAL[:40], 0.03)]), visits).summary


def test_identifiers_fail_if_they_are_the_real_ones(disclosure):
    real = REAL.assign(email=EMAILS)
    assert "real people's values of email" in disclosure(OTHERS.assign(email=EMAILS), real).summary
    assert disclosure(OTHERS.assign(email=[f"x{email}" for email in EMAILS]), real).verdict == "pass"


def test_the_release_alone_never_passes(disclosure):
    finding = disclosure(OTHERS, None)
    assert finding.verdict == "inconclusive"
    assert "--real" in finding.advice[0]
    assert disclosure(OTHERS.assign(surname=[f"n{number % 90}" for number in range(SIZE)]), None).verdict == "fail"
    assert "20 distinctive rows" in disclosure(pd.concat([OTHERS, *[OTHERS[:20]] * 5]), None).summary
    assert disclosure(OTHERS[["sex", "ward", "outcome"]], None).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("release", "says"),
    [
        (OTHERS.rename(columns={"weight": "mass"}), "no column like mass"),
        (OTHERS.assign(age=OTHERS.age * 12, weight=OTHERS.weight * 2.2), "age and weight seem to be in other units"),
        (OTHERS.assign(sex=OTHERS.sex.str[0], age=OTHERS.age.map("{:.0f} years".format)), "age and sex are of another"),
    ],
)
def test_columns_that_differ_are_named_and_keep_it_from_passing(disclosure, release, says):
    finding = disclosure(release)
    assert finding.verdict == "inconclusive"
    assert says in finding.summary


def test_one_column_in_other_units_is_converted_and_named(disclosure):
    finding = disclosure(OTHERS.assign(weight=OTHERS.weight * 2.2))
    assert finding.verdict == "pass"
    assert any("weight seem to be in other units" in note for note in finding.notes)


def test_a_workbook_that_ships_another_sheet_does_not_pass(disclosure, tmp_path):
    with pd.ExcelWriter(tmp_path / "release.xlsx") as book:
        OTHERS.to_excel(book, sheet_name="Release", index=False)
        REAL.to_excel(book, sheet_name="Raw", index=False)
    assert "also ships the sheet Raw" in disclosure(tmp_path / "release.xlsx", sheet="Release").summary


def test_a_holdout_that_is_no_control_is_named(disclosure):
    assert any(
        "100 rows of --holdout" in note for note in disclosure(OTHERS, holdout=pd.concat([HOLDOUT, REAL[:100]])).notes
    )
    assert "500 rows of --holdout" in disclosure(HOLDOUT, holdout=HOLDOUT).summary
    older = disclosure(OTHERS, holdout=HOLDOUT.assign(age=HOLDOUT.age + 18, pulse=HOLDOUT.pulse + 18, ward="a"))
    assert older.verdict == "pass"
    assert any("no fair control" in note for note in older.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout": REAL}, "500 of them are in DataFrame too"),
        ({"holdout": HOLDOUT.drop(columns="age")}, "lacks age"),
        ({"known": "agee"}, "Did you mean age"),
        ({"real": REAL.add_prefix("x")}, "has none of the columns"),
        ({"real": None, "known": "age"}, "--known is for --real"),
    ],
)
def test_bad_input_is_refused(disclosure, options, message):
    with pytest.raises(InputError, match=message):
        disclosure(OTHERS, **options)


@pytest.mark.parametrize("columns", [["age"], ["sex"], list(REAL)])
@pytest.mark.parametrize("rows", [1, 25])
def test_a_tiny_copy_never_passes(disclosure, columns, rows):
    assert disclosure(REAL[columns][:rows], REAL[columns][:rows]).verdict != "pass"


def test_the_search_of_large_tables_finds_copies_too(disclosure, monkeypatch):
    monkeypatch.setattr(matching, "_MAX_PAIRS", 0)
    monkeypatch.setattr(controls, "_MAX_TABLE_ROWS", 400)
    finding = disclosure(pd.concat([OTHERS, noisy(REAL[:50], 0.001)]), limit=300)
    assert finding.metrics["near_copies"].value == pytest.approx(0.1, abs=0.03)
    assert finding.verdict == "fail"
    assert disclosure(OTHERS, limit=300).verdict == "pass"


def test_an_audit_needs_no_label_or_torch_and_stores_no_value(tmp_path):
    REAL.assign(email=EMAILS).to_csv(tmp_path / "real.csv", index=False)
    script = """
import sys, truing
report = truing.audit("real.csv", real="real.csv", out="run")
assert [one.verdict for one in report.findings] == ["fail", "skipped"] and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    text = "".join(path.read_text() for path in (tmp_path / "run").rglob("*.*"))
    assert "Columns that drive the risk" in text
    assert not any(value in text for value in ("@example.org", "female", f"{REAL.seen[0]:%Y-%m-%d}"))


def test_the_interval_of_a_difference_is_newcombes():
    """The first example of Newcombe (1998), method 10."""
    assert stats.difference(stats.share(56, 70), stats.share(48, 80)).interval() == pytest.approx(
        (0.0524, 0.3339), abs=1e-4
    )


def test_a_row_of_zeros_that_many_share_is_no_person(disclosure):
    def doses(seed):
        rng = np.random.default_rng(seed)
        return pd.DataFrame(rng.lognormal(size=(SIZE, 5)).round(3) * (rng.random((SIZE, 1)) < 0.7)).add_prefix("dose")

    assert disclosure(doses(1), doses(0)).verdict == "pass"
    assert disclosure(doses(1), None).verdict == "inconclusive"
    assert disclosure(pd.concat([doses(1), doses(0)[:25]]), doses(0)).verdict == "fail"


def test_other_people_pass_in_a_wide_table(disclosure):
    genes = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 200)).round(3)).add_prefix("gene")
    finding = disclosure(genes[300:], genes[:300])
    assert finding.verdict == "pass"
    assert finding.metrics["membership_auc"].value == pytest.approx(0.5, abs=0.1)


def test_copied_columns_are_found_among_many(disclosure):
    genes = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 80)).round(3)).add_prefix("gene")
    genes[["gene70", "gene71", "gene72"]] = genes[["gene70", "gene71", "gene72"]].round(2)
    release = genes[200:].assign(**{name: genes[name][:200].array for name in ("gene70", "gene71", "gene72")})
    assert disclosure(release, genes[:200]).metrics["partial_copies"].verdict == "fail"


def test_one_common_row_is_no_partial_copy(disclosure):
    assert disclosure(OTHERS[:2]).metrics["partial_copies"].verdict != "fail"


def visits(frame, seed):
    """Three rows for each person, in which only the pulse and the sodium differ."""
    rows, rng = pd.concat([frame] * 3), np.random.default_rng(seed)
    return rows.assign(**{name: rows[name] + rng.integers(-9, 10, len(rows)) for name in ("pulse", "sodium")})


@pytest.mark.parametrize("has_key", [True, False])
def test_a_persons_other_visits_do_not_hide_their_copy(disclosure, has_key):
    real = visits(REAL[:250], 0)
    real = real.assign(id=real.index * 7) if has_key else real
    assert "near copies" in disclosure(visits(pd.concat([REAL[:25], OTHERS[25:250]]), 1), real).summary
    assert disclosure(visits(OTHERS[:250], 1), real).verdict == "pass"


def test_visits_that_are_too_many_to_link_need_a_key(disclosure, monkeypatch):
    monkeypatch.setattr(comparison, "MAX_LINKED_ROWS", 100)
    finding = disclosure(OTHERS, visits(REAL[:250], 0))
    assert finding.verdict == "inconclusive"
    assert "--person-id" in finding.advice[0]


@pytest.mark.parametrize("rounding", [np.round, np.floor])
def test_rounding_does_not_hide_a_copy(disclosure, rounding):
    def coarse(frame):
        return frame[["sex", "ward"]].assign(**rounding(frame[["age", "weight", "pulse", "sodium"]] / 5) * 5)

    finding = disclosure(coarse(pd.concat([REAL[:150], OTHERS[150:]])))
    assert "exact copies" in finding.summary
    assert any("rounded alike" in note for note in finding.notes)
    assert disclosure(coarse(OTHERS), holdout=HOLDOUT).verdict == "pass"


def test_other_people_may_have_other_codes(disclosure):
    codes = [f"C{number}" for number in np.random.default_rng(0).integers(1200, size=2 * SIZE)]
    assert disclosure(OTHERS.assign(code=codes[SIZE:]), REAL.assign(code=codes[:SIZE])).verdict == "pass"


def test_some_columns_of_some_people_are_a_copy_too(disclosure):
    columns = ["age", "seen", "ward"]
    release = OTHERS.assign(**pd.concat([REAL[:100], OTHERS[100:]])[columns])
    assert disclosure(release).metrics["partial_copies"].verdict == "fail"


NAMES = pd.Series(["{} {}".format(*map("".join, pair)) for pair in product(product("abcde", "fghij"), repeat=2)][:SIZE])
NOTES = "Came with her daughter " + NAMES + " about a fall"
CHARTS = pd.Series(np.random.default_rng(0).choice(10**7, SIZE, replace=False) + 10**7)


@pytest.mark.parametrize(
    ("released", "real"),
    [({"notes": NOTES}, {}), ({"patient": NAMES}, {}), ({"notes": NOTES + "."}, {"notes": NOTES})],
    ids=["notes", "names", "edited notes"],
)
def test_free_text_is_never_cleared(disclosure, released, real):
    finding = disclosure(OTHERS.assign(**released), REAL.assign(**real))
    assert finding.verdict == "inconclusive"
    assert "free text" in finding.summary


@pytest.mark.parametrize(
    ("name", "released", "real"),
    [
        ("name", NAMES.str.replace(r"(\w+) (\w+)", r"\2x, \1", regex=True), NAMES + "x"),
        ("mrn", CHARTS.map(lambda number: hashlib.sha256(str(number).encode()).hexdigest()), CHARTS),
        ("mrn", CHARTS + 10**8 * (CHARTS.index >= 5), CHARTS),
        ("notes", NOTES.where(NOTES.index < 30, "none")[::-1].array, NOTES.where(NOTES.index < 30, "none")),
    ],
    ids=["surname first", "hashed", "a few", "rare notes"],
)
def test_real_identifiers_are_found_in_disguise(disclosure, name, released, real):
    finding = disclosure(OTHERS.assign(**{name: released}), REAL.assign(**{name: real}))
    assert f"real people's values of {name}" in finding.summary


def test_invented_keys_pass(disclosure):
    keys = [f"P{number:04}" for number in range(SIZE)]
    assert disclosure(OTHERS.assign(patient_id=keys), REAL.assign(patient_id=keys)).verdict == "pass"
    assert disclosure(OTHERS.assign(mrn=CHARTS + 1), REAL.assign(mrn=CHARTS)).verdict == "pass"
    assert disclosure(OTHERS.assign(id=CHARTS.map("k{:x}-1".format))).verdict == "pass"
