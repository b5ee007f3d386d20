"""The `quantize` repair. It narrows the sizes by fidelity, and chooses one by the run's checks on validation items."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from truing.compression.drift.fidelity import Exchange
from truing.compression.quantize import figures
from truing.compression.quantize.allocation import BITS, tensor_bytes
from truing.compression.quantize.candidates import MAX_PROMPTS, REPLY_TOKENS, Candidates, Recipe
from truing.compression.quantize.settings import Quantize
from truing.compression.settings import MAX_OVERTURNED
from truing.core.errors import InputError
from truing.core.findings import Artefact, Finding, Metric, worst
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope, Validation
from truing.core.subjects import Work
from truing.core.wording import size
from truing.data.documents import read_documents
from truing.models.export.exporter import Exporter
from truing.models.export.settings import GGUF, ExportTarget
from truing.models.language.model import LanguageModel
from truing.models.text.tokenization import Tokens

_MEAN_BITS = (2.75, 3.25, 3.75, 4.25, 4.75, 5.25, 5.75, 6.5, 7.5, max(BITS))
_MARGIN = 0.25  # Of a limit. A rate nearer to it than that would seldom pass on the other items.
# A pass takes one side of a 95% interval, so two tries keep the chance of a false one under 5%. The second must count.
_FALLBACK_STEPS = 2
_OPEN = ("fail", "inconclusive")
_WINDOW = 1024
_TYPICAL_CANDIDATES = 4


class QuantizeRepairImpl(RepairImpl):
    def __init__(self, settings: Quantize, model: LanguageModel, scope: Scope) -> None:
        self._settings, self._model, self._scope = settings, model, scope
        self._target = ExportTarget.parse(settings.export) if settings.export else None
        self._exporter = Exporter(self._target.format if self._target else GGUF, model, "quantize", scope)
        if scope.steps:
            raise InputError("quantize writes the file that ships, so no step comes after it. Drop --after.")
        shapes = [weight.shape for weight in model.skeleton.parameters() if weight.ndim == 2]
        self._require_room(sum(min(tensor_bytes(shape).min(), 2 * math.prod(shape)) for shape in shapes))
        self._given = None if settings.calibration is None else self._read_calibration()
        forced = _TYPICAL_CANDIDATES * MAX_PROMPTS * REPLY_TOKENS
        self.work = Work(forced, MAX_PROMPTS * REPLY_TOKENS // 2, trained_tokens=settings.calibration_tokens // 2)

    def preflight(self, out: Path) -> None:
        is_saved = self._model.source is not None and self._model.source.format == "safetensors"
        self._exporter.preflight(out, models=not is_saved, files=2)

    def write(self, model: LanguageModel, staging: Path, scratch: Path) -> Artefact:
        validation = self._scope.validation
        assert validation
        scratch.mkdir(parents=True, exist_ok=True)
        candidates = Candidates(model, self._exporter, validation.prompts, self._calibration, self._scope, scratch)
        outcomes: dict[Recipe, tuple[str, str]] = {}
        for recipe in (shortlist := self._shortlist(candidates, validation)):
            name = candidates.measure(recipe).id
            findings = validation.findings(name, candidates.open(recipe), scratch / "validation")
            outcomes[recipe] = _outcome(findings)
            if outcomes[recipe][0] == "pass" or recipe == shortlist[-1]:
                break
            candidates.discard(recipe)
        larger, first_try = [*shortlist[shortlist.index(recipe) + 1 :]], None
        if second := larger[:_FALLBACK_STEPS][-1:]:
            findings = validation.verification(name, candidates.open(recipe))
            if unsettled := next(filter(_may_want_more_bits, findings), None):
                first_try, outcomes[recipe] = (
                    name,
                    ("unverified", f"pass, but {unsettled.check} did not pass on the other items"),
                )
                candidates.discard(recipe)
                recipe, larger = second[0], larger[_FALLBACK_STEPS:]
                name = candidates.measure(recipe).id
                outcomes[recipe] = _outcome(validation.findings(name, candidates.open(recipe), scratch / "validation"))
        path = staging / (self._target.file_name if self._target else "model.gguf")
        candidates.file(recipe).replace(path)
        return self._artefact(candidates, recipe, outcomes, path, first_try, next(iter(larger), None))

    def conclude(self, artefact: Artefact, findings: list[Finding]) -> list[Finding]:
        verdict = worst(finding.verdict for finding in findings if finding.decides)
        validated, why = artefact.details["validation"], artefact.details["validation_fault"]
        is_open = verdict in _OPEN
        if validated == "fail" or (validated != "pass" and is_open):
            fix = "Allow a larger file." if self._settings.max_size or self._target else "Ship it in 16 bits."
            says = f"No file passed. The best one is kept for inspection. On the validation items, {why}"
            fix += " If the checks ask too much, raise their limits in truing.toml."
            return [*findings, Finding(check="quantize", stage="repaired", verdict="fail", summary=says, advice=[fix])]
        if is_open and (larger := artefact.details["next_size"]):
            advice = (
                f"For a more faithful file, repeat this with --max-size {math.ceil(larger / 1e3)}kB and a new --out."
            )
            return [
                one.model_copy(update={"advice": [*one.advice, advice]}) if _may_want_more_bits(one) else one
                for one in findings
            ]
        return findings

    def _shortlist(self, candidates: Candidates, validation: Validation) -> Sequence[Recipe]:
        """Those to validate, in order, until one passes."""
        if self._target:
            return [self._target]
        allocator, most = candidates.allocator, self._settings.max_size
        sizes = sorted({allocator.bytes_at(bits) for bits in _MEAN_BITS})
        if most:
            self._require_room(allocator.smallest)
            sizes = sorted({*(one for one in sizes if one < 0.98 * most), min(most, allocator.largest)})[-2:]
            fitting = [one for one in sizes if candidates.measure(one).bytes <= most]
            self._require_room(0 if fitting else min(one.bytes for one in candidates.measured.values()))
            return [min(fitting, key=lambda one: candidates.measured[one].kl_divergence or math.inf)]
        limit = validation.limit("drift", "overturned_rate")
        allowed = _MARGIN * (MAX_OVERTURNED if limit is None or limit.max is None else limit.max)

        def is_faithful(budget: int) -> bool:
            found = candidates.measure(budget)
            is_within = found.at_risk <= allowed * found.replies
            for other in [one for one in sizes if one > budget] if is_within else [budget]:
                candidates.discard(other)
            return is_within

        return sizes[bisect.bisect_left(sizes[:-1], True, key=is_faithful) :]

    def _require_room(self, least: float) -> None:
        if self._settings.max_size and least > self._settings.max_size:
            raise InputError(
                f"No GGUF file of {self._model.name} fits --max-size: the smallest takes at least {size(least)}. "
                "Raise it, or take a smaller model."
            )

    def _read_calibration(self) -> list[Tokens]:
        scope, encoder = self._scope, self._model.encoder
        documents = scope.shuffled(scope.read("calibration", self._settings.calibration, read_documents))
        rows, tokens = list[Tokens](), 0
        for used, document in enumerate(documents, 1):
            rows += (own := [row for row in encoder.document(document, _WINDOW) if row.scored])
            if (tokens := tokens + sum(len(row.ids) for row in own)) >= self._settings.calibration_tokens:
                del documents[used:]
        scope.hold_out(
            text for one in documents for text in (one.text, *(t.content for t in one.messages if t.role == "user"))
        )
        scope.note(f"Calibrated on {tokens:,} tokens, from {len(documents):,} rows or passages of --calibration.")
        return rows

    def _calibration(self, exchanges: Sequence[Exchange]) -> list[Tokens]:
        if self._given is not None:
            return self._given
        rows, tokens = [], 0
        for exchange in sorted(exchanges, key=lambda one: one.id):
            if tokens < self._settings.calibration_tokens and (row := exchange.tokens(self._model)):
                rows.append(row)
                tokens += len(row.ids)
        return rows

    def _artefact(
        self,
        candidates: Candidates,
        chosen: Recipe,
        outcomes: dict[Recipe, tuple[str, str]],
        path: Path,
        first_try: str | None,
        next_size: Recipe | None,
    ) -> Artefact:
        found, (outcome, fault) = candidates.measured[chosen], outcomes[chosen]
        order = sorted(candidates.measured, key=lambda recipe: candidates.measured[recipe].bytes)
        rows = [(candidates.measured[one], *outcomes.get(one, ("", "")), one == chosen) for one in order]
        tables = [figures.candidates_table(rows)]
        if isinstance(chosen, int):
            tables.append(figures.tensors_table(candidates.allocator, path))
            how = f"in mixed precision, at {found.id} a weight"
            if self._settings.max_size:
                how += ". It is the most faithful under --max-size"
            elif first_try:
                how += f". The first choice, of {first_try}, did not pass the same verification"
            else:
                how += ". It is the " + (
                    "smallest that passed validation" if outcome == "pass" else "largest candidate"
                )
        else:
            how = f"as {chosen}"
        details = {"bytes": found.bytes, "validation": outcome, "validation_fault": fault}
        details |= {"candidates": [asdict(one) | {"validation": said or None} for one, said, *_ in rows]}
        return Artefact(
            path=path.name,
            loader="model",
            summary=f"Quantized to {size(found.bytes)}, {how}.",
            details=details | {"next_size": next_size},
            candidate=found.id,
            pictures=figures.size_against_fidelity(rows),
            tables=tables,
        )


def _may_want_more_bits(finding: Finding) -> bool:
    """They mend neither a conversion, nor a want of items on which nothing went wrong."""
    is_off = any(
        one.value for name, one in finding.metrics.items() if one.verdict in _OPEN or name == "regression_rate"
    )
    is_open = finding.verdict == "fail" or (finding.verdict == "inconclusive" and is_off)
    return finding.decides and is_open and finding.check != "conversion"


def _outcome(findings: Sequence[Finding]) -> tuple[str, str]:
    """With the reason. Validation items are too few for a whole interval to pass, so a rate needs a margin instead."""
    for finding in (one for one in findings if one.verdict == "fail"):
        return "fail", f"{finding.check} failed. {finding.summary}"
    for finding in findings:
        for metric in (one for one in finding.metrics.values() if not _has_margin(one)):
            return "too near the limit", f"{finding.check} came too near its limit for {metric.label}."
    return "pass", ""


def _has_margin(metric: Metric) -> bool:
    if metric.verdict != "inconclusive" or metric.limit is None or metric.value is None:
        return True
    is_rate = metric.unit != "number" and metric.limit.min is None
    return metric.limit.scaled(_MARGIN if is_rate else 1).holds(metric.value, metric.value)
