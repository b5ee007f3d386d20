"""A model that runs on this machine, as a subject. Its identity is a `ModelRef`, and an `Engine` does its work."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

from truing.core import distributed, progress
from truing.core.fingerprints import fingerprint
from truing.core.settings import Settings
from truing.core.subjects import Capability, Model, Transform, Work
from truing.models.backends.protocols import Engine, Network, WeightsEngine
from truing.models.nn.cpu_matmul import fast_matmul
from truing.models.nn.devices import enough_memory
from truing.models.nn.layers import Matrix, find_blocks, matrices
from truing.models.ref import ModelRef
from truing.models.sources.files import ModelSource


class LocalModel(Model):
    def __init__(self, name: str, engine: Engine, batch_size: int, abilities: set[Capability]) -> None:
        self.name, self.engine, self.batch_size = name, engine, batch_size
        self.capabilities = engine.capabilities | abilities
        self.unsupported_reason = engine.unsupported_reason

    @property
    def ref(self) -> ModelRef:
        return self.engine.ref

    @property
    def source(self) -> ModelSource | None:
        """None for a live model."""
        return self.ref.source if isinstance(self.ref.source, ModelSource) else None

    @property
    def files(self) -> list[Path]:
        return self.source.files if self.source else []

    @property
    def is_transformed(self) -> bool:
        return bool(self.ref.transforms)

    @property
    def revisions(self) -> dict[str, int]:
        return {f"engine {self.engine.name}": self.engine.revision} if self.engine.revision > 1 else {}

    def load(self) -> Self:
        if not self.engine.is_loaded:
            with progress.task("loading weights", 1, logged=False):
                self.engine.load()
            for transform in self.ref.transforms:
                with self._changing():
                    transform.apply(self)
        return self

    def release(self) -> None:
        self.engine.release()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Entered around inference. Weights that a check has released, to make room for a helper, come back."""
        with distributed.single_process():  # The other processes may still hold theirs.
            self.load()
        with self.engine.running(), self._hooks():
            yield

    def fingerprint(self) -> str:
        return self.engine.fingerprint()

    def describe(self) -> dict[str, Any]:
        return {"engine": self.engine.name} | self.engine.describe()

    def seconds(self, work: Work) -> float:
        return self.engine.seconds(work)

    # The rest needs an engine that offers weights. Ask for the capability WEIGHTS, GRADIENTS or ACTIVATIONS first.

    @property
    def network(self) -> Network:
        """Reading this never applies a transform, so a transformed model must have been loaded."""
        if self.is_transformed and not self.engine.is_loaded:
            raise RuntimeError(f"call load() on the transformed {self.name} before reading its network")
        return self.load()._weights_engine.network

    @property
    def skeleton(self) -> Network:
        return self._weights_engine.skeleton

    @contextmanager
    def evaluating(self) -> Iterator[Network]:
        with self.running():
            yield self.network

    def transformed(self, *transforms: Transform, lossless: bool = False) -> Self:
        """Ask for `lossless` weights if they will be saved: an accelerator would round float32 ones to 16 bits."""
        other = copy.copy(self)
        other.engine = self._weights_engine.open(self.ref.then(*transforms), lossless=lossless)
        return other

    @contextmanager
    def editing(
        self, name: str, *, lossless: bool = True, replay: Callable[[Self], object] | None = None
    ) -> Iterator[Self]:
        """A loaded copy, for the block to train or prune. It stays loaded, unless the block fails.

        It can be loaded again after a release, or transformed further, only if `replay` repeats the block's change.
        """

        def apply(model: Self) -> None:
            if edited and replay is None:
                raise RuntimeError(f"the weights that {name} made of {self.name} have been released")
            if edited and replay:
                replay(model)

        edited = False
        other = self.transformed(Transform(name, apply), lossless=lossless).load()
        edited = True
        with other._changing():
            yield other

    def save(self, folder: Path) -> None:
        """Writes a loaded, transformed model in the precision that its source was stored in, and releases it."""
        if not (self.is_transformed and self.engine.is_loaded):
            raise RuntimeError("only a loaded copy is saved, since saving casts its weights")

        def write() -> str:
            self._write(folder)
            return str(folder.absolute())

        # Each process has a staging folder of its own, and the weights are written only once.
        written = Path(distributed.on_main_process("saving the model", write))
        if written != folder.absolute() and not folder.exists():
            folder.symlink_to(written)
        self.release()

    def for_method(self, settings: Settings) -> Self:
        """QLoRA trains a model that fits its device only in 4 bits."""
        is_offloaded = isinstance(self.engine, WeightsEngine) and self.engine.is_offloaded
        if not is_offloaded or self.base_model is not self:
            return self
        other = copy.copy(self)
        if "qlora" in settings.model_dump(include={"weights", "finetune_weights"}).values():
            other.capabilities |= {Capability.WEIGHTS, Capability.GRADIENTS}
        return other

    def weight_groups(self, network: Network) -> list[list[Matrix]]:
        """The matrices that quantization and pruning change, block by block."""
        return [matrices(block) for block in find_blocks(network)]

    @property
    def _weights_engine(self) -> WeightsEngine:
        if not isinstance(self.engine, WeightsEngine):
            raise TypeError(f"the backend of {self.name} offers no weights")
        return self.engine

    def _hooks(self) -> AbstractContextManager[object]:
        """What must be on the loaded network whenever it runs or trains, such as the reader of images."""
        return nullcontext()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        advice = "Use fewer --calibration-tokens, shorter rows to fine-tune on, or --device cpu."
        try:
            with enough_memory(advice), self._hooks(), fast_matmul(self._weights_engine.network):
                yield
        except BaseException:
            self.release()  # Half-changed weights must never be measured.
            raise

    def _write(self, folder: Path) -> None:
        self._weights_engine.write(folder)


class ModelWrapper(LocalModel):
    """A model with something added at inference, such as memories, a guard or a filter. It shares the base's engine.

    A subclass also derives from the base model's class, and puts its addition on the network in `_hooks`.
    """

    def __init__(self, base: LocalModel, name: str, content: Any, facts: dict[str, Any]) -> None:
        """`content` identifies the addition, and `facts` describe it in the report."""
        vars(self).update(vars(base), name=name)
        # A repair of the weights would save them without the addition.
        self.capabilities -= {Capability.WEIGHTS, Capability.GRADIENTS}
        self._base, self._content, self._facts = base, content, facts

    @property
    def base_model(self) -> Any:
        return self._base

    def load(self) -> Self:
        self._base.load()
        return self

    def release(self) -> None:
        self._base.release()

    def transformed(self, *transforms: Transform, lossless: bool = False) -> Self:
        """A shipping step changes the base model."""
        other = copy.copy(self)
        other._base = self._base.transformed(*transforms, lossless=lossless)
        other.engine = other._base.engine
        return other

    def fingerprint(self) -> str:
        return fingerprint([self._base.fingerprint(), self._content])

    def describe(self) -> dict[str, Any]:
        return self._base.describe() | self._facts
