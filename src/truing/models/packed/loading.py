"""Building a network of transformers from a packed folder."""

import copy
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from truing.models.packed.files import read_packed
from truing.models.packed.linear import use_packed_layers


class PackedLoader:
    """Stands in for an auto class, which would look for plain weights."""

    def __init__(self, skeleton: Any, *, packed_layers: bool) -> None:
        self._class, self._config = type(skeleton), skeleton.config
        self._packed_layers = packed_layers

    def from_pretrained(self, folder: Path, **options: Any) -> tuple[Any, dict[str, Any]]:
        packed = read_packed(folder)
        config = copy.deepcopy(self._config)
        network, outcome = self._class.from_pretrained(None, config=config, state_dict=packed.state_dict(), **options)
        if network.can_generate() and (folder / "generation_config.json").exists():
            network.generation_config = GenerationConfig.from_pretrained(folder)
        if self._packed_layers:
            use_packed_layers(network, packed.matrices)
        return network, outcome
