"""How closely a private table follows the real rows, and where it misleads. All of this is computed without noise."""

from itertools import combinations
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.stats.contingency import association, crosstab

from truing.core.findings import Picture, Series, Table
from truing.core.wording import number, some
from truing.data.tables.cells import as_numbers, as_text
from truing.privacy.rebalancing.domains import Domain, Range

NOT_FOR_RELEASE = "Not for release: this shows the real rows without noise."
_FIFTHS = (0.2, 0.4, 0.6, 0.8)
_PLAUSIBLE = (0.001, 0.999)
_MISLEADING_COLUMN, _MISLEADING_TAILS, _MISLEADING_PAIR = 0.15, 0.02, 0.15
_MAX_ROWS, _MAX_PAIRED, _MAX_DRAWN = 50_000, 40, 12
_CELLS_IN_A_BAR, _MAX_NARROW_BARS = 2, 16


def implausible_share(values: pd.Series, real: pd.Series) -> float:
    """The share of the numbers that lie outside the central 99.8% of the real ones."""
    low, high = as_numbers(real).quantile(_PLAUSIBLE)
    numbers = as_numbers(values)
    return float(((numbers < low) | (numbers > high)).mean())


class Fidelity:
    def __init__(self, real: pd.DataFrame, release: pd.DataFrame, domains: dict[str, Domain]) -> None:
        self.real, self.release, self.domains = real, release, domains
        both = pd.concat([real[:_MAX_ROWS], release[:_MAX_ROWS]], ignore_index=True)
        self._codes = {name: self._code(name, both[name]) for name in domains}

    def distance(self, *names: str) -> float:
        """Total variation: the share of rows that would have to change, with numbers taken by the real fifths."""
        cells = np.ravel_multi_index(codes := [self._codes[name] for name in names], [one.max() + 1 for one in codes])
        real, made = (np.bincount(side, minlength=cells.max() + 1) / len(side) for side in self._sides(cells))
        return float(np.abs(real - made).sum() / 2)

    def strengths(self, one: str, other: str) -> tuple[float, float]:
        """Cramér's V in the real rows and in the release."""
        tables = (
            crosstab(*pair).count
            for pair in zip(*map(self._sides, (self._codes[one], self._codes[other])), strict=True)
        )
        real, made = (float(association(table)) if min(table.shape) > 1 else 0.0 for table in tables)
        return real, made

    def report(self) -> tuple[str, dict[str, Any], list[Table], list[Picture]]:
        """A sentence on where the table misleads, the figures behind it, and their tables and plots."""
        distances = dict(sorted(((name, self.distance(name)) for name in self.domains), key=lambda one: -one[1]))
        ranged = [name for name in distances if isinstance(self.domains[name], Range)]
        tails = {
            name: [implausible_share(side[name], self.real[name]) for side in (self.real, self.release)]
            for name in ranged
        }
        paired = list(self.domains)[:_MAX_PAIRED]
        pairs = {pair: self.strengths(*pair) for pair in combinations(paired, 2)}
        far = [
            f"{name} ({number(one, 'share')} of rows)" for name, one in distances.items() if one > _MISLEADING_COLUMN
        ]
        stray = sorted(
            (name for name, (real, made) in tails.items() if made - real > _MISLEADING_TAILS),
            key=lambda name: -tails[name][1],
        )
        changed = sorted(
            (pair for pair in pairs if np.ptp(pairs[pair]) > _MISLEADING_PAIR), key=lambda pair: -np.ptp(pairs[pair])
        )
        faults = {
            "the distribution of": far,
            "implausible values of": [f"{name} ({number(tails[name][1], 'share')})" for name in stray],
            "the relation of": [f"{one} to {other}" for one, other in changed],
        }
        said = "; ".join(f"{what} {some(names, 3)}" for what, names in faults.items() if names)
        details = {
            "column_distance": distances,
            "pair_distance": float(np.mean([self.distance(*pair) for pair in pairs])) if pairs else None,
            "implausible": {name: made for name, (_, made) in tails.items()},
        }
        rows = [
            [
                name,
                number(distance, "share"),
                *([number(one, "share") for one in tails[name]] if name in tails else ["", ""]),
            ]
            for name, distance in distances.items()
        ]
        caption = (
            f"{NOT_FOR_RELEASE} Distance is the share of rows that would have to change. A number is implausible "
            "outside the central 99.8% of the real ones."
        )
        headings = ["Column", "Distance", "Implausible, real", "Implausible, release"]
        pictures = [self._pairs_picture(paired, pairs, side) for side in (0, 1) if pairs]
        pictures += map(self._column_picture, list(distances)[:_MAX_DRAWN])
        sentence = f"It misleads on {said}." if said else "No column or pair of columns is far from the real ones."
        return sentence, details, [Table(title="Fidelity", caption=caption, headings=headings, rows=rows)], pictures

    def _code(self, name: str, values: pd.Series) -> np.ndarray:
        if not isinstance(self.domains[name], Range):
            return pd.factorize(as_text(values))[0]
        numbers, edges = as_numbers(values), as_numbers(self.real[name]).quantile(_FIFTHS).unique()
        return np.where(numbers.isna(), 0, 1 + np.searchsorted(edges, numbers))

    def _sides(self, codes: np.ndarray) -> list[np.ndarray]:
        return np.split(codes, [min(len(self.real), _MAX_ROWS)])

    def _column_picture(self, name: str) -> Picture:
        """Counted in the public cells, so that no person's value is drawn."""
        domain, series = self.domains[name], []
        width = _CELLS_IN_A_BAR if isinstance(domain, Range) and domain.size > _MAX_NARROW_BARS else 1
        starts = np.arange(0, domain.size, width)
        for label, rows in (("real", self.real), ("release", self.release)):
            counts = np.add.reduceat(np.bincount(domain.encode(rows[name]), minlength=domain.size + 1)[:-1], starts)
            x = domain.starts[starts] if isinstance(domain, Range) else starts
            shape: Literal["line", "bars"] = "line" if isinstance(domain, Range) else "bars"
            shares = (counts / len(rows)).round(4).tolist()
            series.append(Series(label=label, shape=shape, x=[*map(float, x)], y=shares, stressed=label == "release"))
        names = [] if isinstance(domain, Range) else list(domain.names)
        return Picture(
            title=name, caption=NOT_FOR_RELEASE, x_label=name, y_label="share of rows", series=series, x_names=names
        )

    def _pairs_picture(self, names: list[str], pairs: dict[tuple[str, str], tuple[float, float]], side: int) -> Picture:
        both_ways = pairs | {pair[::-1]: strengths for pair, strengths in pairs.items()}
        cells: list[list[float | None]] = [
            [round(both_ways[one, other][side], 2) if one != other else 1.0 for other in names] for one in names
        ]
        title = f"Pairs of columns in the {('real rows', 'release')[side]}"
        caption = f"Cramér's V, from 0 for unrelated columns to 1. {NOT_FOR_RELEASE}"
        return Picture(title=title, caption=caption, cells=cells, x_names=names, y_names=names)
