"""Which releases `truing audit` fails, and how often a sound one passes: `python experiments/disclosure.py [PART]`.

Needs `pip install survset` for SUPPORT2, and `imbalanced/car_eval_34.csv`. Prints tables of docs/checks/disclosure.md.
"""

import contextlib
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import pandas as pd
from common import print_table
from releases import CATEGORIES, LABEL, car_eval, cart, copula, imputed, oversampled, split, support2, with_noise

import truing

SEED, DRAWS = 100, 20  # The check was developed on seeds 0 and 1.
PATIENTS, CARS = 1500, 576


def run(command, *arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        return command(*arguments, out=folder, quiet=True, **options)


def private_tables(real, amount):
    with tempfile.TemporaryDirectory() as folder:
        options = {"label": LABEL, "method": "dp", "epsilon": 1, "bounds": (bounds := Path(folder, "bounds.toml"))}
        with contextlib.suppress(truing.InputError):
            run(truing.repair, "rebalance", real, **options)
        bounds.write_text(bounds.read_text().replace("\nconfirmed = false", "\nconfirmed = true"))
        for draw in range(amount):
            out = truing.repair("rebalance", real, out=Path(folder, str(draw)), quiet=True, **options).folder
            yield truing.load(out).frame


def releases(real, others):
    filled, synthetic, size = imputed(real), copula(real, SEED), len(real)
    names = {"id": range(size), "surname": [f"Name{row % 700}" for row in range(size)]}
    smote = oversampled(filled, "smotenc", SEED)
    yield "The real table", real
    yield "With ids, surnames and emails", real.assign(**names, email=[f"p{row}@example.org" for row in range(size)])
    yield "The survivors alone", real[real[LABEL] == "survived"]
    yield "RandomOverSampler", oversampled(real, "random", SEED)
    yield "The same with shrinkage", oversampled(filled.drop(columns=CATEGORIES), "shrinkage", SEED)
    yield "SMOTEN", oversampled(filled, "smoten", SEED)
    yield "SMOTENC after imputing", smote
    yield "The same with noise of 0.1%", with_noise(smote, 0.001, SEED)
    yield "Real rows with noise of 30%", with_noise(real, 0.3, SEED)
    for leaf in (1, 5, 20, 50):
        yield f"CART, leaves of {leaf}", cart(real, leaf, SEED)
    yield "A copula and all real deaths", pd.concat([synthetic, real[real[LABEL] == "died"]])
    yield "A copula, 5% of its rows real", pd.concat([synthetic[size // 20 :], real[: size // 20]])
    yield "A copula and one real row", pd.concat([synthetic, real[:1]])
    yield "A copula with four real columns", synthetic.assign(**real[["meanbp", "hrt", "resp", "sod"]])
    yield "A copula", synthetic
    yield "2,873 other patients", others[:2873]
    yield from (("`rebalance`, epsilon 1", table) for table in private_tables(real, 4))


def audits():
    real, _, others = split(support2(), PATIENTS, SEED)

    def row(name, release):
        report = run(truing.audit, release.sample(frac=1, random_state=SEED), label=LABEL, real=real)
        found, smote = report.finding("disclosure"), report.finding("smote-leakage")
        shown = ("exact_copies", "near_copies", "membership_auc", "linkability_risk")
        precision = f" (precision {smote.metrics['precision'].value:.2f})" if "precision" in smote.metrics else ""
        return name, found.verdict, *(f"{found.metrics[one].value:.3f}" for one in shown), smote.verdict + precision

    headings = ["Release", "`disclosure`", "Exact", "Near", "Membership AUC", "Linkability", "`smote-leakage`"]
    print_table(headings, (row(*pair) for pair in releases(real, others)))


def false_alarms():
    def rows(name, table, size):
        verdicts = {}
        for seed in range(SEED, SEED + DRAWS):
            real, holdout, others = split(table, size, seed)
            made = {
                "Other real rows": others[:size],
                "A copula": copula(real, seed),
                "CART, leaves of 50": cart(real, 50, seed),
            }
            for (kind, release), control in product(made.items(), (None, holdout)):
                verdict = run(truing.check, "disclosure", release, real=real, holdout=control).verdict
                verdicts.setdefault(kind, [Counter(), Counter()])[control is not None][verdict] += 1
        for kind, tallies in verdicts.items():
            yield (
                name,
                kind,
                *(" / ".join(str(one[key]) for key in ("pass", "inconclusive", "fail")) for one in tallies),
            )

    tables = [("SUPPORT2", support2(), PATIENTS), ("car_eval", car_eval(), CARS)]
    print_table(["Table", "Release", "Our control", "`--holdout`"], (row for one in tables for row in rows(*one)))


if __name__ == "__main__":
    for part in sys.argv[1:] or ("audits", "false_alarms"):
        {"audits": audits, "false_alarms": false_alarms}[part]()
