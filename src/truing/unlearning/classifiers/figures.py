"""Report figures for classifier unlearning."""

from collections.abc import Mapping

import numpy as np

from truing.core.findings import Picture, Series, Table
from truing.core.wording import number
from truing.unlearning.classifiers.scores import RowScores, SplitScores

_SHARES = np.linspace(0, 1, 51)
_MAX_ODDS = 30
_MAX_CLASSES = 12


def confidence_picture(own: SplitScores, reference: SplitScores | None) -> Picture:
    sides = {"forget": own.forget, "retain": own.retain, "test": own.test}
    sides |= {"forget, by the reference": reference.forget} if reference else {}
    series = [
        Series(label=label, shape="line", x=_quantiles(side), y=_SHARES.tolist(), stressed=side is own.forget)
        for label, side in sides.items()
        if side
    ]
    return Picture(
        title="Confidence in the true class",
        caption="Forgotten rows lie with the test rows. A forgotten class lies to the left of zero.",
        x_label="log-odds of the true class",
        y_label="share of rows at or below",
        series=series,
    )


def class_table(own: SplitScores, before: SplitScores | None, names: Mapping[int, str]) -> Table:
    sides = {"Forget": own.forget, "Retain": own.retain}
    sides |= {"Retain, before": before.retain} if before else {}
    sides |= {"Test": own.test, "Test, removed": own.unseen}
    columns = {heading: side.by_class() for heading, side in sides.items() if side}

    def lowest(at: int) -> float:
        return min(column[at].mean() for column in columns.values() if at in column)

    classes = sorted({at for column in columns.values() for at in column}, key=lambda at: (lowest(at), at))
    rows = [[names[at], *(_cell(column.get(at)) for column in columns.values())] for at in classes[:_MAX_CLASSES]]
    caption = f"The lowest {len(rows)} of {len(classes):,} classes." if len(rows) < len(classes) else ""
    return Table(title="Accuracy by class", caption=caption, headings=["Class", *columns], rows=rows)


def _quantiles(side: RowScores) -> list[float]:
    return np.quantile(side.odds.clip(-_MAX_ODDS, _MAX_ODDS), _SHARES).round(3).tolist()


def _cell(right: np.ndarray | None) -> str:
    return "" if right is None else f"{number(float(right.mean()), 'share')} of {len(right):,}"
