"""The calls that a run makes to endpoints. Each is written down as it is answered, counted, and held to the caps."""

import base64
import hashlib
import json
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from truing.core.errors import InputError
from truing.core.evidence import Row, as_lines, drop_torn_line, read_rows
from truing.core.files import write_text
from truing.core.findings import Usage
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Subject

_CAP_FLAGS = {"calls": "--max-calls", "tokens": "--max-total-tokens"}


class Stopped(InputError):
    """No further call can succeed until the user acts. What was answered so far is kept."""


@runtime_checkable
class Metered(Subject, Protocol):
    """A model whose every reply is a call that someone may pay for."""

    address: str

    def joined(self, ledger: "Ledger") -> "Metered":
        """The same model, with its calls in a run's ledger."""

    def greet(self) -> None:
        """Makes one small call, once in a run, so that a wrong key or name shows before other work is done."""


class Ledger:
    """One for a whole run, so that its caps and its count cover the helper models too. Threads may share it."""

    def __init__(self) -> None:
        self.servers: set[str] = set()
        self.totals: Counter[str] = Counter()
        self._caps: dict[str, int] = {}
        self._rows: list[Row] = []
        self._latest: dict[str, Row] = {}
        self._notes: dict[str, set[str]] = defaultdict(set)
        self._in_flight: set[object] = set()
        self._path: Path | None = None
        self._lock = threading.Lock()

    def enlist(self, server: str, **caps: int | None) -> None:
        """`caps` are on `calls` and on `tokens`. Of two, the lower holds."""
        self.servers.add(server)
        self._caps |= {name: min(cap, self._caps.get(name, cap)) for name, cap in caps.items() if cap}

    @contextmanager
    def kept_in(self, path: Path) -> Iterator[None]:
        """Continues the file at `path`. If the block succeeds, the evidence has the answers, and only counts stay."""
        drop_torn_line(path)
        for row in read_rows(path) if path.exists() else ():
            self._enter(row)
        self._path = path
        try:
            yield
        finally:
            with self._lock:
                self._path = None
        if self._rows:
            write_text(path, as_lines({key: row[key] for key in row if key != "answer"} for row in self._rows))

    @contextmanager
    def call(self) -> Iterator[Callable[[Any, Any, Usage], None]]:
        """Holds a place under the caps while one call is tried. Yields `record(request, answer, usage)`.

        An answer of None is paid for, and not worth keeping.
        """
        place = object()

        def record(request: Any, answer: Any, usage: Usage) -> None:
            row = {"id": _id(request), **usage.model_dump(exclude_defaults=True)}
            if answer is not None:
                row["answer"] = base64.b64encode(_masked(json.dumps(answer).encode(), request)).decode()
            with self._lock:
                self._in_flight.discard(place)
                self._enter(row)
                if self._path:
                    with self._path.open("ab") as file:
                        file.write(as_lines([row]).encode())

        with self._lock:
            counts = {"calls": self.totals["calls"] + len(self._in_flight), "tokens": self.totals["tokens"]}
            for name, cap in self._caps.items():
                if counts[name] >= cap:
                    raise Stopped(f"The run has reached {_CAP_FLAGS[name]} {cap}. Raise that cap to go on.")
            self._in_flight.add(place)
        try:
            yield record
        finally:
            self._in_flight.discard(place)

    def has(self, request: Any) -> bool:
        return _id(request) in self._latest

    def answer(self, request: Any) -> Any:
        try:
            return json.loads(_masked(base64.b64decode(self._latest[_id(request)]["answer"]), request))
        except (KeyError, ValueError):
            return None

    def notes(self, endpoint: str) -> set[str]:
        return self._notes[endpoint]

    def usage(self) -> list[Usage]:
        endpoints = sorted({row["endpoint"] for row in self._rows})
        return [self._summed([row for row in self._rows if row["endpoint"] == name]) for name in endpoints]

    def _summed(self, rows: Sequence[Row]) -> Usage:
        endpoint = rows[0]["endpoint"]
        names = (name for name, field in Usage.model_fields.items() if field.annotation is int)
        counts = {name: sum(row.get(name, 0) for row in rows) for name in names}
        return Usage(endpoint=endpoint, notes=sorted(self._notes[endpoint]), **counts)

    def _enter(self, row: Row) -> None:
        self._rows.append(row)
        self._latest[row["id"]] = row
        self._notes[row["endpoint"]].update(row.get("notes", ()))
        self.totals.update(calls=1, tokens=row.get("prompt_tokens", 0) + row.get("reply_tokens", 0))


def _id(request: Any) -> str:
    return fingerprint(request)[:24]


def _masked(data: bytes, request: Any) -> bytes:
    """An answer may hold a secret that no check has redacted yet. So it can be read only with its request in hand."""
    mask = hashlib.shake_256(fingerprint(["mask", request]).encode()).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(mask)).to_bytes(len(data))
