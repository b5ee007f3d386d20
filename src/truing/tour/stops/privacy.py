"""The stops on tables: disclosure risk, and privacy leakage from SMOTE oversampling."""

from truing.testing.patients import LABEL, copying_release, patient_table, smote_release
from truing.tour.stop import Stop, check, repair
from truing.tour.writers import table, toml

_RANGES = {"age": (0, 110), "weight": (30, 140), "glucose": (1, 11), "pressure": (70, 190)}
_COLUMNS = {name: {"min": low, "max": high, "decimals": 2} for name, (low, high) in _RANGES.items()}

_BOUNDS = toml({"confirmed": True, "columns": _COLUMNS | {LABEL: {"categories": ["well", "ill"]}}})

STOPS = (
    Stop(
        "smote-leakage",
        "Real records leaked by SMOTE oversampling",
        "A table of invented patients was balanced with SMOTE, in the hope that the new rows would hide the ill ones.",
        {
            "patients.csv": table(patient_table),
            "release.csv": table(smote_release),
            "bounds.toml": _BOUNDS,
        },
        [
            check(
                "Attack the release. The real table only scores the attack.",
                "smote-leakage",
                "release.csv",
                {"label": LABEL, "real": "patients.csv"},
            ),
            repair(
                "To train on the table, balance it by class weights, which add no rows.",
                "rebalance",
                "patients.csv",
                {"label": LABEL},
                "weights",
            ),
            repair(
                "To publish it, make a differentially private table, and attack that.",
                "rebalance",
                "patients.csv",
                {"label": LABEL, "method": "dp", "epsilon": 3, "bounds": "bounds.toml"},
                "private",
                needs=["opendp"],
            ),
        ],
        ("smote-leakage", "recall"),
    ),
    Stop(
        "disclosure",
        "Real people copied into a synthetic table",
        "A generator made a table of invented patients, and memorised one in twenty of those that it learned from.",
        {"patients.csv": table(patient_table), "release.csv": table(copying_release), "bounds.toml": _BOUNDS},
        [
            check("Search the release for the real patients.", "disclosure", "release.csv", {"real": "patients.csv"}),
            repair(
                "Make a differentially private table in its place, and search that.",
                "rebalance",
                "patients.csv",
                {"method": "dp", "epsilon": 3, "bounds": "bounds.toml"},
                "private",
                needs=["opendp"],
            ),
        ],
        ("disclosure", "near_copies"),
    ),
)
