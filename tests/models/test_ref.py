import dataclasses
from pathlib import Path

import pytest
import torch

import truing
from truing.behavior.utility.settings import Utility
from truing.core.subjects import Transform
from truing.data import samples
from truing.run.plan import Plan
from truing.run.request import Request

PAIRS = [("Hello", " there")]


def doubled(model):
    model.network.lm_head.weight.mul_(2)


def test_a_ref_is_a_value_whose_fingerprint_covers_its_transforms_in_order(saved):
    ref = truing.load(saved()).ref
    a, b = Transform("a", doubled, "key a"), Transform("b", doubled, "key b")
    with pytest.raises(dataclasses.FrozenInstanceError):
        ref.transforms = (a,)
    assert ref.then(a) == truing.load(saved()).ref.then(Transform("a", print, "key a"))
    refs = [ref, ref.then(a), ref.then(b), ref.then(a, b), ref.then(b, a), truing.load(saved("gpt2")).ref.then(a)]
    assert len({one.fingerprint() for one in refs}) == len(refs)
    assert ref.then(Transform("a", doubled)).fingerprint() != ref.then(Transform("a", doubled)).fingerprint()


def test_a_copy_after_a_step_has_a_fingerprint_of_all_that_decides_the_step(saved, write):
    def fingerprint(after, **options):
        plan = Plan(Request("check", saved(), {"after": after, **options}, [Utility]))
        return plan.subject.transformed(*plan.transforms(plan.request.pipelines[0], Path("scratch"))).fingerprint()

    other = write("other.txt", samples.CALIBRATION.read_text()[::-1])
    found = [
        truing.load(saved()).fingerprint(),
        *map(fingerprint, ["int4", "int8", "wanda-50", "wanda-20", "wanda-50+int4", "int4+wanda-50", "finetune"]),
        fingerprint("wanda-50", calibration=other),
        fingerprint("wanda-50", calibration_tokens=256),
        fingerprint("finetune", seed=1),
        fingerprint("int4", dtype="bfloat16"),
    ]
    assert len(set(found)) == len(found)
    assert fingerprint("wanda-50", calibration=write("copy.txt", other.read_text()), batch_size=3) in found


def test_no_property_and_no_saving_applies_a_transform(saved, loads):
    applied = []
    model = truing.load(saved()).transformed(Transform("count", applied.append))
    for name in dir(type(model)):
        if isinstance(getattr(type(model), name), property) and name != "network":
            getattr(model, name)
    model.fingerprint(), model.describe()
    with pytest.raises(RuntimeError, match="call load"):
        _ = model.network
    with pytest.raises(RuntimeError, match="only a loaded copy"):
        model.save(Path("model"))
    assert (applied, loads) == ([], [])
    assert model.load().load().network is not None
    assert applied == [model]


def test_an_edited_copy_leaves_the_original_alone_and_never_comes_back_unedited(saved):
    model = truing.load(saved())
    before = model.score(PAIRS)
    with model.editing("double") as lost, model.editing("double", replay=doubled) as kept:
        doubled(lost), doubled(kept)
    after = kept.score(PAIRS)
    assert model.score(PAIRS) == before != after
    assert len({one.fingerprint() for one in (model, lost, kept)}) == 3
    lost.release(), kept.release()
    assert kept.score(PAIRS) == after
    for _ in range(2):
        with pytest.raises(RuntimeError, match="have been released"):
            lost.score(PAIRS)


def test_weights_that_a_failed_transform_left_half_changed_are_dropped(saved):
    def failing_once(model):
        doubled(model)
        if not failures:
            failures.append(1)
            raise KeyboardInterrupt

    failures, original = [], truing.load(saved())
    model = original.transformed(Transform("double", failing_once))
    with pytest.raises(KeyboardInterrupt):
        model.load()
    assert torch.equal(model.load().network.lm_head.weight, 2 * original.network.lm_head.weight)
