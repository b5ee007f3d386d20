"""Looking for the real rows in a release: exact copies, near copies, and copies of some of the columns."""

import math
from dataclasses import dataclass
from heapq import nlargest
from itertools import combinations

import numpy as np
from scipy import stats

from truing.core.evidence import Row
from truing.privacy.disclosure.controls import Game
from truing.privacy.disclosure.encoding import Rows
from truing.privacy.disclosure.matching import DISTINCTIVE_BITS, agreement

SIGNIFICANCE = 1e-5
_EXACT_RATIO, _NEAR_RATIO = 1.5, 3.0  # A good generator lands a little nearer to its data than strangers do.
_RARE_LEAD = 0.995
_BEYOND_DOUBT, _MUCH_OF_A_COPY = 2.0, 0.4
_BITS_FOR_A_DOUBLING = 1.5
_MAX_LISTED = 1_000
_PEOPLE_SCANNED, _COLUMNS_SCANNED, _CELLS_PAIRED = 2_000, 40, 100_000_000
_BEAM, _MAX_SUBSET = 3, 8
_MOST, _MANY = 0.5, 0.1
_MAX_PROMISING = 30
_MIN_KINDS_OF_ROW = 8
_TELLING, _MIN_TO_TELL = 0.25, 100
_ROSTER = 0.8  # Sampling a column with replacement brings back 63% of its values, and shuffling it all.


@dataclass(frozen=True)
class Excess:
    """How many of some people an attack hit, and how many of a control group."""

    hits: int
    people: int
    control_hits: int
    controls: int
    size_ratio: float = 1.0
    """The size of the attacked table over that of the control's."""

    @property
    def chance(self) -> float:
        return 1 - (1 - self.control_hits / self.controls) ** self.size_ratio

    def is_clear(self, ratio: float) -> bool:
        """An exact test of two counts, and at least `ratio` times the chance or halfway from it to everyone."""
        chance, rate = self.chance, self.hits / self.people
        if rate <= min(ratio * chance, (1 + chance) / 2):
            return False
        exposure = chance * self.controls / self.control_hits if self.control_hits else self.size_ratio
        controls = max(self.control_hits, round(self.controls / exposure))
        table = [[self.hits, self.people - self.hits], [self.control_hits, controls - self.control_hits]]
        return bool(stats.fisher_exact(table, alternative="greater").pvalue < SIGNIFICANCE)

    def evidence(self, is_found: bool) -> Row:
        return {"hits": self.hits, "people": self.people, "chance": self.chance, "is_found": is_found}


def exact_copies(attack: Game, control: Game) -> Row:
    size_ratio = len(attack.table) / len(control.table)
    hits, control_hits = int(attack.copied().sum()), int(control.copied().sum())
    excess = Excess(hits, len(attack.people), control_hits, len(control.people), size_ratio)
    # Where every row is common, the real table itself still gives itself away by how often it has each.
    ours, theirs = np.sort(attack.people.keys()), np.sort(attack.table.keys())
    is_same_table = np.array_equal(ours, theirs) and np.count_nonzero(np.diff(ours)) >= _MIN_KINDS_OF_ROW
    return excess.evidence(bool(is_same_table) or excess.is_clear(_EXACT_RATIO))


def near_copies(attack: Game, peers: Game) -> Row:
    """A near copy matches a person far better than any other real person does.

    The control is the lead of the best other real person over the second best.
    """
    size_ratio = len(attack.table) / len(peers.table)
    leads = attack.matches.bits - peers.matches.bits - _BITS_FOR_A_DOUBLING * max(0.0, math.log2(size_ratio))
    natural = peers.matches.bits - peers.matches.runner_up
    usual, most = (max(DISTINCTIVE_BITS, float(lead)) for lead in np.quantile(natural, [_RARE_LEAD, 1]))
    # A few rare cells that happen to meet in one row are no copy of it.
    least = _MUCH_OF_A_COPY * (-np.log2(attack.people.shares).sum(axis=0) - peers.matches.bits)

    def beyond(margin: float) -> Excess:
        hits, control_hits = (int((side > np.maximum(margin, least)).sum()) for side in (leads, natural))
        return Excess(hits, len(leads), control_hits, len(natural), min(1.0, size_ratio))

    is_many = beyond(usual).is_clear(_NEAR_RATIO)
    is_several = is_many or beyond(most).is_clear(_NEAR_RATIO)
    # Even one copy is a leak, where nothing among the real people comes close to it.
    is_sure = (leads > _BEYOND_DOUBT * most) | (attack.copied() & (leads > most))
    is_copy = is_sure | (leads > np.maximum(least, usual if is_many else most if is_several else np.inf))
    if not is_copy.any():
        return beyond(usual).evidence(False) | {"rows": [], "bits": []}
    copied = np.flatnonzero(is_copy)
    people, matched = attack.people[copied], attack.table[attack.matches.rows[copied]]
    return beyond(usual if is_many else most).evidence(True) | {
        "hits": len(copied),
        "rows": copied[np.argsort(-leads[copied])][:_MAX_LISTED].tolist(),
        "bits": agreement(people.ranks, matched.ranks, people.shares).mean(axis=1).tolist(),
    }


