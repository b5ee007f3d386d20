import json
from pathlib import Path

import numpy as np
import pytest

import truing
from truing import InputError
from truing.catalog import registry
from truing.core.components import Check
from truing.fairness import archives
from truing.fairness.problems import decision_processes
from truing.run.config import read_config
from truing.testing import warehouses


@pytest.fixture
def process():
    return warehouses(sites=2, stakeholders=3, seed=4)


def with_value(array, place, value):
    changed = np.array(array)
    changed[place] = value
    return changed


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("transitions", lambda t: with_value(t, (4, 1), t[4, 1] * 0.9), r"transitions\[4, 1\] sums to 0.9\."),
        ("transitions", lambda t: with_value(t, (4, 1, 2), -0.5), r"transitions\[4, 1, 2\] is -0.5"),
        ("transitions", lambda t: t.transpose(1, 0, 2), r"shape \(3, 9, 9\).*transpose\(1, 0, 2\)"),
        ("rewards", lambda r: with_value(r, (2, 5), np.nan), r"rewards\[2, 5, 0\] is NaN \(the first of 3"),
        ("rewards", lambda r: with_value(r, (0, 1, 2), np.inf), r"rewards\[0, 1, 2\] is infinite"),
        ("rewards", lambda r: r[0], r"rewards has the shape \(9, 3\).*\(stakeholders, 9, 3\)"),
        ("rewards", lambda r: r[:0], "0 stakeholders"),
        ("rewards", lambda r: r.astype(str), "rewards must hold real numbers"),
        ("start", lambda s: s * 2, "start sums to 2"),
        ("start", lambda s: s[1:], r"start has the shape \(8,\)"),
        ("start", lambda _: 9, "start is 9"),
        ("discount", lambda _: 1, "discount is 1"),
        ("stakeholders", lambda _: ["a", "b"], "3 rewards, and 2 names"),
    ],
)
def test_a_fault_is_named_by_its_position(name, change, message, process):
    np.savez("bad.npz", **process | {name: change(process.get(name))})
    with pytest.raises(InputError, match=f"(?s)bad.npz.*{message}"):
        truing.audit("bad.npz", out="run")
    assert not Path("run").exists()


def test_an_archive_of_something_else_names_both_layouts(process):
    np.savez("other.npz", features=np.ones(3), edges=np.ones(3))
    with pytest.raises(InputError, match=r"edges and features.*transitions.*edge_index"):
        truing.audit("other.npz")
    np.savez("half.npz", rewards=process["rewards"], x=[0], y=[0])
    with pytest.raises(InputError, match="no transitions, start or discount"):
        truing.audit("half.npz")


def test_rewards_that_no_policy_changes_cannot_give_a_pass(one_step, check):
    assert check(one_step([[0, 0], [3, 3]])).verdict == "inconclusive"
    assert "Every policy gives stakeholder 0 the same" in " ".join(check(one_step([[0, 0], [3, 4]])).notes)


def test_a_config_keeps_this_policy_apart_from_a_policy_file():
    config = read_config({"checks": {"quantile-fairness": {"policy": "random"}}})
    assert "policy" not in config.options_of(registry().get(Check, "policy"))


def test_an_audit_reads_an_archive_as_people_save_it(process, check):
    narrow = {name: process[name].astype("float32") for name in ("transitions", "rewards")}
    with Path("W.NPZ").open("wb") as file:
        np.savez_compressed(file, **process | narrow, stakeholders=["north", "south", "<b>east"])
    (finding,) = truing.audit("W.NPZ", quiet=True).findings
    assert finding.metrics["quantile"].value == pytest.approx(check(process).metrics["quantile"].value, abs=1e-3)
    assert {row[0] for row in finding.tables[0].rows} == {"north", "south", "<b>east"}


def test_sparse_transitions_give_the_same(process, monkeypatch, returns):
    dense = returns(truing.audit(process, out="dense", quiet=True))
    monkeypatch.setattr(decision_processes, "MAX_SPARSE_DENSITY", 1)
    assert returns(truing.audit(process, out="sparse", quiet=True)) == pytest.approx(dense)


