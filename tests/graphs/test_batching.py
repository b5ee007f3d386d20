"""The sweep: what it recommends, and what it refuses."""

import json
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch_geometric.nn import GCN, GraphSAGE, SAGEConv

import truing
from truing.core.errors import InputError
from truing.graphs.grid import GridPoint, build_grid
from truing.graphs.results import PointResult, Targets
from truing.graphs.sampling import Sampler
from truing.graphs.selection import differ_beyond_seeds
from truing.graphs.settings import ALL, Batching
from truing.graphs.trainer import Trainer
from truing.graphs.trends import BOUND_EXPONENTS, measured_exponents, rank_correlation
from truing.testing import community_graph

GRAPH = community_graph(400, degree=20)
SHORT = {"batch_sizes": 32, "fan_outs": 2, "layers": 1, "steps": 3, "seeds": 1, "rate": 0.1}


def sweep(graph=GRAPH, **options):
    report = truing.check("batching", graph, quiet=True, **SHORT | options)
    finding = report.finding("batching")
    rows = map(json.loads, (report.folder / finding.evidence).read_text().splitlines())
    return finding, {row["id"]: row["figures"] | {"status": row["status"]} for row in rows}


def test_a_starved_fan_out_is_dropped_and_the_cheapest_accurate_setting_is_recommended():
    finding, rows = sweep(fan_outs="1,all", steps=25, seeds=2, tolerance=0.05)
    assert finding.verdict == "info"
    cheaper, dearer = sorted(["32xall", "allxall"], key=lambda id: np.mean(rows[id]["work_to_accuracy"]))
    assert [rows[id]["status"] for id in ("32x1", cheaper, dearer)] == ["dropped", "recommended", "tied"]
    assert "noise" not in finding.summary
    assert finding.metrics["test_accuracy"].value == pytest.approx(np.mean(rows[cheaper]["test_accuracy"]))
    assert finding.metrics["test_accuracy"].value > rows["32x1"]["test_accuracy"][0] + 0.1
    assert rows["32x1"]["peak_bytes"] < rows["32xall"]["peak_bytes"] < rows["allxall"]["peak_bytes"]
    assert any(picture.cells for picture in finding.pictures)


def test_the_budget_rules_out_the_better_setting_and_one_that_nothing_fits_is_refused(cli):
    free, rows = sweep(steps=12)
    assert free.summary.startswith("Train on the full graph")
    tight, limited = sweep(steps=12, out="tight", memory=rows["allxall"]["peak_bytes"] - 1)
    assert (limited["allxall"]["status"], limited["32x2"]["status"]) == ("too large", "recommended")
    assert "NeighborLoader(data, input_nodes=train_idx, batch_size=32, num_neighbors=[2]" in tight.summary
    assert any(note.startswith("The full graph would need over") for note in tight.notes)
    opening = truing.render("tight", "markdown").partition("## batching")[0]
    assert "Train on batch size 32 with fan-out 2.\n" in opening
    assert "NeighborLoader" in opening
    assert "limit" not in opening

    np.savez("graph.npz", **GRAPH)
    code, _, error = cli("audit", "graph.npz", "--memory", "2kB", "--out", "run")
    assert code == 2
    assert "No setting fits --memory 2 kB. The smallest, batch size 4 with fan-out 2, needs" in error
    assert not Path("run").exists()


def test_a_modest_target_buys_a_cheaper_setting_and_one_out_of_reach_is_said_to_be():
    modest, _ = sweep(steps=12, target_accuracy=0.3, batch_sizes="all")
    assert modest.metrics["fan_out"].value == 2
    lofty, _ = sweep(target_accuracy=1, target_loss=1e-9)
    assert "No setting reached the target of 100% in all its runs." in lofty.notes
    assert lofty.metrics["iterations_to_accuracy"].value is lofty.metrics["iterations_to_loss"].value is None


def test_test_labels_have_no_part_in_the_choice():
    labels = GRAPH["y"].copy()
    labels[GRAPH["test_idx"]] = (labels[GRAPH["test_idx"]] + 1) % 4
    (true, _), (false, _) = sweep(steps=8), sweep(GRAPH | {"y": labels}, steps=8)
    assert (true.summary, true.metrics["iterations_to_loss"]) == (false.summary, false.metrics["iterations_to_loss"])
    assert true.metrics["test_accuracy"].value > false.metrics["test_accuracy"].value + 0.3