def partial_copies(attack: Game, control: Game, known: list[int], rng: np.random.Generator) -> Row:
    """A beam search for the columns in which the release holds many people's very cells, where chance would not."""
    attack, control = (game.part(slice(_PEOPLE_SCANNED)) for game in (attack, control))
    size_ratio = len(attack.table) / len(control.table)
    most = min(1.0, len(attack.table) / len(control.table))

    def measured(columns: tuple[int, ...]) -> tuple[float, Excess]:
        hits, control_hits = (int(game.copied(list(columns)).sum()) for game in (attack, control))
        excess = Excess(hits, len(attack.people), control_hits, len(control.people), size_ratio)
        return excess.hits / excess.people - excess.chance, excess

    def shuffled(columns: tuple[int, ...], column: int) -> float:
        """A generator may reuse a column's real values. That is no copy, unless other cells come along with them."""
        ranks = attack.table.ranks[list(columns)]
        ranks[columns.index(column)] = rng.permutation(attack.table.ranks[column])
        people = attack.people.ranks[list(columns)]
        return float(Game(Rows(people, people, people), Rows(ranks, ranks, ranks)).copied().mean())

    width = min(_COLUMNS_SCANNED, max(_MAX_SUBSET, math.isqrt(2 * _CELLS_PAIRED // len(attack.table))))
    scanned = np.argsort(np.log2(attack.people.shares).mean(axis=1)).tolist()
    if len(scanned) > width:  # A copied column brings back more of the real values than the others do.
        reused = np.argsort(_gains_by_column(attack, control))[::-1][: width // 2].tolist()
        scanned = list(dict.fromkeys([*reused, *scanned]))[:width]
    candidates = {tuple(sorted(pair)) for pair in combinations(scanned, 2)}
    best: tuple[tuple[bool, float], Row] = ((False, -1.0), {})
    for size in range(2, _MAX_SUBSET + 1):
        ranked = sorted(((*measured(columns), columns) for columns in sorted(candidates)), key=lambda one: -one[0])
        beam = ranked[:_BEAM] + ([(*measured(tuple(known)), tuple(known))] if size == 2 and known[1:] else [])
        # Where a generator reuses values, pairs that mean nothing rank first.
        beam += [one for one in ranked[_BEAM:_MAX_PROMISING] if size == 2 and one[0] > _MANY * most]
        growing = [columns for _, excess, columns in ranked[:_BEAM] if excess.hits > _MOST * most * excess.people]
        gains = {}
        for _, excess, columns in beam:
            chance = max(excess.chance, *(shuffled(columns, column) for column in columns))
            gains[columns] = gain = excess.hits / excess.people - chance
            is_large = gain > _MOST * most or gain > max(_MANY * most, (_NEAR_RATIO - 1) * chance)
            # In a small release one common row fits many people, and is a copy of none.
            is_found = is_large and excess.hits <= 2 * most * excess.people and excess.is_clear(_EXACT_RATIO)
            if (is_found, gain) > best[0]:
                best = (is_found, gain), excess.evidence(is_found) | {"chance": chance, "columns": list(columns)}
        growing += [columns for columns in nlargest(_BEAM, gains, gains.__getitem__) if gains[columns] > _MANY * most]
        candidates = {tuple(sorted({*columns, new})) for columns in growing for new in scanned if new not in columns}
    return best[1]


def reused_values(attack: Game, control: Game) -> Row:
    """The columns in which finding a person's exact value in the release suggests that they are among its sources."""
    attack, control = (game.part(slice(_PEOPLE_SCANNED)) for game in (attack, control))
    gains = _gains_by_column(attack, control) if len(attack.people) >= _MIN_TO_TELL else []
    return {
        "columns": [column for column, gain in enumerate(gains) if gain > _TELLING],
        "rosters": [column for column, gain in enumerate(gains) if gain > _ROSTER],
    }


def _gains_by_column(attack: Game, control: Game) -> list[float]:
    return [attack.copied([one]).mean() - control.copied([one]).mean() for one in range(len(attack.table.ranks))]
