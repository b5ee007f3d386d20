"""Having transformers read a GGUF file as the model that llama.cpp would run, or refusing it."""

import re
import shutil
import tempfile
import weakref
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from truing.core.errors import InputError
from truing.core.extras import install_line
from truing.models.sources.gguf import GgufFile
from truing.models.sources.rope import gguf_scaling, global_rope

FILE_NAME = "model.gguf"
_RESTORABLE = ("linear", "yarn", "llama3", "longrope")


class GgufReader:
    def __init__(self, file: GgufFile) -> None:
        from transformers.integrations.gguf import GGUF_CONFIG_ARCHS
        from transformers.modeling_gguf_pytorch_utils import GGUF_SUPPORTED_ARCHITECTURES

        self._file, self._path = file, file.parts[0]
        self.fix = "For gradients or shipping steps, give the model that it was converted from."
        if find_spec("llama_cpp") is None:
            self.fix = f"To run it in llama.cpp, install the [llama-cpp] extra with: {install_line('llama-cpp')}"
        if len(file.parts) > 1:
            raise InputError(
                f"transformers cannot read a split GGUF file, unless `llama-gguf-split --merge {self._path} "
                f"whole.gguf` has joined its parts. {self.fix}"
            )
        known = {re.sub("[-_]", "", name) for name in (*GGUF_SUPPORTED_ARCHITECTURES, *GGUF_CONFIG_ARCHS)}
        if re.sub("[-_]", "", file.architecture) not in known:
            raise self._unreadable(f"whose architecture is {file.architecture}")
        # transformers would prefer a tokenizer or an adapter that lies beside the file.
        self.folder = Path(tempfile.mkdtemp(prefix="truing-gguf-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        (self.folder / FILE_NAME).symlink_to(self._path.absolute())

    def restore_rope(self, config: Any) -> None:
        """transformers drops the scaling and the partial rotation of most architectures."""
        stated, scaling = global_rope(config), gguf_scaling(self._file)
        if stated.get("rope_type", "default") != "default":
            return
        if scaling and not (stated and scaling["rope_type"] in _RESTORABLE):
            raise self._unreadable(f"whose rotary scaling ({scaling['rope_type']}) it would drop")
        stated |= scaling
        if "original_max_position_embeddings" in vars(config) and "original_max_position_embeddings" in scaling:
            config.original_max_position_embeddings = scaling["original_max_position_embeddings"]
        if stated and (rotated := self._file.setting("rope.dimension_count")):
            width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
            if rotated != width and "partial_rotary_factor" not in stated:
                raise self._unreadable(f"which rotates {rotated} of each head's {width} dimensions")
            if "partial_rotary_factor" in stated:
                stated["partial_rotary_factor"] = rotated / width

    def _unreadable(self, which: str) -> InputError:
        return InputError(f"transformers cannot read {self._path}, {which}. {self.fix}")
