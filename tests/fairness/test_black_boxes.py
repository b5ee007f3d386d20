from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import truing
from truing import InputError

PLANS = np.array([[1, 0, 0], [0, 10, 0], [0, 0, 1], [0.7, 7, 0]])


def optimise(weights):
    return int((PLANS @ weights).argmax())


def evaluate(plan):
    return PLANS[plan]


def test_two_functions_give_what_their_table_gives(repair, one_step, returns):
    report = repair((optimise, evaluate), stakeholders=3, out="fair")
    assert returns(report) == pytest.approx(returns(repair(one_step(PLANS.T))))
    mixture = truing.load("fair")
    assert {mixture.reset(seed) for seed in range(30)} == {2, 3}
    with pytest.raises(InputError, match="reset"):
        mixture.act(0)


def test_a_state_dict_that_is_trained_in_place_is_saved_without_pickle(repair):
    network = torch.nn.Linear(1, 1)

    def train(weights):
        network.bias.data.fill_(optimise(weights))
        return network.state_dict()

    owner = SimpleNamespace(optimize=train, evaluate=lambda state: PLANS[int(state["bias"])], stakeholders="a,b,c")
    assert repair(owner, out="fair").verdict == "pass"
    network.load_state_dict(truing.load("fair").reset())
    assert int(network.bias.item()) in (2, 3)
    with np.load("fair/policy.npz", allow_pickle=False) as archive:
        assert all(archive[name].dtype.kind in "uf" for name in archive)


def test_noisy_returns_get_an_interval(check):
    rng = np.random.default_rng(0)
    noisy = (optimise, lambda plan: rng.normal(PLANS[plan], 0.2))
    metric = check(noisy, stakeholders=3, policy=3, episodes=30).metrics["quantile"]
    assert metric.n == 30
    assert metric.high - metric.low > 0.05


@pytest.mark.parametrize(
    ("poor", "message"), [(lambda _: 0, "did not learn"), (lambda w: [3, 3, 2][w.argmax()], "stakeholder 0")]
)
def test_a_learner_that_does_not_optimise_cannot_give_a_pass(poor, message, repair):
    finding = repair((poor, evaluate), stakeholders=3, policy=0).finding("quantile-fairness")
    assert finding.verdict == "inconclusive"
    assert message in finding.summary
    assert "--learning-steps" not in " ".join(finding.advice)  # A black box refuses that option.


@pytest.mark.parametrize(
    ("functions", "options", "message"),
    [
        ((optimise, evaluate), {"stakeholders": None}, "Add stakeholders=3"),
        ((optimise, evaluate), {"learner": "q-learning"}, "your own optimise"),
        ((optimise, lambda _: [1, 2]), {}, r"the shape \(2,\)"),
        ((optimise, lambda _: [1, np.nan, 2]), {}, r"evaluate\(policy\)\[1\] is NaN"),
        ((optimise, lambda plan: PLANS[plan] + np.arange(9)[:, None]), {}, "the same episodes each time"),
        ((lambda _: None, evaluate), {}, "returned None"),
        ((lambda _: object(), lambda _: [1, 2, 3]), {}, "only pickle could save"),
    ],
)
def test_faulty_functions_are_refused_before_any_search(functions, options, message, repair):
    with pytest.raises(InputError, match=message):
        repair(functions, out="fair", **{"stakeholders": 3} | options)
    assert not Path("fair").exists()


def test_an_interrupted_search_goes_on_without_repeating_its_calls(repair, monkeypatch):
    monkeypatch.setattr("truing.fairness.repair.MIN_SECONDS_TO_CACHE", -1)
    plans = np.abs(np.random.default_rng(0).normal(size=(60, 3)))
    plans /= np.linalg.norm(plans, axis=1, keepdims=True)

    def run(out, most=np.inf):
        calls = []

        def counted(weights):
            if len(calls) >= most:
                raise KeyboardInterrupt
            calls.append(weights)
            return int((plans @ weights).argmax())

        owner = SimpleNamespace(optimise=counted, evaluate=plans.__getitem__, stakeholders=3, version="1")
        return repair(owner, out=out).artefact.fingerprint, len(calls)

    whole, calls = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("broken", most=calls - 1)
    resumed, again = run("broken")
    assert resumed == whole
    assert again < calls - 1
