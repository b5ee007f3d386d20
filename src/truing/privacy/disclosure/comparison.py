"""A release beside the real rows and their control: the games that are played, and their results as evidence."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from truing.core import stats
from truing.core.errors import InputError
from truing.core.evidence import Row
from truing.core.fingerprints import derive_seed
from truing.core.wording import count, some
from truing.data.tables import Table
from truing.data.tables.identifiers import is_demographic, person_key
from truing.privacy.disclosure import attacks, copies
from truing.privacy.disclosure.columns import align, comparable, fold, group_name, one_hot_groups, rounded_like
from truing.privacy.disclosure.controls import Game, decoys_if_needed, leave_one_out
from truing.privacy.disclosure.encoding import Encoding, Rows, encode
from truing.privacy.disclosure.identifiers import identifier_columns
from truing.privacy.disclosure.matching import distinctive_repeats
from truing.privacy.disclosure.settings import Disclosure
from truing.privacy.disclosure.visits import MAX_LINKED_ROWS, has_visits, link_visits
from truing.privacy.leakage.precision import Indices, Mask

MIN_PEOPLE = 20
ATTACKS = 2_000
_SPLITS = 3
_FINEST_SHARE = 0.02
_PEOPLE_SINGLED_OUT = 5_000
_FEW_COLUMNS = 3
_MAX_SECRETS = 60
_OTHER_POPULATION = 0.55


class Comparison:
    """Rows are shuffled once, so the first few of any table are a random sample."""

    def __init__(
        self,
        release: Table,
        real: Table,
        holdout: Table | None,
        settings: Disclosure,
        seed: int,
        limit: int | None,
        *,
        is_aligned: bool = False,
    ) -> None:
        """`is_aligned` says that the columns are known to be in the real units and categories."""
        self._seed, self._real, self._holdout = seed, real, holdout
        self._limit = min(limit or ATTACKS, ATTACKS)
        self._person_id = real.column(settings.person_id) if settings.person_id else person_key(real.frame)
        left_out = identifier_columns(release) | identifier_columns(real) | {self._person_id or ""}
        self.alignment = align(release, real, left_out, is_trusted=is_aligned)
        names = list(self.alignment.cells)
        self.absent = [name for name in real.frame if name not in (*names, *left_out, *self.alignment.recoded)]
        if not names and not self.alignment.recoded:
            raise InputError(
                f"{real.name} has none of the columns of {release.name}, such as {release.frame.columns[-1]}, besides "
                "identifiers. Give --real the table that the release was made from, with the same column names."
            )
        self._cells = [pd.DataFrame({name: comparable(real.frame[name]) for name in names}, copy=False)]
        self._cells += [_holdout_cells(holdout, real, names)] if holdout else []
        self.rounded = [] if is_aligned else [name for name in names if self._round(name)]
        self._groups = one_hot_groups(self._cells[0])
        self._known = [real.column(name) for name in settings.known]
        if lacking := [name for name in self._known if name not in names]:
            raise InputError(
                f"--known names {some(lacking)}, which {release.name} lacks or has only as an identifier or in another "
                f"form. Name some of {some(names, 8)}."
            )
        self.is_possible = bool(names) and len(real.frame) >= MIN_PEOPLE
        if holdout and self.is_possible:
            self._outsiders  # noqa: B018 - A holdout that will not do is refused before the run starts.

    @cached_property
    def encoding(self) -> Encoding:
        tables = [fold(cells, self._groups).iloc[self._order(cells)] for cells in (*self._cells, self.alignment.cells)]
        return encode(tables[:-1], tables[-1:])

    @cached_property
    def owners(self) -> Indices:
        """Whose each real row is, in the order of the file."""
        if self._person_id:
            codes = pd.factorize(self._real.frame[self._person_id])[0]
            return np.where(codes < 0, len(codes) + np.arange(len(codes)), codes)
        owners = link_visits(self.encoding.tables[0], self._repeats) if self._visits == "linked" else self._repeats
        return owners[np.argsort(self._real_order)]

    def exact_copies(self) -> Row:
        return copies.exact_copies(self._attack, self._chance)

    def near_copies(self) -> Row:
        pairs = len(self._peers.people) * max(len(self._peers.table), len(self._attack.table))
        found = copies.near_copies(*(replace(game, pairs=pairs) for game in (self._attack, self._peers)))
        return found | {"rows": self._real_order[found["rows"]].tolist()}

    def partial_copies(self) -> Row:
        return copies.partial_copies(self._attack, self._chance, self._known_columns, self._rng("subsets"))

    def reused_values(self) -> Row:
        return copies.reused_values(self._attack, self._chance)

    def control(self) -> Row:
        kind = "holdout" if self._is_holdout_fair else "peers" if self._decoys is None else "decoys"
        row: Row = {"kind": kind, "columns": self.encoding.names, "person_id": self._person_id}
        row["visits"] = self._visits
        if self._holdout is None:
            return row
        released = copies.exact_copies(Game(self._outsiders, self._attack.table), self._chance)
        dropped = len(self._holdout.frame) - len(self._outsiders)
        return row | {"holdout": self._holdout.name, "overlap": dropped, "released": released}

    def membership(self) -> Row:
        """No cell counts for more than a fiftieth of the people, or any generator that reuses values would fail."""
        coarse = (replace(game, people=game.people.blurred(_FINEST_SHARE)) for game in self._games)
        members, others = (np.round(game.matches.bits.astype(float), 2).tolist() for game in coarse)
        return {"members": members, "others": others}

    def singling_out(self) -> Row:
        attack, control = self._whole_games
        size = min(len(attack.people), len(control.people), _PEOPLE_SINGLED_OUT)
        table, outsiders = attack.table[:size], control.people[:size]
        sides = [(table, attack.people[:size]), (table, outsiders)]
        if control.owners:  # A predicate needs people who are all outside its table, so both are halved.
            owners = control.owners[0][:size]
            is_target = np.isin(owners, np.unique(owners)[::2])
            sides[1] = outsiders[~is_target][: (len(table) + 1) // 2], outsiders[is_target]
        hits = [attacks.singled_out(*side, self.encoding.is_category, self._limit, self._seed) for side in sides]
        return {"attack": _tally(hits[0]), "control": _tally(hits[1])}

    def linkability(self) -> Row:
        every, rng = list(range(len(self.encoding.names))), self._rng("splits")
        firsts = self._column_sets
        firsts += [] if self._known else [sorted(rng.permutation(every)[::2].tolist()) for _ in range(_SPLITS)]
        splits = [
            (first, rest)
            for first in dict.fromkeys(map(tuple, firsts))
            if (rest := [one for one in every if one not in first])
        ]
        if not splits:
            return {"splits": []}
        hits = [attacks.linked(game.thinned(), splits) for game in self._games]
        results = zip(splits, *hits, strict=True)
        return {"splits": [{"known": one[0], "attack": _tally(a), "control": _tally(b)} for one, a, b in results]}

    def inference(self) -> Row:
        every = range(len(self.encoding.names))
        secrets = [secret for secret in every if len(every) > 1]
        groups = [[(known, secret) for secret in secrets if secret not in known] for known in self._column_sets]
        if not self._known:
            tried = sorted(self._rng("secrets").permutation(secrets)[:_MAX_SECRETS].tolist())
            groups.insert(0, [([one for one in every if one != secret], secret) for secret in tried])
        if not (groups := [group for group in groups if group]):
            return {"sets": []}
        questions = [question for group in groups for question in group]
        hits = [attacks.inferred(game.thinned(), questions, self.encoding) for game in self._games]
        parts = zip(groups, *(np.split(side, np.cumsum([*map(len, groups)])[:-1]) for side in hits), strict=True)
        return {
            "sets": [
                {
                    "known": group[0][0] if self._known or group is not groups[0] else None,
                    "secrets": [secret for _, secret in group],
                    "attack": _by_person_and_secret(attack),
                    "control": _by_person_and_secret(control),
                }
                for group, attack, control in parts
            ]
        }

    @cached_property
    def _repeats(self) -> Indices:
        return distinctive_repeats(self.encoding.tables[0])

    @cached_property
    def _visits(self) -> str | None:
        """A person's other rows would pass for strangers who match as well as any copy, and so hide it."""
        if self._person_id or not has_visits(self.encoding.tables[0], self._repeats):
            return None
        return "linked" if len(self._repeats) <= MAX_LINKED_ROWS else "unlinked"

    @cached_property
    def _real_order(self) -> Indices:
        return self._order(self._cells[0])

    @cached_property
    def _attack(self) -> Game:
        return Game(self.encoding.tables[0], self.encoding.tables[-1])

    @cached_property
    def _peers(self) -> Game:
        game = leave_one_out(self._attack.people, self.owners[self._real_order])
        return replace(game, own=1 / sum(map(len, self._cells)))

    @cached_property
    def _decoys(self) -> Rows | None:
        return decoys_if_needed(self._attack.people, self.owners[self._real_order], self._rng("decoys"))

    @property
    def _chance(self) -> Game:
        """The control for copies. It is never the holdout, which the release may have copied as well."""
        return self._peers if self._decoys is None else Game(self._decoys, self._attack.people)

    @cached_property
    def _outsiders(self) -> Rows:
        """The holdout, without those who are among the real rows."""
        game = Game(self.encoding.tables[1], self._attack.people)
        overlap, outsiders = copies.exact_copies(game, self._chance), game.people
        is_natural = overlap["chance"] * len(outsiders) >= 1
        outsiders = outsiders if is_natural else outsiders[~game.copied()]
        if (is_natural and overlap["is_found"]) or len(outsiders) < MIN_PEOPLE:
            raise InputError(
                f"--holdout has {count(len(game.people), 'row')}, and {overlap['hits']:,} of them are in "
                f"{self._real.name} too. Give it at least {MIN_PEOPLE} people who had no part in the release, and "
                "none who had. Or drop the option."
            )
        return outsiders

    @cached_property
    def _is_holdout_fair(self) -> bool:
        """People of another population are far from any release, which would make every member look exposed."""
        if self._holdout is None:
            return False
        members, others = self._peers.part(slice(ATTACKS)), Game(self._outsiders[:ATTACKS], self._attack.people)
        pairs = ATTACKS * len(members.table)
        bits = [replace(game, pairs=pairs, own=members.own).matches.bits.tolist() for game in (members, others)]
        return (stats.auc_estimate(*bits).interval() or (0, 1))[0] < _OTHER_POPULATION

    @cached_property
    def _whole_games(self) -> list[Game]:
        """The attack and its control, on tables of one size."""
        release, size = self._attack.table, len(self._attack.table)
        if self._is_holdout_fair:
            control = Game(self._outsiders, release)
        elif self._decoys is not None:
            control = Game(self._decoys, release)
        else:
            control, size = self._peers, min(size, len(self._peers.table))
        return [game.part(slice(None), slice(size)) for game in (self._attack, control)]

    @cached_property
    def _games(self) -> list[Game]:
        return [replace(one.part(slice(self._limit)), pairs=self._limit * len(one.table)) for one in self._whole_games]

    @cached_property
    def _known_columns(self) -> list[int]:
        folded = {name: group_name(group) for group in self._groups for name in group}
        return sorted({self.encoding.names.index(folded.get(name, name)) for name in self._known})

    @property
    def _column_sets(self) -> list[list[int]]:
        """What the attacker knows: as given, or else the demographic columns, and the few that identify best."""
        if self._known:
            return [self._known_columns]
        demographic = [index for index, name in enumerate(self.encoding.names) if is_demographic(name)]
        telling = np.argsort(np.log2(self._attack.people.shares[:, :ATTACKS]).mean(axis=1))[:_FEW_COLUMNS]
        return [columns for columns in (demographic, sorted(telling.tolist())) if len(columns) > 1]

    def _round(self, name: str) -> bool:
        """Rounds the real people and the holdout alike, where the release is coarser than they are."""
        values = pd.concat([cells[name] for cells in self._cells], keys=range(len(self._cells)))
        if (rounded := rounded_like(values, self.alignment.cells[name])) is None:
            return False
        for place, cells in enumerate(self._cells):
            cells[name] = rounded.loc[place]
        return True

    def _order(self, cells: pd.DataFrame) -> Indices:
        """Each table has an order of its own, or a sample of a copy would hold the very people who are attacked."""
        return self._rng(f"order {[cells is one for one in self._cells]}").permutation(len(cells))

    def _rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._seed, purpose))


def _holdout_cells(holdout: Table, real: Table, names: list[str]) -> pd.DataFrame:
    found = align(holdout, real, set(real.frame) - set(names))
    if unlike := [*found.rescaled, *(name for name in names if name not in found.cells)]:
        raise InputError(
            f"{holdout.name} lacks {some(unlike)}, or has other units or categories there than {real.name}. "
            "Give --holdout other rows of the same table."
        )
    return found.cells[names]


def _tally(hits: Mask) -> list[int]:
    return [int(hits.sum()), len(hits)]


def _by_person_and_secret(right: Mask) -> Row:
    return {"by_person": right.sum(axis=0).tolist(), "by_secret": right.sum(axis=1).tolist()}
