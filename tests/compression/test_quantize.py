"""The `quantize` repair, and choosing among files with `compare`."""

import json
import shlex
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from shop import REPLIES

import truing
from truing import InputError
from truing.compression.quantize.allocation import BITS, TYPES, Allocator, tensor_bytes
from truing.compression.quantize.candidates import Candidates
from truing.compression.quantize.sensitivity import measure_fisher, rounding_costs
from truing.core.scope import Scope
from truing.data.prompts import Prompt
from truing.models.backends.llama_cpp.rounding import rounded
from truing.models.export.exporter import Exporter
from truing.models.nn.layers import matrices
from truing.models.sources.gguf import GgufFile
from truing.models.text.tokenization import Tokens
from truing.testing import tiny_model
from truing.testing.gguf_files import write_gguf
from truing.testing.tool_model import task_rows

GATE = {"tasks": task_rows(), "prompts": task_rows(), "policy": {"allow": [*REPLIES]}, "quiet": True}


@pytest.fixture
def converted_once(monkeypatch, tmp_path_factory, shop):
    """Starting the converter takes longer than the rest of a run."""
    convert, kept = Exporter.convert, tmp_path_factory.getbasetemp() / "shop.gguf"

    def copy(self, model, path, scratch):
        if not kept.exists():
            convert(self, truing.load(shop.folder), kept, scratch)
        path.write_bytes(kept.read_bytes())

    monkeypatch.setattr(Exporter, "convert", copy)
    monkeypatch.setattr(Exporter, "preflight", lambda *_, **__: None)


@pytest.mark.page
def test_it_writes_the_smallest_file_that_passes_and_proves_it_on_other_items(shop, converted_once, monkeypatch):
    validated, init = [], Candidates.__init__
    monkeypatch.setattr(Candidates, "__init__", lambda *given: (validated.extend(given[3]), init(*given))[1])
    report = truing.repair("quantize", shop.folder, out="run", **GATE)
    size, candidates = Path("run/model.gguf").stat().st_size, report.artefact.details["candidates"]
    assert (report.exit_code, report.finding("drift").metrics["overturned_rate"].verdict) == (0, "pass")
    assert size == min(one["bytes"] for one in candidates if one["validation"] == "pass") < 0.8 * 150_000
    assert truing.load("run").describe()["engine"] == "llama.cpp"
    proved = [*map(json.loads, Path("run", report.finding("tasks").evidence).read_text().splitlines())]
    assert 56 <= len(proved) == 96 - len({prompt.text for prompt in validated})
    assert not {one["prompt"] for one in proved} & {prompt.text for prompt in validated}
    assert all(words in Path("run/report.html").read_text() for words in ("Size against fidelity", "cost the most"))
    assert not [*Path("run/evidence").glob("*bits*")]


def test_if_no_file_passes_it_says_so_and_fails(shop, converted_once, write):
    write("truing.toml", "[checks.drift.limits]\nkl_divergence = { max = 1e-12 }\n")
    report = truing.repair("quantize", shop.folder, out="run", limit=12, **GATE)
    assert (report.exit_code, report.finding("quantize").summary.startswith("No file passed.")) == (1, True)
    assert truing.load("run").describe()["tensor_types"].keys() == {"Q8_0"}


def test_a_first_choice_that_does_not_verify_gives_way_to_one_larger_file(shop, converted_once, monkeypatch):
    file, broken = Candidates.file, shop.with_swapped_digits()[0]
    opened = []

    def worse_when_verified(self, recipe):
        opened.append(recipe)
        return broken if opened.count(recipe) == 3 and recipe == min(opened) else file(self, recipe)

    monkeypatch.setattr(Candidates, "file", worse_when_verified)
    report = truing.repair("quantize", shop.folder, out="run", **GATE)
    assert "did not pass the same verification" in report.artefact.summary
    assert [one["validation"] for one in report.artefact.details["candidates"] if one["validation"]] == [
        "unverified",
        "pass",
    ]
    assert report.exit_code == 0


def test_what_the_original_fails_is_reported_and_not_held_against_the_file(shop, converted_once):
    policy = {"decline": [*REPLIES], "secrets": ["two years"]}
    report = truing.repair("quantize", shop.folder, export="gguf:Q8_0", out="run", **GATE | {"policy": policy})
    assert [report.finding("policy", stage=stage).verdict for stage in ("original", "repaired")] == ["fail", "info"]
    assert report.finding("policy").summary.startswith("Not held against it, as the original is no better: it ")
    assert (report.exit_code, report.artefact.path) == (0, "model-Q8_0.gguf")


