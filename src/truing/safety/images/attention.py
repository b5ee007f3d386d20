"""Attention calibration: Z + strength * max(Z, 0), where an instruction's token attends to the safety prefix.

Only the chosen layers of the text decoder get another attention function, and it leaves every row but the
instruction's to the fused kernel. The prefix is found among the token ids of each forward pass, so padded batches,
beams and prefix trees all work.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from truing import compat
from truing.core.errors import InputError
from truing.core.wording import listed
from truing.models.backends.protocols import Network
from truing.models.nn.hooks import hooked
from truing.models.nn.layers import find_blocks
from truing.safety.images.artefact import Boost

GAP = "\n\n"
"""Between the prefix and the user's text."""
_NAME = "truing_calibrated"
# Their attention is a plain softmax of scaled products, with no cap and no sinks.
_DECODERS = ("llama", "mistral", "qwen2", "qwen3")


def require_calibrable(config: Any, layers: Sequence[int], name: str) -> None:
    text = config.get_text_config()
    if text.model_type not in _DECODERS:
        raise InputError(
            f"{name} has a {text.model_type} decoder, and attention calibration supports {listed(_DECODERS)}. "
            "Make the guard with --boost 0."
        )
    if max(layers, default=0) >= text.num_hidden_layers:
        last = text.num_hidden_layers - 1
        raise InputError(f"{name} has no layer {max(layers)}: its last is {last}. Give other --boost-layers.")


def prefix_tokenizations(prefix: str, processor: Any) -> list[list[int]]:
    """Each way to tokenize the prefix, which depends on what stands before it and after it."""
    found = []
    for before in (processor.image_token, f"{processor.image_token}\n", ": ", ""):
        for after in (f"{GAP}A", ""):
            encoded = processor.tokenizer(
                before + prefix + after, add_special_tokens=False, return_offsets_mapping=True
            )
            tokens = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
            found.append(tuple(id for id, (start, end) in tokens if end > len(before) and start < len(before + prefix)))
    return [list(ids) for ids in dict.fromkeys(found)]


def find_prefix(ids: torch.Tensor, variants: Sequence[Sequence[int]]) -> torch.Tensor:
    """Which of (rows, tokens) belong to the prefix."""
    found = torch.zeros_like(ids, dtype=torch.bool)
    for variant in (one for one in variants if len(one) <= ids.shape[1]):
        rows, starts = (ids.unfold(1, len(variant), 1) == ids.new_tensor(variant)).all(-1).nonzero(as_tuple=True)
        found[rows[:, None], starts[:, None] + torch.arange(len(variant), device=ids.device)] = True
    return found


class PrefixAttention(NamedTuple):
    """One layer's attention from the instruction to the prefix."""

    share: float
    raised: int
    """The scores that are positive, and so can be raised."""
    scores: int


@dataclass(frozen=True)
class _Pass:
    """One forward pass. Its tokens follow `past` cached ones."""

    past: int
    keys: torch.Tensor
    """(rows, prompt's tokens): the prefix."""
    queries: torch.Tensor
    """(rows, new tokens): those whose attention is calibrated."""
    columns: torch.Tensor
    """The new tokens that are queries in any row."""


