from pathlib import Path


def case(imbalanced_table):
    imbalanced_table.to_csv("table.csv", index=False)
    return Path("table.csv"), {"label": "outcome"}
