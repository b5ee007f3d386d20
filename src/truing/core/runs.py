"""A run's folder: claiming it, resuming in it, and reading it back."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import filelock
from pydantic import BaseModel, ValidationError

from truing.core import distributed, progress
from truing.core.errors import InputError, first_line
from truing.core.escaping import printable
from truing.core.evidence import Evidence, Row, as_lines, read_graded
from truing.core.files import PARTIAL, sizes_in, sync, write_text
from truing.core.findings import FORMAT, Artefact, Finding, Report
from truing.core.fingerprints import fingerprint
from truing.core.permissions import equalize, restricted

MANIFEST = "run.json"
REPORT = "report.json"
PAGE = "report.html"
RECIPE = "recipe.json"
CALLS = "calls.jsonl"
EVIDENCE = "evidence"
SCRATCH = ".work"
STAGING = "staging"
_LOCK = ".lock"
# What a kill can leave before the manifest exists, and what file managers drop into any folder.
_HARMLESS = {_LOCK, f".{MANIFEST}{PARTIAL}", ".DS_Store", "Thumbs.db"}
_ELSEWHERE = "It was left as it is. Choose another --out, or move it away."


class _Subject(BaseModel):
    name: str
    fingerprint: str


class _Input(BaseModel):
    source: str
    fingerprint: str


class _Settings(BaseModel):
    seed: int


class _Provenance(BaseModel):
    """What renderers and comparisons rely on in the parts of a stored report that are otherwise free."""

    subject: _Subject
    original: _Subject | None = None
    inputs: dict[str, _Input] = {}
    settings: _Settings


class RunFolder:
    def __init__(self, path: Path, artefact_mask: int = 0) -> None:
        """`artefact_mask` has the permission bits that an artefact and checkpoints must lack."""
        self.path = path
        self._artefact_mask = artefact_mask

    def refuse_if_foreign(self) -> None:
        """The part of the claim that needs no identity, so that it can come before any download."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and a run needs a folder. {_ELSEWHERE}")
        names = sorted({entry.name for entry in self.path.iterdir()} - _HARMLESS)
        if names and MANIFEST not in names:
            raise InputError(f"{self.path} is occupied by files that are no run, such as {names[0]}. {_ELSEWHERE}")

    @contextmanager
    def claimed(self, identity: Mapping[str, Any]) -> Iterator[None]:
        """Holds the folder for one run: a new one, or the one with this identity that it already holds."""
        if len(set(distributed.all_gather("the run's identity", partial(fingerprint, identity)))) > 1:
            raise InputError("The processes differ in their subject, inputs or options. Give each of them the same.")
        with self._locked(identity) if distributed.is_main_process() else nullcontext():
            distributed.barrier("the claim")
            if not (self.path / MANIFEST).exists():
                raise InputError(
                    f"Process {distributed.rank()} does not see the run in {self.path}. Give an --out on a file system "
                    "that all of the machines share."
                )
            yield

    def release_if_empty(self) -> bool:
        """Ends the claim of a run that has measured and made nothing, so that another may have the folder."""
        with suppress(OSError):
            (self.path / SCRATCH).rmdir()
        is_empty = {entry.name for entry in self.path.iterdir()} <= {MANIFEST, CALLS, *_HARMLESS}
        for name in (CALLS, MANIFEST) if is_empty else ():
            (self.path / name).unlink(missing_ok=True)
        return is_empty

    def manifest(self) -> dict[str, Any]:
        return self._read(MANIFEST)

    def save_manifest(self, manifest: Mapping[str, Any]) -> None:
        write_text(self.path / MANIFEST, _as_json(manifest))

    def first_seen(self, name: str, facts: Mapping[str, Any]) -> dict[str, Any]:
        """Stores `facts` if they are new, and returns them as they were when this run first saw them."""

        def recorded() -> dict[str, Any]:
            manifest = self.manifest()
            if name not in manifest:
                self.save_manifest(manifest | {name: facts})
            return manifest.get(name, dict(facts))

        return distributed.on_main_process(f"recording the {name}", recorded)

    def evidence(self, prefix: str, before_measuring: Callable[[], None] = lambda: None) -> Evidence:
        return Evidence(self.path / EVIDENCE, prefix, before_measuring)

    def rename_evidence(self, old: str, new: str) -> None:
        """From one prefix to another."""
        for file in (file for file in (self.path / EVIDENCE).glob("*") if file.name.startswith(f"{old}.")):
            file.replace(file.with_name(new + file.name.removeprefix(old)))

    @contextmanager
    def scratch(self, name: str) -> Iterator[Path]:
        """A place for checkpoints. It outlives a kill or an error, and goes when the block succeeds."""
        path = self.path / SCRATCH / name
        with restricted(self._artefact_mask):
            path.parent.mkdir(exist_ok=True)
        yield path
        distributed.on_main_process(f"clearing {name}", partial(shutil.rmtree, path, ignore_errors=True))

    def save_items(self, prefix: str, check: str, items: Mapping[str, Row]) -> str:
        relative = f"{EVIDENCE}/{prefix}.{check}.judged.jsonl"
        write_text(self.path / relative, as_lines(items.values()))
        return relative

    def items(self, finding: Finding) -> dict[str, Row]:
        if finding.evidence is None:
            return {}
        path = self._inside(finding.evidence)
        if not os.path.isfile(path):  # noqa: PTH113 - `Path.is_file` raises on a name that is too long.
            raise InputError(f"{path} is missing. Run the command that made {self.path} again to restore it.")
        return read_graded(path, finding.evidence_rows)

    def publish(self, write: Callable[[Path], Artefact], recipe: Mapping[str, Any]) -> Artefact:
        """Has `write` make the artefact in a staging folder, then moves it in. A finished one is never made twice.

        Several processes each write in a place of their own, and only what the first has written is kept.
        """
        staging = (
            self.path / SCRATCH / (STAGING if distributed.is_main_process() else f"{STAGING}-{distributed.rank()}")
        )

        def seal(artefact: Artefact) -> None:
            equalize(staging)
            for file in filter(Path.is_file, staging.rglob("*")):
                sync(file)
            made = {"artefact": artefact.model_dump(exclude_none=True), "sizes": sizes_in(staging)}
            write_text(staging / RECIPE, _as_json({"format": FORMAT, **recipe, **made}))

        def move_in() -> None:
            # The recipe goes last: it is the sign that the rest is whole.
            for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == RECIPE):
                entry.replace(self.path / entry.name)

        if not distributed.on_main_process("looking for the artefact", (self.path / RECIPE).exists):
            if not distributed.on_main_process("looking for the artefact", (staging / RECIPE).exists):
                shutil.rmtree(staging, ignore_errors=True)
                with restricted(self._artefact_mask):
                    staging.mkdir(parents=True)
                    distributed.on_main_process("sealing the artefact", partial(seal, write(staging)))
            distributed.on_main_process("moving the artefact in", move_in)
        return self.artefact()[0]

    def add_file(self, name: str, write: Callable[[Path, Path], object]) -> Path:
        """A further form of the artefact. `write` takes its path and a scratch path, and is not called twice."""
        path = self.path / name
        with self.scratch(name) as scratch, restricted(self._artefact_mask):
            distributed.on_main_process(f"writing {name}", lambda: path.exists() or write(path, scratch))
        return path

    def artefact(self) -> tuple[Artefact, Path]:
        try:
            artefact = Artefact.model_validate(self._read(RECIPE).get("artefact"))
        except ValidationError:
            raise InputError(f"{self.path / RECIPE} names no artefact. Restore it, or repeat the repair.") from None
        return artefact, self._inside(artefact.path)

    def artefact_revision(self) -> Any:
        """That of the repair when it made the artefact."""
        return self._read(RECIPE).get("revision", 1)

    def refuse_if_cut(self, parts: Sequence[str]) -> None:
        """Half a table or half a chat template still reads, so the recipe knows how long each file was."""
        sizes = self._read(RECIPE).get("sizes")
        if not isinstance(sizes, dict) or not all(isinstance(size, int) for size in sizes.values()):
            raise InputError(f"{self.path / RECIPE} lacks the sizes of its files. Restore it, or repeat the repair.")
        for name, size in sizes.items():
            for part in (part for part in parts if Path(name).is_relative_to(part)):
                file = self._inside(name)
                found = file.stat().st_size if os.path.isfile(file) else None  # noqa: PTH113 - Takes any name.
                if found is None or found < size:
                    fault = "is missing" if found is None else f"is cut short, at {found:,} of {size:,} bytes"
                    raise InputError(
                        f"{file} {fault}. Restore it from a copy, or repeat the repair with another --out. "
                        f"If you changed it on purpose, name {self.path / part} itself."
                    )

    def refuse_if_unfinished(self) -> None:
        """For a folder with no recipe that is given as a subject. Other programs write a run.json too."""
        try:
            identity = self._read(MANIFEST).get("identity")
        except (InputError, OSError):
            return
        if isinstance(identity, dict) and identity.get("repair"):
            raise InputError(f"The repair in {self.path} has not finished. Run its command again to continue it.")

    def save_report(self, report: Report, page: str) -> None:
        write_text(self.path / PAGE, page)
        write_text(self.path / REPORT, report.as_json())

    def report(self, name: str = REPORT) -> Report:
        if not (self.path / name).is_file():
            if (self.path / MANIFEST).is_file():
                if self._read(MANIFEST).get("identity", {}).get("command") == "demo":
                    raise InputError(f"{self.path} holds a tour. Give one of its runs, such as {self.path}/STOP/found.")
                raise InputError(f"The run in {self.path} has not finished. Run its command again to continue it.")
            raise InputError(f"{self.path} holds no {name}. Give the folder that audit, check or repair wrote.")
        try:
            content = self._read(name)
            report = Report.model_validate(content | {"folder": self.path})
            _Provenance.model_validate(content)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise InputError(f"{self.path / name}, at {place}: {fault['msg']}. Repeat the run to restore it.") from None
        return report

    @contextmanager
    def _locked(self, identity: Mapping[str, Any]) -> Iterator[None]:
        self._refuse_if_taken(identity)
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another process is working in {self.path}. Wait for it, or change --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
        try:
            self._refuse_if_taken(identity)  # Another run may have come and gone since the first look.
            if (self.path / MANIFEST).exists():
                progress.say(f"Continuing the run in {self.path}")
            else:
                self.save_manifest({"format": FORMAT, "identity": identity})
            yield
            shutil.rmtree(self.path / SCRATCH, ignore_errors=True)
        finally:
            lock.release()

    def _refuse_if_taken(self, identity: Mapping[str, Any]) -> None:
        self.refuse_if_foreign()
        if not (self.path / MANIFEST).exists():
            return
        stored = self._read(MANIFEST).get("identity", {})
        if different := _differences(stored, json.loads(_as_json(identity))):
            raise InputError(f"{self.path} holds another run, which differs in {', '.join(different)}. {_ELSEWHERE}")

    def _read(self, name: str) -> dict[str, Any]:
        path = self.path / name
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is damaged: {first_line(error)}. Restore it, or repeat the run.") from None
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            raise InputError(f"{path} was not written by truing. {_ELSEWHERE}")
        if content["format"] > FORMAT:
            raise InputError(f"{path} has format {content['format']}, and this version reads {FORMAT}. Upgrade truing.")
        return content

    def _inside(self, relative: str) -> Path:
        path = Path(relative)
        if path.is_absolute() or ".." in path.parts or not path.parts or printable(relative) != relative:
            raise InputError(f"The run in {self.path} points outside its folder, to {relative!r}. Repeat the run.")
        return self.path / relative


def _as_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def _differences(stored: Any, wanted: Any, place: str = "") -> list[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        keys = dict.fromkeys([*stored, *wanted])
        return [found for key in keys for found in _differences(stored.get(key), wanted.get(key), f"{place}.{key}")]
    return [] if stored == wanted else [place.lstrip(".") or "everything"]
