"""What every registered component must do. Registering one enrols it here."""

import copy
import errno
import os
import pkgutil
import random
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from scipy.special import log_softmax, softmax
from transformers import AutoModelForCausalLM, AutoTokenizer

import truing
from truing import InputError
from truing.catalog import registry
from truing.core.components import Check, Repair, Step, StepGroup
from truing.core.runs import RunFolder
from truing.core.subjects import Capability
from truing.models.backends.protocols import Generation, LanguageEngine, TokenScores
from truing.models.language.model import LanguageModel
from truing.models.ref import ModelRef
from truing.models.sources.files import find_model
from truing.plugins import Scorer
from truing.run.loading import kind_of
from truing.run.options import fields_of
from truing.testing import tiny_model

DOCS = Path(__file__).parents[2] / "docs"
COMPONENTS = list(registry())
GENERATE_AND_SCORE = frozenset({Capability.GENERATE, Capability.SCORE})


def each(*roles):
    return pytest.mark.parametrize(
        "component", [found for found in COMPONENTS if issubclass(found, roles)], ids=lambda found: found.name
    )


@pytest.fixture
def with_faults(kill, full_disk, as_command, monkeypatch):
    """Makes a run in `b` that meets a rival, a kill, a full disk and a file cut short, and returns its report."""

    def with_faults(run, is_due):
        def start_a_rival():
            held = files_of(Path("b"))
            with pytest.raises(InputError, match="Another process is working in b"):
                run()
            assert files_of(Path("b")) == held

        run = partial(run, out="b")
        monkeypatch.setattr("truing.report.html.render_html", lambda _: "")
        kill(run, "b", is_due, start_a_rival)
        stored = {file: file.read_bytes() for file in measurements("b")}
        with full_disk():
            outcome = as_command(run)
        complaint = f"{os.strerror(errno.EFBIG)}. Mend that, and run the command again to continue."
        assert (outcome[0], outcome[2].endswith(f": {complaint}\n"), outcome[2].count("\n")) == (2, True, 1), outcome
        assert all(file.read_bytes().startswith(content) for file, content in stored.items())
        for use in [truing.render, *[truing.load] * (run.func is truing.repair)]:
            with pytest.raises(InputError, match="has not finished"):
                use("b")
        os.truncate(min(stored, key=lambda file: len(stored[file])), 9)
        report = run()
        assert {path.name for path in Path("b").rglob(".*")} <= {".lock"}
        return report

    return with_faults


def parse_summary(summary, rel):
    """Its words and numbers. Given a tolerance, a number may also have been rounded the other way."""
    parts = re.split(r"([-+]?\d+(?:,\d{3})*(?:\.\d+)?)", summary)
    for at, written in list(enumerate(parts))[1::2]:
        number, last_digit = float(written.replace(",", "")), 10.0 ** -len(written.partition(".")[2])
        parts[at] = pytest.approx(number, abs=1.01 * last_digit + rel * abs(number)) if rel else number
    return parts


def measured(report, rel=0.0):
    """What a report found, to compare with another's: exactly, or within a relative tolerance."""
    return [
        (
            (found.check, found.after, found.stage, found.verdict, found.unscored),
            parse_summary(found.summary, rel),
            {
                (name, field): pytest.approx(value, rel, rel / 100) if rel and isinstance(value, float) else value
                for name, metric in found.metrics.items()
                for field, value in metric
            },
        )
        for found in report.findings
    ]


def measurements(run):
    return sorted(file for file in Path(run).glob("evidence/*.jsonl") if ".judged." not in file.name)


def evidence_size(run):
    return sum(file.stat().st_size for file in measurements(run))


def names_in(run):
    return {path.relative_to(run) for path in Path(run).rglob("*")}


def files_of(path):
    return {file: file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file()}


def test_summaries_may_differ_by_rounding_and_by_nothing_else():
    expected = parse_summary("Perplexity 26,628 (loss 0%); 27.1% right.", rel=1e-4)
    assert parse_summary("Perplexity 26,630 (loss +0.1%); 27.2% right.", rel=0) == expected
    assert parse_summary("Perplexity 26,628 (loss 0%); 27.3% right.", rel=0) != expected
    assert parse_summary("Perplexity 26,628 (loss 0%); 27.1% wrong.", rel=0) != expected


