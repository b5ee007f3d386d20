"""The log of a run's calls to endpoints. It caches answers, counts usage and enforces the caps."""

import base64
import hashlib
import json
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from truing.core.errors import InputError
from truing.core.evidence import Row, as_lines, drop_torn_line, read_rows
from truing.core.files import write_text
from truing.core.findings import Usage
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Subject
from truing.core.wording import count

_CAP_FLAGS = {"calls": "--max-calls", "tokens": "--max-total-tokens"}
# Requests are kept for a spot check: all of an endpoint's first ones, and then one in so many.
_FIRST_REQUESTS, _SAMPLING_PERIOD = 256, 16
_SCRAMBLED = ("request", "answer")


class RunStopped(InputError):
    """No further call can succeed until the user acts. What was answered so far is kept."""


class ModelChanged(InputError):
    """The model behind an endpoint is no longer the one that gave the run's earlier answers."""


@runtime_checkable
class RemoteModel(Subject, Protocol):
    """A model whose every reply is a call that someone may pay for."""

    address: str
    is_scoring: bool
    """Whether a check has found that it gives scores, each of which is a call too."""

    def joined(self, call_log: "CallLog") -> "RemoteModel":
        """The same model, with its calls in a run's call log."""

    def health_check(self) -> None:
        """Makes one small call, once in a run, so that a wrong key or name shows before other work is done."""

    def spot_check(self) -> None:
        """Repeats a few of the calls in the log, and raises `ModelChanged` if another model answers them."""