def test_a_tie_is_called_noise_and_is_info():
    finding, _ = sweep(GRAPH | {"x": np.eye(4)[GRAPH["y"]] * 5}, steps=10, seeds=2)
    assert finding.verdict == "info"
    assert "All differences in accuracy are within noise." in finding.summary
    assert differ_beyond_seeds([[1, 3], [2, 2.5]]) is False
    assert differ_beyond_seeds([[1, 1.1], [2, 2.1]]) is True
    assert differ_beyond_seeds([[1], [2]]) is None


def test_a_network_that_learns_nothing_or_diverges_is_inconclusive():
    shuffled = {"y": np.random.default_rng(1).permutation(GRAPH["y"])}
    for change in ({"x": np.zeros(400), "y": np.arange(400) % 9 > 0}, shuffled):
        blank = truing.check("batching", GRAPH | change, quiet=True, **SHORT)
        assert (blank.exit_code, blank.findings[0].recommendation) == (3, None)
        assert "commonest class" in blank.findings[0].summary
    wild = truing.check("batching", GRAPH, quiet=True, **SHORT | {"rate": 1e30, "loss": "mse"})
    assert wild.exit_code == 3
    assert "diverged" in wild.findings[0].summary


def test_a_delay_in_sampling_changes_the_time_and_one_in_evaluation_does_not(monkeypatch):
    (quick, before), delay = sweep(out="quick", target_accuracy=0.3), [0]
    clock = SimpleNamespace(perf_counter=lambda: time.perf_counter() + delay[0], process_time=time.process_time)

    def slow(owner, name, seconds):
        original = getattr(owner, name)

        def delayed(*arguments):
            delay[0] += seconds
            return original(*arguments)

        monkeypatch.setattr(owner, name, delayed)

    monkeypatch.setattr("truing.graphs.trainer.time", clock)
    slow(Sampler, "sample", 100)
    slow(Trainer, "evaluate", 10_000)
    delayed, after = sweep(out="slow", target_accuracy=0.3)
    assert (delayed.summary, delayed.metrics) == (quick.summary, quick.metrics)
    (steps,), (seconds,) = before["32x2"]["iterations_to_accuracy"], after["32x2"]["seconds_to_accuracy"]
    assert seconds == pytest.approx(100 * steps, abs=20)


def test_a_killed_sweep_goes_on_to_the_same_finding(monkeypatch):
    options, runs, run = {"seeds": 2, "early_stopping": False}, [], Trainer.run
    whole, _ = sweep(out="whole", **options)

    def dying(*arguments):
        runs.append(arguments)
        if len(runs) == 4:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(Trainer, "run", dying)
    with pytest.raises(KeyboardInterrupt):
        sweep(out="broken", **options)
    resumed, _ = sweep(out="broken", **options)
    assert (resumed.summary, resumed.metrics, len(runs)) == (whole.summary, whole.metrics, 5)


def test_a_run_ends_on_a_plateau():
    report = truing.check("batching", GRAPH | {"x": np.eye(4)[GRAPH["y"]] * 5}, quiet=True, **SHORT | {"steps": 5000})
    runs = map(json.loads, (report.folder / "evidence/unchanged.runs.jsonl").read_text().splitlines())
    assert all(30 < run["curve"][-1]["step"] < 100 for run in runs)


def test_a_live_module_is_left_alone_and_its_layers_are_counted():
    module = GraphSAGE(16, 8, 3, 4)
    before = {name: weight.clone() for name, weight in module.state_dict().items()}
    report = truing.check(
        "batching", GRAPH, quiet=True, **SHORT | {"module": module, "layers": None, "memory": "200kB"}
    )
    assert "num_neighbors=[2, 2, 2], shuffle=True)" in report.findings[0].summary
    assert all(torch.equal(weight, before[name]) for name, weight in module.state_dict().items())
    assert not any("answers otherwise" in note for note in report.notes)


def test_a_module_that_breaks_the_identity_is_noted():
    report = truing.check(
        "batching", GRAPH, quiet=True, **SHORT | {"module": lambda size, classes: GCN(-1, 8, 1, classes)}
    )
    assert any("answers otherwise on a batch" in note for note in report.notes)


def test_the_code_that_pyg_generates_is_removed_at_exit(tmp_path, monkeypatch):
    class NewToPyg(SAGEConv):
        pass

    at_exit, temp = [], tmp_path / "temp"
    temp.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temp))
    monkeypatch.setattr("truing.graphs.check.atexit", SimpleNamespace(register=at_exit.append))
    sweep(module=NewToPyg)
    assert list(temp.glob("*_propagate_*.py"))
    for action in at_exit:
        action()
    assert not list(temp.rglob("*_propagate_*"))