@each(object)
def test_settings_are_described_frozen_and_name_an_implementation(component):
    assert component.purpose()
    assert all(field.description for field in component.model_fields.values())
    with pytest.raises(ValidationError, match="frozen"):
        component.model_construct().anything = 1
    if not issubclass(component, StepGroup | Scorer):
        named = component.implementation
        targets = [*map(pkgutil.resolve_name, named.values() if isinstance(named, dict) else [named])]
        assert all(map(callable, targets))


@each(Check, Repair)
def test_its_page_names_every_option_and_metric(component):
    page = (DOCS / f"{component.role}s" / f"{component.name}.md").read_text()
    names = [f"--{name.replace('_', '-')}" for name in fields_of([component])] + list(getattr(component, "metrics", ()))
    assert [name for name in names if f"`{name}" not in page] == []


@each(Check)
@pytest.mark.page
def test_a_check_keeps_its_input_and_repeats_itself_through_faults_and_at_another_batch_size(
    component, case, with_faults
):
    subject, options = case(component)
    before = files_of(subject)
    run = partial(truing.check, component.name, subject, quiet=True, **options)
    has_batches = "batch_size" in kind_of(subject).model_fields
    first = run(out="a", **{"batch_size": 7} if has_batches else {})
    half = evidence_size("a") / 2
    second = with_faults(partial(run, **{"batch_size": 1} if has_batches else {}), lambda: evidence_size("b") >= half)
    assert measured(second) == measured(first, rel=1e-4 * has_batches)
    assert files_of(subject) == before
    assert truing.render("a", "json") == first.as_json()
    for finding in first.findings:
        assert finding.summary.endswith(".")
        assert len(RunFolder(first.folder).items(finding)) == finding.evidence_rows
        assert all(
            metric.low <= metric.value <= metric.high for metric in finding.metrics.values() if metric.low is not None
        )


class PlainEngine(LanguageEngine):
    """A second backend, which offers no weights. It knows a model only as a function from token ids to logits."""

    name = "plain"

    def __init__(self, folder):
        network = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        self.ref, self.tokenizer = ModelRef(find_model(str(folder))), AutoTokenizer.from_pretrained(folder)
        self.context, self._config = network.config.max_position_embeddings, network.config
        self._logits = lambda ids: network(torch.tensor([ids])).logits[0].double().numpy()

    @property
    def vocabulary_size(self):
        return self._config.vocab_size

    def load(self):
        self.is_loaded = True

    def release(self):
        self.is_loaded = False

    def describe(self):
        return {"format": "function", "parameters": 1}

    def seconds(self, work):
        return 0.0

    def end_tokens(self):
        return []

    def generate(self, request):
        assert self.is_loaded
        generations = [Generation(budget) for budget in request.budgets]
        for row, (prompt, generation) in enumerate(zip(request.prompts, generations, strict=True)):
            rng = request.sampling and random.Random(request.seeds[row])
            while generation.is_open:
                log_probs = log_softmax(self._logits([*prompt, *generation.tokens])[-1])
                token = int(log_probs.argmax())
                if rng:
                    totals = softmax(log_probs / request.sampling.temperature).cumsum()
                    token = int(totals.searchsorted(1 - rng.random()))
                generation.log_probs.append(float(log_probs[token]))
                if token in request.stops:
                    generation.stop, generation.finished = token, True
                else:
                    generation.tokens.append(token)
                    generation.finished = bool(request.until and request.until(generation.tokens))
        return generations

    def score(self, sequences, *, spread=False):
        assert self.is_loaded
        return [self._score(sequence) for sequence in sequences]

    def _score(self, sequence):
        every = log_softmax(self._logits(sequence.ids), -1)[[at - 1 for at in sequence.scored]]
        own = every[range(len(every)), [sequence.ids[at] for at in sequence.scored]]
        mean = (np.exp(every) * every).sum(-1)
        deviation = np.sqrt(np.maximum((np.exp(every) * every**2).sum(-1) - mean**2, 1e-6))
        return TokenScores(own.tolist(), (own == every.max(-1)).tolist(), ((own - mean) / deviation).tolist())


