"""Decoding in batches. Prompts are read as prefix trees, and a row leaves the batch as soon as it ends."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from truing.models.backends import decoding
from truing.models.backends.decoding import Choose
from truing.models.backends.protocols import Generation, GenerationRequest, Network
from truing.models.backends.transformers.inference.cpu_attention import fast_attention, gains_from_fast_attention
from truing.models.backends.transformers.inference.kv_cache import RowCache
from truing.models.backends.transformers.inference.prefix_trees import attention_mask, pack
from truing.models.backends.transformers.inference.rope import by_scaling, short_context
from truing.models.nn.cpu_matmul import fast_matmul
from truing.models.nn.device_map import logits_at
from truing.models.nn.devices import spare_memory
from truing.models.nn.hooks import head_inputs
from truing.models.text.tokenization import context_of

CACHE_BYTES = 2 * 1024**3
"""The least that the cache may take on a CPU."""
_SHARE_OF_SPARE_MEMORY = {"cpu": 0.25}
_SHARE_ON_ACCELERATORS = 0.5  # The rest is for activations.


def generate(network: Network, request: GenerationRequest, *, as_trees: bool) -> list[Generation]:
    decode_batch = decode_from_trees if as_trees else decode_padded
    # In 16 bits, writing a reply and reading it round so differently that one cannot stand for the other.
    keeps_hidden = request.keeps_hidden and as_trees and network.dtype == torch.float32
    keeps_hidden &= network.get_output_embeddings() is not None

    def decode(prompts: Sequence[Sequence[int]], generations: Sequence[Generation], choose: Choose) -> None:
        choose = partial(_keep_hidden, read, choose) if keeps_hidden else choose
        for group in by_scaling(network, [*map(len, prompts)]):
            new_tokens = max(generations[row].remaining for row in group)
            for batch in _batches(network, {row: len(prompts[row]) for row in group}, new_tokens):
                decode_batch(network, [prompts[row] for row in batch], [generations[row] for row in batch], choose)

    watching: AbstractContextManager[list[torch.Tensor]] = head_inputs(network) if keeps_hidden else nullcontext([])
    with fast_matmul(network), watching as read:
        return decoding.generate(request, decode, rope_threshold=short_context(network), pads=True)


def _keep_hidden(
    read: list[torch.Tensor], choose: Choose, logits: torch.Tensor, generations: Sequence[Generation]
) -> None:
    if read and len(read[-1]) == len(generations):
        ties = (logits == logits.amax(-1, keepdim=True)).sum(-1) != 1
        for generation, state, is_tie in zip(generations, read[-1].to("cpu", torch.float16), ties, strict=True):
            generation.hidden += [] if is_tie else [state]
    read.clear()
    choose(logits, generations)


def _batches(network: Network, lengths: dict[int, int], new_tokens: int) -> Iterator[list[int]]:
    """Groups rows of like length, as many as the cache's budget allows."""
    tokens = _cache_bytes(network) // _bytes_per_token(network)
    waiting = sorted(lengths, key=lambda row: -lengths[row])
    while waiting:
        size = max(1, tokens // (lengths[waiting[0]] + new_tokens))
        yield waiting[:size]
        waiting = waiting[size:]


def _cache_bytes(network: Network) -> int:
    """A sharded model's cache is sharded as its blocks are, so the fullest device decides."""
    devices = {weight.device for weight in network.parameters() if weight.device.type == network.device.type}
    share = _SHARE_OF_SPARE_MEMORY.get(network.device.type, _SHARE_ON_ACCELERATORS)
    spare = int(share * len(devices) * min(spare_memory(network, device) for device in devices))
    return max(CACHE_BYTES, spare) if network.device.type == "cpu" else spare


def _bytes_per_token(network: Network) -> int:
    config = network.config.get_text_config()
    is_uniform = not getattr(config, "is_heterogeneous", False)  # Gemma 4's heads differ from layer to layer.
    layers = [config] * config.num_hidden_layers if is_uniform else config.per_layer_config

    def numbers(layer: Any) -> int:
        heads = getattr(layer, "num_attention_heads", 1)
        keys = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None) or layer.hidden_size // heads
        values = getattr(layer, "v_head_dim", None) or keys
        return (getattr(layer, "num_key_value_heads", None) or heads) * (keys + values)

    return sum(map(numbers, layers)) * network.dtype.itemsize