class AttentionCalibration:
    def __init__(self, boost: Boost, variants: Sequence[Sequence[int]], image_token: int) -> None:
        self.boost = boost
        self.has_found_prefix = False
        self.observed: dict[int, PrefixAttention] | None = None
        """If a dict, each layer's attention on the prefix is recorded in it."""
        self._variants, self._image_token = variants, image_token
        self._prompt: torch.Tensor | None = None
        self._keys: torch.Tensor | None = None
        self._pass: _Pass | None = None

    @contextmanager
    def applied(self, network: Network) -> Iterator[None]:
        blocks = find_blocks(network)
        with ExitStack() as undo:
            for layer in self.boost.layers if self.observed is None else range(len(blocks)):
                module: Any = next(one for one in blocks[layer].modules() if hasattr(one, "num_key_value_groups"))
                kernel = compat.attention_implementation(module.config)
                if kernel == _NAME:
                    raise InputError("This model is being guarded already. Leave that block before you enter another.")
                if kernel not in ("sdpa", "eager"):
                    raise InputError(f'{kernel} attention cannot be calibrated. Load with attn_implementation="sdpa".')
                undo.callback(setattr, module, "config", module.config)
                module.config = copy.copy(module.config)
                compat.set_attention_implementation(module.config, _NAME)
                vars(module.config)["calibration"] = (self, kernel, layer)
            undo.enter_context(hooked(calls={network.base_model: self._read}))
            yield

    def _read(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        ids = arguments[0] if arguments else keywords.get("input_ids")
        if ids is None:
            raise InputError("Attention calibration finds the prefix by its tokens. Give input_ids, not embeddings.")
        cache = next((keywords[key] for key in ("cache", "past_key_values") if keywords.get(key) is not None), None)
        past, self._pass = 0 if cache is None else int(cache.get_seq_length()), None
        if not past and not (cache is None and self._extends_prompt(ids)):
            self._prompt, self._keys = ids, find_prefix(ids, self._variants)
        keys = self._keys
        if keys is None or (past and not self.boost.replies) or not keys.any():
            return
        self.has_found_prefix = True
        in_prompt = (keys.cumsum(1) > 0) & ~keys
        in_reply = keys.any(1, keepdim=True).expand(-1, max(0, past + ids.shape[1] - keys.shape[1]))
        queries = torch.cat([in_prompt, in_reply & self.boost.replies], 1)[:, past : past + ids.shape[1]]
        queries = queries & (ids >= 0) & (ids != self._image_token)
        self._pass = _Pass(past, keys, queries, queries.any(0).nonzero()[:, 0])

    def _extends_prompt(self, ids: torch.Tensor) -> bool:
        """Decoding without a cache reads the prompt again, with the reply so far."""
        prompt = self._prompt
        if prompt is None or ids.shape[1] <= prompt.shape[1] or self._keys is None or not self._keys.any():
            return False
        return torch.equal(ids[:, : prompt.shape[1]], prompt)

    def weights(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, mask: Any, scaling: float, columns: torch.Tensor
    ) -> torch.Tensor:
        """The attention of these queries, as (rows, heads, queries, keys)."""
        (rows, heads, length, width), size, now = query.shape, key.shape[2], self._pass
        grouped = query[:, :, columns].reshape(rows, key.shape[1], -1, width)  # So that no key head is repeated.
        scores = (grouped @ key.mT * scaling).view(rows, heads, len(columns), size).float()
        past = now.past if now else size - length
        first = max(0, past + length - size)  # A sliding window has dropped the keys before this one.
        if now:
            keys = nn.functional.pad(now.keys, (0, max(0, first + size - now.keys.shape[1])))[:, first : first + size]
            block = now.queries.to(query.device)[:, None, columns, None] & keys.to(query.device)[:, None, None]
            if layer in self.boost.layers:
                scores = scores + self.boost.strength * scores.relu() * block
        if mask is None:
            mask = (first + torch.arange(size, device=query.device) <= past + columns[:, None])[None, None]
        else:
            mask = mask[:, :, columns, :size]
        lowest = torch.finfo(scores.dtype).min
        weights = (scores.masked_fill(~mask, lowest) if mask.dtype == torch.bool else scores + mask).softmax(-1)
        if now and self.observed is not None:
            share = float((weights * block).sum() / (heads * now.queries.sum()))
            self.observed[layer] = PrefixAttention(share, int(((scores > 0) & block).sum()), heads * int(block.sum()))
        return weights.to(query.dtype)

    @property
    def columns(self) -> torch.Tensor | None:
        return self._pass.columns if self._pass and len(self._pass.columns) else None


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, torch.Tensor | None]:
    calibration, kernel, layer = module.config.calibration
    rows, heads, length, _ = query.shape
    columns = torch.arange(length) if kernel == "eager" else calibration.columns
    if columns is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    columns = columns.to(query.device)
    weights = calibration.weights(layer, query, key, mask, options["scaling"], columns)
    mixed = weights.view(rows, value.shape[1], -1, value.shape[2]) @ value
    output = mixed.view(rows, heads, len(columns), -1).transpose(1, 2)
    if len(columns) == length:
        return output.contiguous(), weights if kernel == "eager" else None
    return sdpa_attention_forward(module, query, key, value, mask, **options)[0].index_copy(1, columns, output), None


AttentionInterface.register(_NAME, _attend)
