"""`audit`, `check` and `repair`: from a plan to a finished run."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truing.catalog import registry
from truing.core import distributed, progress
from truing.core.components import Check, Repair
from truing.core.files import slug, user_path, writing_in
from truing.core.findings import Report
from truing.core.fingerprints import fingerprint
from truing.core.history import Revisions, archive_stale_results
from truing.core.permissions import collecting_inputs, restrict, restricted
from truing.core.runs import CALLS, RunFolder
from truing.core.subjects import Subject
from truing.core.wording import count, duration, listed
from truing.run.anonymizing import anonymize
from truing.run.options import verifying_checks
from truing.run.permissions import masks_of
from truing.run.request import Request

if TYPE_CHECKING:
    from truing.run.plan import Plan

RUNS = Path("truing-runs")


@distributed.launched()
def audit(subject: Any, **options: Any) -> Report:
    """Runs the subject's usual checks, and any that the config adds. A quick sample, unless `full=True`."""
    return _run(Request("audit", subject, options))


@distributed.launched()
def check(name: str, subject: Any, **options: Any) -> Report:
    """Runs one check on every item, unless `limit` is set."""
    return _run(Request("check", subject, options, [registry().get(Check, name)]))


@distributed.launched()
def repair(name: str, subject: Any, **options: Any) -> Report:
    """Writes a repaired artefact to `out`, reloads it, and verifies it against the original."""
    chosen = registry().get(Repair, name)
    return _run(Request("repair", subject, options, verifying_checks(chosen), chosen))


def _run(request: Request) -> Report:
    # These bring in scipy, which `truing list` and `--help` should not wait for.
    from truing.run.plan import Plan
    from truing.run.runner import Runner

    out = request.run.out and user_path(request.run.out)
    with progress.shown(not request.run.quiet):
        if out:
            RunFolder(out).refuse_if_foreign()
        with collecting_inputs() as inputs:
            plan = Plan(request)
            identity = plan.identity()
        path = out or _default_folder(plan.subject, identity)
        plan.preflight(path)
        masks = masks_of(plan.models.members, [*inputs, *filter(None, [request.config.path])], path)
        folder = RunFolder(path, masks.artefact)
        with suppress(OSError):  # Other runs share the parent, so it gets the usual mode. The claim names any fault.
            path.parent.mkdir(parents=True, exist_ok=True)
        with restricted(masks.run), writing_in(path), folder.claimed(identity):
            distributed.on_main_process("restricting the folder", partial(restrict, path, masks.run))
            revisions = _archive_stale_results(folder, plan)
            progress.say(_announcement(plan))
            runner = Runner(plan, folder)
            with plan.models.calling(plan.work(), plan.scope, folder):
                runner.measure()
            with distributed.single_process():
                if not distributed.rank():
                    report = _complete_report(runner.report(), plan, revisions)
                    _save(report, folder)
                    plan.models.call_log.drop_answers(path / CALLS)
                    restrict(path, masks.run)  # A folder's default ACL overrides the umask.
            distributed.barrier("the report")
    return folder.report() if distributed.rank() else report


def _archive_stale_results(folder: RunFolder, plan: "Plan") -> Revisions:
    """Sets aside the results of an earlier release, and a finished run's where an endpoint had a part in them."""
    revisions = plan.revisions()
    asks_endpoint = not all(map(plan.only_repairs, plan.models.remote))
    work = partial(archive_stale_results, folder, revisions, plan.request.repair, asks_endpoint=asks_endpoint)
    for note in distributed.on_main_process("renewing the run", work):
        plan.scope.note(note)
    return revisions


def _complete_report(report: Report, plan: "Plan", revisions: Revisions) -> Report:
    from truing.run.proposals import with_proposals

    usage = plan.models.call_log.usage()
    caveats = plan.baseline.revised_since(revisions) if plan.baseline else []
    additions = {
        "also_applies": _also_applies(plan) if plan.request.command == "audit" else {},
        "usage": usage,
        "notes": [*report.notes, *caveats, *(one.text for one in usage)],
        "subject": report.subject | plan.models.served(plan.subject),
        "original": report.original and report.original | plan.models.served(plan.original),
        "settings": report.settings | ({"revisions": revisions} if revisions else {}),
    }
    return anonymize(with_proposals(report, plan).model_copy(update=additions), plan.scope.secrets)


def _save(report: Report, folder: RunFolder) -> None:
    from truing.report.html import render_html  # As slow to import, for its matplotlib.

    folder.save_report(report, render_html(report))


def _announcement(plan: "Plan") -> str:
    names = listed([check.settings.name for check, _ in plan.check_impls])
    pipelines = plan.request.pipelines
    steps = f", as it is and after {count(len(pipelines), 'step')}" if pipelines else ""
    shared = f" for one process, and {distributed.world_size()} share the work" if distributed.group() else ""
    if not names:
        return f"No check can run on {plan.subject.name}."
    estimate = f"Running {names} on {plan.subject.name}{steps}. Estimate: {duration(plan.seconds())}{shared}."
    if searching := plan.search_seconds():
        estimate += f" If no search finds anything: {duration(plan.seconds() + searching)}."
    return estimate


def _also_applies(plan: "Plan") -> dict[str, str]:
    requested = {one.settings.name for one in plan.checks}
    return {
        name: f"{other.purpose()} Add [checks.{name}] to truing.toml, or run: truing check {name} SUBJECT"
        for name, other in registry().all(Check).items()
        if name not in requested and other.fits(plan.subject.capabilities) and not other.compares_files
    }


def _default_folder(subject: Subject, identity: dict[str, Any]) -> Path:
    return RUNS / f"{slug(Path(subject.name).name)[:60] or subject.kind}-{fingerprint(identity)[:8]}"
