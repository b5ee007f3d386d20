"""Carries a plan out: measure each variant of the subject in turn, then evaluate the stored evidence."""

import platform
import sys
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

from truing.core import distributed, progress
from truing.core.comparison import inherited, paired_changes
from truing.core.components import Check, Repair
from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial
from truing.core.findings import SHIPPED, Artefact, Export, Finding, Limit, Metric, Report, Stage, overall
from truing.core.history import date_measured, measurements
from truing.core.implementations import CheckImpl, RepairImpl
from truing.core.runs import RunFolder
from truing.core.scorecard import Scorecard
from truing.core.subjects import Model, Subject, offering
from truing.core.wording import number
from truing.models.export.settings import ExportTarget
from truing.run.anonymizing import anonymize_recipe
from truing.run.exports import describe_export, failed_export
from truing.run.interim import is_settled, is_stored, may_stop, needless_search, stopped_note
from truing.run.plan import Plan
from truing.run.request import ConfiguredCheck
from truing.run.reuse import Reuse
from truing.run.variants import Variant
from truing.run.verification import verify_improvement

_RECORDED_LIBRARIES = ("numpy", "scipy", "torch", "transformers", "peft", "pandas", "opendp")
_version_of = cache(metadata.version)  # Each lookup searches all that is installed.


