"""The `rebalance` repair from end to end. Its noise has no seed, so margins here are many times the noise's spread."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import SMOTE
from sklearn.metrics import average_precision_score

import truing
from truing import InputError
from truing.cli import run
from truing.core import runs
from truing.data.tables import read_table, write_table
from truing.privacy.rebalancing import artefact, release, synthesis, weights
from truing.privacy.rebalancing.classifier import class_probabilities
from truing.privacy.rebalancing.mechanisms import Curator
from truing.privacy.rebalancing.split import split_table

MEASURES = ["a", "b", "c", "d"]
COLUMNS = {name: {"min": -5, "max": 6, "decimals": 6} for name in MEASURES} | {
    "ward": {"categories": ["=east", "west"]},
    "Outcome": {"categories": ["well", "ill"]},
}
BOUNDS = {"confirmed": True, "columns": COLUMNS}
DP = {"method": "dp", "epsilon": 5, "bounds": BOUNDS}


class Killed(BaseException):
    pass


def patients(size=1600, shift=1.0, share=0.12):
    rng = np.random.default_rng(0)
    is_ill = rng.random(size) < share
    frame = pd.DataFrame(rng.normal(size=(size, 4)) + shift * is_ill[:, None], columns=MEASURES)
    frame.insert(0, "Patient ID", [f"P{number}" for number in range(size)])
    return frame.assign(ward=rng.choice(["=east", "west"], size), Outcome=np.where(is_ill, "ill", "well"))


def rebalance(table, out, **options):
    return truing.repair("rebalance", table, **({"label": "outcome", "out": out, "quiet": True} | options))


def words_only(frame):
    """A table that gives the attacks nothing to do, for tests that are about something else."""
    return frame.assign(ward=np.where(frame["a"] + frame["b"] > 1.5, "=east", "west"))[["ward", "Outcome"]]


WORDS = DP | {"bounds": {"confirmed": True, "columns": {name: COLUMNS[name] for name in ("ward", "Outcome")}}}


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    write_table(patients(), folder / "real.xlsx")
    return rebalance(folder / "real.xlsx", folder / "out", **DP)


def test_the_release_is_a_balanced_workbook_of_new_rows(private):
    frame, real = truing.load(private.folder).frame, patients()
    assert list(frame) == [*MEASURES, "ward", "Outcome"]
    assert frame["Outcome"].value_counts().nunique() == 1
    assert frame["Outcome"][:100].nunique() == 2
    assert frame[MEASURES].stack().between(-5, 6).all()
    assert frame[MEASURES].merge(real[MEASURES].round(6)).empty
    assert set(frame["ward"]) == {"=east", "west"}
    assert b"<f" not in zipfile.ZipFile(private.folder / "data.xlsx").read("xl/worksheets/sheet1.xml")


def test_the_release_is_attacked_and_scored(private):
    leakage, after = private.finding("smote-leakage"), private.finding("classifier")
    assert leakage.verdict != "fail"
    assert (leakage.metrics["exposed_records"].value, leakage.metrics["copied_rows"].value) == (0, 0)
    assert private.finding("smote-leakage", stage="original").metrics["copied_rows"].value == 1
    assert after.verdict == "pass"
    assert after.metrics["pr_auc"].value > 3 * after.metrics["pr_auc"].control


def test_the_report_says_what_may_be_released_and_holds_no_record(private):
    assert "Only data.xlsx may be released" in (private.folder / "report.html").read_text()
    assert private.artefact.details["epsilon"] == 5
    text = "".join(path.read_text() for path in private.folder.rglob("*") if path.suffix in (".json", ".jsonl"))
    assert not any(f"{value:.12f}"[:-1] in text for value in patients()["a"][:50])
    assert '"P17"' not in text
    assert not (private.folder / ".work").exists()


def test_the_same_seed_never_gives_the_same_noise(tmp_path, monkeypatch):
    answers, counts = [], Curator.counts
    monkeypatch.setattr(Curator, "counts", lambda *given: answers.append(counts(*given)) or answers[-1])
    for name in ("one", "two"):
        np.random.seed(0)
        rebalance(words_only(patients()), tmp_path / name, **(WORDS | {"epsilon": 0.05}))
    # Both runs start with the same query, for the class sizes.
    assert answers[0].shape == answers[len(answers) // 2].shape
    assert not np.array_equal(answers[0], answers[len(answers) // 2])


def test_a_release_without_signal_fails(tmp_path, monkeypatch):
    def uninformed(real, label, *_):
        return pd.concat([real.assign(**{label: name}) for name in ("ill", "well")])

    monkeypatch.setattr(synthesis, "synthesize", uninformed)
    report = rebalance(words_only(patients()), tmp_path / "out", **WORDS)
    assert report.exit_code == 1
    assert "raise --epsilon" in report.finding("classifier").advice[0]
    assert (tmp_path / "out" / "data.csv").exists()
    assert any("nothing to attack. The release has no numeric column" in note for note in report.notes)


def test_where_the_real_rows_have_no_signal_the_release_is_not_blamed(tmp_path):
    finding = rebalance(words_only(patients(shift=0)), tmp_path, **WORDS).finding("classifier")
    assert finding.verdict == "inconclusive"
    assert "even the real rows" in finding.summary


def test_held_out_rows_and_a_persons_surplus_never_reach_the_synthesiser(tmp_path, monkeypatch):
    seen, real_one = [], synthesis.synthesize
    monkeypatch.setattr(
        synthesis, "synthesize", lambda real, *rest: seen.append((real, rest[2])) or real_one(real, *rest)
    )
    frame = words_only(patients()).assign(who=np.arange(1600) // 4)
    options = WORDS | {"bounds": WORDS["bounds"] | {"rows_per_person": 3}, "person_id": "who"}
    report = rebalance(frame, tmp_path, **options)
    [(rows, curator)] = seen
    split = split_table(read_table(frame), "Outcome", ["ward"], "who", 0)
    people = frame["who"][rows.index]
    assert set(people.value_counts()) == {3}
    assert set(people) == set(frame["who"]) - set(frame["who"][split.held_out.index])
    assert curator.scale(1) == pytest.approx(3 / 5)
    assert "for each person" in report.artefact.summary
    assert "who" not in truing.load(tmp_path).frame


@pytest.mark.parametrize(
    ("owner", "step"),
    [(release, "write_table"), (runs, "sync"), (artefact, "read_table"), (runs.RunFolder, "save_report")],
)
def test_a_killed_run_continues_with_the_rows_that_it_sampled(tmp_path, monkeypatch, owner, step):
    draws, real_one = [], synthesis.synthesize
    monkeypatch.setattr(synthesis, "synthesize", lambda *given: draws.append(real_one(*given)) or draws[-1])
    frame = words_only(patients(400))

    def kill(*_, **__):
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(owner, step, kill)
        with pytest.raises(Killed):
            rebalance(frame, tmp_path, **WORDS)
    for _ in range(2):
        rebalance(frame, tmp_path, **WORDS)
    assert len(draws) == 1
    pd.testing.assert_frame_equal(truing.load(tmp_path).frame, draws[0])
    with pytest.raises(InputError, match="holds another run"):
        rebalance(frame, tmp_path, **(WORDS | {"epsilon": 4}))


def test_a_template_comes_first_and_must_be_confirmed(tmp_path, capsys):
    write_table(words_only(patients()), tmp_path / "real.tsv")
    bounds, out = tmp_path / "bounds.toml", tmp_path / "out"
    command = f"repair rebalance {tmp_path}/real.tsv --label Outcome --method dp --epsilon 5 --out {out}".split()
    for extra, says in [(0, "Add --bounds"), (2, "a template was written there"), (2, "is not confirmed")]:
        assert run(command + ["--bounds", str(bounds)][:extra]) == 2
        assert says in capsys.readouterr().err
        assert not out.exists()
    bounds.write_text(bounds.read_text().replace("\nconfirmed = false", "\nconfirmed = true"))
    assert run([*command, "--bounds", str(bounds)]) == 0
    assert (out / "data.tsv").read_text().startswith("ward\tOutcome\n")
    assert (
        "Those of ward still equal the drafts" in json.loads((out / "report.json").read_text())["artefact"]["summary"]
    )


def test_weights_find_more_rare_rows_and_are_marked_for_training(tmp_path):
    frame = patients(6000, shift=0.6, share=0.06)
    before = frame.copy()
    report = rebalance(frame, tmp_path)
    pd.testing.assert_frame_equal(frame, before)
    finding = report.finding("classifier")
    assert finding.verdict == "pass"
    assert finding.metrics["f1_change"].low > 0
    assert finding.changes["recall"].low > 0
    assert "for training, not for release" in report.artefact.summary
    assert json.loads((tmp_path / "weights.json").read_text())["use"] == "for training, not for release"

    split = split_table(read_table(frame), "Outcome", [*MEASURES, "ward"], None, 0)
    loaded, training, held_out = truing.load(tmp_path), split.cells(split.training), split.cells(split.held_out)
    totals = pd.Series(loaded.sample_weight(training["Outcome"])).groupby(training["Outcome"].to_numpy()).sum()
    assert totals["ill"] == pytest.approx(totals["well"])
    scores = class_probabilities(split, training, held_out, loaded.weights)["ill"]
    assert finding.metrics["pr_auc"].value == pytest.approx(
        average_precision_score(held_out["Outcome"] == "ill", scores)
    )


def test_a_harmful_threshold_fails(tmp_path, monkeypatch):
    harmful = {"thresholds": {"ill": 1e-9}}
    monkeypatch.setattr(weights, "ClassWeights", lambda **fields: artefact.ClassWeights(**fields | harmful))
    assert rebalance(patients(), tmp_path).exit_code == 1


def test_weights_are_tuned_without_held_out_rows_and_across_people(tmp_path, monkeypatch):
    fits = []

    def watched(split, training, asked, given):
        fits.append((training.index, asked.index, split.held_out.index))
        return class_probabilities(split, training, asked, given)

    monkeypatch.setattr(weights, "class_probabilities", watched)
    frame = patients(800).assign(who=np.arange(800) // 2)
    frame.loc[frame["d"] < -1.2, "Outcome"] = "frail"
    rebalance(frame, tmp_path, person_id="who")
    assert len(fits) == 5
    for parts in fits:
        people = [set(frame["who"][part]) for part in parts]
        assert sum(map(len, people)) == len(set.union(*people)) == 400
    assert set(truing.load(tmp_path).thresholds) == {"ill", "frail"}


def test_too_few_rare_rows_to_score_on_are_inconclusive(tmp_path):
    finding = rebalance(patients(), tmp_path, limit=12).finding("classifier")
    assert finding.verdict == "inconclusive"
    assert "too few to score on" in finding.summary


def test_a_table_that_was_already_oversampled_is_refused(tmp_path):
    frame = patients(400)
    rows, labels = SMOTE(random_state=0).fit_resample(frame[MEASURES], frame["Outcome"])
    with pytest.raises(InputError, match="already been oversampled with SMOTE, in the class ill"):
        rebalance(rows.assign(Outcome=labels), tmp_path, **DP)
    assert rebalance(patients(400, share=0.5), tmp_path).artefact


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "Outcom"}, "Did you mean Outcome"),
        ({"label": "a"}, "200 different values"),
        ({"label": "site"}, "holds 1 class"),
        ({"label": "odd"}, "too few rows of the class yes"),
        ({"person_id": "Outcome"}, "both name Outcome"),
        ({"person_id": "gappy"}, "gappy is empty in 1 row"),
        ({"epsilon": 1}, "are for --method dp"),
        ({"method": "dp"}, "needs a privacy budget"),
        (DP | {"epsilon": 0}, "--epsilon cannot be 0"),
        (DP | {"real": "other.csv"}, "--real is for auditing a release"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, options, message):
    frame = patients(200).assign(site="one", odd=["yes"] * 3 + ["no"] * 197, gappy=[None, *range(199)])
    with pytest.raises(InputError, match=message):
        rebalance(frame, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_without_the_extra_the_error_gives_its_install_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "opendp", None)
    with pytest.raises(InputError, match=r'\[dp\] extra with: pip install "opendp'):
        rebalance(patients(200), tmp_path, **DP)


def test_neither_method_imports_torch(tmp_path):
    write_table(patients(300), tmp_path / "real.csv")
    script = f"""
