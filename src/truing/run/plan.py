"""A request whose subjects are open and whose inputs have all been read and accepted. No weights are loaded yet."""

import copy
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from truing.catalog import registry
from truing.core import distributed
from truing.core.baselines import Baseline, read_baseline
from truing.core.components import Repair
from truing.core.dispatch import resolve
from truing.core.errors import InputError, NotApplicable, Problems
from truing.core.findings import Finding
from truing.core.fingerprints import fingerprint
from truing.core.history import report_of, revisions_of
from truing.core.implementations import CheckImpl, RepairImpl, StepImpl, with_defaults
from truing.core.runs import RECIPE
from truing.core.scope import Scope
from truing.core.settings import Settings
from truing.core.subjects import Capability, Model, Subject, Transform, Work, base_model, offering
from truing.models.export.settings import ExportingRepair, ExportTarget
from truing.run.model_pool import ModelPool
from truing.run.options import AuditOptions, CheckOptions
from truing.run.pipelines import Pipeline, PipelineStep
from truing.run.request import ConfiguredCheck, Request


class Plan:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.models = ModelPool(request)
        self.subject = self.models.subject
        self.original = None if request.original is None else self.models.open(request.original)
        if (request.pipelines or request.repair) and isinstance(self.original or self.subject, Model):
            # What is changed is compared with itself in the same engine.
            changeable = offering(self.original or self.subject, {Capability.WEIGHTS})
            self.subject, self.original = (self.subject, changeable) if self.original else (changeable, None)
        self.unchanged = self.original or self.subject
        self.scope = self._scope()
        # A check that waits for an option is worth no mention where it is for another kind of model.
        self.checks = [
            check for check in request.checks if check.by_name or not check.settings.enabled_by or self._fits(check)
        ]
        self.baseline = self._baseline()
        if self.original and self.original.kind != self.subject.kind:
            raise InputError(f"--original is a {self.original.kind}, and must be a {self.subject.kind}.")
        if request.config.path:
            self.scope.note(f"Options and limits came from {request.config.path}.")
        self.repair_impl: RepairImpl | None = None
        self.check_impls: list[tuple[ConfiguredCheck, CheckImpl]] = []
        self.skipped: list[Finding] = []
        self._step_impls: dict[str, tuple[StepImpl, str]] = {}
        """Each with the key of its transform."""
        self._measuring: dict[str, Work] = {}
        self.export = request.repair.export_target if isinstance(request.repair, ExportingRepair) else None
        self.validation: Plan | None = None
        """The same checks on other items, for a repair that chooses among candidates."""
        with Problems() as problems:
            # The repair goes first: the checks must learn which items it will have seen.
            if request.repair:
                problems.attempt(self._prepare_repair, request.repair)
            if self.export:
                problems.attempt(self._prepare_export, self.export)
            if self.repair_impl and request.repair and request.repair.compresses:
                with suppress(InputError):  # The checks below meet the same fault, and report it.
                    self._prepare_validation()
            for step in {one.name: one for pipeline in request.pipelines for one in pipeline.steps}.values():
                problems.attempt(self._prepare_step, step)
            for check in self.checks:
                # A repair that was refused had no chance to drop the checks that are for other kinds of subject.
                if not request.repair or self.repair_impl or self._fits(check):
                    problems.attempt(self._prepare_check, check)
        request.refuse_unused_options(self.models.kinds)  # Only now are the kinds of the helper models known.

    @property
    def steps_tried(self) -> int:
        return len(self.request.pipelines) + bool(self.original or self.request.repair) + bool(self.export)

    def preflight(self, out: Path) -> None:
        if self.repair_impl and not (out / RECIPE).exists():
            self.repair_impl.preflight(out)
        if self.export and not (out / self.export.file_name).exists():
            self.exporter.preflight(out, models=2, files=1)

    def transforms(self, pipeline: Pipeline, scratch: Path) -> list[Transform]:
        prepared = ((step.name, *self._step_impls[step.name]) for step in pipeline.steps)
        return [
            Transform(name, partial(_apply_step, impl, scratch / str(position)), key)
            for position, (name, impl, key) in enumerate(prepared)
        ]

    def work(self) -> list[tuple[Subject, Work]]:
        """What lies ahead, and which model does it."""
        pipelines, repair = self.request.pipelines, self.repair_impl
        measuring = sum(
            (part for part in self._measuring.values() if part.helper is None and not part.is_at_most), Work()
        )
        work = measuring
        for pipeline in pipelines:
            work = sum((self._step_impls[step.name][0].work for step in pipeline.steps), work + measuring)
        if repair:
            work = sum([measuring] * (bool(self.export) + bool(self.validation)), work + work + repair.work)
        helping = [(part.helper, part) for part in self._measuring.values() if part.helper is not None]
        return [
            (self.unchanged, work),
            *[(self.subject, measuring)] * bool(self.original),
            *helping * self._variants,
            *((part.helper, part) for part in (repair.helper_work if repair else ())),
        ]

    def only_repairs(self, model: Subject) -> bool:
        """Whether a helper has a part in making the artefact, and none in any verdict."""
        repairs = any(part.helper is model for part in (self.repair_impl.helper_work if self.repair_impl else ()))
        return repairs and not any(part.helper is model for part in self._measuring.values())

    def revisions(self) -> dict[str, int]:
        chosen = [*(check.settings for check in self.checks), *self.request.steps.values(), self.request.repair]
        found = revisions_of([*(type(settings) for settings in chosen if settings), *self.models.kinds])
        for model in (self.subject, self.original):
            found |= model.revisions if isinstance(model, Model) else {}
        return found

    def seconds(self) -> float:
        return sum(model.seconds(work) for model, work in self.work())

    def search_seconds(self) -> float:
        """What the checks' searches add to that, if they find nothing."""
        searches = (part for part in self._measuring.values() if part.is_at_most)
        return self._variants * sum(map(self.unchanged.seconds, searches))

    def settings(self, *, as_identity: bool = False) -> dict[str, Any]:
        def dump(settings: Settings) -> dict[str, Any]:
            return settings.identity() if as_identity else settings.stored()

        request, scope = self.request, self.scope
        checks = {
            check.settings.name: dump(check.settings)
            | {"limits": {name: limit.model_dump(exclude_none=True) for name, limit in check.limits.items()}}
            | ({"tolerances": dict(check.tolerances)} if check.tolerances else {})
            for check in self.checks
            if not (as_identity and check.settings.is_implied and len(self.checks) > 1 and not check.limits)
        }
        return {
            "seed": scope.seed,
            "limit": scope.limit,
            "quick": scope.quick,
            "redact": scope.redact,
            "after": [pipeline.name for pipeline in request.pipelines],
            "steps": {name: dump(step) for name, step in request.steps.items()},
            "checks": checks,
            "repair": {request.repair.name: dump(request.repair)} if request.repair else None,
        }

    @cached_property
    def subject_facts(self) -> dict[str, Any]:
        return _facts(self.subject)

    @cached_property
    def original_facts(self) -> dict[str, Any] | None:
        return _facts(self.original) if self.original else None

    def identity(self) -> dict[str, Any]:
        """All that decides the findings. File names, batch size and device are no part of it."""
        return {
            "subject": self.subject_facts["fingerprint"],
            "original": self.original_facts["fingerprint"] if self.original_facts else None,
            "inputs": {name: entry["fingerprint"] for name, entry in self.scope.inputs.items()},
            **self.settings(as_identity=True),
        }

    @property
    def _variants(self) -> int:
        return (1 + len(self.request.pipelines)) * (2 if self.repair_impl else 1) + bool(self.original or self.export)

    def _fits(self, check: ConfiguredCheck) -> bool:
        return check.settings.fits(self.subject.capabilities)

    def _scope(self) -> Scope:
        request, run = self.request, self.request.run
        return Scope(
            seed=run.seed,
            limit=run.limit,
            quick=isinstance(run, AuditOptions) and not run.full,
            redact=run.redact,
            is_comparing=bool(request.pipelines or self.original or request.repair),
            is_repair=bool(request.repair),
            has_original=bool(self.original or request.repair),
            opener=self.models.open,
            registry=registry(),
            trust_remote_code=bool(request.options.get("trust_remote_code")),
            steps={pipeline.name: partial(self.transforms, pipeline) for pipeline in request.pipelines},
        )

    def _baseline(self) -> Baseline | None:
        run = self.request.run
        if not isinstance(run, CheckOptions):
            return None
        if run.baseline is None:
            for check in (check for check in self.checks if check.tolerances):
                place = f"{self.request.config.path or 'config'}, checks.{check.settings.name}.tolerances"
                self.scope.note(f"{place} had no effect, as the run has no --baseline.")
            return None
        names = [check.settings.name for check in self.checks]
        return self.scope.read("baseline", run.baseline, lambda source: read_baseline(report_of(source), names))

    def _prepare_repair(self, repair: Repair) -> None:
        repair.require(_for_method(self.subject, repair))
        waiting = [check for check in self.checks if check.settings.wants_held_out_rows]
        self.scope.held_out_rows = [] if waiting else None
        try:
            self.repair_impl = with_defaults(RepairImpl, repair.build(self.subject, self.scope))
        finally:
            for check in waiting if not self.scope.held_out_rows else ():
                self.checks.remove(check)
                self.request.drop(type(check.settings))
        given, limits = [one.settings for one in self.checks], {one.settings.name: one.limits for one in self.checks}
        if (adjusted := self.repair_impl.adjust_checks(given)) is not given:
            self.checks = [ConfiguredCheck(check, limits.get(check.name, {})) for check in adjusted]

    def _prepare_export(self, target: ExportTarget) -> None:
        def exported(model: Any, scratch: Path) -> Subject:
            path = scratch / target.file_name
            distributed.on_main_process("exporting", partial(self.exporter.export, model, target, path, scratch))
            return self.models.open(path)

        exporter = resolve("truing.models.export.exporter:Exporter")  # By name, since it brings in torch.
        self.exporter = exporter(target.format, self.subject, "--export", self.scope)
        self.scope.export = exported

    def _prepare_validation(self) -> None:
        plan = copy.copy(self)
        plan.check_impls, plan.skipped, plan._measuring = [], [], {}
        with self.scope.for_validation() as plan.scope:
            for check in (one for one in self.checks if not one.settings.compares_files):
                plan._prepare_check(check)
        self.validation = plan

    def _prepare_step(self, step: PipelineStep) -> None:
        subject, settings = base_model(self.unchanged), self.request.steps[step.step.name]
        settings.require(_for_method(subject, settings))
        read_before = len(self.scope.contents)
        impl = settings.build(step.argument, subject, self.scope)
        facts = [step.name, settings.revision, settings.identity(with_defaults=True), self.scope.seed]
        self._step_impls[step.name] = impl, fingerprint([*facts, self.scope.contents[read_before:]])

    def _prepare_check(self, check: ConfiguredCheck) -> None:
        subjects = [offering(subject, check.settings.wanted()) for subject in (self.original, self.subject) if subject]
        try:
            for subject in subjects:
                check.settings.require(subject)
            impl = with_defaults(CheckImpl, check.settings.build_for(subjects[0], self.scope))
            for subject in subjects:
                self._measuring |= impl.admit(subject)
        except NotApplicable as reason:
            if check.by_name:
                raise
            self.skipped.append(Finding(check=check.settings.name, verdict="skipped", summary=str(reason)))
        else:
            self.check_impls.append((check, impl))


def _apply_step(impl: StepImpl, scratch: Path, model: Model) -> None:
    impl.apply(model, scratch)


def _for_method(subject: Subject, settings: Settings) -> Subject:
    return subject.for_method(settings) if isinstance(subject, Model) else subject


def _facts(subject: Subject) -> dict[str, Any]:
    return {"name": subject.name, "kind": subject.kind, "fingerprint": subject.fingerprint(), **subject.describe()}