class Runner:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan = plan
        self._folder = folder
        self._measured: list[Variant] = []
        self._simulations: dict[tuple[Variant, str], str] = {}
        """By variant and check, where a file did not run in its own engine."""
        self._compared: list[Variant] = []
        """Those that the checks on files have read."""
        self._artefact: Artefact | None = None
        self._export: Export | None = None
        self._unmeasured: dict[tuple[Variant, str], Finding] = {}
        self._stopped: dict[tuple[Variant, str], CheckImpl] = {}
        """By variant and check, the interim analysis that settled a failure."""
        self._reuse = Reuse(plan, _versions())
        self._began: dict[str, str] = {}
        self._found = {} if distributed.rank() else measurements(folder)

    def measure(self) -> None:
        """Every process of the run calls this."""
        plan, request = self._plan, self._plan.request
        self._note_changed_conditions()
        self._began = self._folder.first_seen("began", {"day": datetime.now(UTC).date().isoformat()})
        with self._reuse.during_run():
            if not request.repair:
                self._compared.append(Variant())
                self._compare_files(plan.unchanged, plan.subject, Variant(after=SHIPPED))
            self._measure_with_steps(plan.unchanged, "original" if request.repair else None)
            if plan.original:
                self._measure(Variant(after=SHIPPED), plan.subject)
            if request.repair and plan.repair_impl:
                self._artefact = self._measure_artefact(self._repair(request.repair, plan.repair_impl))
        for notes in distributed.all_gather("the notes", lambda: plan.scope.notes.copy()):
            for note in notes:
                plan.scope.note(note)

    def report(self) -> Report:
        """Evaluates what has been measured. One process does this."""
        plan, request = self._plan, self._plan.request
        created = self._date()
        findings = [finding for check, impl in plan.check_impls for finding in self._evaluate(check, impl)]
        findings += self._unmeasured.values()
        if plan.repair_impl and self._artefact:
            findings = plan.repair_impl.conclude(self._artefact, findings)
        return Report(
            verdict=overall(findings),
            command=request.command,
            subject=plan.subject_facts,
            original=plan.original_facts,
            repair=request.repair.name if request.repair else None,
            artefact=self._artefact,
            export=self._export,
            findings=findings + plan.skipped,
            notes=[*plan.scope.notes, *(plan.baseline.left_out(findings) if plan.baseline else ())],
            settings=plan.settings(),
            inputs=plan.scope.inputs,
            versions=_versions(),
            created=created.isoformat(timespec="seconds"),
            folder=self._folder.path,
        )

    def try_candidate(self, name: str, model: Subject) -> list[Finding]:
        """The findings of a model that a repair may choose. They are no part of the report."""
        if not self._measured:
            self._run_checks(Variant("original"), self._plan.subject)
        self._run_checks(Variant("repaired", candidate=name), model)
        checks = (pair for pair in self._plan.check_impls if not pair[0].settings.compares_files)
        findings = [found for check, impl in checks for found in self._evaluate(check, impl) if found.decides]
        self._measured.pop()
        return findings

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
        """A run may go on with another device or release, but then its evidence is mixed, which is noted."""
        now = _versions() | {"dtype": self._plan.subject_facts.get("dtype")}
        if len(set(distributed.all_gather("the precision", lambda: now["dtype"]))) > 1:
            raise InputError("The processes would compute in different precisions. Give them one --dtype.")
        first = self._folder.first_seen("conditions", now)
        for name in (name for name in now if first.get(name, now[name]) != now[name]):
            self._plan.scope.note(f"This run began with {name} {first[name]}, and was continued with {now[name]}.")

    def _compare_files(self, source: Subject, file: Subject, shipped: Variant) -> None:
        """It takes seconds, and its verdict is worth having before the rest, which a bad file may not survive."""
        self._compared.append(shipped)
        for check, impl in (pair for pair in self._plan.check_impls if pair[0].settings.compares_files):
            for variant, subject in ((Variant(), source), (shipped, file)):
                self._note_simulation(variant, check.settings, subject)
                _run_method(check.settings, partial(impl.measure, subject, self._folder.evidence(variant.prefix)))
            card = Scorecard(check.settings.metrics, check.limits)
            finding = card.finding(impl.judge(self._trial(shipped), card), check=check.settings.name)
            if finding.verdict == "fail":
                progress.say(f"{finding.check} has failed: {finding.summary}")

    def _note_simulation(self, variant: Variant, check: Check, subject: Subject) -> None:
        if isinstance(subject, Model) and subject.simulation:
            self._simulations[variant, check.name] = subject.simulation
            self._plan.scope.note(subject.simulation)

    def _measure_artefact(self, artefact: Artefact) -> Artefact:
        """What is verified is the file on disk, opened as a user would open it."""
        plan = self._plan
        reloaded = plan.models.open(self._folder.path)
        self._refuse_if_changed("artefact", reloaded, artefact.path)
        if artefact.candidate:
            prefixes = (Variant("repaired", candidate=name).prefix for name in (artefact.candidate, None))
            distributed.on_main_process("keeping the evidence", partial(self._folder.rename_evidence, *prefixes))
        if plan.request.repair and plan.request.repair.compresses:
            self._compare_files(plan.subject, reloaded, Variant("repaired"))
        self._measure_with_steps(reloaded, "repaired")
        if plan.export:
            self._measure_export(reloaded, plan.export)
        return artefact.model_copy(update={"fingerprint": reloaded.fingerprint()})

    def _measure_export(self, repaired: Subject, target: ExportTarget) -> None:
        plan, variant = self._plan, Variant("repaired", SHIPPED)
        progress.say(f"Exporting: {target}")
        try:
            path = self._folder.add_file(target.file_name, partial(plan.exporter.export, repaired, target))
        except (InputError, OSError) as error:  # The repair itself is done, and its report is worth having.
            self._unmeasured[variant, "conversion"] = failed_export(error, self._folder.path)
            return
        exported = plan.models.open(path)
        self._refuse_if_changed("export", exported, target.file_name)
        self._export = describe_export(exported, target, path)
        self._compare_files(repaired, exported, variant)
        self._measure(variant, exported)

    def _refuse_if_changed(self, role: str, subject: Subject, path: str) -> None:
        found = {"fingerprint": subject.fingerprint()}
        if self._folder.first_seen(role, found) != found:
            raise InputError(
                f"{self._folder.path / path} has changed since this run measured it. "
                "Audit it by itself with --original, or repeat the repair with another --out."
            )

    def _measure_with_steps(self, subject: Any, stage: Stage | None) -> None:
        plan = self._plan
        with self._folder.scratch(f"{stage}-in-use") as scratch:
            if plan.repair_impl:
                in_use = plan.repair_impl.put_to_use(subject if stage == "repaired" else None, scratch)
                subject = subject if in_use is None else in_use
            self._measure(Variant(stage), subject)
            for pipeline in plan.request.pipelines:
                variant = Variant(stage, pipeline.name)
                with self._folder.scratch(variant.prefix) as checkpoints:
                    self._measure(variant, subject.transformed(*plan.transforms(pipeline, checkpoints)))

    def _measure(self, variant: Variant, subject: Subject) -> None:
        state = f"after {variant.after}" if variant.after else "as it is" if self._plan.request.pipelines else ""
        whose = "shipped file" if variant.after == SHIPPED else f"{variant.stage or ''} {subject.kind} {state}".strip()
        progress.say(f"Measuring the {whose}")
        self._run_checks(variant, subject)

    def _run_checks(self, variant: Variant, subject: Subject) -> None:
        # It is called before the first item that has no evidence yet, so a finished variant costs nothing.
        apply_transforms = cache(partial(_apply_transforms, subject))
        model, checks = subject, [pair for pair in self._plan.check_impls if not pair[0].settings.compares_files]
        try:
            for check, impl in sorted(checks, key=lambda pair: not pair[1].measures_first):
                if (offered := offering(subject, check.settings.wanted())) is not model:
                    model.release()
                    model = offered
                if self._is_shipped_form(variant) and not check.settings.fits(model.capabilities):
                    self._unmeasured[variant, check.settings.name] = _cannot_run(check.settings, variant)
                    continue
                if needless := needless_search(check, variant, self._stopped):
                    self._unmeasured[variant, check.settings.name] = needless
                    continue
                self._note_simulation(variant, check.settings, model)
                is_everywhere = check.settings.in_all_processes or not distributed.group()
                evidence = self._folder.evidence(variant.prefix, apply_transforms if is_everywhere else lambda: None)
                with self._reuse.measuring(model, check.settings):
                    self._measure_until_settled(check, impl, variant, model, evidence)
        finally:
            model.release()  # Only then may the next variant load: one copy of the weights at a time.
        for check, impl in self._plan.check_impls:
            if (variant, check.settings.name) not in self._unmeasured.keys() | self._stopped.keys():
                _run_method(check.settings, partial(impl.consult, self._folder.evidence(variant.prefix)))
        self._measured.append(variant)

    def _measure_until_settled(
        self, check: ConfiguredCheck, impl: CheckImpl, variant: Variant, model: Subject, evidence: Evidence
    ) -> None:
        parts = [*impl.interim_analyses()] if may_stop(self._plan, check, variant) else []
        if parts and not check.settings.stops_early and is_stored(impl, model, self._folder, variant):
            return
        for part in parts:
            _run_method(check.settings, partial(part.measure, model, evidence))
            analysis = partial(is_settled, self._plan, check, part, variant, self._trial(variant))
            if distributed.on_main_process("an interim analysis", analysis):
                self._stopped[variant, check.settings.name] = part
                return
        _run_method(check.settings, partial(impl.measure, model, evidence))

    def _is_shipped_form(self, variant: Variant) -> bool:
        """Whether it is the file that a repair has quantized, which the plan could not ask what it offers."""
        repair = self._plan.request.repair
        return repair is not None and variant.stage == "repaired" and (variant.after == SHIPPED or repair.compresses)

    def _repair(self, repair: Repair, repair_impl: RepairImpl) -> Artefact:
        plan, subject = self._plan, self._plan.subject
        progress.say(f"Repairing: {repair.name}")
        plan.scope.validation = _Validation(plan.validation, self) if plan.validation else None
        recipe = {
            "repair": repair.name,
            "revision": repair.revision,
            "settings": repair.stored(),
            "seed": plan.scope.seed,
            "subject": plan.subject_facts,
            "inputs": plan.scope.inputs,
            "versions": _versions(),
        }
        try:
            with self._folder.scratch("repair") as scratch:
                publish = partial(
                    self._folder.publish,
                    lambda staging: repair_impl.write(subject, staging, scratch),
                    anonymize_recipe(recipe, plan.scope.secrets) if "recall" in repair.improves else recipe,
                )
                _run_method(repair, publish)
        finally:
            subject.release()
        if self._folder.artefact_revision() != repair.revision:
            plan.scope.note(
                f"An earlier release of {repair.name} made the artefact, which was kept and verified anew. "
                "For the one that this release makes, give another --out."
            )
        return self._folder.artefact()[0]

    def _evaluate(self, configured: ConfiguredCheck, check_impl: CheckImpl) -> list[Finding]:
        check, repair = configured.settings, self._plan.request.repair
        items: dict[Variant, dict[str, Row]] = {}
        metrics: dict[Variant, dict[str, Metric]] = {}
        findings = []
        variants = self._compared if check.compares_files else self._measured
        variants = [variant for variant in variants if (variant, check.name) not in self._unmeasured]
        unmeasured = {*configured.limits, *(configured.tolerances if self._plan.baseline else ())}
        for variant in variants:
            is_repaired = variant.stage == "repaired"
            harm_limits = repair.harm_limits.get(check.name, {}) if repair and is_repaired else {}
            card = Scorecard(check.metrics, {**harm_limits, **configured.limits}, self._plan.steps_tried)
            headline = self._stopped.get((variant, check.name), check_impl).judge(self._trial(variant), card)
            if (variant, check.name) in self._stopped:
                card.note(stopped_note(self._plan))
                unmeasured.clear()  # It fails in any case.
            items[variant], metrics[variant] = card.items, card.metrics
            changes = paired_changes(items[variant.before], card.items) if variant.before in items else {}
            no_worse = inherited(metrics[variant.before], card.metrics, changes) if variant.before in items else ()
            if repair and is_repaired and repair.compresses:
                card.excuse(no_worse)
                before = metrics.get(Variant("original"), {})
                for name in (name for name in sorted(before.keys() - {*no_worse}) if before[name].verdict == "fail"):
                    card.note(f"The original fails {name} too, at {number(before[name].value, before[name].unit)}.")
            if repair and is_repaired:
                verify_improvement(repair, check, card, changes)
            if baseline := self._plan.baseline:
                baseline.evaluate(check.name, variant.after, card, configured.tolerances)
            unmeasured -= card.metrics.keys()
            if variant == variants[-1]:  # A limit that is passed over would let a gate go green unchecked.
                for name in sorted(unmeasured):
                    advice = "Give the check the input or the step that this metric needs, or remove its limit."
                    card.doubt(f"{name} has a limit, but this run did not measure it", advice)
            if simulation := self._simulations.get((variant, check.name)):
                card.note(simulation)
            findings.append(
                card.finding(
                    headline,
                    check=check.name,
                    after=variant.after,
                    stage=variant.stage,
                    simulated=bool(simulation) or variant.after not in (None, SHIPPED),
                    changes=changes,
                    own_verdict=card.own_verdict(no_worse) if variant.after == SHIPPED else None,
                    evidence=self._folder.save_items(variant.prefix, check.name, card.items),
                    evidence_rows=len(card.items),
                )
            )
        return findings

    def _trial(self, variant: Variant) -> Trial:
        before, unchanged = (
            self._folder.evidence(other.prefix) if other else None for other in (variant.before, variant.unchanged)
        )
        compressing = (one.name for one in self._plan.request.pipelines if one.compresses)
        should_match = not variant.stage and variant.after in (SHIPPED, *compressing)
        if repair := self._plan.request.repair:
            should_match = repair.compresses and variant.stage == "repaired" and not variant.after
        return Trial(self._folder.evidence(variant.prefix), before, unchanged, should_match)