import sys, truing
for name, options in [("weights", {{}}), ("dp", {DP!r})]:
    truing.repair("rebalance", "real.csv", label="Outcome", out=name, **options)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("options", [{"label": None}, {"keep_shares": True, "delta": 1e-6}], ids=str)
def test_the_true_shares_can_be_kept(tmp_path, options):
    report = rebalance(patients(), tmp_path, **DP | options)
    assert report.exit_code == 0
    assert (truing.load(tmp_path).frame["Outcome"] == "ill").mean() == pytest.approx(0.12, abs=0.04)
    assert (report.finding("disclosure", stage="original").verdict, report.finding("disclosure").verdict) == (
        "fail",
        "pass",
    )
    assert report.artefact.details["delta"] == options.get("delta", 0)


def test_the_report_says_where_the_table_misleads(tmp_path, monkeypatch):
    def distorted(real, *_):
        return real.assign(a=real["a"].mask(real.index % 10 == 0, 5.9), c=real["c"].to_numpy()[::-1])

    monkeypatch.setattr(synthesis, "synthesize", distorted)
    frame = patients(800)
    found = rebalance(frame.assign(c=frame["b"] + frame["c"] / 9), tmp_path, **DP | {"label": None}).artefact
    assert "implausible values of a (10" in found.summary
    assert "the relation of b to c" in found.summary
    assert all("Not for release" in part.caption for part in (*found.pictures, *found.tables))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.iloc[[*range(400), *[7] * 14]], "up to 15 rows.*--person-id Patient ID"),
        (lambda rows: rows.iloc[[*range(400), *[7] * 14]].assign(**{"Patient ID": range(414)}), "up to 15 times"),
        (
            lambda rows: pd.concat(
                [words_only(rows), words_only(rows).query("Outcome == 'ill'").sample(305, replace=True, random_state=0)]
            ),
            "ends in a block",
        ),
    ],
)
def test_a_repeated_person_cannot_multiply_their_epsilon(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        rebalance(change(patients(400)), tmp_path, **DP)


def test_the_check_that_verifies_a_private_table_is_no_part_of_the_runs_identity(private):
    """So a run of an earlier release continues, and its budget is not spent again."""
    assert set(json.loads((private.folder / "run.json").read_text())["identity"]["checks"]) == {
        "classifier",
        "smote-leakage",
    }


def test_visits_cannot_multiply_a_persons_epsilon(tmp_path):
    visits = pd.concat([patients(300)] * 3, ignore_index=True).assign(visit=range(900))
    visits["d"] += np.random.default_rng(1).normal(size=900) * 0.05
    visits = visits.assign(e=visits["a"] * 1000 % 1, f=visits["b"] * 1000 % 1)
    with pytest.raises(InputError, match="Add --person-id id"):
        rebalance(visits.rename(columns={"Patient ID": "id"}), tmp_path / "out", **DP)
    with pytest.raises(InputError, match="nearly alike"):
        rebalance(visits.drop(columns="Patient ID"), tmp_path / "out", **DP)
    with pytest.raises(InputError, match="Give --person-id Patient ID"):
        rebalance(visits, tmp_path / "out", **DP, person_id="visit")


def test_one_persons_cells_do_not_show_in_the_releases_format(tmp_path):
    real = patients(300).assign(ward=["1", "2"] * 150)
    real.loc[0, ["Patient ID", "ward"]] = "Müller", "other"
    real.to_csv(tmp_path / "real.csv", index=False, encoding="cp1252")
    options = DP | {"label": None, "bounds": {"confirmed": True, "columns": {"ward": {"categories": [1, 2]}}}}
    rebalance(tmp_path / "real.csv", tmp_path / "text", **options)
    assert (tmp_path / "text/data.csv").read_bytes().startswith(b"ward")
    real.to_parquet(tmp_path / "real.parquet")
    rebalance(tmp_path / "real.parquet", tmp_path / "typed", **options)
    assert pd.read_parquet(tmp_path / "typed/data.parquet")["ward"].dtype.kind == "i"
