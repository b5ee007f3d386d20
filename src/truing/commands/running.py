"""`audit`, `check` and `repair`: from a plan to a finished run."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truing.catalog import registry
from truing.commands.anonymizing import anonymized
from truing.commands.invocation import Invocation
from truing.commands.model_pool import ModelPool
from truing.commands.options import verifying_checks
from truing.commands.permissions import masks_of
from truing.commands.proposals import with_proposals
from truing.core import distributed, progress
from truing.core.components import Check, Repair
from truing.core.files import slug, user_path, writing_in
from truing.core.findings import Report
from truing.core.fingerprints import fingerprint
from truing.core.history import Revisions, archive_stale_results, revisions_of
from truing.core.permissions import collecting_inputs, restrict, restricted
from truing.core.runs import CALLS, RunFolder
from truing.core.subjects import Subject
from truing.core.wording import count, duration, listed

if TYPE_CHECKING:
    from truing.core.plans import Plan, Request

RUNS = Path("truing-runs")


@distributed.launched()
def audit(subject: Any, **options: Any) -> Report:
    """Runs the subject's usual checks, and any that the config adds. A quick sample, unless `full=True`."""
    return _run(Invocation("audit", subject, options))


@distributed.launched()
def check(name: str, subject: Any, **options: Any) -> Report:
    """Runs one check on every item, unless `limit` is set."""
    return _run(Invocation("check", subject, options, [registry().get(Check, name)]))


@distributed.launched()
def repair(name: str, subject: Any, **options: Any) -> Report:
    """Writes a repaired artefact to `out`, reloads it, and verifies it against the original."""
    chosen = registry().get(Repair, name)
    return _run(Invocation("repair", subject, options, verifying_checks(chosen), chosen))


def _run(asked: Invocation) -> Report:
    # These bring in scipy, which `truing list` and `--help` should not wait for.
    from truing.commands.planning import planned
    from truing.core.runner import Runner

    out = asked.run.out and user_path(asked.run.out)
    with progress.shown(not asked.run.quiet):
        if out:
            RunFolder(out).refuse_if_foreign()
        with collecting_inputs() as inputs:
            plan, cast = planned(asked)
            identity = plan.identity()
        path = out or _default_folder(plan.request.subject, identity)
        masks = masks_of(cast.members, [*inputs, *filter(None, [asked.config.path])], path)
        folder = RunFolder(path, masks.artefact)
        with suppress(OSError):  # Other runs share the parent, so it gets the usual mode. The claim names any fault.
            path.parent.mkdir(parents=True, exist_ok=True)
        with restricted(masks.run), writing_in(path), folder.claimed(identity):
            distributed.on_main_process("restricting the folder", partial(restrict, path, masks.run))
            revisions = _renew(folder, plan, cast)
            progress.say(_announcement(plan))
            runner = Runner(plan, folder, cast.other)
            with cast.calling(plan, folder):
                runner.measure()
            with distributed.single_process():
                if not distributed.rank():
                    report = _completed(runner.report(), asked, plan, cast, revisions)
                    _save(report, folder)
                    cast.call_log.drop_answers(path / CALLS)
                    restrict(path, masks.run)  # A folder's default ACL overrides the umask.
            distributed.barrier("the report")
    return folder.report() if distributed.rank() else report


def _renew(folder: RunFolder, plan: "Plan", cast: ModelPool) -> Revisions:
    """Sets aside the results of an earlier release, and a finished run's where an endpoint had a part in them."""
    revisions = revisions_of([*plan.components(), *cast.kinds])
    asks_endpoint = not all(map(plan.only_repairs, cast.metered))
    work = partial(archive_stale_results, folder, revisions, plan.request.repair, asks_endpoint=asks_endpoint)
    for note in distributed.on_main_process("renewing the run", work):
        plan.scope.note(note)
    return revisions


def _completed(judged: Report, asked: Invocation, plan: "Plan", cast: ModelPool, revisions: Revisions) -> Report:
    request, usage = plan.request, cast.call_log.usage()
    caveats = request.baseline.revised_since(revisions) if request.baseline else []
    additions = {
        "also_applies": _also_applies(request) if asked.command == "audit" else {},
        "usage": usage,
        "notes": [*judged.notes, *caveats, *(one.text for one in usage)],
        "subject": judged.subject | cast.served(request.subject),
        "original": judged.original and judged.original | cast.served(request.original),
        "settings": judged.settings | ({"revisions": revisions} if revisions else {}),
    }
    return anonymized(with_proposals(judged, request, asked).model_copy(update=additions), plan.scope.secrets)


def _save(report: Report, folder: RunFolder) -> None:
    from truing.report.html import render_html  # As slow to import, for its matplotlib.

    folder.save_report(report, render_html(report))


def _announcement(plan: "Plan") -> str:
    names = listed([request.settings.name for request, _ in plan.check_impls])
    pipelines = plan.request.pipelines
    steps = f", as it is and after {count(len(pipelines), 'step')}" if pipelines else ""
    shared = f" for one process, and {distributed.world_size()} share the work" if distributed.group() else ""
    if not names:
        return f"No check can run on {plan.request.subject.name}."
    return f"Running {names} on {plan.request.subject.name}{steps}. Estimate: {duration(plan.seconds())}{shared}."


def _also_applies(request: "Request") -> dict[str, str]:
    requested = {one.settings.name for one in request.checks}
    return {
        name: f"{other.purpose()} Add [checks.{name}] to truing.toml, or run: truing check {name} SUBJECT"
        for name, other in registry().all(Check).items()
        if name not in requested and other.fits(request.subject.capabilities)
    }


def _default_folder(subject: Subject, identity: dict[str, Any]) -> Path:
    return RUNS / f"{slug(Path(subject.name).name)[:60] or subject.kind}-{fingerprint(identity)[:8]}"