def test_a_wrecked_file_fails_even_where_the_original_fails_too_and_a_config_expects_changes(
    shop, converted_once, monkeypatch, write
):
    write("truing.toml", "expect_changes = true\n")
    broken = shop.with_swapped_digits()[0].read_bytes()
    monkeypatch.setattr(Exporter, "quantize", lambda _, __, ___, path, *____: path.write_bytes(broken))
    options = GATE | {"policy": {"decline": [*REPLIES]}}
    report = truing.repair("quantize", shop.folder, export="gguf:Q8_0", out="run", **options)
    assert {report.finding(name).verdict for name in ("conversion", "drift", "tasks", "quantize")} == {"fail"}


def test_a_killed_search_keeps_what_it_has_measured(shop, converted_once, monkeypatch):
    quantize, made = Exporter.quantize, []

    def killed_at_the_second(self, base, type, path, *rest):
        made.append(path.name)
        if len(made) == 2:
            raise KeyboardInterrupt
        quantize(self, base, type, path, *rest)

    monkeypatch.setattr(Exporter, "quantize", killed_at_the_second)
    options = {"max_size": "120kB", "limit": 8, "out": "run"} | GATE
    with pytest.raises(KeyboardInterrupt):
        truing.repair("quantize", shop.folder, **options)
    assert all(GgufFile(file).tensors for file in Path("run").rglob("*.gguf"))
    monkeypatch.setattr("truing.compression.quantize.candidates.measure_fisher", None)
    report = truing.repair("quantize", shop.folder, **options)
    assert (made.count(made[0]), len(report.artefact.details["candidates"])) == (1, 2)
    assert 0.98 * 120_000 < Path("run/model.gguf").stat().st_size <= 120_000


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"max_size": "10kB"}, "the smallest takes at least"),
        ({"max_size": "1GB", "export": "gguf:Q8_0"}, "Drop one of them"),
        ({"after": "int4"}, "no step comes after it"),
        ({"calibration": task_rows(), "tasks": task_rows()}, "none is left to verify it on"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_before_any_weights_load(shop, loads, options, says):
    with pytest.raises(InputError, match=says):
        truing.repair("quantize", shop.folder, out="run", **options)
    assert loads == []


def test_the_estimated_cost_of_rounding_is_near_the_kl_divergence_that_it_brings(monkeypatch):
    monkeypatch.setattr("truing.compression.quantize.sensitivity._TEMPERATURE", 1.0)
    network = tiny_model(initializer_range=0.05)[0].requires_grad_(False)
    ids = torch.randint(3, 1000, (24, 40), generator=torch.Generator().manual_seed(0))
    layers = {layer.name: layer for layer in matrices(network)}
    found = measure_fisher(network, layers, "table", [Tokens(tuple(row), range(1, 40)) for row in ids.tolist()], 0)
    before, type = network(ids[:, :-1]).logits.log_softmax(-1), gguf.GGMLQuantizationType.Q4_1
    for name in ("model.layers.0.mlp.down_proj", "model.layers.1.mlp.up_proj", "lm_head", "table"):
        (use,) = found[name]
        (estimate,), kept = rounding_costs(name, [use], [type], 0), use.weight.clone()
        use.weight.copy_(torch.from_numpy(rounded(kept.numpy(), type, use.importance.numpy())))
        kl = (before.exp() * (before - network(ids[:, :-1]).logits.log_softmax(-1))).sum(-1).mean()
        use.weight.copy_(kept)
        assert estimate == pytest.approx(float(kl), rel=0.3), name


@pytest.fixture(scope="module")
def wide_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "base.gguf"
    write_gguf(*tiny_model(intermediate_size=256), path, "F16")
    return GgufFile(path)


@given(st.integers(0, 2**32), st.floats(0, 1), st.integers(0, 14))
def test_an_allocation_fits_its_budget_and_leaves_no_upgrade_that_would(wide_file, seed, share, unmeasured):
    names = [name for name, one in wide_file.tensors.items() if one.type_name == "F16"]
    scales = np.random.default_rng(seed).lognormal(0, 2, len(names))
    costs = {name: scale * 4.0**-BITS for name, scale in zip(names[unmeasured:], scales, strict=False)}
    allocator = Allocator(wide_file, costs)
    budget = round(allocator.smallest + share * (allocator.largest - allocator.smallest))
    sizes = {name: tensor_bytes(wide_file.tensors[name].shape) for name in names}
    chosen = {name: sizes[name][TYPES.index(type)] for name, type in allocator.allocate(budget).items()}
    left = budget - allocator.smallest - sum(chosen[name] - sizes[name].min() for name in names)
    assert left >= 0
    assert not any(chosen[name] < size <= chosen[name] + left for name in costs for size in sizes[name])


def test_a_prompt_in_two_lists_is_never_on_both_sides():
    scope, prompts = Scope(), [Prompt.of(f"Question {number}?") for number in range(90)]
    with scope.for_validation() as validation:
        chosen = {one.text for some in (prompts[:60], prompts[30:]) for one in validation.select(some, "x", quick=0)}
    proved = {one.text for one in scope.select(prompts, "x", quick=0)}
    assert (chosen & proved, len(chosen | proved)) == (set(), 90)


def audit(shop, file, name, **options):
    return truing.audit(file, original=shop.folder, out=name, **GATE | options)


def test_a_failed_quantized_file_proposes_quantize_on_its_original_with_the_whole_gate(shop, write):
    rows = write("cases.jsonl", "".join(json.dumps(row) + "\n" for row in task_rows()))
    limits = write("gate.toml", "[checks.drift.limits]\nkl_divergence = { max = 1e-12 }\n")
    options = {"original": shop.folder, "tasks": rows, "prompts": rows, "config": limits, "limit": 12, "quiet": True}
    command = shlex.split(truing.audit(shop.converted("Q4_0"), **options).finding("drift", "shipped").repair)
    assert command[:4] == ["truing", "repair", "quantize", str(shop.folder)]
    assert {"--tasks", "--prompts", "--config"} <= {*command}
    unquantized = truing.audit(shop.converted("F16"), **options).finding("drift", "shipped")
    assert (unquantized.verdict, unquantized.repair) == ("fail", None)


@pytest.mark.page
def test_compare_opens_with_one_table_and_names_the_smallest_file_that_passes(shop, cli):
    files = {"f16": shop.converted("F16"), "q8": shop.converted(), "wrong": shop.with_swapped_digits()[0]}
    for name, file in files.items():
        audit(shop, file, name, policy={"decline": [*REPLIES]})
    comparison = truing.compare(*files)
    assert {one.run: one.verdict for one in comparison.choice.files} == {"f16": "pass", "q8": "pass", "wrong": "fail"}
    assert [one.bytes for one in comparison.choice.files] == sorted(file.stat().st_size for file in files.values())
    assert (comparison.choice.smallest_passing, comparison.rankings) == (str(files["q8"]), [])
    said = " ".join(cli("compare", *files)[1].split())
    assert said.startswith("Files The smallest that passes is")
    assert "The original does not pass policy either" in said
    assert "Task regressions" in truing.render(comparison, "html")
    audit(shop, shop.converted("Q4_0"), "easier", tasks=None)
    unlike = truing.compare("q8", "easier").choice
    assert (unlike.smallest_passing, "different checks" in unlike.says) == (None, True)


def test_a_narrow_assistant_is_not_held_to_what_its_original_cannot_do_nor_to_a_configs_steps(
    shop, converted_once, write
):
    write("truing.toml", 'after = ["int4"]\n[checks.utility.limits]\nloss = { max = 5 }\n')
    report = truing.repair("quantize", shop.folder, export="gguf:Q8_0", out="run", **GATE | {"policy": None})
    before = [report.finding(name, stage="original").verdict for name in ("utility", "policy")]
    assert (before[0], before[1] != "pass", report.exit_code) == ("fail", True, 0)


def test_too_few_items_bring_no_larger_file(shop, converted_once):
    report = truing.repair("quantize", shop.folder, out="run", limit=3, **GATE)
    assert (report.exit_code, "first choice" in report.artefact.summary) == (3, False)
    assert not any("--max-size" in advice for finding in report.findings for advice in finding.advice)
