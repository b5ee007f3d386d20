"""The train/test split: which rows a repair may see, and which are held out to verify it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from truing.core.errors import InputError
from truing.core.fingerprints import derive_seed
from truing.core.wording import count
from truing.data.tables import Table
from truing.data.tables.cells import as_text

HELD_OUT_SHARE = 0.25
MIN_TRAINING_ROWS = 5
MAX_CLASSES = 20


@dataclass(frozen=True, eq=False)
class Split:
    """`rows` has one line for each labelled row of the table: its `id`, `person`, `class` and `is_held_out`."""

    table: Table
    label: str
    features: tuple[str, ...]
    rows: pd.DataFrame

    @property
    def training(self) -> pd.DataFrame:
        return self.rows[~self.rows["is_held_out"]]

    @property
    def held_out(self) -> pd.DataFrame:
        return self.rows[self.rows["is_held_out"]]

    @property
    def classes(self) -> list[str]:
        """The largest first. All the others count as rare."""
        sizes = self.training["class"].value_counts()
        return sorted(sizes.index, key=lambda name: (-sizes[name], name))

    def cells(self, rows: pd.DataFrame) -> pd.DataFrame:
        return self.table.frame.loc[rows.index]


def class_sizes(table: Table, label: str) -> list[int]:
    """The largest first. Refuses a column that cannot be the classes."""
    name, sizes = table.name, table.frame[label].value_counts()
    if len(sizes) < 2:
        raise InputError(
            f"{name}: the column {label} holds {count(len(sizes), 'class', 'classes')}, so there is nothing to "
            "balance. Name the column of classes with --label."
        )
    if len(sizes) > MAX_CLASSES:
        raise InputError(
            f"{name}: the column {label} holds {len(sizes):,} different values, and the limit is {MAX_CLASSES} "
            "classes. Name the column of classes with --label, or merge some."
        )
    return sizes.tolist()


def split_table(table: Table, label: str, features: list[str], person_id: str | None, seed: int) -> Split:
    """Each person's side depends on that person and the seed alone.

    A stratified split would be more even, but there one person's presence moves others across, which differential
    privacy does not allow for. The rows come back in an order that owes nothing to the file's.
    """
    rows = identify_rows(table, [label, *features], person_id, seed, label)
    rows["class"] = as_text(table.frame[label])
    rows["is_held_out"] = rows["person"] / np.iinfo(np.uint64).max < HELD_OUT_SHARE
    split = Split(table, label, tuple(features), rows)
    _refuse_few_rows(split)
    return split


def identify_rows(
    table: Table, columns: list[str], person_id: str | None, seed: int, label: str | None = None
) -> pd.DataFrame:
    """The `id` and `person` of each row, in the order of the ids. Rows with an empty `label` are left out."""
    text = table.frame[columns].apply(as_text)
    if person_id:
        text[person_id] = as_text(table.frame[person_id])
    text = text[text[label] != ""] if label else text
    content = _hash_rows(text[sorted(text.columns)], seed)
    # Equal rows are different people, and must be free to fall on different sides.
    keys = _hash_rows(pd.DataFrame({"content": content, "copy": content.groupby(content).cumcount()}), seed)
    if person_id and (unknown := int((text[person_id] == "").sum())):
        raise InputError(
            f"{table.name}: {person_id} is empty in {count(unknown, 'row')}, which could then be anyone's. "
            "Fill it in, or remove those rows."
        )
    people = _hash_rows(text[[person_id]], seed) if person_id else keys
    return pd.DataFrame({"id": keys.map("{:016x}".format), "person": people}).sort_values("id")


def _hash_rows(cells: pd.DataFrame, seed: int) -> pd.Series:
    return pd.util.hash_pandas_object(cells, index=False, hash_key=f"{derive_seed(seed, 'split'):016x}")


def _refuse_few_rows(split: Split) -> None:
    name, sizes = split.table.name, split.rows["class"].value_counts()
    left = split.training["class"].value_counts().reindex(sizes.index, fill_value=0)
    if left.min() < MIN_TRAINING_ROWS:
        rarest = left.idxmin()
        raise InputError(
            f"{name} has too few rows of the class {rarest}: {sizes[rarest]}, of which {left[rarest]} are left to "
            f"learn from once some are held out, and it takes {MIN_TRAINING_ROWS}. "
            "Add rows, or merge it with another."
        )
