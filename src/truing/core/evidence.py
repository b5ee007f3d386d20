"""Stored measurements: JSON Lines tables keyed by item id, which is all that resuming a run needs."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from truing.core import distributed, progress
from truing.core.batches import in_batches
from truing.core.errors import InputError
from truing.core.fingerprints import fingerprint
from truing.core.scope import Identified

Row = dict[str, Any]
T = TypeVar("T", bound=Identified)
SERVER_FAILED = "the server failed on this prompt"
"""A row that gives this as its reason is measured again when the run is repeated."""
_REASONS = ("unscored", "withheld", "why")
_MEASURE_AGAIN = "Restore this file, or delete it and repeat the run."


class _Graded(BaseModel):
    values: dict[str, FiniteFloat]
    weights: dict[str, Annotated[FiniteFloat, Field(ge=0)]] = {}


class Evidence:
    """The tables of one subject after one step. Checks that name the same table and id share the measurement.

    Of several processes each must make the same calls. They share the measuring, and the first keeps the files.
    """

    def __init__(self, folder: Path, prefix: str, before_measuring: Callable[[], None] = lambda: None) -> None:
        self._folder = folder
        self._prefix = prefix
        self._before_measuring = before_measuring

    @property
    def common(self) -> "Evidence":
        """The tables that belong to the whole run, such as a reference model's, which are measured once."""
        return Evidence(self._folder, "common")

    @property
    def prefix(self) -> str:
        """Names the subject and the step."""
        return self._prefix

    @property
    def run_folder(self) -> Path:
        """For a check that also writes a file which is no evidence, such as a cleaned copy of its input."""
        return self._folder.parent

    def rows(self, table: str) -> dict[str, Row]:
        return distributed.on_main_process(f"reading {table}", partial(_rows_by_id, self._path(table)))

    def collect(
        self,
        table: str,
        items: Sequence[T],
        measure: Callable[[list[T]], Iterable[Row]],
        *,
        batch_size: int,
        label: str = "",
    ) -> None:
        """Measures the items that have no row yet, and stores each batch before the next begins."""
        if not items:
            return
        path, topic = self._path(table), f"measuring {table}"
        if distributed.group():  # Batches go by position, so all must have the same items in the same order.
            distributed.barrier(f"{topic} (items {fingerprint([item.id for item in items])[:8]})")
        pending = distributed.on_main_process(topic, partial(_pending, path, items, batch_size))
        if pending:
            self._before_measuring()

        def measured(positions: list[int]) -> list[Row] | None:
            batch = [items[position] for position in positions]
            try:
                return [{"id": item.id, **row} for item, row in zip(batch, measure(batch), strict=True)]
            except distributed.MainProcessOnly:
                return None

        with progress.task(label or table, len(items), done=len(items) - sum(map(len, pending))) as advance:
            at_once = distributed.world_size()
            while pending:
                found = distributed.map_sharded(topic, pending[:at_once], lambda own: [*map(measured, own)])
                if None in found:
                    found, at_once = found[: found.index(None)], 1
                rows = [row for batch in found for row in batch or ()]
                distributed.on_main_process(topic, partial(_append, path, rows))
                advance(len(rows))
                del pending[: len(found)]

    def extend(self, table: str, produce: Callable[[dict[str, Row]], Iterable[Row]]) -> None:
        """For work of unknown length: `produce` sees the stored rows and yields new ones. One process runs it."""
        path = self._path(table)

        def work() -> None:
            for row in produce(_resume_table(path)):
                _append(path, [row])

        distributed.on_main_process(f"extending {table}", work)

    def extend_for(
        self, table: str, items: Sequence[T], produce: Callable[[Sequence[T], dict[str, Row]], Iterable[Row]]
    ) -> None:
        """The same for items that each take work of unknown length, such as a search. Processes share the items."""
        path, topic = self._path(table), f"extending {table}"
        own = iter(produce(distributed.shard(items), distributed.on_main_process(topic, partial(_resume_table, path))))
        while rows := [row for row in distributed.all_gather(topic, lambda: next(own, None)) if row]:
            distributed.on_main_process(topic, partial(_append, path, rows))

    def _path(self, table: str) -> Path:
        return self._folder / f"{self._prefix}.{table}.jsonl"


@dataclass(frozen=True)
class Trial:
    """The evidence that one finding is judged on."""

    evidence: Evidence
    before: Evidence | None = None
    """What to compare with: the unchanged model or, for a repaired one, the original after the same step."""
    unchanged: Evidence | None = None
    """The model before any step or repair, against which collapse is judged."""
    should_match: bool = False
    """Whether it is meant to behave as the unchanged model does: the shipped file, or compression outside a repair."""


def as_lines(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n" for row in rows)


def read_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict) or not isinstance(row.get("id"), str | int):
                raise InputError(f"{path}, line {number}: damaged evidence. {_MEASURE_AGAIN}")
            yield row


def read_graded(path: Path, expected: int | None) -> dict[str, Row]:
    """The graded items of a finished run, all of them or none: a comparison on a part would pass for a whole one."""
    rows = {}
    for number, row in enumerate(read_rows(path), start=1):
        try:
            rows[row["id"]] = row | _Graded.model_validate(row).model_dump(exclude_unset=True)
        except ValidationError:
            raise InputError(f"{path}, line {number}: damaged evidence. {_MEASURE_AGAIN}") from None
    if expected is not None and len(rows) != expected:
        raise InputError(f"{path} has {len(rows):,} of its {expected:,} items. {_MEASURE_AGAIN}")
    return rows


def _rows_by_id(path: Path) -> dict[str, Row]:
    return {row["id"]: row for row in read_rows(path)} if path.exists() else {}


def _resume_table(path: Path) -> dict[str, Row]:
    drop_torn_line(path)
    return _rows_by_id(path)


def _pending(path: Path, items: Sequence[T], batch_size: int) -> list[list[int]]:
    """The positions of the items that are still to be measured, batch by batch."""
    stored = {id for id, row in _resume_table(path).items() if not _is_retryable(row)}
    # Batching comes before skipping stored items, so a resumed run has the same floating-point results.
    batches = in_batches(range(len(items)), batch_size)
    return [left for batch in batches if (left := [at for at in batch if items[at].id not in stored])]


def _is_retryable(row: Row) -> bool:
    return any(SERVER_FAILED in str(row[reason]) for reason in _REASONS if row.get(reason))


def _append(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(as_lines(rows).encode())
        file.flush()
        os.fsync(file.fileno())


def drop_torn_line(path: Path) -> None:
    """A kill or a full disk can leave half a line at the end."""
    if path.exists() and not (content := path.read_bytes()).endswith(b"\n"):
        os.truncate(path, content.rfind(b"\n") + 1)
