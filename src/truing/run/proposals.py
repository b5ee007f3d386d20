"""The repair command that fits a failed finding, with the options that the run was given."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from truing.catalog import registry
from truing.core.components import Check, Repair
from truing.core.errors import InputError
from truing.core.findings import SHIPPED, Finding, Report
from truing.core.settings import Settings, Trait
from truing.core.subjects import Subject
from truing.run.command_line import as_word, command_line
from truing.run.loading import kind_of
from truing.run.options import fields_of, helper_fields, own, surroundings, verifying_checks
from truing.run.plan import Plan
from truing.run.request import Request

_OF_ANY_RUN = ("config", "seed")
_OPEN = ("fail", "inconclusive")
_Form = Callable[[Settings], dict[str, Any]]


def with_proposals(report: Report, plan: Plan) -> Report:
    if plan.request.repair:
        return report
    checks = {one.settings.name: one.settings for one in plan.checks}
    proposers = {side: _Proposer(plan, of_original=side) for side in {False, bool(plan.original)}}

    failed = (one for one in report.findings if one.verdict == "fail" and one.after == SHIPPED)
    cause = next((one for one in failed if checks[one.check].compares_files), None)

    def add_proposal(finding: Finding) -> Finding:
        """The original is repaired, unless it is sound and the fault lies in the shipped file alone."""
        first = next(one for one in report.findings if one.check == finding.check)
        if cause and finding.after == SHIPPED and first.verdict not in _OPEN:  # A bad conversion needs no repair.
            return finding.model_copy(update={"advice": cause.advice})
        if finding.verdict != "fail":
            return finding
        is_shipped_alone = finding.after == SHIPPED and first.verdict != "fail"
        proposer = proposers[bool(plan.original) and not is_shipped_alone]
        check, repairs = checks[finding.check], registry().all(Repair).values()
        mending = [repair for repair in repairs if not repair.compresses]
        found = proposer.add_proposal(finding, check, finding if is_shipped_alone else first, mending)
        if found.repair or first.verdict == "fail" or (finding.after == SHIPPED and not _is_quantized(plan.subject)):
            return found
        compressing = [repair for repair in repairs if repair.compresses]  # These start again from the original.
        return proposers[bool(plan.original)].add_proposal(found, check, first, compressing)

    findings = [add_proposal(found) if found.verdict in _OPEN else found for found in report.findings]
    return report.model_copy(update={"findings": findings})


class _Proposer:
    def __init__(self, plan: Plan, *, of_original: bool) -> None:
        self._request, self._given = plan.request, _subject_options(plan.request, of_original=of_original)
        self._subject = plan.unchanged if of_original else plan.subject
        self._checks = [one.settings for one in plan.checks]
        self._obstacles: dict[str, str | None] = {}

    def add_proposal(self, finding: Finding, check: Check, unchanged: Finding, repairs: list[type[Repair]]) -> Finding:
        """With the command of the first repair that fits and would run, or else with what stands in its way."""
        reasons = []
        for repair in repairs:
            fits = _can_run(repair, self._subject) and repair.can_start_from(unchanged)
            if not fits or (proposed := repair.proposed_for(check, finding)) is None:
                continue
            command = _command(repair, self._options(repair, check, proposed, _as_stored))
            if command not in self._obstacles:
                self._obstacles[command] = self._obstacle(repair, check, proposed)
            if not (obstacle := self._obstacles[command]):
                return finding.model_copy(update={"repair": command})
            reasons.append(f"The repair {repair.name} fits, but would be refused: {obstacle}")
        return finding.model_copy(update={"advice": [*finding.advice, *reasons[:1]]})

    def _options(self, repair: type[Repair], check: Check, proposed: Mapping[str, Any], form: _Form) -> dict[str, Any]:
        # What was given to open one subject, such as its sheet, does not hold for another.
        options = {name: one for name, one in self._given.items() if "subject" not in proposed or name in _OF_ANY_RUN}
        for own_check in self._checks if repair.compresses else [check]:  # Its file must pass all of them.
            options |= _shared_options(own_check, repair, form)
        options["after"] = [pipeline.name for pipeline in self._request.pipelines]
        for step in self._request.steps.values():
            # A repair that leaves the steps out would refuse their options, unless it has them too.
            if not repair.compresses:
                options |= own(repair, form(step)) if "after" in proposed else form(step)
        options |= proposed
        missing = (name for name, field in repair.model_fields.items() if field.is_required() and name not in options)
        return options | {name: name.upper() for name in missing} | {"out": f"{repair.name}-run"}

    def _obstacle(self, repair: type[Repair], check: Check, proposed: Mapping[str, Any]) -> str | None:
        """Plans the repair, which loads no weights. What the user has yet to name or to fetch cannot be tried."""
        options = self._options(repair, check, proposed, _as_given)
        has_placeholder = any(isinstance(value, str) and value == name.upper() for name, value in options.items())
        if has_placeholder or proposed.keys() & {"subject", *helper_fields([repair])}:
            return None
        own_options = {name: one for name, one in options.items() if name not in self._given or name in _OF_ANY_RUN}
        try:
            Plan(Request("repair", self._subject, own_options, verifying_checks(repair), repair))
        except InputError as error:
            return str(error).splitlines()[0]
        return None


def _is_quantized(subject: Subject) -> bool:
    facts = subject.describe()
    return "quantization" in facts or bool({*facts.get("tensor_types", ())} - {"F32", "F16", "BF16"})


def _subject_options(request: Request, *, of_original: bool) -> dict[str, Any]:
    """How a later command names the model to repair, and opens it likewise."""
    named = request.original if of_original else request.subject
    is_path = isinstance(named, str | os.PathLike)
    names = list(_OF_ANY_RUN)
    if not of_original:
        names += fields_of(filter(None, [request.kind]))
    elif is_path and (kind := kind_of(named)):
        names += [name for name in kind.model_fields if name not in kind.having(Trait.OF_SUBJECT)]
    options = {name: request.given[name] for name in names if name in request.given}
    return {"subject": os.fspath(named) if is_path else "SUBJECT"} | options


def _command(repair: type[Repair], options: dict[str, Any]) -> str:
    subject = as_word(options.pop("subject"), "SUBJECT")
    subject = f"./{subject}" if subject.startswith("-") else subject
    # A switch that is off by default has no --no- form.
    fields = fields_of([repair, *verifying_checks(repair), *surroundings()])
    unsaid = {name for name, field in fields.items() if field.default is False and options.get(name) is False}
    return command_line(
        ["repair", repair.name, subject], {name: one for name, one in options.items() if name not in unsaid}
    )


def _can_run(repair: type[Repair], subject: Subject) -> bool:
    methods = [repair, *(registry().get(Check, name) for name in repair.improves)]
    return all(method.fits(subject.capabilities) for method in methods)


def _shared_options(check: Check, repair: type[Repair], form: _Form) -> dict[str, Any]:
    """The check's options that the repair takes in the same sense. Two methods may each have a `steps` of their own.

    A check that verifies the repair keeps them all, or it could pass for asking less than it did when it failed.
    """
    verifying = verifying_checks(repair)
    taken = fields_of([repair, *verifying])
    kept = type(check).model_fields if type(check) in verifying else check.having(Trait.SOURCE)
    return {
        name: value
        for name, value in form(check).items()
        if name in taken and name not in repair.sets_itself
        if name in kept or taken[name].description == type(check).model_fields[name].description
    }


def _as_stored(settings: Settings) -> dict[str, Any]:
    """In their stored form, which leaves out whatever names a person."""
    return {name: value for name, value in settings.stored().items() if name in settings.model_fields_set}


def _as_given(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in _as_stored(settings)}
