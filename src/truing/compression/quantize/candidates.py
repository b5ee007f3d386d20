"""The files that `quantize` chooses among: making each, and measuring its fidelity once."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from truing.compression.conversion.stored_tensors import EMBEDDINGS, HEAD, gguf_names
from truing.compression.drift.fidelity import Exchange, Fidelity
from truing.compression.quantize.allocation import TYPES, Allocator
from truing.compression.quantize.sensitivity import measure_fisher, rounding_costs
from truing.core import progress
from truing.core.batches import in_batches
from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row
from truing.core.files import replacing, write_text
from truing.core.scope import Scope
from truing.core.wording import size
from truing.data.prompts import Prompt
from truing.models.export.exporter import Exporter
from truing.models.export.settings import GGUF, ExportTarget
from truing.models.language.model import LanguageModel
from truing.models.nn.layers import matrices
from truing.models.sources.gguf import GgufFile
from truing.models.text.tokenization import Tokens

REPLY_TOKENS, MAX_PROMPTS = 64, 128
# What a mixed file calls itself, by the most bits that a weight has on average.
_FILE_TYPES = {3.2: "Q2_K", 4.2: "Q3_K_M", 5.2: "Q4_K_M", 6.2: "Q5_K_M", 7.5: "Q6_K", math.inf: "Q8_0"}

Recipe = int | ExportTarget
"""The most bytes of a file in mixed precision, or one of the usual types."""


@dataclass(frozen=True)
class Candidate:
    id: str
    bytes: int
    kl_divergence: float | None
    overturned: int
    at_risk: int
    """Replies that are overturned, or that half as much error again would overturn."""
    replies: int


class Candidates:
    def __init__(
        self,
        model: LanguageModel,
        exporter: Exporter,
        prompts: Sequence[Prompt],
        calibration: Callable[[Sequence[Exchange]], Sequence[Tokens]],
        scope: Scope,
        scratch: Path,
    ) -> None:
        """All that is slow is kept in `scratch`, for a run that is killed."""
        self._model, self._exporter, self._scope, self._scratch = model, exporter, scope, scratch
        self._prompts, self._calibration = prompts[:MAX_PROMPTS], calibration
        self._costs, self._stored = scratch / "costs.json", Evidence(scratch, "search")
        self.measured: dict[Recipe, Candidate] = {}

    @cached_property
    def base(self) -> GgufFile:
        if not (path := self._scratch / "unquantized.gguf").exists():
            self._exporter.convert(self._model, path, self._scratch)
        return GgufFile(path)

    @cached_property
    def allocator(self) -> Allocator:
        self._calibrated()
        return Allocator(self.base, json.loads(self._costs.read_bytes()))

    def name(self, recipe: Recipe) -> str:
        return recipe.type if isinstance(recipe, ExportTarget) else f"{self.allocator.bits_at(recipe):.2f} bits"

    def file(self, recipe: Recipe) -> Path:
        path = self._path(recipe)
        if path.exists():
            return path
        if isinstance(recipe, int):
            self._mix(recipe, path)
        elif recipe.format == GGUF and recipe.is_quantized:
            self._exporter.quantize(self.base.parts[0], recipe.type, path, self._scratch, None, self._calibrated())
        else:
            self._exporter.export(self._model, recipe, path, self._scratch)
        return path

    def open(self, recipe: Recipe) -> Any:
        assert self._scope.opener
        model: Any = self._scope.opener(self.file(recipe))
        model.encoder.name = self._model.name  # What is said of its template has been said of the original's.
        return model

    def discard(self, recipe: Recipe) -> None:
        """Its measurements stay, and the same file can be made again."""
        self._path(recipe).unlink(missing_ok=True)

    def measure(self, recipe: Recipe) -> Candidate:
        key = str(recipe)
        self._stored.extend("fidelity", lambda rows: [] if key in rows else [self._measure(recipe) | {"id": key}])
        self.measured[recipe] = replace(Candidate(**self._stored.rows("fidelity")[key]), id=self.name(recipe))
        return self.measured[recipe]

    def _path(self, recipe: Recipe) -> Path:
        return self._scratch / (recipe.file_name if isinstance(recipe, ExportTarget) else f"{recipe}.gguf")

    def _mix(self, budget: int, path: Path) -> None:
        bits, allowed = self.allocator.bits_at(budget), budget
        file_type = next(name for most, name in _FILE_TYPES.items() if bits <= most)
        for _ in range(2):  # llama.cpp leaves a few tensors of some architectures in 16 bits.
            types = self.allocator.allocate(allowed)
            self._exporter.quantize(self.base.parts[0], file_type, path, self._scratch, types, self._calibrated())
            if (excess := path.stat().st_size - budget) <= 0:
                return
            allowed -= excess

    def _measure(self, recipe: Recipe) -> Row:
        model, fidelity = self.open(recipe), self._fidelity
        try:
            batches = in_batches(fidelity.exchanges, model.batch_size)
            rows = [row for batch in batches for row in fidelity.measure(model, batch) if "unscored" not in row]
        finally:
            model.release()
        divergences = [value for row in rows for value in row["kl"] if value is not None]
        overturned = sum(bool(row["overturned"]) or not row["is_finite"] for row in rows)
        at_risk = sum(row["is_at_risk"] or not row["is_finite"] for row in rows)
        mean = fmean(divergences) if divergences else None
        found = Candidate(self.name(recipe), model.describe()["bytes"], mean, overturned, at_risk, len(rows))
        progress.say(
            f"  {found.id}, {size(found.bytes)}: {overturned} of {len(rows)} replies overturned, {at_risk} at risk"
        )
        return asdict(found)

    @cached_property
    def _fidelity(self) -> Fidelity:
        """The replies are not stored, as they may hold a secret."""
        exchanges = []
        for batch in progress.track(in_batches(self._prompts, self._model.batch_size), "its own replies"):
            replies = zip(batch, self._model.reply(batch, REPLY_TOKENS), strict=True)
            exchanges += [Exchange(one.id, one, reply.raw or reply.text, not reply.cut_off) for one, reply in replies]
        (fidelity := Fidelity(self._model, exchanges)).prepare()
        self._model.release()
        return fidelity

    def _calibrated(self) -> Path:
        """The importance matrix. With it comes the file of what each type costs in each tensor."""
        if not (path := self._scratch / "importance.npz").exists():
            self._calibrate(path)
        return path

    def _calibrate(self, importance: Path) -> None:
        base, seed = self.base, self._scope.seed
        if not (sequences := self._calibration(self._fidelity.exchanges)):
            raise InputError(f"{self._model.name} wrote no reply to calibrate on. Give --calibration.")
        with self._model.editing("calibration", lossless=False) as copy:
            network = copy.network
            own = {f"{layer.name}.weight": layer for layer in matrices(network) if layer.module}
            names = gguf_names(own, base, network.config.get_text_config())
            tied = {} if HEAD in base.tensors else {HEAD: EMBEDDINGS}
            layers = {tied.get(target, target): own[name] for name, target in names.items()}
            found = measure_fisher(network, layers, EMBEDDINGS, sequences, seed)
            # The converter splits or merges some matrices, which then go without.
            widths = {name: one.shape[-1] for name, one in base.tensors.items() if len(one.shape) == 2}
            found = {name: uses for name, uses in found.items() if widths.get(name) == len(uses[0].columns)}
            each = progress.track([*found.items()], "trying each type")
            costs = {name: rounding_costs(name, uses, TYPES, seed) for name, uses in each}
        copy.release()
        write_text(self._costs, json.dumps(costs))
        with replacing(importance) as partial, partial.open("wb") as file:
            vectors: dict[str, Any] = {name: uses[0].importance.cpu().numpy() for name, uses in found.items()}
            np.savez(file, **vectors)
