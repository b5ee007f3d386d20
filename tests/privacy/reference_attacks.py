"""DistinSMOTE and ReconSMOTE, transcribed step by step from their published description, for comparison.

Both need rows at full precision with columns scaled alike, and must be told the kind of release and its ratio.
"""

from itertools import combinations

import numpy as np
from scipy.spatial import ConvexHull, KDTree, QhullError

EPSILON = 1e-12
MAX_HULL_COLUMNS = 7  # The hull's cost explodes with the columns. Leaving it out makes the reference faster.


def scaled(rows):
    low, high = rows.min(axis=0), rows.max(axis=0)
    return 2 * (rows - low) / np.where(high > low, high - low, 1) - 1


def collinear(a, b, c):
    one, other = b - a, c - a
    lengths = np.sqrt((one @ one) * (other @ other))
    return lengths > 0 and abs(abs(one @ other / lengths) - 1) < EPSILON


def is_between(a, b, c):
    return -EPSILON < (b - a) @ (c - a) / ((b - a) @ (b - a)) < 1 + EPSILON


def neighbours(rows, amount):
    around = KDTree(rows).query(rows, min(amount + 1, len(rows)))[1]
    return [[other for other in near if other != own] for own, near in enumerate(around.tolist())]


def surely_real(rows):
    if rows.shape[1] <= MAX_HULL_COLUMNS:
        try:
            return set(ConvexHull(rows).vertices.tolist())
        except QhullError:
            pass
    holders = [np.flatnonzero(column == end) for column in rows.T for end in (column.min(), column.max())]
    return {int(found[0]) for found in holders if len(found) == 1}


def distin_smote(rows, ratio, k=5, c=2.5, rounds=10):
    """The indices of the real rows of an augmented release."""
    hull, around = surely_real(rows), neighbours(rows, int(c * k * ratio))
    candidates = set(range(len(rows)))
    queue = hull or set(np.random.default_rng(0).permutation(len(rows))[: len(rows) // 10].tolist())
    for _ in range(rounds):
        following = set()
        for own in sorted(queue):
            if own not in candidates:
                continue
            near, before = [other for other in around[own] if other in candidates], len(candidates)
            for one, other in combinations(near, 2):
                if collinear(rows[own], rows[one], rows[other]):
                    orders = ((own, one, other), (own, other, one), (one, other, own))
                    middle = next(last for a, b, last in orders if is_between(rows[a], rows[b], rows[last]))
                    candidates -= {middle} - hull
            if len(candidates) < before:
                following |= (set(near) & candidates) - hull
        if not (queue := following):
            break
    return sorted(candidates)


def find_lines(rows, amount):
    visited, lines = set(), []
    for own, around in enumerate(neighbours(rows, amount)):
        if own in visited:
            continue
        near = [other for other in around if other not in visited]
        pairs = (pair for pair in combinations(near, 2) if collinear(rows[own], rows[pair[0]], rows[pair[1]]))
        if (pair := next(pairs, None)) is None:
            continue
        members = [
            own,
            pair[0],
            *(other for other in near if other != pair[0] and collinear(*rows[[own, pair[0], other]])),
        ]
        visited.update(members)
        places = rows[members] @ (rows[pair[0]] - rows[own])
        lines.append((rows[members].mean(axis=0), rows[members[places.argmax()]] - rows[members[places.argmin()]]))
    return lines


def recon_smote(rows, ratio, k=5):
    """The real records behind a release of new rows alone."""
    lines = find_lines(rows, int(2 * k * ratio))
    if len(lines) < 3:
        return rows[:0]
    around = neighbours(np.array([centre for centre, _ in lines]), 2 * k)
    points, support = [], []
    for one, other in sorted({tuple(sorted((own, other))) for own, near in enumerate(around) for other in near}):
        (p1, v1), (p2, v2) = lines[one], lines[other]
        a, b = np.linalg.lstsq(np.column_stack([v1, -v2]), p2 - p1)[0]
        if not np.allclose(point := p1 + a * v1, p2 + b * v2, atol=EPSILON):
            continue
        same = np.flatnonzero(np.isclose(points, point).all(axis=1)) if points else []
        if len(same):
            support[same[0]] += 1
        else:
            points.append(point)
            support.append(1)
    return np.array([point for point, pairs in zip(points, support, strict=True) if pairs >= 3]).reshape(
        -1, rows.shape[1]
    )