def test_a_policy_in_any_form_is_the_same_policy(process, check, write):
    actions = [2, 1, 1, 0, 0, 1, 0, 0, 1]
    np.save("actions.npy", actions)
    np.savez("chances.npz", np.eye(3)[actions])
    text = write("p.csv", "\ufeffaction\r\n" + "\r\n".join(map(str, actions)))
    forms = [actions, "actions.npy", "chances.npz", write("p.json", json.dumps(actions)), text, actions.__getitem__]
    assert len({check(process, policy=form).metrics["gini"].value for form in forms}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": [0] * 8 + [3]}, r"\[8\] is 3"),
        ({"policy": np.full((9, 3), 0.5)}, r"\[0\] sums to 1.5"),
        ({"policy": [0, 1]}, r"the shape \(2,\)"),
        ({"policy": "egalitarain"}, "Did you mean egalitarian"),
        ({"policy": "model.zip"}, "no policy to act with"),
        ({"policy": lambda _, rng=np.random.default_rng(0): rng.integers(3)}, "at random"),  # noqa: B008
        ({"episodes": 50}, "returns are exact"),
        ({"learner": "q-learning"}, "for fair-policy only"),
        ({"limit": 2}, "Drop --limit"),
    ],
)
def test_what_does_not_fit_a_process_is_refused(options, message, process, check):
    with pytest.raises(InputError, match=message):
        check(process, **options)


@pytest.mark.parametrize(
    "options",
    [{"solver_tolerance": 0.1}, {"solver": "multiplicative-weights", "max_learner_calls": 3}, {"learning_steps": 500}],
)
def test_an_idle_option_of_the_repair_is_refused(options, process, repair):
    with pytest.raises(InputError, match=list(options)[-1].replace("_", "-")):
        repair(process, **options)


def test_the_folder_acts_and_is_a_subject(one_step, repair, quantile, check):
    np.savez("p.npz", **one_step([[1, 0], [0, 5]]))
    assert check("p.npz").repair == "truing repair fair-policy p.npz --out fair-policy-run"
    report = repair("p.npz", out="fair")
    mixture = truing.load("fair")
    episodes = [(mixture.reset(seed), {mixture.act(0) for _ in range(3)})[1] for seed in range(300)]
    assert episodes.count({0}) + episodes.count({1}) == 300
    assert 120 < episodes.count({0}) < 180
    with pytest.raises(InputError, match="from 0 to 0"):
        mixture.act(-1)
    audits = [truing.audit(subject, quiet=True) for subject in ("fair", "fair/policy.npz", mixture)]
    assert {quantile(audit) for audit in audits} == {quantile(report)}
    shipped = truing.check("quantile-fairness", "fair", original="p.npz", quiet=True).findings[-1]
    assert shipped.metrics["quantile_change"].value == quantile(report)
    with pytest.raises(InputError, match="is a policy itself"):
        check("fair", policy="egalitarian")

    np.savez("p.npz", **one_step([[1, 0], [5, 4]]))
    assert truing.load("fair").act(0) in (0, 1)
    with pytest.raises(InputError, match="has changed"):
        check("fair")
    assert check("p.npz", policy="fair").verdict == "fail"
    with pytest.raises(InputError, match="other states or actions"):
        check(warehouses(2, 2), policy="fair")


def test_a_search_that_is_cut_short_says_so_and_cannot_pass_off_a_loss(one_step, repair):
    report = repair(one_step([[1, 0, 0.8], [0, 1, 0.8]]), max_learner_calls=0)
    assert "--max-learner-calls" in report.artefact.summary
    assert report.finding("quantile-fairness").metrics["quantile_change"].verdict == "fail"


def test_q_learning_without_the_tables_comes_near_the_exact_answer(repair, quantile):
    process = warehouses(sites=3, stakeholders=4, seed=2, discount=0.9)
    learned = repair(process, learner="q-learning", learning_steps=20_000)
    assert quantile(learned) == pytest.approx(quantile(repair(process)), abs=0.05)
    assert "returns are exact" in learned.finding("quantile-fairness").notes[1]


def test_a_damaged_or_newer_mixture_is_refused(monkeypatch):
    archives.save(Path("odd.npz"), {"shares": np.ones(2)})
    with pytest.raises(InputError, match="not as fair-policy wrote it"):
        truing.load("odd.npz")
    monkeypatch.setattr(archives, "FORMAT", 0)
    with pytest.raises(InputError, match="Upgrade truing"):
        truing.load("odd.npz")
