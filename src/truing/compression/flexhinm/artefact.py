"""The two artefacts of FlexHiNM pruning: the plain model, and the packed one."""

from collections.abc import Callable
from pathlib import Path

import torch
from transformers.pytorch_utils import Conv1D

from truing.compression.flexhinm.figures import PrunedLayer, importance_picture, mask_pictures, region_table
from truing.compression.pruning import Prunable
from truing.core import progress
from truing.core.findings import Artefact, Picture
from truing.core.wording import count, number
from truing.models.backends.protocols import Network
from truing.models.nn.layers import Matrix
from truing.models.packed.files import PackedModel, read_packed, write_packed
from truing.models.packed.layout import Layout
from truing.models.packed.matrices import PackedMatrix
from truing.models.sources.files import PACKED_FILE

LayerResult = Callable[[Matrix], tuple[Layout, list[float]]]


def save_packed(
    model: Prunable, layers_of: Callable[[Network], list[Matrix]], result_of: LayerResult, staging: Path, how: str
) -> Artefact:
    network = model.network
    model.save(staging / "model")  # This casts the weights, so what follows packs the very values that were saved.
    layers = layers_of(network)
    transposed = frozenset(layer.name for layer in layers if isinstance(layer.module, Conv1D))
    matrices, shown = {}, []
    for layer in progress.track(layers, "packing"):
        (layout, shares), weight = result_of(layer), layer.weight.cpu()
        matrices[layer.name] = matrix = PackedMatrix.of(weight, layout)
        if not torch.equal(matrix.unpacked(), weight):
            raise RuntimeError(f"{layer.name} has a weight outside its layout")
        shown.append(PrunedLayer(layer.name, len(weight), layout.regions, weight.nbytes, *shares))
    packed = PackedModel(matrices, transposed, _unpacked_tensors(network, layers))
    write_packed(packed, staging / "packed", staging / "model")
    read_packed(staging / "packed")  # The validator.
    pictured = layers[shown.index(max(shown, key=lambda one: (one.kinds, one.kept - one.unpermuted)))]
    pictures = [*mask_pictures(pictured.name, result_of(pictured)[0]), importance_picture(shown)]
    return _build_artefact(shown, (staging / "packed" / PACKED_FILE).stat().st_size, pictures, how)


def _unpacked_tensors(network: Network, layers: list[Matrix]) -> dict[str, torch.Tensor]:
    """The tensors that are not packed. Of tied ones, only the first."""
    state, rest = network.state_dict(), {}
    packed = [state.pop(f"{layer.name}.weight".lstrip(".")) for layer in layers]
    seen = {(tensor.data_ptr(), tensor.shape) for tensor in packed}
    for name, tensor in state.items():
        if not tensor.numel() or (tensor.data_ptr(), tensor.shape) not in seen:
            rest[name] = tensor.cpu().contiguous()
        seen.add((tensor.data_ptr(), tensor.shape))
    return rest


def _build_artefact(layers: list[PrunedLayer], packed_bytes: int, pictures: list[Picture], how: str) -> Artefact:
    total = sum(layer.outputs * sum(layer.regions) for layer in layers)
    dense, grouped, pruned = (sum(one.outputs * one.regions[at] for one in layers) / total for at in range(3))
    sparsity, dense_bytes = pruned + grouped / 2, sum(layer.dense_bytes for layer in layers)
    kept = sum(layer.kept for layer in layers) / len(layers)
    shares = [number(share, "share") for share in (sparsity, dense, grouped, pruned, packed_bytes / dense_bytes)]
    return Artefact(
        path="model",
        loader="model",
        summary=f"Pruned with {how}: {shares[0]} of the {total:,} weights in {count(len(layers), 'linear layer')} are "
        f"zero. Of their vectors {shares[1]} are dense, {shares[2]} are 2:4 and {shares[3]} are pruned. "
        f"packed/ holds the same model, with those layers in {shares[4]} of their bytes.",
        details={
            "sparsity": sparsity,
            "prunable_weights": total,
            "regions": {"dense": dense, "2:4": grouped, "pruned": pruned},
            "kept_importance": kept,
            "packed": "packed",
            "packed_bytes": packed_bytes,
            "dense_bytes": dense_bytes,
        },
        pictures=pictures,
        tables=[region_table(layers)],
    )
