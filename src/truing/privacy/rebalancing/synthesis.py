"""A differentially private synthetic table from noisy marginals.

Each column is sampled given the class and, where the rarest class is large enough to afford it, given one other column.
That is a Bayesian network as in PrivBayes (Zhang et al., 2017), whose edges are chosen as in MST (McKenna et al.,
2021). Real rows reach the result only through the `Curator`, and what is done with its answers costs no privacy.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import pandas as pd

from truing.core import progress
from truing.privacy.rebalancing.bounds import Bounds
from truing.privacy.rebalancing.domains import Domain, Range
from truing.privacy.rebalancing.estimation import normalise, project, shrink, without_stray_tails
from truing.privacy.rebalancing.mechanisms import UNCOUNTED, Curator, flatten_cells

# Shares of the budget. The rest goes to the tables of each column by class and parent.
_CLASS_BUDGET, _MARGINAL_BUDGET, _STRUCTURE_BUDGET = 0.03, 0.25, 0.10
_MIN_SIGNAL_FOR_PARENTS = 30  # The rarest class over the noise of a count. Twice that with several classes.
_MAX_LINKED_COLUMNS = 100
_MAX_BINS = 16
_HISTOGRAM_SIZES = (8, 16, 32, 64)
_MIN_ROWS_OF_A_CLASS = 50
_MAX_CELLS = 10_000_000


@dataclass(frozen=True)
class _Column:
    domain: Domain
    marginal: np.ndarray
    """The noisy share of all rows in each of the domain's cells."""
    bins: np.ndarray
    """The bin of each cell. A rare class can fill only a few bins well."""
    rows: np.ndarray
    """The bin of each real row."""

    @property
    def shares(self) -> np.ndarray:
        return np.bincount(self.bins, self.marginal)

    @property
    def size(self) -> int:
        return int(self.bins[-1]) + 1


def synthesize(
    real: pd.DataFrame, label: str | None, bounds: Bounds, curator: Curator, balanced: bool = True
) -> pd.DataFrame:
    """As many rows of each class as it seems to have or, if `balanced`, as the largest does. In a random order."""
    domains = {name: domain for name, domain in bounds.columns.items() if name != label}
    classes = bounds.columns[label].size if label else 1
    real_classes = _cells(bounds.columns[label], real[label], may_be_empty=False) if label else np.zeros(len(real), int)
    sizes = np.maximum(curator.counts([real_classes], [classes], _CLASS_BUDGET), 1)
    marginal_share = _MARGINAL_BUDGET / len(domains)
    share = (1 - _CLASS_BUDGET - _MARGINAL_BUDGET) / len(domains)
    signal = max(sizes.min(), curator.noise(_CLASS_BUDGET)) / curator.noise(share)
    has_parents = signal >= _MIN_SIGNAL_FOR_PARENTS * min(classes, 2) and 1 < len(domains) <= _MAX_LINKED_COLUMNS
    bins = min(round(1 + signal ** (1 / 3) if has_parents else 1.5 + signal**0.5 / 2), _MAX_BINS)
    columns = {
        name: _measure_marginal(domains[name], real[name], max(bins, 2), sizes.sum(), curator, marginal_share)
        for name in progress.track(list(domains), "Measuring columns with noise")
    }
    parents = _select_parents(columns, sizes.sum(), curator) if has_parents else dict.fromkeys(columns)
    share -= has_parents * _STRUCTURE_BUDGET / len(domains)
    tables = {}
    for name, parent in parents.items():
        given, size = (columns[parent].rows, columns[parent].size) if parent else (np.zeros_like(real_classes), 1)
        shape = [classes, size, columns[name].size]
        tables[name] = curator.counts([real_classes, given, columns[name].rows], shape, share)

    rng = np.random.default_rng()
    sizes = _class_sizes(list(tables.values()))
    wanted = np.full(classes, max(sizes.max(), _MIN_ROWS_OF_A_CLASS)) if balanced or not label else sizes
    wanted = np.ceil(wanted * min(1, _MAX_CELLS / (wanted.sum() * len(bounds.columns)))).astype(int)
    sampled_classes = rng.permutation(np.repeat(np.arange(classes), wanted))
    sampled: dict[str, np.ndarray] = {}
    values = {label: bounds.columns[label].decode(sampled_classes, rng)} if label else {}
    for name, parent in parents.items():
        column, given = columns[name], sampled[parent] if parent else np.zeros_like(sampled_classes)
        conditionals = _conditionals(tables[name], sizes, column, curator.noise(share), curator.noise(marginal_share))
        sampled[name] = _sample_categorical(
            conditionals.reshape(-1, column.size), sampled_classes * conditionals.shape[1] + given, rng
        )
        within_bins = column.marginal * (column.bins == np.arange(column.size)[:, None])
        values[name] = column.domain.decode(_sample_categorical(within_bins, sampled[name], rng), rng)
    return pd.DataFrame(values)[list(bounds.columns)]


