from pathlib import Path


def case(imbalanced_table):
    imbalanced_table.to_csv("real.csv", index=False)
    imbalanced_table[::2].to_csv("table.csv", index=False)
    return Path("table.csv"), {"real": Path("real.csv")}
