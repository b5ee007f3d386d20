"""From an invocation to a plan. Whatever is wrong with the options or the inputs shows here."""

from collections.abc import Sequence

from truing.catalog import registry
from truing.commands.invocation import Invocation
from truing.commands.model_pool import ModelPool
from truing.commands.options import AuditOptions, CheckOptions, own, refuse_unused
from truing.commands.results import report_of
from truing.core.baselines import Baseline, read_baseline
from truing.core.components import Check, SubjectKind
from truing.core.errors import InputError, Problems
from truing.core.pipelines import parse_pipelines
from truing.core.plans import CheckRequest, Plan, Request
from truing.core.scope import Scope


def planned(asked: Invocation) -> tuple[Plan, ModelPool]:
    run, repair, original = asked.run, asked.repair, asked.original
    checks = asked.checks or _audit_checks(asked)
    pipelines = parse_pipelines(run.after, registry())
    steps = list(dict.fromkeys(link.step for pipeline in pipelines for link in pipeline.steps))
    owners = [type(run), *checks, *steps, *filter(None, [repair])]
    refuse_unused(asked.given, [*owners, *registry().all(SubjectKind).values()])
    asked.target.refuse_reopening(asked.given)
    with Problems() as problems:
        parsed = [problems.attempt(_requested, check, asked) for check in checks]
        step_settings = [problems.attempt(step.parse, own(step, asked.options)) for step in steps]
        repair_settings = problems.attempt(repair.parse, asked.options_of(repair)) if repair else None
    cast = ModelPool(asked.target, asked.options)
    # A check that waits for an option is worth no mention where it is for another kind of model.
    requests = [
        one
        for one in filter(None, parsed)
        if one.by_name or not one.settings.enabled_by or one.settings.fits(cast.subject.capabilities)
    ]
    scope = Scope(
        seed=run.seed,
        limit=run.limit,
        quick=isinstance(run, AuditOptions) and not run.full,
        redact=run.redact,
        is_comparing=bool(pipelines or original is not None or repair),
        has_original=bool(original is not None or repair),
        opener=cast.other,
        registry=registry(),
    )
    request = Request(
        command=asked.command,
        subject=cast.subject,
        original=None if original is None else cast.other(original),
        checks=requests,
        pipelines=pipelines,
        steps={settings.name: settings for settings in filter(None, step_settings)},
        repair=repair_settings,
        baseline=_baseline(asked, requests, scope),
    )
    if request.original and request.original.kind != request.subject.kind:
        raise InputError(f"--original is a {request.original.kind}, and must be a {request.subject.kind}.")
    if asked.config.path:
        scope.note(f"Options and limits came from {asked.config.path}.")
    plan = Plan(request, scope)
    refuse_unused(asked.given, [*owners, *cast.kinds])  # Only now are the kinds of the helper models known.
    return plan, cast


def _audit_checks(asked: Invocation) -> list[type[Check]]:
    kind = asked.target.kind
    usual = [registry().get(Check, name) for name in (kind.usual_checks if kind else ())]
    if len(usual) > 1:
        usual = [check for check in usual if not check.enabled_by or asked.options.keys() & check.enabled_by]
    return list(dict.fromkeys([*usual, *(registry().get(Check, name) for name in asked.config.checks)]))


def _requested(check: type[Check], asked: Invocation) -> CheckRequest:
    config = asked.config
    return CheckRequest(
        settings=check.parse(asked.options_of(check)),
        limits=config.limits.get(check.name, {}),
        by_name=asked.command != "audit" or check.name in config.checks,
        tolerances=config.tolerances.get(check.name, {}),
    )


def _baseline(asked: Invocation, requests: Sequence[CheckRequest], scope: Scope) -> Baseline | None:
    if not isinstance(asked.run, CheckOptions):
        return None
    if asked.run.baseline is None:
        for request in (request for request in requests if request.tolerances):
            place = f"{asked.config.path or 'config'}, checks.{request.settings.name}.tolerances"
            scope.note(f"{place} had no effect, as the run has no --baseline.")
        return None
    names = [request.settings.name for request in requests]
    return scope.read("baseline", asked.run.baseline, lambda run: read_baseline(report_of(run), names))