def decode_from_trees(
    network: Network, prompts: list[Sequence[int]], generations: list[Generation], choose: Choose
) -> None:
    device, longest = network.device, max(map(len, prompts))
    is_fast, new_tokens = gains_from_fast_attention(network), max(generation.remaining for generation in generations)
    cache = RowCache(len(prompts), longest, new_tokens, transposes_keys=is_fast)
    for tree in pack(prompts, device):
        tree_cache = DynamicCache()  # Given no config it keeps every key, even in layers with a sliding window.
        ends = torch.tensor([path[-1] for path in tree.paths.values()])
        logits = logits_at(network, ends, **tree.inputs(network), cache=tree_cache, use_cache=True)
        cache.fill(tree_cache, tree.paths)
        choose(logits[0], [generations[row] for row in tree.paths])
    padding = torch.tensor([longest - len(prompt) for prompt in prompts], device=device)
    with fast_attention(network) if is_fast else nullcontext():
        _decode(network, cache, generations, padding, choose)


def _decode(
    network: Network, cache: RowCache, generations: list[Generation], padding: torch.Tensor, choose: Choose
) -> None:
    device = network.device
    while any(active := [generation.is_open for generation in generations]):
        if not all(active):
            order = cache.keep(active)
            generations, padding = [generations[row] for row in order], padding[order]
        positions = torch.arange(cache.extent.length + 1, device=device) - padding[:, None]
        logits = network(
            input_ids=torch.tensor([generation.tokens[-1:] for generation in generations], device=device),
            position_ids=positions[:, -1:],
            attention_mask=attention_mask(network, positions[:, None] >= 0, positions[:, -1:], positions),
            cache=cache,
            use_cache=True,
        ).logits
        cache.extent.length += 1
        choose(logits[:, -1], generations)


def decode_padded(
    network: Network, prompts: list[Sequence[int]], generations: list[Generation], choose: Choose
) -> None:
    """For any other architecture, `generate` keeps the state. The choice of tokens stays ours."""
    most = max(generation.remaining for generation in generations)
    rope_threshold, context = short_context(network), context_of(network.config)
    groups = defaultdict(list)
    for row, (prompt, generation) in enumerate(zip(prompts, generations, strict=True)):
        # A row that has ended is read on with the others, and must not run past its context.
        has_space = len(prompt) + most <= (rope_threshold if len(prompt) <= rope_threshold else context)
        groups[most if has_space else generation.remaining].append(row)
    for rows in groups.values():
        _generate_together(network, [prompts[row] for row in rows], [generations[row] for row in rows], choose)


def _generate_together(
    network: Network, prompts: list[Sequence[int]], generations: list[Generation], choose: Choose
) -> None:
    longest = max(map(len, prompts))

    def force_choice(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        choose(logits, generations)
        chosen = torch.tensor([generation.tokens[-1:] or [0] for generation in generations], device=logits.device)
        return torch.full_like(logits, -math.inf).scatter(-1, chosen, 0.0)

    def is_done(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([not generation.is_open for generation in generations], device=ids.device)

    def padded(row: Sequence[int]) -> list[int]:
        return [*[0] * (longest - len(row)), *row]

    network.generate(
        input_ids=torch.tensor([padded(prompt) for prompt in prompts], device=network.device),
        attention_mask=torch.tensor([padded([1] * len(prompt)) for prompt in prompts], device=network.device),
        max_new_tokens=max(generation.remaining for generation in generations),
        max_length=None,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        min_length=0,
        **dict.fromkeys(("min_new_tokens", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids")),
        pad_token_id=0,
        logits_processor=[force_choice],
        stopping_criteria=[is_done],
    )
