from pathlib import Path

from imblearn.over_sampling import SMOTE


def case(lopsided_table):
    cells, classes = SMOTE(random_state=0).fit_resample(lopsided_table.drop(columns="outcome"), lopsided_table.outcome)
    cells.assign(outcome=classes).to_csv("table.csv", index=False)
    return Path("table.csv"), {"label": "outcome"}
