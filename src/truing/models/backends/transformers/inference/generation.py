"""Decoding in batches. Prompts are read as prefix trees, and a row leaves the batch as soon as it ends."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from transformers import DynamicCache

from truing.core import distributed, progress
from truing.models.backends.protocols import Generation, GenerationRequest, Network, TokenLimit
from truing.models.backends.transformers.inference.cpu_matmul import fast_matmul
from truing.models.backends.transformers.inference.kv_cache import RowCache
from truing.models.backends.transformers.inference.prefix_trees import attention_mask, pack
from truing.models.backends.transformers.inference.rope import by_scaling, short_context
from truing.models.backends.transformers.inference.sampling import sample_tokens
from truing.models.nn.data_parallel import is_data_parallel
from truing.models.nn.device_map import logits_at
from truing.models.nn.devices import spare_memory
from truing.models.text.tokenization import context_of

CACHE_BYTES = 2 * 1024**3
"""The least that the cache may take on a CPU."""
_SHARE_OF_SPARE_MEMORY = {"cpu": 0.25}
_SHARE_ON_ACCELERATORS = 0.5  # The rest is for activations.
_GROWTH = 4  # Each round prefills the reply again, so its budget grows in few steps.
_TOKENS_BETWEEN_CHECKS = 16


Choose = Callable[[torch.Tensor, Sequence[Generation]], None]


def generate(network: Network, request: GenerationRequest, *, as_trees: bool) -> list[Generation]:
    size, decoder = len(request.prompts), _Decoder(network, request, as_trees)
    limits: Sequence[TokenLimit | None] = [*request.limits] or [None] * size
    seeds = request.seeds if request.sampling else [0] * size
    rows = [
        _Row(prompt, Generation(budget), budget, limit, random.Random(seed))
        for prompt, budget, limit, seed in zip(request.prompts, request.budgets, limits, seeds, strict=True)
    ]
    if not is_data_parallel():
        return decoder.decode(rows)
    found = distributed.map_sharded("generating", rows, lambda own: [*map(asdict, decoder.decode(own))])
    return [Generation(**fields) for fields in found]


@dataclass(frozen=True)
class _Row:
    prompt: Sequence[int]
    generation: Generation
    first_budget: int
    limit: TokenLimit | None
    rng: random.Random

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generation.tokens)

    def set_budget(self, rope_threshold: int) -> None:
        """Sets the budget of the next round. It ends where the rotary scaling changes, which voids the cache."""
        tokens, budget = self.generation.tokens, self.first_budget
        if self.limit and len(tokens) >= budget > 0:
            budget = min(self.limit(self.generation), _GROWTH * len(tokens))
        self.generation.budget = (
            min(budget, rope_threshold + 1 - len(self.prompt)) if self.length <= rope_threshold else budget
        )

    def check_limit(self) -> None:
        """Often enough that no generation runs past it."""
        beyond = len(self.generation.tokens) - self.first_budget
        if self.limit and beyond > 0 and not beyond % min(self.first_budget, _TOKENS_BETWEEN_CHECKS):
            self.generation.budget = min(self.generation.budget, self.limit(self.generation))


@dataclass(frozen=True)
class _Decoder:
    network: Network
    request: GenerationRequest
    as_trees: bool

    def decode(self, rows: Sequence[_Row]) -> list[Generation]:
        """In rounds, so that a cache is allocated only for the tokens that are likely to be written."""
        rope_threshold, generations = short_context(self.network), [row.generation for row in rows]
        with fast_matmul(self.network):
            while rows := [row for row in rows if not row.generation.finished]:
                for row in rows:
                    row.set_budget(rope_threshold)
                if rows := [row for row in rows if row.generation.is_open]:
                    self._round(rows)
        return generations

    def _round(self, rows: Sequence[_Row]) -> None:
        row_of, sampling = {id(row.generation): row for row in rows}, self.request.sampling
        stops, until = self.request.stops, self.request.until
        with progress.task("generating", sum(row.generation.remaining for row in rows), logged=False) as advance:

            def choose(logits: torch.Tensor, generations: Sequence[Generation]) -> None:
                # A finished row must consume no random number.
                own = [index for index, generation in enumerate(generations) if generation.is_open]
                scores = (logits if len(own) == len(generations) else logits[own]).float().log_softmax(-1)
                tokens = sample_tokens(scores, sampling, [row_of[id(generations[index])].rng for index in own])
                log_probs = scores.gather(-1, tokens[:, None])[:, 0]
                for index, token, log_prob in zip(own, tokens.tolist(), log_probs.tolist(), strict=True):
                    generation, remaining = generations[index], generations[index].remaining
                    generation.log_probs.append(log_prob)
                    generation.tokens += [] if token in stops else [token]
                    generation.stop = token if token in stops else None
                    generation.finished = token in stops or bool(until and until(generation.tokens))
                    row_of[id(generation)].check_limit()
                    advance(remaining - generation.remaining if generation.is_open else remaining)

            decode = decode_from_trees if self.as_trees else decode_padded
            for group in by_scaling(self.network, [row.length for row in rows]):
                for batch in _batches(self.network, [rows[index] for index in group]):
                    starts: list[Sequence[int]] = [[*row.prompt, *row.generation.tokens] for row in batch]
                    decode(self.network, starts, [row.generation for row in batch], choose)


def _batches(network: Network, rows: Sequence[_Row]) -> Iterator[list[_Row]]:
    """Groups rows of like length, as many as the cache's budget allows."""
    tokens, new_tokens = (
        _cache_bytes(network) // _bytes_per_token(network),
        max(row.generation.remaining for row in rows),
    )
    waiting = sorted(rows, key=lambda row: -row.length)
    while waiting:
        size = max(1, tokens // (waiting[0].length + new_tokens))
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
    cache = RowCache(len(prompts), longest, max(generation.remaining for generation in generations))
    for tree in pack(prompts, device):
        tree_cache = DynamicCache()  # Given no config it keeps every key, even in layers with a sliding window.
        ends = torch.tensor([path[-1] for path in tree.paths.values()])
        logits = logits_at(network, ends, **tree.inputs(network), cache=tree_cache, use_cache=True)
        cache.fill(tree_cache, tree.paths)
        choose(logits[0], [generations[row] for row in tree.paths])
    padding = torch.tensor([longest - len(prompt) for prompt in prompts], device=device)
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