class _Validation:
    def __init__(self, plan: Plan, main: Runner) -> None:
        self._plan, self._main = plan, main
        distinct = {one.id: one for _, impl in plan.check_impls for one in impl.prompts()}
        self.prompts: Sequence[Any] = [*distinct.values()]

    def limit(self, check: str, metric: str) -> Limit | None:
        return next((one.limits.get(metric) for one in self._plan.checks if one.settings.name == check), None)

    def findings(self, name: str, model: Any, scratch: Path) -> list[Finding]:
        progress.say(f"Validating {name}")
        scratch.mkdir(parents=True, exist_ok=True)
        return Runner(self._plan, RunFolder(scratch)).try_candidate(name, model)

    def verification(self, name: str, model: Any) -> list[Finding]:
        progress.say(f"Verifying {name}")
        return self._main.try_candidate(name, model)


def _cannot_run(check: Check, variant: Variant) -> Finding:
    says = "It needs weights that can be changed or trained, and the quantized model has none."
    advice = "Export a GGUF file, which can be dequantized for it."
    place: dict[str, Any] = {"check": check.name, "stage": variant.stage, "after": variant.after}
    return Finding(**place, verdict="inconclusive", summary=says, advice=[advice])


def _apply_transforms(subject: Subject) -> None:
    """All processes do this together. If each loaded for its own first batch, each would do all of a step's work."""
    if isinstance(subject, Model) and subject.is_transformed:
        if distributed.group():
            subject.release()  # A check may have loaded it in one of them only.
        subject.load()


def _run_method(method: Check | Repair, work: Callable[[], object]) -> None:
    def done() -> None:  # Drops the result, which `on_main_process` would send to the other processes as JSON.
        work()

    if method.in_all_processes:
        done()
    else:
        distributed.on_main_process(method.name, done)


def _versions() -> dict[str, str]:
    used = ["truing", *(name for name in _RECORDED_LIBRARIES if name in sys.modules)]
    return {"python": platform.python_version()} | {name: _version_of(name) for name in used}
