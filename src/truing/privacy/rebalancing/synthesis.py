"""A balanced, differentially private synthetic table from noisy marginals.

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
from truing.privacy.rebalancing.mechanisms import UNCOUNTED, Curator, flatten_cells

# Shares of the budget. The rest goes to the tables of each column by class.
_CLASS_BUDGET, _MARGINAL_BUDGET, _STRUCTURE_BUDGET = 0.05, 0.15, 0.10
_MIN_SIGNAL_FOR_PARENTS = 20
_MAX_LINKED_COLUMNS = 100
_MAX_BINS = 16
_MIN_ROWS_OF_A_CLASS = 50
_MAX_CELLS = 10_000_000
_PSEUDOCOUNT = 1e-9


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


def synthesize(real: pd.DataFrame, label: str, bounds: Bounds, curator: Curator) -> pd.DataFrame:
    """As many rows of every class as the largest seems to have, in a random order."""
    domains = {name: domain for name, domain in bounds.columns.items() if name != label}
    classes, real_classes = bounds.columns[label], _cells(bounds.columns[label], real[label], may_be_empty=False)
    sizes = np.maximum(curator.counts([real_classes], [classes.size], _CLASS_BUDGET), 1)
    share = (1 - _CLASS_BUDGET - _MARGINAL_BUDGET) / len(domains)
    signal = sizes.min() / curator.scale(share)
    has_parents = signal >= _MIN_SIGNAL_FOR_PARENTS and 1 < len(domains) <= _MAX_LINKED_COLUMNS
    bins = min(round(2 + signal ** (1 / 3 if has_parents else 1 / 2)), _MAX_BINS)
    columns = {
        name: _measure_marginal(domains[name], real[name], bins, sizes.sum(), curator, _MARGINAL_BUDGET / len(domains))
        for name in progress.track(list(domains), "Measuring columns with noise")
    }
    parents = _select_parents(columns, sizes.sum(), curator) if has_parents else dict.fromkeys(columns)
    share -= has_parents * _STRUCTURE_BUDGET / len(domains)
    tables = {}
    for name, parent in parents.items():
        given, size = (columns[parent].rows, columns[parent].size) if parent else (np.zeros_like(real_classes), 1)
        shape = [classes.size, size, columns[name].size]
        tables[name] = curator.counts([real_classes, given, columns[name].rows], shape, share)

    rng = np.random.default_rng()
    sizes = _class_sizes(list(tables.values()))
    each = min(max(round(sizes.max()), _MIN_ROWS_OF_A_CLASS), _MAX_CELLS // (classes.size * len(bounds.columns)))
    sampled_classes = rng.permutation(np.repeat(np.arange(classes.size), each))
    sampled: dict[str, np.ndarray] = {}
    values = {label: classes.decode(sampled_classes, rng)}
    for name, parent in parents.items():
        column, given = columns[name], sampled[parent] if parent else np.zeros_like(sampled_classes)
        conditionals = _conditionals(tables[name], sizes, column.shares, curator.scale(share))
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
    marginal = _normalise(_project_counts(curator.counts([cells], [size], share), total) + _PSEUDOCOUNT)
    numbers = np.arange(size)
    if isinstance(domain, Range) and domain.size > bins:
        # Bins of about equal mass, so that none is left to hold noise alone.
        weights = _normalise(marginal[: domain.size])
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
        errors[one, other] = errors[other, one] = int(np.abs(counts - expected.ravel()).sum())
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


def _conditionals(table: np.ndarray, sizes: np.ndarray, overall: np.ndarray, noise: float) -> np.ndarray:
    """Weights of each bin given class and parent. Where noise drowns the counts, they shrink to a broader estimate."""
    counts = np.array([_project_counts(part, size) for part, size in zip(table, sizes, strict=True)])
    by_class = _normalise(counts.sum(axis=1, keepdims=True) + noise * overall)
    if table.shape[1] == 1:
        return by_class
    by_parent = _normalise(counts.sum(axis=0, keepdims=True) + noise * overall)
    return counts + noise * _normalise(by_class * by_parent / _normalise(counts.sum(axis=(0, 1)) + noise * overall))


def _project_counts(noisy: np.ndarray, total: float) -> np.ndarray:
    """The nearest counts that are not negative and stay within `total`. Merely clipping would inflate empty cells."""
    ordered = np.sort(noisy, axis=None)[::-1]
    excess = np.max((np.cumsum(ordered) - total) / np.arange(1, noisy.size + 1), initial=0)
    return np.maximum(noisy - excess, 0)


def _normalise(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(axis=-1, keepdims=True)


def _sample_categorical(weights: np.ndarray, given: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each entry of `given`, samples a column from that row of `weights`."""
    sampled = np.empty_like(given)
    for row, places in pd.Series(given).groupby(given).indices.items():
        sampled[places] = rng.choice(weights.shape[1], len(places), p=_normalise(weights[row]))
    return sampled
