"""The neighbour sampler: against the size of the graph, a loop over nodes, and the training step.

    python benchmarks/graph_sampling.py

Times are CPU time, and the median of five rounds.
"""

import random
import resource
import time

import numpy as np
import torch

import truing
from truing.graphs.grid import GridPoint
from truing.graphs.networks import PygNetwork
from truing.graphs.settings import Batching
from truing.graphs.trainer import Trainer
from truing.testing import community_graph

DEGREE, FEATURES, HOPS = 20, 100, 2
ROUNDS, BATCHES = 5, 5
SETTINGS = (GridPoint(128, 5), GridPoint(1024, 5), GridPoint(1024, 15))


def loop_over_nodes(graph, seeds, fan_out):
    """The same batch. It uses the standard library's `sample`, which costs less for each call than NumPy's `choice`."""
    position = {node: place for place, node in enumerate(seeds.tolist())}
    sources, targets, done = [], [], 0
    for _ in range(HOPS):
        frontier = list(position)[done:]
        for place, node in enumerate(frontier, start=done):
            neighbours = graph.sources[graph.starts[node] : graph.starts[node + 1]].tolist()
            for neighbour in random.sample(neighbours, fan_out) if len(neighbours) > fan_out else neighbours:
                sources.append(position.setdefault(neighbour, len(position)))
                targets.append(place)
        done += len(frontier)
    return np.array(list(position)), np.array(sources), np.array(targets)


def milliseconds(action):
    start = time.process_time()
    action()
    return 1000 * (time.process_time() - start)


def row(trainer, setting):
    batches, module = trainer.batches(setting, 0), trainer.module(0)
    optimizer = torch.optim.Adam(module.parameters())
    batch = next(batches)

    def step():
        optimizer.zero_grad()
        trainer.update(module, trainer.inputs(next(batches))).loss().backward()
        optimizer.step()

    def loop():
        seeds = np.array(random.sample(range(len(trainer.graph.labels)), setting.batch_size))
        loop_over_nodes(trainer.graph, seeds, setting.fan_out)

    def several():
        for _ in range(BATCHES):
            next(batches)

    # In turns, so that a slow spell of the machine falls on all three.
    rounds = [[milliseconds(several) / BATCHES, milliseconds(loop), milliseconds(step)] for _ in range(ROUNDS)]
    sampling, looping, stepping = np.median(rounds, axis=0)
    edges, share = len(batch.sources), sampling / stepping
    return (
        f"| {len(trainer.graph.labels):,} | {setting.batch_size} by {setting.fan_out} | {edges:,} | {sampling:.2f} ms "
        f"| {1e6 * sampling / edges:.0f} ns | {looping / sampling:.1f} | {stepping:.0f} ms | {share:.0%} |"
    )


def allocator_peak(trainer, batch):
    """What torch's allocator saw during the two steps that the sweep meters."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        counted = trainer.peak(batch, 10**10)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    inputs = trainer.inputs(batch)  # NumPy holds these, so the allocator does not see them.
    edges = inputs.edges
    parts = [edges.crow_indices(), edges.col_indices(), edges.values()] if edges.is_sparse_csr else [edges]
    seen = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()
    return counted, seen + sum(part.nbytes for part in (inputs.features, *parts))


def trainer_of(graph, network="sage"):
    settings = Batching(network=network)
    return Trainer(settings, PygNetwork(settings), graph, torch.device("cpu"), [])


def main():
    print(
        "| Nodes | Batch by fan-out | Edges | Sampling | An edge | Times as fast as a loop | Step | Sampling's share |"
    )
    print("|---" * 8 + "|")
    for nodes in (100_000, 1_000_000):
        graph = truing.load(community_graph(nodes, degree=DEGREE, features=FEATURES))
        for setting in SETTINGS:
            print(row(trainer_of(graph), setting), flush=True)
    print(f"\nThe process peaked at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB.\n")
    for network in ("sage", "gcn", "gat"):
        trainer = trainer_of(graph, network)
        counted, seen = allocator_peak(trainer, next(trainer.batches(SETTINGS[1], 0)))
        print(f"{network}: the sweep counts {counted / 1e6:.1f} MB, and the allocator {seen / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