def _cells(domain: Domain, values: pd.Series, *, may_be_empty: bool) -> np.ndarray:
    cells = domain.encode(values)
    return cells if may_be_empty else np.where(cells == domain.size, UNCOUNTED, cells)


def _measure_marginal(
    domain: Domain, values: pd.Series, bins: int, total: float, curator: Curator, share: float
) -> _Column:
    cells, size = _cells(domain, values, may_be_empty=domain.missing), domain.size + domain.missing
    numbers, groups, noise = np.arange(size), np.arange(size), curator.noise(share)
    if isinstance(domain, Range):
        # The more noise, the wider the cells of the histogram must be to stand out of it.
        affordable = next((one for one in _HISTOGRAM_SIZES if one >= total / noise), _HISTOGRAM_SIZES[-1])
        groups = groups * min(affordable, domain.size) // domain.size
    noisy = curator.counts([np.where(cells == UNCOUNTED, UNCOUNTED, groups[cells])], [groups[-1] + 1], share)
    if isinstance(domain, Range) and domain.size > _HISTOGRAM_SIZES[0]:
        filled = groups[domain.size - 1] + 1
        noisy[:filled] = without_stray_tails(noisy[:filled], noise)
    marginal = normalise((project(noisy, total) / np.bincount(groups))[groups])
    if isinstance(domain, Range) and domain.size > bins:
        # Bins of about equal mass, so that none is left to hold noise alone.
        weights = normalise(marginal[: domain.size])
        numbers[: domain.size] = np.minimum((np.cumsum(weights) - weights / 2) * bins, bins - 1)
    binned = np.unique(numbers, return_inverse=True)[1]
    return _Column(domain, marginal, binned, np.where(cells == UNCOUNTED, UNCOUNTED, binned[cells]))


def _select_parents(columns: dict[str, _Column], total: float, curator: Curator) -> dict[str, str | None]:
    """A tree over the columns, parents first. It grows by the pair that independence would get most wrong."""
    errors = {}
    for one, other in progress.track(list(itertools.combinations(columns, 2)), "Comparing pairs of columns"):
        expected = np.rint(total * np.outer(columns[one].shares, columns[other].shares)).astype(int)
        cells = flatten_cells([columns[one].rows, columns[other].rows], expected.shape)
        counts = np.bincount(cells, minlength=expected.size)
        # Unrelated columns have this error too, and it would favour the pairs with most cells. It reads no real row.
        by_chance = round(np.sqrt(2 / np.pi * expected).sum())
        errors[one, other] = errors[other, one] = int(np.abs(counts - expected.ravel()).sum()) - by_chance
    parents: dict[str, str | None] = {next(iter(columns)): None}
    while len(parents) < len(columns):
        pairs = [(parent, name) for parent in parents for name in columns if name not in parents]
        parent, name = pairs[curator.best([errors[pair] for pair in pairs], _STRUCTURE_BUDGET / (len(columns) - 1))]
        parents[name] = parent
    return parents


def _class_sizes(tables: list[np.ndarray]) -> np.ndarray:
    """Every table counts each class once more, and the small ones do so with the least noise."""
    totals = [table.sum(axis=(1, 2)) for table in tables]
    return np.maximum(np.average(totals, axis=0, weights=[1 / table.size for table in tables]), 1)


def _conditionals(
    table: np.ndarray, sizes: np.ndarray, column: _Column, noise: float, marginal_noise: float
) -> np.ndarray:
    """Weights of each bin given class and parent. Where noise drowns the counts, they shrink to a broader estimate."""
    classes, parents, _ = table.shape
    total = sizes.sum()
    # Both measurements of the marginal count, each by its precision.
    precisions = [1 / (noise**2 * classes * parents), column.size / (marginal_noise**2 * len(column.bins))]
    overall = normalise(project(np.average([table.sum(axis=(0, 1)), total * column.shares], 0, precisions), total))
    by_class = normalise(shrink(table.sum(axis=1), np.outer(sizes, overall), noise * np.sqrt(parents)))[:, None]
    if parents == 1:
        return by_class
    groups = np.array([project(part.sum(axis=1), size) for part, size in zip(table, sizes, strict=True)])
    by_parent = normalise(shrink(table.sum(axis=0), np.outer(groups.sum(axis=0), overall), noise * np.sqrt(classes)))
    return shrink(table, groups[..., None] * normalise(by_class * by_parent / overall), noise)


def _sample_categorical(weights: np.ndarray, given: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each entry of `given`, a column from that row of `weights`. Systematic sampling adds no noise of its own."""
    sampled = np.empty_like(given)
    for row, places in pd.Series(given).groupby(given).indices.items():
        points = (rng.permutation(len(places)) + rng.random()) / len(places)
        sampled[places] = np.searchsorted(np.cumsum(normalise(weights[row]))[:-1], points, side="right")
    return sampled
