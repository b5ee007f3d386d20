"""`audit`, `check` and `repair`: from a user's options to a finished run."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from truing.catalog import registry
from truing.commands.cast import Cast
from truing.commands.config import read_config
from truing.commands.loading import kind_of, meant_for, paired, refuse_reopening, resolve
from truing.commands.options import (
    AuditOptions,
    CheckOptions,
    RepairOptions,
    RunOptions,
    own,
    refuse_unused,
    verifying_checks,
)
from truing.commands.proposals import with_proposals
from truing.commands.results import report_of
from truing.core import processes, progress
from truing.core.chains import parse_chains
from truing.core.components import Check, Repair, SubjectKind
from truing.core.errors import InputError, Problems
from truing.core.files import slug, user_path, writing_in
from truing.core.findings import Report
from truing.core.fingerprints import fingerprint
from truing.core.runs import RunFolder
from truing.core.scope import Scope
from truing.core.settings import Trait
from truing.core.subjects import Subject
from truing.core.wording import count, duration, listed

if TYPE_CHECKING:
    from truing.core.baselines import Baseline
    from truing.core.plans import CheckRequest, Plan
    from truing.core.runner import Runner

RUNS = Path("truing-runs")


@processes.joined()
def audit(subject: Any, **options: Any) -> Report:
    """Runs the subject's usual checks, and any that the config adds. A quick sample, unless `full=True`."""
    return _Command("audit", AuditOptions, subject, options).run()


@processes.joined()
def check(name: str, subject: Any, **options: Any) -> Report:
    """Runs one check on every item, unless `limit` is set."""
    return _Command("check", CheckOptions, subject, options, [registry().get(Check, name)]).run()


@processes.joined()
def repair(name: str, subject: Any, **options: Any) -> Report:
    """Writes a repaired artefact to `out`, reloads it, and verifies it against the original."""
    chosen = registry().get(Repair, name)
    return _Command("repair", RepairOptions, subject, options, verifying_checks(chosen)).run(chosen)


