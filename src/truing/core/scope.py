"""The context that a method is built with: the run's options, and a record of the inputs that it reads."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from truing.core.errors import InputError
from truing.core.findings import Finding, Limit
from truing.core.fingerprints import derive_seed, fingerprint
from truing.core.permissions import note_input
from truing.core.registry import Registry
from truing.core.settings import source_name
from truing.core.subjects import Subject, Transform
from truing.core.wording import count, flag


class Identified(Protocol):
    @property
    def id(self) -> str: ...


class Selectable(Identified, Protocol):
    @property
    def text(self) -> str: ...


class Validation(Protocol):
    """The run's checks on a part of their items, which the verification leaves out. A repair chooses by it."""

    prompts: Sequence[Any]

    def limit(self, check: str, metric: str) -> Limit | None:
        """The user's own."""

    def findings(self, name: str, model: Any, scratch: Path) -> list[Finding]:
        """Of a candidate against the original. The evidence is kept in `scratch`, under the candidate's `name`."""

    def verification(self, name: str, model: Any) -> list[Finding]:
        """Those that the candidate would get as the artefact. Each try is another chance of a false pass."""


T = TypeVar("T")
S = TypeVar("S", bound=Selectable)

BUNDLED = "bundled sample (model-written)"
_MAX_VALIDATION_ITEMS = 200
_MIN_DISTINCTIVE_LINE = 20  # Shorter lines, such as headings, recur in unrelated texts.


@dataclass
class Scope:
    seed: int = 0
    limit: int | None = None
    quick: bool = False
    redact: bool = True
    is_comparing: bool = False
    """Whether a step, a shipped file or a repair gives the checks two subjects to compare."""
    has_original: bool = False
    """Whether the first subject measured is an original: that of a repair, or `--original`."""
    is_repair: bool = False
    opener: Callable[[Any], Subject] | None = None
    """Opens a helper model, with the device and the precision of the run."""
    registry: Registry = field(default_factory=Registry)
    steps: dict[str, Callable[[Path], Sequence[Transform]]] = field(default_factory=dict)
    """The requested shipping steps, for a repair that must hold after them. Each takes a scratch path."""
    export: Callable[[Any, Path], Any] | None = None
    """Given --export: exports a model under a scratch path, and opens that file in its engine."""
    validation: Validation | None = None
    """For a repair that `compresses`, while it writes."""
    trust_remote_code: bool = False
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    """Those of every check in the run, since one check's replies may hold another's secret."""
    contents: list[Any] = field(default_factory=list)
    """What the inputs hold. The key to the stored requests is made from it."""
    held_out_rows: list[Any] | None = None
    """The rows of its training file that a repair leaves to a check. None if no check wants any."""
    without_removed_rows: Callable[[list[Any]], list[Any]] = list
    """Filters another file's rows by the condition that selects a person's rows for removal."""
    _seen: set[str] = field(default_factory=set)
    _taken: list[str] | None = None
    _for_validation: frozenset[str] = frozenset()

    @contextmanager
    def for_validation(self) -> Iterator["Scope"]:
        """A scope that selects a third of each list. After the block, this one leaves those items out."""
        taken: list[str] = []
        yield replace(self, inputs={}, notes=[], contents=[], _taken=taken)
        self._for_validation = frozenset(taken)
        self.note("A third of each list of items served to choose the artefact. The findings are of the rest.")

    def read(self, name: str, source: Any, reader: Callable[[Any], T], *, sample: Any = None) -> T:
        """Reads an input, or else the bundled `sample`, and makes what it holds part of the run's identity."""
        content = reader(sample if source is None else source)
        self.contents.append(content)
        if isinstance(source, Path):
            note_input(source)
        self._record(name, source_name(source) or BUNDLED, fingerprint(content))
        return content

    def add_secrets(self, secrets: Sequence[str]) -> None:
        self.secrets += [secret for secret in secrets if secret not in self.secrets]

    def open(self, name: str, target: Any) -> Any:
        """Opens a helper model, such as a judge, and makes it part of the run's identity. Release it after use."""
        if self.opener is None:
            raise RuntimeError("this scope belongs to no run, and cannot open models")
        try:
            helper = self.opener(target)
        except InputError as error:
            raise InputError(f"{flag(name)}: {error}") from None
        self._record(name, helper.name, helper.fingerprint())
        return helper

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def hold_out(self, texts: Iterable[str]) -> None:
        """Records what a repair trains or tunes on, so that `select` keeps it away from the verification."""
        distinct = set(texts)
        # A line that many rows share, such as an instruction, says nothing of which row is which.
        uses = Counter(key for text in distinct for key in _keys(text))
        self._seen |= {key for key, times in uses.items() if times == 1} | {" ".join(text.split()) for text in distinct}

    def select(
        self,
        items: Sequence[S],
        what: str,
        *,
        quick: int,
        choose: Callable[[list[S], int], list[S]] | None = None,
        trained_too: bool = False,
    ) -> list[S]:
        """The distinct, held-out items to use: all, `--limit` of them, or `quick` of them in a quick audit.

        `choose` takes that many of the shuffled items, where the first ones will not do.
        A deletion is verified on the very rows that it trained on, so its check asks for those too.
        """
        distinct = list({item.id: item for item in items}.values())
        if repeats := len(items) - len(distinct):
            self.note(f"Of the {what}, {count(repeats, 'repeat')} counted once.")
        fresh = [item for item in distinct if trained_too or not (self._seen and self._seen & _keys(item.text))]
        if distinct and not fresh:
            raise InputError(f"The repair uses all of the {what}, so none is left to verify it on. Give it other data.")
        if used := len(distinct) - len(fresh):
            self.note(f"Left out {used:,} of the {what}, which the repair had used.")
        if self._taken is not None and not trained_too and len(fresh) > 1:
            # By their text, so that a prompt in two lists falls on one side.
            fresh.sort(key=lambda item: derive_seed(self.seed, "validation", item.text))
            del fresh[max(1, min(len(fresh) // 3, self.limit or _MAX_VALIDATION_ITEMS)) :]
            self._taken += [item.text for item in fresh]
        elif not trained_too:
            rest = [item for item in fresh if item.text not in self._for_validation]
            if self._for_validation and fresh and (not rest or len(fresh) == 1):
                self.note(f"The {what} are too few to split, so the same ones served to choose and to verify.")
            fresh = rest or fresh
        size = self.limit or (quick if self.quick else len(fresh))
        if size < len(fresh):
            advice = "as --limit asks" if self.limit else "--full uses them all"
            self.note(f"Used {size:,} of the {len(fresh):,} {what} ({advice}).")
        return choose(self.shuffled(fresh), size) if choose else self.shuffled(fresh)[:size]

    def shuffled(self, items: Iterable[S]) -> list[S]:
        """An order that depends on the seed and the items' ids, never on their order in the file."""
        return sorted(items, key=lambda item: derive_seed(self.seed, item.id))

    def _record(self, name: str, source: str, content_hash: str) -> None:
        entry = {"source": source, "fingerprint": content_hash}
        while self.inputs.setdefault(name, entry) != entry:
            name += "'"


def _keys(text: str) -> set[str]:
    """The text and its longer lines, so that an overlap shows however the text was cut into items."""
    lines = (" ".join(line.split()) for line in text.splitlines())
    return {" ".join(text.split())} | {line for line in lines if len(line) >= _MIN_DISTINCTIVE_LINE}
