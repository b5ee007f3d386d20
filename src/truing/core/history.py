"""Dating a run's evidence, and archiving it under `earlier/` once it is stale."""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from truing.core import progress
from truing.core.call_log import holds_answers
from truing.core.components import Component, Repair
from truing.core.errors import InputError
from truing.core.files import PARTIAL, user_path, write_text
from truing.core.findings import Report
from truing.core.runs import CALLS, EVIDENCE, MANIFEST, PAGE, RECIPE, REPORT, SCRATCH, STAGING, RunFolder
from truing.core.wording import listed

Run = Report | str | os.PathLike[str]
EARLIER = "earlier"
_RESULTS = (REPORT, PAGE, EVIDENCE, CALLS)  # The report goes first: without it the run counts as unfinished.
_PER_MEASUREMENT_KEYS = ("conditions", "began")

Revisions = Mapping[str, int]
"""By a component's role and name. One that is absent has revision 1."""


def revisions_of(components: Iterable[type[Component]]) -> dict[str, int]:
    return {_key(one): one.revision for one in components if one.revision > 1}


def archive_stale_results(
    folder: RunFolder, revisions: Revisions, repair: Repair | None, *, asks_endpoint: bool
) -> list[str]:
    """Sets aside what may not be reported again. Returns the notes for the report. The folder must be claimed."""
    manifest = folder.manifest()
    revised = _revised(manifest.get("revisions", {}), revisions, folder)
    is_interrupted = _unfinished_move(folder) is not None
    has_results = any((folder.path / name).exists() for name in _RESULTS) or any(folder.path.glob(f"{SCRATCH}/*"))
    if is_interrupted or (has_results and (revised or (asks_endpoint and not _can_resume_calls(folder)))):
        moving, place = _move_results(folder)
        restarts = repair is not None and repair.may_start_over and _key(type(repair)) in revised
        _drop_checkpoints(folder, of_repair_too=restarts)
        why = f"This release measures differently in the {listed(revised)}" if revised else "An endpoint can change"
        note = f"{why}, so the run was measured anew. The earlier results are in {EARLIER}/{place.name}."
        note += " The artefact was kept." * (folder.path / RECIPE).exists()
        manifest = {name: value for name, value in manifest.items() if name not in _PER_MEASUREMENT_KEYS}
        folder.save_manifest(manifest := manifest | {"revisions": dict(revisions), "renewed": note})
        moving.rename(place)
        progress.say(f"{why}, so it is measured anew. The earlier results are in {place}.")
    elif revised:
        folder.save_manifest(manifest | {"revisions": dict(revisions)})
    return [str(manifest["renewed"])] if "renewed" in manifest else []


def measurements(folder: RunFolder) -> dict[Path, tuple[float, int]]:
    """The time and size of each table that was measured. Judged tables are written again with every report."""
    tables = (file for file in (folder.path / EVIDENCE).glob("*.jsonl") if not file.name.endswith(".judged.jsonl"))
    return {file: (file.stat().st_mtime, file.stat().st_size) for file in tables}


def date_measured(folder: RunFolder) -> datetime:
    """Of the evidence that a folder holds. The report's date comes first, as a copy may not keep a file's time."""
    with suppress(InputError, ValueError):
        return datetime.fromisoformat(folder.report().created)
    times = [time for time, _ in measurements(folder).values()]
    return datetime.fromtimestamp(max(times), UTC) if times else datetime.now(UTC)


def relocated(report: Report) -> Report:
    """A report that a program still holds goes with its own evidence, also once its run has been measured anew."""
    moved = sorted((report.folder / EARLIER).glob("[!.]*"), reverse=True) if report.folder else []
    for path in [report.folder, *moved] if report.folder and moved else ():
        with suppress(InputError):
            if RunFolder(path).report().as_json() == report.as_json():
                return report.model_copy(update={"folder": path})
    return report


def _key(component: type[Component]) -> str:
    return f"{component.role} {component.name}"


def _revised(stored: object, wanted: Revisions, folder: RunFolder) -> list[str]:
    if not isinstance(stored, dict) or not all(isinstance(number, int) for number in stored.values()):
        raise InputError(f"{folder.path / MANIFEST} is damaged, at revisions. Restore it, or choose another --out.")
    if later := [name for name, number in stored.items() if number > wanted.get(name, 1)]:
        raise InputError(
            f"{folder.path} was measured by a later release of the {later[0]}, and was left as it is. "
            "Upgrade truing or the package that has it, or choose another --out."
        )
    return [name for name, number in wanted.items() if number != stored.get(name, 1)]


def _can_resume_calls(folder: RunFolder) -> bool:
    """Evidence without kept answers gives no way to tell whether the model is still the same."""
    is_finished = (folder.path / REPORT).exists()
    return not is_finished and (not measurements(folder) or holds_answers(folder.path / CALLS))


def _unfinished_move(folder: RunFolder) -> Path | None:
    return next((folder.path / EARLIER).glob(f".*{PARTIAL}"), None)


def _move_results(folder: RunFolder) -> tuple[Path, Path]:
    """Into a hidden folder, by which the next attempt knows to finish the move. Returns it, and its final name."""
    if (moving := _unfinished_move(folder)) is None:
        date = f"{date_measured(folder).astimezone(UTC):%Y-%m-%dT%H%M%SZ}"
        names = (date + f"-{number}" * (number > 1) for number in count(1))
        name = next(name for name in names if not (folder.path / EARLIER / name).exists())
        (moving := folder.path / EARLIER / f".{name}{PARTIAL}").mkdir(parents=True)
    if not (moving / MANIFEST).exists():
        write_text(moving / MANIFEST, (folder.path / MANIFEST).read_text(encoding="utf-8"))
    for name in (name for name in _RESULTS if (folder.path / name).exists()):
        (folder.path / name).rename(moving / name)
    return moving, moving.with_name(moving.name.removeprefix(".").removesuffix(PARTIAL))


def _drop_checkpoints(folder: RunFolder, *, of_repair_too: bool) -> None:
    """An artefact that is sealed counts as finished, and part of it may have been moved in already."""
    kept = (STAGING,) if of_repair_too else (STAGING, "repair")
    for entry in (folder.path / SCRATCH).glob("*/"):
        if entry.name not in kept:
            shutil.rmtree(entry)


def report_of(run: Run) -> Report:
    if isinstance(run, Report):
        return relocated(run)
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"A run is a report or its folder, and this is a {type(run).__name__}.")
    path = user_path(run)
    if path.name == PAGE:
        path = path.parent
    return RunFolder(path.parent).report(path.name) if path.is_file() else RunFolder(path).report()
