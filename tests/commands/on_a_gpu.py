"""Every check and repair on CUDA, against the CPU's results. `make test-gpu` runs these.

With TRUING_TEST_DEVICE=cpu they run without a GPU, which still tries the 16-bit paths that a GPU takes by default.
"""

import json
import math
import os
from pathlib import Path

import pytest
import torch
from precision import stored_in

import truing
from truing.catalog import registry
from truing.core.components import Check, Repair
from truing.run.loading import kind_of

DEVICE = os.environ.get("TRUING_TEST_DEVICE", "cuda")
METHODS = [method for role in (Check, Repair) for method in registry().all(role).values() if method.is_listed]
# Rollouts, noise and gates come from the device's own generator, and timings are its own too.
SAMPLED = ("recover", "personalize", "async-sampler", "prompt-fidelity", "batching")


@pytest.fixture(autouse=True)
def _needs_the_device():
    assert DEVICE == "cpu" or torch.cuda.is_available(), "torch finds no GPU"


@pytest.fixture
def run(case):
    def run(method, out, /, **changes):
        subject, options = case(method)
        takes = kind_of(subject).model_fields
        if "device" not in takes:
            pytest.skip("it runs on no device")
        if changes["dtype"] != "float32" and isinstance(subject, Path) and (subject / "model.safetensors").exists():
            subject = stored_in(changes["dtype"], subject, "in-16-bits")
        for part in options.get("scorer", ()):  # A live model would stay where it is.
            part.save_pretrained("scorer")
            options = options | {"scorer": "scorer"}
        given = {name: value for name, value in changes.items() if name != "dtype" or name in takes}
        getattr(truing, method.role)(method.name, subject, out=out, quiet=True, cache=False, **options | given)
        findings = json.loads(Path(out, "report.json").read_bytes())["findings"]
        return {
            (found["check"], found["after"], found["stage"], name): math.inf if one["value"] is None else one["value"]
            for found in findings
            for name, one in found["metrics"].items()
        }

    return run


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_in_float32_the_findings_are_those_of_the_cpu(method, run):
    expected = run(method, "cpu", device="cpu", dtype="float32")
    found = run(method, "gpu", device=DEVICE, dtype="float32")
    assert found.keys() == expected.keys()
    assert method.name in SAMPLED or found == pytest.approx(expected, rel=0.02, abs=2e-3)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_in_16_bits_it_runs_to_its_findings(method, run):
    assert run(method, "run", device=DEVICE, dtype="bfloat16") or method.name == "conversion"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["auto", "ofmu", "npo", "rmu", "idk"])
def test_in_16_bits_each_kind_of_unlearning_trains(name, dtype, run):
    budget = {"steps": None, "max_steps": 4, "weights": "down", "relearn": False}
    assert run(registry().get(Repair, "forget"), "run", method=name, device=DEVICE, dtype=dtype, **budget)