class CallLog:
    """One for a whole run, so that its caps and its count cover the helper models too. Threads may share it."""

    def __init__(self) -> None:
        self.servers: set[str] = set()
        self.helpers: list[str] = []
        """As the user named them. Those on a server are among `servers` only once they have been opened."""
        self.totals: Counter[str] = Counter()
        self.secrets: Sequence[str] = ()
        """Those of the run, which a server's error must not repeat."""
        self._caps: dict[str, int] = {}
        self._calls: Counter[str] = Counter()
        self._served: dict[str, str] = {}
        self._key = ""
        self._rows: list[Row] = []
        self._latest: dict[str, Row] = {}
        self._notes: dict[str, set[str]] = defaultdict(set)
        self._in_flight: set[object] = set()
        self._path: Path | None = None
        self._lock = threading.Lock()

    def register(self, server: str, **caps: int | None) -> None:
        """`caps` are on `calls` and on `tokens`. Of two, the lower holds."""
        self.servers.add(server)
        self._caps |= {name: min(cap, self._caps.get(name, cap)) for name, cap in caps.items() if cap}

    @contextmanager
    def logging_to(self, path: Path, key: str) -> Iterator[None]:
        """Continues the file at `path`. An answer is scrambled with its request, and a request with `key`."""
        drop_torn_line(path)
        for row in read_rows(path) if path.exists() else ():
            self._add_row(row)
        self._path, self._key = path, key
        try:
            yield
        finally:
            with self._lock:
                self._path = None

    @contextmanager
    def deferring_writes(self) -> Iterator[None]:
        """Writes a spot check's calls only after it, so that a folder which is refused stays as it was."""
        path, first, self._path = self._path, len(self._rows), None
        try:
            yield
        except ModelChanged:
            path = None
            raise
        finally:
            with self._lock:
                self._path = path
                self._write(self._rows[first:])

    def drop_answers(self, path: Path) -> None:
        """Once the report is written, the evidence has the answers, and only the counts stay."""
        if self._rows:
            write_text(path, as_lines({key: row[key] for key in row if key not in _SCRAMBLED} for row in self._rows))

    @contextmanager
    def call(self) -> Iterator[Callable[[Any, Any, Usage, str], None]]:
        """Reserves a slot under the caps while one call is tried. Yields `record(request, answer, usage, model)`.

        An answer of None is paid for, and not worth keeping. `model` is the name that the server answered under, if
        any. If that is not the name of its earlier answers, `record` raises `ModelChanged`.
        """
        slot = object()

        def record(request: Any, answer: Any, usage: Usage, model: str) -> None:
            row = {"id": _id(request), **usage.model_dump(exclude_defaults=True)}
            with self._lock:
                first = self._served.get(usage.endpoint, model)
                is_same = model in ("", first)
                if not is_same:
                    row.pop("notes", None)  # They would describe the other model.
                elif model:
                    row["model"] = model
                if is_same and answer is not None:
                    row["answer"] = _scramble(answer, request)
                    if (calls := self._calls[usage.endpoint]) < _FIRST_REQUESTS or not calls % _SAMPLING_PERIOD:
                        row["request"] = _scramble(asdict(request), [self._key, row["id"]])
                self._in_flight.discard(slot)
                self._add_row(row)
                self._write([row])
            if not is_same:
                raise ModelChanged(f"{usage.endpoint} answered as {first!r} before, and now as {model!r}.")

        with self._lock:
            counts = {"calls": self.totals["calls"] + len(self._in_flight), "tokens": self.totals["tokens"]}
            for name, cap in self._caps.items():
                if counts[name] >= cap:
                    raise RunStopped(f"The run has reached {_CAP_FLAGS[name]} {cap}. Raise that cap to go on.")
            self._in_flight.add(slot)
        try:
            yield record
        finally:
            self._in_flight.discard(slot)

    def has(self, request: Any) -> bool:
        return _id(request) in self._latest

    def answer(self, request: Any) -> Any:
        return _unscramble(self._latest.get(_id(request), {}).get("answer"), request)

    def requests(self, endpoint: str) -> list[Any]:
        """The fields of each request that was kept, in the order of the calls."""
        rows = (row for row in self._latest.values() if row["endpoint"] == endpoint)
        return [found for row in rows if (found := _unscramble(row.get("request"), [self._key, row["id"]]))]

    def served_as(self, endpoint: str) -> str | None:
        return self._served.get(endpoint)

    def require_budget(self, calls: int) -> None:
        """For a spot check, which would be paid for in vain if no call could follow it."""
        if (cap := self._caps.get("calls")) and cap <= (needed := self.totals["calls"] + calls):
            raise RunStopped(
                f"To go on, the run first repeats {count(calls, 'call')} to see that the model is the same, and "
                f"--max-calls {cap} leaves no room after that. Raise that cap above {needed}."
            )

    def notes(self, endpoint: str) -> set[str]:
        return self._notes[endpoint]

    def usage(self) -> list[Usage]:
        endpoints = sorted({row["endpoint"] for row in self._rows})
        return [self._sum_usage([row for row in self._rows if row["endpoint"] == name]) for name in endpoints]

    def _sum_usage(self, rows: Sequence[Row]) -> Usage:
        endpoint = rows[0]["endpoint"]
        names = (name for name, field in Usage.model_fields.items() if field.annotation is int)
        counts = {name: sum(row.get(name, 0) for row in rows) for name in names}
        return Usage(endpoint=endpoint, notes=sorted(self._notes[endpoint]), **counts)

    def _write(self, rows: Sequence[Row]) -> None:
        if self._path and rows:
            with self._path.open("ab") as file:
                file.write(as_lines(rows).encode())

    def _add_row(self, row: Row) -> None:
        self._calls[row["endpoint"]] += 1
        if "model" in row:
            self._served.setdefault(row["endpoint"], row["model"])
        self._rows.append(row)
        self._latest[row["id"]] = row
        self._notes[row["endpoint"]].update(row.get("notes", ()))
        self.totals.update(calls=1, tokens=row.get("prompt_tokens", 0) + row.get("reply_tokens", 0))


def holds_answers(path: Path) -> bool:
    return path.is_file() and b'"answer": ' in path.read_bytes()


def _id(request: Any) -> str:
    return fingerprint(request)[:24]


def _scramble(value: Any, key: Any) -> str:
    """A call may hold a secret that no check has redacted yet. So it can be read only with `key` in hand."""
    return base64.b64encode(_xor_mask(json.dumps(value).encode(), key)).decode()


def _unscramble(text: Any, key: Any) -> Any:
    try:
        return json.loads(_xor_mask(base64.b64decode(text), key))
    except (TypeError, ValueError):
        return None


def _xor_mask(data: bytes, key: Any) -> bytes:
    mask = hashlib.shake_256(fingerprint(["mask", key]).encode()).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(mask)).to_bytes(len(data))