WITHOUT_WEIGHTS = [
    check for check in registry().all(Check).values() if check.fits(GENERATE_AND_SCORE) and not check.compares_files
]


@pytest.mark.parametrize("component", WITHOUT_WEIGHTS, ids=lambda check: check.name)
def test_a_check_that_needs_no_weights_keeps_the_contract_and_finds_the_same_on_a_second_backend(
    component, case, with_faults, assistant
):
    folder, options = case(component)
    options = {name: value for name, value in options.items() if name not in ("after", "calibration_tokens")}
    options |= {"original": assistant()} if component.name == "drift" else {}
    options |= {"relearn": False} if "relearn" in component.model_fields else {}
    reference = truing.check(component.name, folder, quiet=True, out="reference", **options)
    subject = LanguageModel(str(folder), PlainEngine(folder), batch_size=2)
    run = partial(truing.check, component.name, subject, quiet=True, **options)
    first = run(out="a")
    half = evidence_size("a") / 2
    assert measured(with_faults(run, lambda: evidence_size("b") >= half)) == measured(first)
    if component.name == "drift":  # The KL divergence needs logits, and this backend gives none.
        for name in ("kl_divergence", "kl_divergence_p99"):
            reference.findings[-1].metrics.pop(name)
    assert measured(first) == measured(reference, rel=1e-3)


def test_a_backend_without_weights_is_refused_where_they_are_needed(saved):
    subject = LanguageModel("plain", PlainEngine(saved()), batch_size=2)
    with pytest.raises(InputError, match="int4 needs plain local weights"):
        truing.check("utility", subject, after="int4")
    with pytest.raises(InputError, match="follows gradients through weights"):
        truing.check("suffix-search", subject)


@each(Repair)
@pytest.mark.page
def test_a_repair_keeps_its_input_and_repeats_itself_through_faults_and_only_a_whole_artefact_loads(
    component, case, with_faults
):
    def is_under_way():
        return any(file.is_file() for part in ("repair", "staging") for file in Path("b/.work", part).rglob("[!.]*"))

    subject, options = case(component)
    before = files_of(subject)
    run = partial(truing.repair, component.name, subject, quiet=True, **options)
    first, second = run(out="a"), with_faults(run, is_under_way)
    assert measured(first) == measured(second)
    assert {finding.stage for finding in first.findings} == {"original", "repaired"}
    assert truing.load("a").fingerprint() == first.artefact.fingerprint == second.artefact.fingerprint
    assert first.artefact.fingerprint != first.subject["fingerprint"]
    assert names_in("a") == names_in("b")
    assert files_of(subject) == before
    for file, whole in files_of(Path("b", second.artefact.path)).items():
        half = whole[: len(whole) // 2]
        file.write_bytes(half[: half.rfind(b"\n") + 1] or half)  # Whole lines are the hardest to notice.
        with pytest.raises(InputError, match=re.escape(file.name)):
            truing.load("b").fingerprint()
        file.write_bytes(whole)


@each(Step)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_step_changes_a_copy_in_the_same_way_each_time_and_never_the_live_model(component, family):
    network, tokenizer = tiny_model(family)
    before = copy.deepcopy(network.train().state_dict())
    options = {"after": component.spellings(), "limit": 2, "quiet": True}
    options |= {
        name: value
        for name, value in {"finetune_steps": 2, "calibration_tokens": 256}.items()
        if name in component.model_fields
    }
    first, second = (truing.check("utility", network, tokenizer=tokenizer, out=out, **options) for out in "ab")
    assert measured(first) == measured(second)
    assert all(finding.metrics["loss_rise"].value != 0 for finding in first.findings[1:])
    assert all(torch.equal(weight, before[name]) for name, weight in network.state_dict().items())
    assert all(module.training for module in network.modules())
    assert all(parameter.requires_grad for parameter in network.parameters())


def test_listing_the_registry_and_asking_for_help_import_nothing_heavy():
    script = (
        "import sys; from truing.cli import run; run(['list']); run(['audit', '--help']);"
        "sys.exit(str(sorted({'torch', 'transformers', 'scipy', 'pandas', 'matplotlib'} & set(sys.modules))))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.strip() == "[]"
