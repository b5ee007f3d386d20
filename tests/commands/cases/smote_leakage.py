from pathlib import Path

from imblearn.over_sampling import SMOTE


def case(imbalanced_table):
    cells, classes = SMOTE(random_state=0).fit_resample(
        imbalanced_table.drop(columns="outcome"), imbalanced_table.outcome
    )
    cells.assign(outcome=classes).to_csv("table.csv", index=False)
    return Path("table.csv"), {"label": "outcome"}
