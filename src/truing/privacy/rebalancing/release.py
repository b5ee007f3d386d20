"""The differentially private release: what goes into it, and what its user must be told."""

import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from truing.core.errors import InputError
from truing.core.extras import require
from truing.core.files import write_text
from truing.core.findings import Artefact
from truing.core.scope import Scope
from truing.core.wording import count, listed, number, some
from truing.data.tables import Table, write_table
from truing.privacy.rebalancing.bounds import Bounds, read_bounds
from truing.privacy.rebalancing.budget import sample_once
from truing.privacy.rebalancing.domains import Range
from truing.privacy.rebalancing.fidelity import Fidelity
from truing.privacy.rebalancing.settings import Rebalance, TableFile
from truing.privacy.rebalancing.template import draft_bounds

_MAX_EXPECTED_LEAKS = 0.1


def read_confirmed_bounds(source: Any, table: Table, label: str | None, person_id: str | None, scope: Scope) -> Bounds:
    """Where the file does not exist yet, writes a template in its place and stops."""
    require("opendp", "--method dp")
    if source is None:
        raise InputError(
            "--method dp needs the public range or categories of each column. Add --bounds bounds.toml: "
            "if there is no such file, a template is written there for you to check and confirm."
        )
    if isinstance(source, Path) and not source.exists():
        write_text(source, draft_bounds(table, label, person_id))
        raise InputError(
            f"{source} did not exist, so a template was written there, and no budget was spent. Replace its drafts "
            "with bounds that are public knowledge, set confirmed = true, and run the command again."
        )
    return scope.read("bounds", source, lambda given: read_bounds(given, table, label, person_id))


def _left_as_drafted(bounds: Bounds, table: Table, label: str | None, person_id: str | None) -> list[str]:
    draft = tomllib.loads(draft_bounds(table, label, person_id)) | {"confirmed": True}
    try:
        drafted = read_bounds(draft, table, label, person_id).columns
    except InputError:  # No column could be drafted.
        return []
    return [name for name, domain in bounds.columns.items() if drafted.get(name) == domain and name != label]


class PrivateRelease:
    def __init__(self, table: Table, rows: pd.DataFrame, bounds: Bounds, settings: Rebalance, scope: Scope) -> None:
        """`rows` gives the `person` of each row that may be used."""
        self._table, self._bounds, self._settings = table, bounds, settings
        self._unit = "person" if settings.person_id else "row"
        self._is_balanced = bool(settings.label) and not settings.keep_shares
        self._drafted = _left_as_drafted(bounds, table, settings.label, settings.person_id)
        people = rows["person"].nunique()
        if settings.delta * people >= _MAX_EXPECTED_LEAKS:
            raise InputError(
                f"--delta {settings.delta:g} is too large for {count(people, 'person', 'people')}: it would allow some "
                f"to be published outright. Give less than {_MAX_EXPECTED_LEAKS / people:.0e}, or drop it."
            )
        # The rows are in the order of their hashes, so which of a person's are kept depends on that person alone.
        kept = rows.groupby("person").head(bounds.rows_per_person)
        self.fitted_on = Table(table.name, table.frame.loc[kept.index])
        self._cells = self.fitted_on.frame[list(bounds.columns)]
        if surplus := len(rows) - len(kept):
            scope.note(f"Left out {count(surplus, 'row')} beyond the {bounds.rows_per_person} allowed for each person.")
        for note in self._notes():
            scope.note(note)

    def write(self, staging: Path, scratch: Path) -> Artefact:
        name, settings = f"data{self._table.dialect.suffix}", self._settings
        rows = sample_once(self._synthesize, scratch)
        write_table(rows, staging / name, like=self._format)
        misleads, fidelity, tables, pictures = Fidelity(self._cells, rows, self._bounds.columns).report()
        caution = f" Those of {some(self._drafted)} still equal the drafts, which were read off the real rows."
        shares = " in classes of equal size (--keep-shares keeps the true ones)" * self._is_balanced
        budget = f"epsilon {number(settings.epsilon)}" + f" and delta {settings.delta:g}" * bool(settings.delta)
        return Artefact(
            path=name,
            loader=TableFile.name,
            summary=f"Only {name} may be released: everything else in this folder, this report included, was computed "
            f"from the real rows without noise. The table has {count(len(rows), 'synthetic row')}{shares}, and is "
            f"differentially private with {budget} for each {self._unit}, provided that the bounds are public."
            f"{caution if self._drafted else ''} Every further release from these people, in another folder, adds its "
            f"epsilon to this one. {misleads}",
            details={
                "releasable": True,
                "epsilon": settings.epsilon,
                "delta": settings.delta,
                "unit": self._unit,
                "rows_per_person": self._bounds.rows_per_person,
                "rows": len(rows),
                "fitted_on_rows": len(self._cells),
                "fidelity": fidelity,
            },
            tables=tables,
            pictures=pictures,
        )

    @property
    def _format(self) -> Table:
        """The real file's. But one person's accent can decide its encoding, so plain text gets no byte-order mark."""
        words = [word for name, one in self._bounds.columns.items() for word in (name, *getattr(one, "names", ()))]
        if not all(word.isascii() for word in words):
            return self._table
        return replace(self._table, dialect=replace(self._table.dialect, encoding="utf-8"))

    def _notes(self) -> Iterator[str]:
        table, columns = self._table, self._bounds.columns
        yield "The guarantee comes from the noise. The attacks are a second look, and need fine columns to tell."
        if left_out := [name for name in table.frame if name not in columns]:
            yield f"The release leaves out {some(left_out)}."
        if table.hidden:
            yield "The release is a new file, with nothing hidden in it. Hidden rows and columns were read as usual."
        repeating = [name for name in table.identifiers if not table.frame[name].dropna().is_unique]
        if repeating and self._unit == "row":
            yield (
                f"Values repeat in {listed(repeating)}. If one person has several rows, add --person-id: "
                "without it the guarantee covers one row, not one person."
            )
        if self._unit == "row" and (most := table.frame.groupby(list(table.frame), dropna=False).size().max()) > 1:
            yield f"Up to {most:,} rows are equal, as their few values explain. Each counts as another person."
        for name, domain in columns.items():
            if outside := int(domain.is_outside(self._cells[name]).sum()):
                fate = "the nearer bound" if isinstance(domain, Range) else "missing"
                yield f"In {name}, {count(outside, 'value')} outside the bounds counted as {fate}."

    def _synthesize(self) -> pd.DataFrame:
        # These import OpenDP, which is an extra.
        from truing.privacy.rebalancing.mechanisms import Curator
        from truing.privacy.rebalancing.synthesis import synthesize

        settings = self._settings
        assert settings.epsilon
        curator = Curator(settings.epsilon, self._bounds.rows_per_person, settings.delta)
        return synthesize(self._cells, settings.label, self._bounds, curator, self._is_balanced)
