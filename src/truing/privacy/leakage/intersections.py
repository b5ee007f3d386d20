"""Intersecting the fitted lines. A record lies at or beyond the last row of each of its segments."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from truing.privacy.leakage.collinearity import ROUNDING_VARIANCE, block_slices, error_bound, min_separation
from truing.privacy.leakage.coordinates import Space, nearest
from truing.privacy.leakage.lines import Lines, group_sums
from truing.privacy.leakage.precision import Floats, Indices, Mask

_TIPS_TRIED = 32
_VOTES_COUNTED = 12
_DEVIATIONS = 3.5
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Intersections:
    points: Floats
    variances: Floats
    """Of each point along any one axis."""
    tips: Indices
    """The tips of lines that lead to one of the points."""


@dataclass(frozen=True)
class _Crossings:
    """Pairs of tips whose lines cross: for each of the two, the place on its line and that place's variance."""

    tips: Indices
    places: Floats
    variances: Floats

    def where(self, kept: Mask) -> "_Crossings":
        return _Crossings(self.tips[kept], self.places[kept], self.variances[kept])


def intersect(lines: Lines, space: Space, known: Intersections | None = None) -> Intersections:
    """The points in which three or more lines meet, with those `known`. Two also cross by chance, on a grid."""
    known = known or Intersections(np.empty((0, len(space.units))), np.empty(0), np.empty(0, dtype=np.intp))
    if not len(free := np.setdiff1d(np.arange(2 * len(lines)), known.tips)):
        return known
    crossings = _cross(lines, free, space)
    crossings = crossings.where(_is_agreed(crossings, 2 * len(lines)))
    links = sparse.csr_array((np.ones(len(crossings.tips)), tuple(crossings.tips.T)), shape=(2 * len(lines),) * 2)
    links = links + links.T
    # Pieces of one line never cross each other, so a triangle of crossings takes three different lines.
    triangles = (links @ links).multiply(links)
    if not len(tips := np.flatnonzero(triangles.sum(axis=1))):
        return known
    groups = np.unique(connected_components(triangles, directed=False)[1][tips], return_inverse=True)[1]
    certainty = np.bincount(crossings.tips.ravel(), 1 / crossings.variances.ravel())[tips]
    places = np.bincount(crossings.tips.ravel(), (crossings.places / crossings.variances).ravel())[tips] / certainty
    weights = 1 / (lines.variance(tips // 2, places) + 1 / certainty)
    total = np.bincount(groups, weights)
    points = group_sums(lines.at(tips // 2, places) * weights[:, None], groups) / total[:, None]
    points, variances = np.concatenate([known.points, points]), np.concatenate([known.variances, 1 / total])
    kept = _without_repeats(points[:, : space.axes], variances, lines.blur(space.axes))
    return Intersections(points[kept], variances[kept], np.concatenate([known.tips, tips]))


def _without_repeats(points: Floats, variances: Floats, blur: float) -> Indices:
    """Rounding can split one record's lines into two groups. Keeps the intersection with the lower variance."""
    order = np.argsort(variances, kind="stable")
    points, variances = points[order], variances[order]
    around = nearest(points, points, _VOTES_COUNTED)
    gaps = ((points[around] - points[:, None]) ** 2).sum(axis=2)
    explained = _DEVIATIONS**2 * error_bound(points.shape[1]) * (variances[:, None] + variances[around])
    is_repeat = (gaps <= np.maximum(explained, blur**2)) & (around < np.arange(len(order))[:, None])
    return order[~is_repeat.any(axis=1)]


def _cross(lines: Lines, tips: Indices, space: Space) -> _Crossings:
    places, size = lines.tips()[tips], 2 * len(lines)
    around = tips[space.neighbours(places, places, _TIPS_TRIED)]
    first, second = np.repeat(tips, around.shape[1]), around.ravel()
    keys = np.sort((np.minimum(first, second) * size + np.maximum(first, second))[first // 2 != second // 2])
    pairs = np.column_stack(np.divmod(keys[np.diff(keys, prepend=-1) > 0], size))
    parts = [
        _closest_approach(lines, pairs[block], space.axes) for block in block_slices(max(1, len(pairs)), space.axes)
    ]
    return _Crossings(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def _closest_approach(lines: Lines, tips: Indices, axes: int) -> tuple[Indices, Floats, Floats]:
    owners = tips // 2
    one, other = (lines.directions[side, :axes] for side in owners.T)
    offset = lines.centres[owners[:, 1], :axes] - lines.centres[owners[:, 0], :axes]
    cosine = np.einsum("pd,pd->p", one, other)
    across = other - cosine[:, None] * one
    sine_squared = np.einsum("pd,pd->p", across, across)
    angle_variance = ROUNDING_VARIANCE * (1 / lines.scatters[owners]).sum(axis=1)
    is_angled = sine_squared > 2 * angle_variance * error_bound(axes - 1)
    sine_squared[~is_angled] = 1
    on_other = -np.einsum("pd,pd->p", offset, across) / sine_squared
    on_one = np.einsum("pd,pd->p", offset, one) + cosine * on_other
    gap = offset + on_other[:, None] * other - on_one[:, None] * one
    places = np.column_stack([on_one, on_other])
    variance = lines.variance(owners, places).sum(axis=1)
    touch = np.einsum("pd,pd->p", gap, gap) <= variance * error_bound(max(1, axes - 2))
    variances = np.repeat((variance / sine_squared)[:, None], 2, axis=1)
    beyond = (places - lines.extents.ravel()[tips]) * np.where(tips % 2, 1, -1)
    is_outside = beyond > -_DEVIATIONS * np.sqrt(variances + ROUNDING_VARIANCE)
    # Far from its rows a line is so uncertain that it touches anything.
    is_sharp = variance * axes < max(min_separation(axes), _NEGLIGIBLE * lines.nearby) ** 2
    kept = is_angled & touch & is_sharp & is_outside.all(axis=1)
    return tips[kept], places[kept], variances[kept]


def _is_agreed(crossings: _Crossings, size: int) -> Mask:
    """A tip leads to one record, so it keeps the crossings at the place on which most of them agree."""
    tips, places, variances = crossings.tips.ravel(), crossings.places.ravel(), crossings.variances.ravel()
    order = np.lexsort((variances, tips))
    ranks = np.arange(len(order)) - np.searchsorted(tips[order], tips[order])
    order, ranks = order[ranks < _VOTES_COUNTED], ranks[ranks < _VOTES_COUNTED]
    votes, vote_variances = np.full((2, size, _VOTES_COUNTED), np.nan)
    votes[tips[order], ranks], vote_variances[tips[order], ranks] = places[order], variances[order]
    agree = (votes[:, :, None] - votes[:, None]) ** 2 <= _DEVIATIONS**2 * (
        vote_variances[:, :, None] + vote_variances[:, None]
    )
    best = agree.sum(axis=2).argmax(axis=1)[tips]
    is_near = (places - votes[tips, best]) ** 2 <= _DEVIATIONS**2 * (variances + vote_variances[tips, best])
    return is_near.reshape(-1, 2).all(axis=1)
