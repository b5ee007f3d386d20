"""The sampler, the full-graph identity, the structure score and the memory meter."""

from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from torch_geometric.nn import GCN

import truing
from truing.graphs.grid import FULL_GRAPH, GridPoint
from truing.graphs.memory import peak_bytes
from truing.graphs.networks import PygNetwork, edge_index
from truing.graphs.sampling import Sampler, whole_graph
from truing.graphs.settings import ALL, Batching
from truing.graphs.structure import normalised_rows, sampling_term, transport_term
from truing.graphs.trainer import Trainer
from truing.testing import community_graph

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def graph():
    """Directed, with degrees from 0 to a hub's, and too sparse for three hops to cover it."""
    arrays = community_graph(300, degree=4)
    kept = arrays["edge_index"][:, np.random.default_rng(0).random(arrays["edge_index"].shape[1]) < 0.4]
    hub = [np.arange(1, 21), np.zeros(20, int)]
    return truing.load(arrays | {"edge_index": np.hstack([kept, hub]), "train_idx": arrays["train_idx"][:50]})


def neighbours(graph, node):
    return graph.sources[graph.starts[node] : graph.starts[node + 1]]


def trainer_of(graph, **options):
    settings = Batching(**options)
    return Trainer(settings, PygNetwork(settings), graph, CPU, [graph.training, graph.validation, graph.test])


def outputs_and_gradient(trainer, module, batch):
    inputs = trainer.inputs(batch)
    outputs = trainer.outputs(module, inputs)
    loss = trainer.loss(outputs, inputs.labels)
    return outputs, loss, torch.cat([part.ravel() for part in torch.autograd.grad(loss, list(module.parameters()))])


@pytest.mark.parametrize("network", ["sage", "gcn", "gat"])
@pytest.mark.parametrize(("layers", "loss"), [(1, "mse"), (2, "cross-entropy"), (3, "mse")])
def test_batches_with_all_neighbours_add_up_to_the_full_graph(graph, network, layers, loss):
    trainer = trainer_of(graph, network=network, layers=layers, loss=loss)
    module = trainer.module(0)
    full = outputs_and_gradient(trainer, module, next(trainer.batches(FULL_GRAPH, 0)))
    one_batch = trainer.sampler.sample(graph.training, graph.largest_degree, layers, np.random.default_rng(0))
    assert len(one_batch.nodes) < len(graph.labels)
    torch.testing.assert_close(outputs_and_gradient(trainer, module, one_batch), full)

    epoch = list(islice(trainer.batches(GridPoint(16, ALL), 0), 4))
    assert [len(batch.seeds) for batch in epoch] == [16, 16, 16, 2]
    weighted = sum(len(batch.seeds) * outputs_and_gradient(trainer, module, batch)[2] for batch in epoch)
    torch.testing.assert_close(weighted / 50, full[2])
    assert not torch.allclose(
        outputs_and_gradient(trainer, module, next(trainer.batches(GridPoint(ALL, 1), 0)))[1], full[1]
    )


@pytest.mark.parametrize("network", ["sage", "gcn"])
def test_the_sparse_matrix_gives_what_pyg_gives_on_a_list_of_edges(graph, network):
    trainer, whole = trainer_of(graph, network=network), whole_graph(graph, graph.test)
    module = plain = trainer.module(0)
    if network == "gcn":
        plain = GCN(16, 64, 2, 4)
        plain.load_state_dict(module.state_dict())
    expected = plain(torch.from_numpy(graph.features), edge_index(whole))[graph.test]
    torch.testing.assert_close(trainer.outputs(module, trainer.inputs(whole)), expected)


def test_a_graph_too_large_to_evaluate_whole_gives_the_same_result_in_parts(graph, monkeypatch):
    roomy, cramped = trainer_of(graph), trainer_of(graph)
    expected = roomy.evaluate(roomy.module(0))
    monkeypatch.setattr("truing.graphs.trainer.usable_bytes", lambda _: 100_000)
    assert not cramped.can_evaluate(whole_graph(graph, graph.test))
    for split, (loss, correct) in cramped.evaluate(cramped.module(0)).items():
        assert loss == pytest.approx(expected[split][0])
        assert (correct == expected[split][1]).all()


@given(st.lists(st.integers(0, 299), min_size=1, max_size=20, unique=True), st.integers(1, 21), st.integers(1, 3))
def test_each_node_gets_as_many_distinct_true_neighbours_as_it_may(graph, seeds, fan_out, hops):
    sampler, rng = Sampler(graph), np.random.default_rng(fan_out)
    sampler.sample(np.arange(30), 2, 2, rng)  # It must leave nothing behind.
    batch = sampler.sample(np.array(seeds), fan_out, hops, rng)
    assert list(batch.nodes[: len(seeds)]) == seeds
    assert len(set(batch.nodes)) == len(batch.nodes) <= len(seeds) * (1 + fan_out) ** hops
    expanded, frontier = set(), set(range(len(seeds)))
    for _ in range(hops):
        expanded |= frontier
        frontier = set(batch.sources[np.isin(batch.targets, list(frontier))]) - expanded
    assert set(batch.targets) <= expanded
    for position in expanded:
        drawn, true = batch.nodes[batch.sources[batch.targets == position]], neighbours(graph, batch.nodes[position])
        assert len(drawn) == len(set(drawn) & set(true)) == min(fan_out, len(true))


