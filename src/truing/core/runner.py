"""Carries a plan out: measure each variant of the subject in turn, then judge the stored evidence."""

import platform
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import cast

from truing.core import distributed, progress
from truing.core.comparison import paired_changes
from truing.core.components import Check, CheckImpl, Repair, RepairImpl
from truing.core.errors import InputError
from truing.core.evidence import Row, Trial
from truing.core.files import slug
from truing.core.findings import SHIPPED, Artefact, Finding, Report, Stage, overall
from truing.core.history import date_measured, measurements
from truing.core.pipelines import Pipeline
from truing.core.plans import CheckRequest, Plan
from truing.core.runs import RunFolder
from truing.core.scorecard import Scorecard
from truing.core.subjects import Alterable, Subject
from truing.core.verification import verify_improvement

_RECORDED_LIBRARIES = ("numpy", "scipy", "torch", "transformers", "peft", "pandas", "opendp")
_version_of = cache(metadata.version)  # Each lookup searches all that is installed.


@dataclass(frozen=True)
class Variant:
    """One state of the subject: before or after a repair, before or after a step."""

    stage: Stage | None = None
    after: str | None = None

    @property
    def prefix(self) -> str:
        return ".".join(filter(None, [self.stage, slug(self.after or "unchanged")]))

    @property
    def unchanged(self) -> "Variant | None":
        start = Variant("original" if self.stage else None)
        return None if self == start else start

    @property
    def before(self) -> "Variant | None":
        return Variant("original", self.after) if self.stage == "repaired" else self.unchanged


