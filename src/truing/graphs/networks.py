"""The GNN to train: one of PyG's, or the user's own. Each is called with features and a subgraph's edges."""

import copy
import hashlib
import inspect
import re
import runpy
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import nn

from truing.core.errors import InputError, first_line, suggest
from truing.core.extras import require
from truing.core.fingerprints import file_fingerprint
from truing.data.graphs.graph import Graph
from truing.graphs.sampling import Batch
from truing.graphs.settings import Batching
from truing.graphs.structure import degree_scales

_DEFAULT_LAYERS = 2
_HEADS = 4


class PygNetwork:
    """GraphSAGE and GCN take a sparse matrix, which spares them a message for each edge. GAT cannot do without."""

    def __init__(self, settings: Batching) -> None:
        require("torch_geometric", "The check batching")
        self._settings = settings
        self.takes_matrix = settings.network != "gat"

    def build(self, graph: Graph) -> nn.Module:
        from torch_geometric.nn import GAT, GCN, GraphSAGE

        settings = self._settings
        shape = (graph.features.shape[1], settings.hidden, settings.layers or _DEFAULT_LAYERS, graph.classes)
        if settings.network == "gat":
            return GAT(*shape, dropout=settings.dropout, heads=1 if settings.hidden % _HEADS else _HEADS)
        if settings.network == "gcn":
            return GCN(*shape, dropout=settings.dropout, normalize=False)
        return GraphSAGE(*shape, dropout=settings.dropout)

    def hops(self, graph: Graph) -> int:
        return self._settings.layers or _DEFAULT_LAYERS

    def edges(self, graph: Graph, batch: Batch) -> torch.Tensor:
        if not self.takes_matrix:
            return edge_index(batch)
        size = len(batch.nodes)
        starts = np.concatenate([[0], np.cumsum(np.bincount(batch.targets, minlength=size))])
        weights = np.ones(len(batch.sources), np.float32)
        matrix = sparse.csr_array((weights, batch.sources.astype(np.int64), starts), shape=(size, size))
        if self._settings.network == "gcn":
            # The subgraph's own degrees would be 0 at its rim, and even a batch with all neighbours would be biased.
            scales = degree_scales(graph.degrees[batch.nodes], batch.fan_out).astype(np.float32)
            matrix = matrix + sparse.eye_array(size, dtype=np.float32, format="csr")
            matrix.data *= np.repeat(scales, np.diff(matrix.indptr)) * scales[matrix.indices]
        matrix.sort_indices()
        rows, columns = (torch.from_numpy(part).long() for part in (matrix.indptr, matrix.indices))
        values = torch.from_numpy(matrix.data)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # That CSR tensors are "in beta".
            return torch.sparse_csr_tensor(rows, columns, values, (size, size), check_invariants=False)

    def call(self, module: nn.Module, features: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        return module(features, edges)


class CustomNetwork:
    """The user's module, which is copied and reinitialised for each seed, or a factory that builds one."""

    takes_matrix = False

    def __init__(self, settings: Batching) -> None:
        self._layers = settings.layers
        self._file: Path | None = None
        self._given = settings.module
        if isinstance(self._given, Path):
            self._file, self._given = _from_file(self._given)
        if not callable(self._given):
            raise InputError("--module must be an nn.Module, or make one from the numbers of features and classes.")

    def identity(self) -> list[str]:
        """Its code, as far as that can be found, and any weights that it comes with."""
        given, parts = self._given, [file_fingerprint(self._file)] if self._file else []
        with suppress(OSError, TypeError):
            parts.append(inspect.getsource(type(given) if isinstance(given, nn.Module) else given))
        parts.append(re.sub(r" at 0x\w+", "", repr(given)))
        tensors = given.state_dict().values() if isinstance(given, nn.Module) else ()
        weights = (tensor.cpu().float().numpy() for tensor in tensors if not nn.parameter.is_lazy(tensor))
        return [*parts, *(hashlib.sha256(weight.tobytes()).hexdigest() for weight in weights)]

    def build(self, graph: Graph) -> nn.Module:
        if isinstance(self._given, nn.Module):
            module = _attempt("could not be copied", copy.deepcopy, self._given).cpu().float()
            for part in reversed(list(module.modules())):  # A layer's own scheme overrides those of its parts.
                getattr(part, "reset_parameters", lambda: None)()
        else:
            module = _attempt("could not be built", self._given, graph.features.shape[1], graph.classes)
        if not isinstance(module, nn.Module) or not list(module.parameters()):
            raise InputError(f"--module gave a {type(module).__name__}. It must give an nn.Module with parameters.")
        if any(map(nn.parameter.is_lazy, module.parameters())):
            with torch.no_grad():
                self.call(module.eval(), torch.zeros(2, graph.features.shape[1]), torch.tensor([[0, 1], [1, 0]]))
        return module

    def hops(self, graph: Graph) -> int:
        if self._layers:
            return self._layers
        layers = [part for part in self.build(graph).modules() if hasattr(part, "propagate")]
        if not layers:
            raise InputError("--module has no layers of PyG to count. Give --layers the hops that it looks along.")
        return sum(getattr(layer, "K", 1) for layer in layers)  # SGConv, APPNP and their like take K hops.

    def edges(self, graph: Graph, batch: Batch) -> torch.Tensor:
        return edge_index(batch)

    def call(self, module: nn.Module, features: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        return _attempt("failed on module(x, edge_index)", module, features, edges)


Network = PygNetwork | CustomNetwork


def edge_index(batch: Batch) -> torch.Tensor:
    return torch.from_numpy(np.stack([batch.sources, batch.targets], dtype=np.int64))


def remove_generated_code() -> None:
    """PyG writes a module into the temp folder for each kind of layer that it builds, and leaves it there."""
    for name, module in list(sys.modules.items()):
        if name.endswith(("_propagate", "_edge_updater")) or name.startswith("torch_geometric.nn.sequential_"):
            file = Path(getattr(module, "__file__", None) or "")
            if file.name.startswith(f"{name}_") and file.parent == Path(tempfile.gettempdir()):
                with suppress(OSError):
                    file.unlink()
                    Path(cache_from_source(str(file))).unlink()


def _from_file(given: Path) -> tuple[Path, Any]:
    spelled = re.fullmatch(r"(.+\.py):(\w+)", str(given), re.IGNORECASE)
    if not spelled:
        raise InputError(f"--module cannot be {str(given)!r}. Give a file and a name in it, as in model.py:Net.")
    file, name = Path(spelled[1]), spelled[2]
    if not file.is_file():
        raise InputError(f"--module: {file} does not exist. Check the path.")
    defined = _attempt(f"could not run {file}", runpy.run_path, str(file))
    if name not in defined:
        known = [key for key, value in defined.items() if callable(value) and not key.startswith("_")]
        raise InputError(f"--module: {file} defines no {name}. {suggest(name, known)}")
    return file, defined[name]


def _attempt(what: str, action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(f"--module {what}: {type(error).__name__}: {first_line(error)}.") from error
