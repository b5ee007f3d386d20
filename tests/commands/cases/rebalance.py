from pathlib import Path


def case(lopsided_table):
    lopsided_table.to_csv("table.csv", index=False)
    return Path("table.csv"), {"label": "outcome"}