class Runner:
    def __init__(self, plan: Plan, folder: RunFolder, open_artefact: Callable[[Path], Subject]) -> None:
        self._plan = plan
        self._folder = folder
        self._open_artefact = open_artefact
        self._measured: list[Variant] = []
        self._artefact: Artefact | None = None
        self._began: dict[str, str] = {}
        self._is_loading_together = False
        self._found = {} if distributed.rank() else measurements(folder)

    def measure(self) -> None:
        """Every process of the run calls this."""
        plan, request = self._plan, self._plan.request
        self._note_changed_conditions()
        self._began = self._folder.first_seen("began", {"day": datetime.now(UTC).date().isoformat()})
        self._measure_with_steps(request.unchanged, "original" if request.repair else None)
        if request.original:
            self._measure(Variant(after=SHIPPED), request.subject)
        if request.repair and plan.repair_impl:
            self._artefact = self._measure_artefact(self._repair(request.repair, plan.repair_impl))
        for notes in distributed.all_gather("the notes", lambda: plan.scope.notes.copy()):
            for note in notes:
                plan.scope.note(note)

    def report(self) -> Report:
        """Judges what has been measured. One process does this."""
        plan, request = self._plan, self._plan.request
        created = self._date()
        findings = [finding for check, exam in plan.check_impls for finding in self._judge(check, exam)]
        return Report(
            verdict=overall(findings),
            command=request.command,
            subject=plan.subject,
            original=plan.original,
            repair=request.repair.name if request.repair else None,
            artefact=self._artefact,
            findings=findings + plan.skipped,
            notes=[*plan.scope.notes, *(request.baseline.left_out(findings) if request.baseline else ())],
            settings=plan.settings("stored"),
            inputs=plan.scope.inputs,
            versions=_versions(),
            created=created.isoformat(timespec="seconds"),
            folder=self._folder.path,
        )

    def _date(self) -> datetime:
        """That of the measuring, which a repeat that finds nothing missing does not change."""
        date = datetime.now(UTC)
        if self._found and measurements(self._folder) == self._found:
            date = date_measured(self._folder)
            progress.say(f"Nothing was left to measure. The evidence is of {date:%Y-%m-%d}.")
        if (first_day := str(self._began.get("day"))) < date.date().isoformat():
            self._plan.scope.note(f"The measuring began on {first_day}.")
        return date

    def _note_changed_conditions(self) -> None:
        """A run may go on with another device or release, but then its evidence is not all of one making."""
        now = _versions() | {"dtype": self._plan.subject.get("dtype")}
        if len(set(distributed.all_gather("the precision", lambda: now["dtype"]))) > 1:
            raise InputError("The processes would compute in different precisions. Give them one --dtype.")
        first = self._folder.first_seen("conditions", now)
        for name in (name for name in now if first.get(name, now[name]) != now[name]):
            self._plan.scope.note(f"This run began with {name} {first[name]}, and was continued with {now[name]}.")

    def _measure_artefact(self, artefact: Artefact) -> Artefact:
        """What is verified is the file on disk, opened as a user would open it."""
        reloaded = self._open_artefact(self._folder.path)
        found = {"fingerprint": reloaded.fingerprint()}
        if self._folder.first_seen("artefact", found) != found:
            raise InputError(
                f"{self._folder.path / artefact.path} has changed since this run measured it. "
                "Audit it by itself with --original, or repeat the repair with another --out."
            )
        self._measure_with_steps(reloaded, "repaired")
        return artefact.model_copy(update=found)

    def _measure_with_steps(self, subject: Subject, stage: Stage | None) -> None:
        with self._folder.scratch(f"{stage}-in-use") as scratch:
            if put_to_use := getattr(self._plan.repair_impl, "put_to_use", None):
                subject = put_to_use(subject if stage == "repaired" else None, scratch)
            self._measure(Variant(stage), subject, may_train=put_to_use is not None)
            for pipeline in self._plan.request.pipelines:
                self._measure_after(pipeline, cast(Alterable, subject), Variant(stage, pipeline.name))

    def _measure_after(self, pipeline: Pipeline, subject: Alterable, variant: Variant) -> None:
        def change(copy: Subject) -> None:
            # A check may release the weights, and load them again, in one process only.
            with nullcontext() if self._is_loading_together else distributed.single_process():
                self._plan.apply(pipeline, copy, scratch)

        with self._folder.scratch(variant.prefix) as scratch:
            self._measure(variant, subject.altered(change), may_train=True)

    def _measure(self, variant: Variant, subject: Subject, *, may_train: bool = False) -> None:
        state = f"after {variant.after}" if variant.after else "as it is" if self._plan.request.pipelines else ""
        whose = "shipped file" if variant.after == SHIPPED else f"{variant.stage or ''} {subject.kind} {state}".strip()
        progress.say(f"Measuring the {whose}")
        get_ready = cache(partial(self._load_together, subject)) if may_train else lambda: None
        try:
            for request, check_impl in self._plan.check_impls:
                is_shared = request.settings.in_all_processes
                evidence = self._folder.evidence(variant.prefix, get_ready if is_shared else lambda: None)
                _carry_out(request.settings, partial(check_impl.measure, subject, evidence))
        finally:
            subject.release()  # Only then may the next variant load: one copy of the weights at a time.
        for request, check_impl in self._plan.check_impls:
            if consult := getattr(check_impl, "consult", None):
                _carry_out(request.settings, partial(consult, self._folder.evidence(variant.prefix)))
        self._measured.append(variant)

    def _load_together(self, subject: Subject) -> None:
        """If each process loaded the weights for its own first batch, each would do all of a step's training."""
        if distributed.world_size() > 1 and (load := getattr(subject, "load", None)):
            subject.release()
            self._is_loading_together = True
            try:
                load()
            finally:
                self._is_loading_together = False

    def _repair(self, repair: Repair, repair_impl: RepairImpl) -> Artefact:
        plan, subject = self._plan, self._plan.request.subject
        progress.say(f"Repairing: {repair.name}")
        recipe = {
            "repair": repair.name,
            "revision": repair.revision,
            "settings": repair.stored(),
            "seed": plan.scope.seed,
            "subject": plan.subject,
            "inputs": plan.scope.inputs,
            "versions": _versions(),
        }
        try:
            with self._folder.scratch("repair") as scratch:
                publish = partial(
                    self._folder.publish, lambda staging: repair_impl.write(subject, staging, scratch), recipe
                )
                _carry_out(repair, publish)
        finally:
            subject.release()
        if self._folder.artefact_revision() != repair.revision:
            plan.scope.note(
                f"An earlier release of {repair.name} made the artefact, which was kept and verified anew. "
                "For the one that this release makes, give another --out."
            )
        return self._folder.artefact()[0]

    def _judge(self, request: CheckRequest, check_impl: CheckImpl) -> list[Finding]:
        check, repair = request.settings, self._plan.request.repair
        items: dict[Variant, dict[str, Row]] = {}
        findings = []
        unmeasured = {*request.limits, *(request.tolerances if self._plan.request.baseline else ())}
        for variant in self._measured:
            is_repaired = variant.stage == "repaired"
            harm_limits = repair.harm_limits.get(check.name, {}) if repair and is_repaired else {}
            card = Scorecard(check.metrics, {**harm_limits, **request.limits}, self._plan.steps_tried)
            headline = check_impl.judge(self._trial(variant), card)
            items[variant] = card.items
            changes = paired_changes(items[variant.before], card.items) if variant.before else {}
            if repair and is_repaired:
                verify_improvement(repair, check, card, changes)
            if baseline := self._plan.request.baseline:
                baseline.judge(check.name, variant.after, card, request.tolerances)
            unmeasured -= card.metrics.keys()
            if variant == self._measured[-1]:  # A limit that is passed over would let a gate go green unchecked.
                for name in sorted(unmeasured):
                    advice = "Give the check the input or the step that this metric needs, or remove its limit."
                    card.doubt(f"{name} has a limit, but this run did not measure it", advice)
            findings.append(
                card.finding(
                    headline,
                    check=check.name,
                    after=variant.after,
                    stage=variant.stage,
                    simulated=variant.after not in (None, SHIPPED),
                    changes=changes,
                    evidence=self._folder.save_items(variant.prefix, check.name, card.items),
                    evidence_rows=len(card.items),
                )
            )
        return findings

    def _trial(self, variant: Variant) -> Trial:
        before, unchanged = (
            self._folder.evidence(other.prefix) if other else None for other in (variant.before, variant.unchanged)
        )
        return Trial(self._folder.evidence(variant.prefix), before, unchanged)


def _carry_out(method: Check | Repair, work: Callable[[], object]) -> None:
    def done() -> None:  # Drops the result, which `once` would send to the other processes as JSON.
        work()

    if method.in_all_processes:
        done()
    else:
        distributed.on_main_process(method.name, done)


def _versions() -> dict[str, str]:
    used = ["truing", *(name for name in _RECORDED_LIBRARIES if name in sys.modules)]
    return {"python": platform.python_version()} | {name: _version_of(name) for name in used}
