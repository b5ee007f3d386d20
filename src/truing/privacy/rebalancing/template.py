"""A first draft of the bounds file, for the user to correct and confirm."""

import json
import math

import numpy as np
import pandas as pd

from truing.core.escaping import printable
from truing.data.tables import Table
from truing.data.tables.cells import as_text
from truing.privacy.rebalancing.bounds import MAX_CATEGORIES, MAX_STEPS, default_decimals

_MIN_ROWS_OF_A_CATEGORY = 10
_MAX_NUMBERED_CATEGORIES = 2
_MIN_STEPS = 4
_HEADING = f"""\
# What the differentially private table may hold. The guarantee does not cover this file: the release reveals it.
#
# These drafts were read off the real rows, with ranges rounded outward and without categories of under
# {_MIN_ROWS_OF_A_CATEGORY} rows. Replace each with what anyone could know: a scale's limits, a form's choices.
# Delete the columns that you can do without, since all share the budget. Then set confirmed = true.
#
#   min, max     numbers or dates; a value beyond them counts as the nearer one
#   decimals     how many the release has; 0 for whole numbers
#   categories   the values that may appear; any other counts as missing
#   missing      true if the release may have empty cells here

confirmed = false
"""


def draft_bounds(table: Table, label: str | None, person_id: str | None) -> str:
    lines = [_HEADING]
    if person_id:
        default = int(table.frame[person_id].value_counts().quantile(0.9, interpolation="lower"))
        lines += [
            "# The most rows to use of one person. The noise grows in proportion.",
            f"rows_per_person = {default}\n",
        ]
    lines.append("[columns]")
    for name in table.frame:
        values = table.frame[name].dropna()
        is_identifier = name == person_id or (name in table.identifiers and name != label)
        if is_identifier or not (entry := _entry(values, is_label=name == label)):
            reason = "it looks like an identifier" if is_identifier else "its values fit no range or short list"
            lines.append(f"# {printable(name)} is left out: {reason}.")
        else:
            missing = ", missing = true" if len(values) < len(table.frame) and name != label else ""
            lines.append(f"{_quoted(name)} = {{ {entry}{missing} }}")
    return "\n".join(lines) + "\n"


def _entry(values: pd.Series, *, is_label: bool) -> str | None:
    kind = values.dtype.kind
    if values.empty:
        return None
    if kind == "M":
        return f"min = {values.min().year:04}-01-01, max = {values.max().year:04}-12-31"
    if kind != "O" and not is_label and values.nunique() > _MAX_NUMBERED_CATEGORIES:
        return _range(values.to_numpy())
    sizes = as_text(values).value_counts()
    names = sorted(sizes.index[is_label | (sizes >= _MIN_ROWS_OF_A_CATEGORY)], key=str if kind == "O" else float)
    if not 0 < len(names) <= MAX_CATEGORIES or sizes[names].sum() < len(values) / 2:
        return None
    return f"categories = [{', '.join(_quoted(name) if kind == 'O' else name for name in names)}]"


def _range(values: np.ndarray) -> str | None:
    """Ends on round numbers, so that they say little of the people who hold the extremes."""
    least, most = float(values.min()), float(values.max())
    place = math.floor(math.log10((most - least) / _MIN_STEPS))
    step = max(size for size in (1, 2, 5) if size == 1 or size * 10**place * _MIN_STEPS <= most - least) * 10**place
    low, high = round(math.floor(least / step) * step, -place), round(math.ceil(most / step) * step, -place)
    default = default_decimals(low, high)
    decimals = next((digits for digits in range(default) if (values.round(digits) == values).all()), default)
    if max(-low, high) * 10**decimals > MAX_STEPS or (high - low) * 10**decimals < 2:
        return None
    return f"min = {low}, max = {high}, decimals = {decimals}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
