import graphlib
import itertools
from pathlib import Path

import grimp
import numpy as np
import pytest

from truing.catalog import registry
from truing.core.components import Priority, SubjectKind
from truing.core.registry import Registry
from truing.run.loading import kind_of
from truing.testing import community_graph, warehouses


def test_no_modules_import_each_other_in_a_circle_not_even_lazily_or_for_types():
    graph = grimp.build_graph("truing", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {"truing"} for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


@pytest.fixture
def contested(write, saved):
    """Targets that several kinds recognise, each with the kind that is meant."""
    np.savez("graph.npz", **community_graph(60, degree=4))
    np.savez("process.npz", **warehouses(2, 2))
    return {
        Path("graph.npz"): "graph",
        Path("process.npz"): "decision-process",
        write("rows.csv", "a,b\n1,2\n"): "table",
        write("log.csv", "conversation_id,role,content\n1,user,Hi\n1,assistant,Hello\n"): "chat-log",
        write("scored.csv", "prompt,reply,score_a,score_b\nHi,Yes,1,0\nHi,No,0,1\n"): "scored-replies",
        write("answers.csv", "Nursing_Value,Alignment,pred\nJustice,1,1\n"): "predictions",
        "http://127.0.0.1:1/v1/a.json": "endpoint",
        saved(): "language-model",
    }


def test_a_subjects_kind_follows_from_priorities_and_not_from_the_order_of_the_registry(contested, monkeypatch):
    kinds = list(registry().all(SubjectKind).values())
    assert all(kind.priority < Priority.PLUG_IN for kind in kinds)
    for target in contested:
        priorities = sorted(kind.priority for kind in kinds if kind.recognises(target))
        assert priorities.count(priorities[-1]) == 1, target
    for order, (target, name) in itertools.product((kinds, kinds[::-1]), contested.items()):
        monkeypatch.setattr("truing.run.loading.registry", lambda order=order: Registry(order))
        assert kind_of(target).name == name