def test_a_node_samples_the_same_whether_or_not_all_of_its_batch_have_neighbours_to_spare(graph):
    crowded, spare = np.flatnonzero(graph.degrees > 2), np.flatnonzero(graph.degrees <= 2)
    alone, mixed = (
        Sampler(graph).sample(seeds, 2, 1, np.random.default_rng(0)) for seeds in (crowded, np.append(spare, crowded))
    )
    assert list(alone.nodes[alone.sources]) == list(mixed.nodes[mixed.sources[mixed.targets >= len(spare)]])


def test_sampling_is_uniform_and_the_sampled_mean_has_the_variance_of_theory():
    draws, degree, fan_out = 20_000, 12, 5
    edges = np.stack([np.tile(np.arange(degree), draws), np.repeat(np.arange(degree, degree + draws), degree)])
    size = degree + draws
    stars = truing.load({"x": np.zeros(size), "y": np.arange(size) % 2, "edge_index": edges})
    batch = Sampler(stars).sample(np.arange(degree, size), fan_out, 1, np.random.default_rng(0))
    rows = np.zeros((draws, degree))
    rows[batch.targets, batch.nodes[batch.sources]] = 1 / fan_out
    # The tolerances are four standard errors.
    assert (rows > 0).mean(axis=0) == pytest.approx(fan_out / degree, abs=0.014)
    assert np.square(rows - 1 / degree).sum(axis=1) == pytest.approx(1 / fan_out - 1 / degree)
    values = np.arange(degree) ** 2.0
    assert (rows @ values).mean() == pytest.approx(values.mean(), abs=0.4)
    assert (rows @ values).var() == pytest.approx((1 / fan_out - 1 / degree) * values.var(ddof=1), rel=0.04)


def test_the_rows_of_a_path():
    splits = {"train_idx": [0, 1], "val_idx": [2], "test_idx": [3]}
    path = truing.load({"x": np.eye(4), "y": [0, 1, 0, 1], "edge_index": [[0, 1], [1, 2]]} | splits, direction="both")
    expected = [[1 / 2, 6**-0.5, 0, 0], [6**-0.5, 1 / 3, 6**-0.5, 0]]
    np.testing.assert_allclose(normalised_rows(path, np.arange(2)).toarray(), expected)


def test_the_transport_term_is_zero_between_the_same_nodes_and_ignores_their_numbers():
    arrays = community_graph(80, degree=5)
    arrays["train_idx"] = arrays["train_idx"][:20]
    order = np.random.default_rng(1).permutation(80)
    renumbered = {key: part[np.argsort(order)] if key in "xy" else order[part] for key, part in arrays.items()}
    one, other = truing.load(arrays), truing.load(renumbered)
    term = transport_term(one, np.random.default_rng(0))
    assert transport_term(other, np.random.default_rng(1)) == pytest.approx(term)
    one.test = one.training
    assert transport_term(one, np.random.default_rng(0)) == pytest.approx(0, abs=1e-12) != term


def test_the_sampling_term_is_the_mean_over_the_rows_that_a_gcn_really_gets(graph):
    trainer, full = trainer_of(graph, network="gcn", layers=1), normalised_rows(graph, graph.training).toarray()
    distances = []
    for batch in islice(trainer.batches(GridPoint(25, 1), 0), 400):
        rows, within = np.zeros_like(full), np.searchsorted(graph.training, batch.nodes[batch.seeds])
        rows[within[:, None], batch.nodes] = trainer.network.edges(graph, batch).to_dense()[batch.seeds].numpy()
        distances.append(np.square(rows - full).sum(axis=1).mean())
    assert sampling_term(graph, GridPoint(25, 1)) == pytest.approx(np.mean(distances), rel=0.02)
    assert sampling_term(graph, FULL_GRAPH) == sampling_term(graph, GridPoint(ALL, graph.largest_degree)) == 0


def test_sampled_rows_of_cora_near_the_full_ones_as_the_fan_out_grows(public_data):
    """Normalised by the sampled in-degrees and out-degrees, for which the figures were known beforehand."""
    cora, nodes, distances = truing.load(public_data("graphs/cora.npz")), np.arange(2708), []
    for fan_out in (1, 2, 5, 10, 15, 168):
        batch = Sampler(cora).sample(nodes, fan_out, 1, np.random.default_rng(0))
        links = sparse.eye_array(2708) + sparse.csr_array(
            (np.ones(len(batch.sources)), (batch.targets, batch.sources)), shape=(2708, 2708)
        )
        rows = sparse.diags_array(links.sum(axis=1) ** -0.5) @ links @ sparse.diags_array(links.sum(axis=0) ** -0.5)
        distances.append((rows - normalised_rows(cora, nodes)).power(2).sum() / 2708)
    assert distances == pytest.approx([0.223, 0.100, 0.019, 0.006, 0.003, 0], abs=0.004)


def test_peak_memory_counts_what_is_alive_at_once_and_stops_before_a_vast_gather():
    def action():
        kept = torch.zeros(1000)
        for _ in range(5):
            (kept[:500] + 1).view(2, -1)

    assert peak_bytes(action, CPU, 10**6) == 6000
    assert peak_bytes(action, CPU, 5999) is None
    assert peak_bytes(lambda: torch.zeros(1, 10**6).index_select(0, torch.zeros(10**6).long()), CPU, 10**9) is None