class _Command:
    """An option given directly wins over a check's table in the config, which wins over the config's top level."""

    def __init__(
        self,
        name: Literal["audit", "check", "repair"],
        shape: type[RunOptions],
        subject: Any,
        options: dict[str, Any],
        checks: Sequence[type[Check]] = (),
    ) -> None:
        self._name = name
        self._checks = checks
        self._named = subject
        # Several steps or checks may read one input, and a generator gives its rows only once.
        given = {option: list(value) if isinstance(value, Iterator) else value for option, value in options.items()}
        self._given = {option: value for option, value in given.items() if value is not None}
        self._target = meant_for([check.name for check in checks], resolve(paired(subject, self._given)))
        self._kind = kind_of(self._target)
        self._config = read_config(self._given.get("config"))
        self._options = self._config.options | self._given
        self._run = shape.parse(own(shape, self._options))

    def run(self, repair: type[Repair] | None = None) -> Report:
        # This brings in scipy, which `truing list` and `--help` should not wait for.
        from truing.core.runner import Runner

        run = self._run
        with progress.shown(not run.quiet):
            if run.out:
                RunFolder(user_path(run.out)).refuse_if_foreign()
            plan, cast = self._plan(self._checks or self._audit_checks(), repair)
            subject, identity = plan.request.subject, plan.identity()
            folder = RunFolder(user_path(run.out) if run.out else _default_folder(subject, identity))
            with writing_in(folder.path), folder.claimed(identity):
                progress.say(self._announcement(plan))
                runner = Runner(plan, folder, cast.other)
                with cast.calling(plan, folder):
                    runner.measure()
                with processes.alone():
                    report = None if processes.rank() else self._saved(runner, plan, cast, folder)
                processes.wait("the report")
        return report or folder.report()

    def _saved(self, runner: "Runner", plan: "Plan", cast: Cast, folder: RunFolder) -> Report:
        from truing.report.html import render_html  # As slow to import, for its matplotlib.

        report = with_proposals(runner.report(self._also_applies(plan)), plan.request, self._of_the_subject())
        usage = cast.ledger.usage()
        report = report.model_copy(update={"usage": usage, "notes": [*report.notes, *(one.text for one in usage)]})
        folder.save_report(report, render_html(report))
        return report

    def _audit_checks(self) -> list[type[Check]]:
        usual = self._kind.usual_checks if self._kind else ()
        waiting = {name: registry().get(Check, name).enabled_by for name in usual if len(usual) > 1}
        usual = tuple(name for name in usual if not waiting.get(name) or self._options.keys() & waiting[name])
        return [registry().get(Check, name) for name in dict.fromkeys([*usual, *self._config.checks])]

    def _plan(self, checks: Sequence[type[Check]], repair: type[Repair] | None) -> tuple["Plan", Cast]:
        from truing.core.plans import CheckRequest, Plan, Request

        run, config, options = self._run, self._config, self._options
        chains = parse_chains(run.after, registry())
        steps = list(dict.fromkeys(link.step for chain in chains for link in chain.links))
        owners = [type(run), *checks, *steps, *filter(None, [repair])]
        refuse_unused(self._given, [*owners, *registry().all(SubjectKind).values()])
        refuse_reopening(self._target, self._given)
        requests = []
        with Problems() as problems:
            for owner in checks:
                if settings := problems.attempt(owner.parse, own(owner, config.options_of(owner) | self._given)):
                    by_name = self._name != "audit" or owner.name in config.checks
                    limits, tolerances = config.limits.get(owner.name, {}), config.tolerances.get(owner.name, {})
                    requests.append(CheckRequest(settings, limits, by_name, tolerances))
            step_settings = {step.name: problems.attempt(step.parse, own(step, options)) for step in steps}
            repair_options = own(repair, config.options_of(repair) | self._given) if repair else {}
            repair_settings = problems.attempt(repair.parse, repair_options) if repair else None
        original = getattr(run, "original", None)
        cast = Cast(self._target, options)
        offered = cast.subject.capabilities
        # A check that waits for an option is worth no mention where it is for another kind of model.
        requests = [one for one in requests if one.by_name or not one.settings.enabled_by or one.settings.fits(offered)]
        scope = Scope(
            seed=run.seed,
            limit=run.limit,
            quick=isinstance(run, AuditOptions) and not run.full,
            redact=run.redact,
            is_comparing=bool(chains or original is not None or repair),
            has_original=bool(original is not None or repair),
            opener=cast.other,
            registry=registry(),
        )
        request = Request(
            command=self._name,
            subject=cast.subject,
            original=None if original is None else cast.other(original),
            checks=requests,
            chains=chains,
            steps={name: settings for name, settings in step_settings.items() if settings},
            repair=repair_settings,
            baseline=self._baseline(requests, scope),
        )
        if request.original and request.original.kind != request.subject.kind:
            raise InputError(f"--original is a {request.original.kind}, and must be a {request.subject.kind}.")
        if config.path:
            scope.note(f"Options and limits came from {config.path}.")
        plan = Plan(request, scope)
        refuse_unused(self._given, [*owners, *cast.kinds])  # Only now are the kinds of the helper models known.
        return plan, cast

    def _baseline(self, requests: Sequence["CheckRequest"], scope: Scope) -> "Baseline | None":
        from truing.core.baselines import read_baseline

        if not isinstance(self._run, CheckOptions):
            return None
        if self._run.baseline is None:
            for request in (request for request in requests if request.tolerances):
                place = f"{self._config.path or 'config'}, checks.{request.settings.name}.tolerances"
                scope.note(f"{place} had no effect, as the run has no --baseline.")
            return None
        names = [request.settings.name for request in requests]
        return scope.read("baseline", self._run.baseline, lambda run: read_baseline(report_of(run), names))

    def _of_the_subject(self) -> dict[str, Any]:
        """How a later command names the model to repair, and opens it as this one did."""
        original = getattr(self._run, "original", None)
        target = self._named if original is None else original
        is_named = isinstance(target, str | os.PathLike)
        names = ["config", "seed", *(self._kind.model_fields if self._kind and original is None else ())]
        if original is not None and is_named and (kind := kind_of(original)):
            names += [name for name in kind.model_fields if name not in kind.having(Trait.OF_SUBJECT)]
        name = os.fspath(target) if is_named else "SUBJECT"
        return {"subject": name} | {name: self._given[name] for name in names if name in self._given}

    def _announcement(self, plan: "Plan") -> str:
        names = listed([request.settings.name for request, _ in plan.examinations]) or "no check"
        chains = plan.request.chains
        steps = f", as it is and after {count(len(chains), 'step')}" if chains else ""
        shared = f" for one process, and {processes.size()} share the work" if processes.group() else ""
        return f"Running {names} on {plan.request.subject.name}{steps}. Estimate: {duration(plan.seconds())}{shared}."

    def _also_applies(self, plan: "Plan") -> dict[str, str]:
        if self._name != "audit":
            return {}
        requested = {request.settings.name for request in plan.request.checks}
        return {
            name: f"{other.purpose()} Add [checks.{name}] to truing.toml, or run: truing check {name}"
            for name, other in registry().all(Check).items()
            if name not in requested and other.fits(plan.request.subject.capabilities)
        }


def _default_folder(subject: Subject, identity: dict[str, Any]) -> Path:
    return RUNS / f"{slug(Path(subject.name).name)[:60] or subject.kind}-{fingerprint(identity)[:8]}"
