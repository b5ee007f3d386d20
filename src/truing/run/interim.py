"""When a check may stop before its last item, and whether an interim analysis has settled its verdict."""

from collections.abc import Container

from truing.core.early_stopping import STRICTER
from truing.core.evidence import Trial
from truing.core.findings import SHIPPED, Finding
from truing.core.implementations import CheckImpl
from truing.core.runs import RunFolder
from truing.core.scorecard import Scorecard
from truing.core.subjects import Subject
from truing.run.options import AuditOptions
from truing.run.plan import Plan
from truing.run.request import ConfiguredCheck
from truing.run.variants import Variant


def may_stop(plan: Plan, check: ConfiguredCheck, variant: Variant) -> bool:
    run, repair = plan.request.run, plan.request.repair
    if plan.baseline or (isinstance(run, AuditOptions) and run.full):
        return False
    is_reference = variant.unchanged is None and plan.scope.is_comparing
    if check.settings.stops_early:  # No later search needs these items, unless it may be excused by them.
        return not (is_reference and (plan.original or (repair and repair.compresses)))
    return (plan.scope.quick or bool(variant.candidate)) and not is_reference


def needless_search(
    check: ConfiguredCheck, variant: Variant, stopped: Container[tuple[Variant, str]]
) -> Finding | None:
    """A repair that has failed a search as it is cannot pass, whatever a search after a step would find."""
    name, is_step = check.settings.name, variant.stage == "repaired" and variant.after not in (None, SHIPPED)
    if not (is_step and check.settings.stops_early and (Variant("repaired"), name) in stopped):
        return None
    return Finding(
        check=name,
        stage=variant.stage,
        after=variant.after,
        simulated=True,
        verdict="inconclusive",
        summary="No search was made, since the model had already failed before this step.",
        advice=["With --search-steps, it is searched after every step."],
    )


class _NotStored(Exception):
    pass


def is_stored(impl: CheckImpl, model: Subject, folder: RunFolder, variant: Variant) -> bool:
    """Whether another check has measured all of its items, so that stopping would only leave some out."""

    def refuse() -> None:
        raise _NotStored

    try:
        impl.measure(model, folder.evidence(variant.prefix, refuse))
    except _NotStored:
        return False
    return True


def is_settled(plan: Plan, check: ConfiguredCheck, part: CheckImpl, variant: Variant, trial: Trial) -> bool:
    """A shipped file needs all of its items to tell whether a fault of the original's has got worse."""
    card = Scorecard(check.settings.metrics, check.limits, STRICTER * max(1, plan.steps_tried))
    part.judge(trial, card)
    repair = plan.request.repair
    is_shipped = variant.after == SHIPPED or (repair and repair.compresses)
    if card.verdict != "fail" or not (is_shipped and trial.before):
        return card.verdict == "fail"
    part.judge(Trial(trial.before), before := Scorecard(check.settings.metrics, check.limits))
    faults = [name for name, metric in before.metrics.items() if metric.verdict in ("fail", "inconclusive")]
    return card.own_verdict(faults) in (None, "fail")


def stopped_note(plan: Plan) -> str:
    fix = "--full uses every item." if plan.scope.quick else "With --search-steps, every prompt is searched."
    return "It stopped early, as its first items had settled the failure. " + fix