def test_a_module_comes_from_a_file_whose_content_is_part_of_the_run(write):
    code = "from torch_geometric.nn import SAGEConv\nNet = SAGEConv\n"
    write("model.py", code)
    assert sweep(module="model.py:Net", out="run")[0].metrics["test_accuracy"].value > 0.3
    write("model.py", code + "# changed\n")
    with pytest.raises(InputError, match="another run"):
        sweep(module="model.py:Net", out="run")
    with pytest.raises(InputError, match=r"defines no Nett\. Did you mean Net"):
        sweep(module="model.py:Nett")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "8"}, "give a size with its unit"),
        ({"fan_outs": "0,5"}, "whole numbers from 1"),
        ({"hidden": 8}, "--hidden is for a network with --layers 2"),
        ({"batch_sizes": 5000, "fan_outs": 99}, "each setting is the full graph"),
        ({"module": "model.py:Net", "network": "gcn"}, "Drop one"),
        ({"module": "Net"}, "as in model.py:Net"),
        ({"module": torch.nn.Linear}, r"failed on module\(x, edge_index\): TypeError"),
        ({"module": torch.nn.Linear, "layers": None}, "Give --layers"),
        ({"module": GraphSAGE(16, 8, 1, 3)}, "a score for each of the 4 classes"),
        ({"config": {"checks": {"batching": {"module": "model.py:Net"}}}}, "cannot come from a config file"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        sweep(**options)


def test_sizes_are_read_as_people_write_them_and_no_setting_runs_twice():
    assert [Batching(memory=size).memory for size in ("1.5 GB", "2gib", "500M")] == [15 * 10**8, 2**31, 5 * 10**8]
    grid = build_grid(Batching(batch_sizes=["All, 64", "200"], fan_outs="50,3"), truing.load(GRAPH))
    assert grid == [GridPoint(64, 3), GridPoint(64, ALL), GridPoint(ALL, 3), GridPoint(ALL, ALL)]


@pytest.mark.parametrize(("loss", "ratios"), [("mse", (2**2.5, 2**-0.5)), ("cross-entropy", (1 / 2, 2**-2.5))])
def test_steps_that_follow_a_bound_give_back_its_exponents(loss, ratios):
    def outcome(size, fan_out):
        steps = 1000 * ratios[0] ** np.log2(size) * ratios[1] ** np.log2(fan_out)
        return PointResult(GridPoint(size, fan_out), {}, {}, [{"curve": [{"step": steps, "loss": 0}]}])

    found = measured_exponents([outcome(size, fan_out) for size in (4, 32) for fan_out in (2, 5, 9)], Targets(1, 1))
    assert [estimate.value for estimate in found] == pytest.approx(BOUND_EXPONENTS[loss])
    assert all(np.ptp(estimate.interval()) > 0.05 for estimate in found)
    assert measured_exponents([outcome(4, fan_out) for fan_out in (2, 5, 9)], Targets(1, 1))[0].n == 0


def test_a_rank_correlation_has_fishers_interval():
    estimate = rank_correlation([1, 2, 3, 4, 5, 6, 7], [1, 3, 2, 4, 7, 5, 60])
    assert estimate.value == pytest.approx(1 - 6 * 4 / (7 * 48))
    assert estimate.interval() == pytest.approx(
        np.tanh(np.arctanh(estimate.value) + np.array([-1.009, 1.009])), abs=1e-3
    )


@pytest.mark.parametrize("is_learnable", [True, False])
def test_a_graph_with_few_positives_is_judged_by_balanced_accuracy(is_learnable):
    graph = community_graph(8000, degree=4, classes=2, features=4, homophily=0)
    rng = np.random.default_rng(1)
    graph["y"] = (rng.random(8000) < 0.045).astype(int)
    graph["x"] = rng.standard_normal((8000, 4), dtype=np.float32) + np.float32(0.7 * is_learnable) * graph["y"][:, None]
    options = {
        "batch_sizes": "256,all",
        "fan_outs": "all",
        "steps": 100,
        "layers": 1,
        "rate": 0.1,
        "seeds": 2,
        "quiet": True,
    }
    found = truing.check("batching", graph, **options).findings[0]
    tested = found.metrics["test_accuracy"]
    assert (found.verdict, found.metrics["validation_accuracy"].control) == (
        ["inconclusive", "info"][is_learnable],
        0.5,
    )
    assert tested.low < (0.758 if is_learnable else 0.5) < tested.high  # The best that two such normals allow.
    assert truing.check("batching", graph, balanced=False, **options).verdict == "inconclusive"
