"""A plan is a run whose inputs have all been read and accepted, before any weights are loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from truing.core.baselines import Baseline
from truing.core.components import Check, CheckImpl, Component, Repair, RepairImpl, Step, StepImpl
from truing.core.errors import NotApplicable, Problems
from truing.core.findings import Finding, Limit
from truing.core.pipelines import Pipeline, PipelineStep
from truing.core.scope import Scope
from truing.core.subjects import Subject, Work, bare, seen_by


@dataclass(frozen=True)
class CheckRequest:
    settings: Check
    limits: Mapping[str, Limit] = field(default_factory=dict)
    by_name: bool = True
    """False for one of an audit's usual checks, which is skipped where it does not apply."""
    tolerances: Mapping[str, float] = field(default_factory=dict)
    """By how much each metric may be worse than in the baseline."""


@dataclass(frozen=True)
class Request:
    command: Literal["audit", "check", "repair"]
    subject: Subject
    checks: Sequence[CheckRequest]
    pipelines: Sequence[Pipeline] = ()
    steps: Mapping[str, Step] = field(default_factory=dict)
    original: Subject | None = None
    repair: Repair | None = None
    baseline: Baseline | None = None

    @property
    def unchanged(self) -> Subject:
        return self.original or self.subject


class Plan:
    def __init__(self, request: Request, scope: Scope) -> None:
        self.request = request
        self.scope = scope
        self.repair_impl: RepairImpl | None = None
        self.check_impls: list[tuple[CheckRequest, CheckImpl]] = []
        self.skipped: list[Finding] = []
        self._step_impls: dict[str, StepImpl] = {}
        self._measuring: dict[str, Work] = {}
        scope.steps = {pipeline.name: partial(self.apply, pipeline) for pipeline in request.pipelines}
        with Problems() as problems:
            # The repair goes first: the checks must learn which items it will have seen.
            if request.repair:
                problems.attempt(self._prepare_repair, request.repair)
            for link in {link.name: link for pipeline in request.pipelines for link in pipeline.steps}.values():
                problems.attempt(self._prepare_step, link)
            for check in self.request.checks:
                # A repair that was refused had no chance to drop the checks that are for other kinds of subject.
                if not request.repair or self.repair_impl or check.settings.fits(request.subject.capabilities):
                    problems.attempt(self._prepare_check, check)

    @property
    def steps_tried(self) -> int:
        return len(self.request.pipelines) + bool(self.request.original or self.request.repair)

    def apply(self, pipeline: Pipeline, subject: Any, scratch: Path) -> None:
        for position, link in enumerate(pipeline.steps):
            self._step_impls[link.name].apply(subject, scratch / str(position))

    def work(self) -> list[tuple[Subject, Work]]:
        """What lies ahead, and which model does it."""
        request = self.request
        measuring = sum((part for part in self._measuring.values() if part.helper is None), Work())
        work = measuring
        for pipeline in request.pipelines:
            work = sum((self._step_impls[link.name].work for link in pipeline.steps), work + measuring)
        if self.repair_impl:
            work = work + work + self.repair_impl.work
        variants = (1 + len(request.pipelines)) * (2 if self.repair_impl else 1) + bool(request.original)
        helping = [(part.helper, part) for part in self._measuring.values() if part.helper is not None]
        return [
            (request.unchanged, work),
            *[(request.subject, measuring)] * bool(request.original),
            *helping * variants,
            *((part.helper, part) for part in getattr(self.repair_impl, "helper_work", ())),
        ]

    def only_repairs(self, model: Subject) -> bool:
        """Whether a helper has a part in making the artefact, and none in any verdict."""
        return any(part.helper is model for part in getattr(self.repair_impl, "helper_work", ())) and not any(
            part.helper is model for part in self._measuring.values()
        )

    def components(self) -> list[type[Component]]:
        request = self.request
        chosen = [*(check.settings for check in request.checks), *request.steps.values(), request.repair]
        return [type(settings) for settings in chosen if settings]

    def seconds(self) -> float:
        return sum(model.seconds(work) for model, work in self.work())

    def settings(self, form: Literal["identity", "stored"]) -> dict[str, Any]:
        request, scope = self.request, self.scope
        checks = {
            check.settings.name: getattr(check.settings, form)()
            | {"limits": {name: limit.model_dump(exclude_none=True) for name, limit in check.limits.items()}}
            | ({"tolerances": dict(check.tolerances)} if check.tolerances else {})
            for check in request.checks
        }
        return {
            "seed": scope.seed,
            "limit": scope.limit,
            "quick": scope.quick,
            "redact": scope.redact,
            "after": [pipeline.name for pipeline in request.pipelines],
            "steps": {name: getattr(step, form)() for name, step in request.steps.items()},
            "checks": checks,
            "repair": {request.repair.name: getattr(request.repair, form)()} if request.repair else None,
        }

    @cached_property
    def subject(self) -> dict[str, Any]:
        return _described(self.request.subject)

    @cached_property
    def original(self) -> dict[str, Any] | None:
        return _described(self.request.original) if self.request.original else None

    def identity(self) -> dict[str, Any]:
        """All that decides the findings. File names, batch size and device are no part of it."""
        return {
            "subject": self.subject["fingerprint"],
            "original": self.original["fingerprint"] if self.original else None,
            "inputs": {name: entry["fingerprint"] for name, entry in self.scope.inputs.items()},
            **self.settings("identity"),
        }

    def _prepare_repair(self, repair: Repair) -> None:
        repair.require(seen_by(repair, self.request.subject))
        self.repair_impl = repair.build(self.request.subject, self.scope)
        if adjust := getattr(self.repair_impl, "adjust_checks", None):
            limits = {check.settings.name: check.limits for check in self.request.checks}
            checks = adjust([check.settings for check in self.request.checks])
            requests = [CheckRequest(check, limits.get(check.name, {})) for check in checks]
            self.request = replace(self.request, checks=requests)

    def _prepare_step(self, link: PipelineStep) -> None:
        subject = bare(self.request.unchanged)
        settings = self.request.steps[link.step.name]
        link.step.require(seen_by(settings, subject))
        self._step_impls[link.name] = settings.build(link.argument, subject, self.scope)

    def _prepare_check(self, check: CheckRequest) -> None:
        subjects = [subject for subject in (self.request.original, self.request.subject) if subject]
        try:
            for subject in subjects:
                check.settings.require(subject)
            check_impl: CheckImpl = check.settings.build(self.scope)
            for subject in subjects:
                self._measuring |= check_impl.admit(subject)
        except NotApplicable as reason:
            if check.by_name:
                raise
            self.skipped.append(Finding(check=check.settings.name, verdict="skipped", summary=str(reason)))
        else:
            self.check_impls.append((check, check_impl))


def _described(subject: Subject) -> dict[str, Any]:
    return {"name": subject.name, "kind": subject.kind, "fingerprint": subject.fingerprint(), **subject.describe()}
