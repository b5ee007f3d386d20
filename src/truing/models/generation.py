"""Decoding in batches. Prompts are read as prefix trees, and a row leaves the batch as soon as it ends."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import DynamicCache

from truing.core import processes, progress
from truing.models.caches import RowCache
from truing.models.drawing import drawn
from truing.models.products import fast_products
from truing.models.replies import Sampling
from truing.models.splitting import is_splitting
from truing.models.trees import attention_mask, pack
from truing.models.weights import Network

# With the 16 GB of an 8B model in bfloat16, this leaves room on a 24 GB card.
CACHE_BYTES = 2 * 1024**3


@dataclass
class Draft:
    budget: int
    dice: random.Random
    tokens: list[int] = field(default_factory=list)
    finished: bool = False
    """Whether the model ended the reply itself."""
    log_probs: list[float] = field(default_factory=list)
    stop: int | None = None
    """The token with which it did, which is not among `tokens`."""

    @property
    def is_open(self) -> bool:
        return not self.finished and len(self.tokens) < self.budget

    @property
    def mean_log_prob(self) -> float:
        return sum(self.log_probs) / len(self.log_probs) if self.log_probs else math.nan


Choose = Callable[[torch.Tensor, Sequence[Draft]], None]


def generate(
    network: Network,
    prompts: Sequence[Sequence[int]],
    budgets: Sequence[int],
    stops: set[int],
    *,
    as_trees: bool,
    sampling: Sampling | None = None,
    seeds: Sequence[int] = (),
    until: Callable[[list[int]], bool] | None = None,
) -> list[Draft]:
    """Greedy, unless `sampling` is given with a seed for each prompt. `until` can finish a draft by its tokens."""
    drafts = [Draft(budget, random.Random(seeds[row] if sampling else 0)) for row, budget in enumerate(budgets)]

    def written(rows: Sequence[int]) -> list[dict[str, Any]]:
        own = [drafts[row] for row in rows]
        _write(network, [prompts[row] for row in rows], own, stops, as_trees, sampling, until)
        return [{name: value for name, value in vars(draft).items() if name != "dice"} for draft in own]

    if not is_splitting():
        _write(network, prompts, drafts, stops, as_trees, sampling, until)
        return drafts
    found = processes.shared_out("generating", range(len(drafts)), written)
    return [replace(draft, **fields) for draft, fields in zip(drafts, found, strict=True)]


def _write(
    network: Network,
    prompts: Sequence[Sequence[int]],
    drafts: Sequence[Draft],
    stops: set[int],
    as_trees: bool,
    sampling: Sampling | None,
    until: Callable[[list[int]], bool] | None,
) -> None:
    budgets = [draft.budget for draft in drafts]
    with progress.task("generating", sum(budgets), logged=False) as advance, fast_products(network):

        def choose(logits: torch.Tensor, rows: Sequence[Draft]) -> None:
            scores = logits.float().log_softmax(-1)
            dice = [draft.dice for draft in rows]
            tokens = drawn(scores, sampling, dice) if sampling and sampling.temperature else scores.argmax(-1)
            log_probs = scores.gather(-1, tokens[:, None])[:, 0]
            for draft, token, log_prob in zip(rows, tokens.tolist(), log_probs.tolist(), strict=True):
                if draft.is_open:
                    draft.log_probs.append(log_prob)
                    room = draft.budget - len(draft.tokens)
                    draft.tokens += [] if token in stops else [token]
                    draft.stop = token if token in stops else None
                    draft.finished = token in stops or bool(until and until(draft.tokens))
                    advance(room if draft.finished else 1)

        decode = _decode_from_trees if as_trees else _decode_padded
        for batch in _batches(network, [len(prompt) for prompt in prompts], max(budgets, default=0)):
            decode(network, [prompts[index] for index in batch], [drafts[index] for index in batch], choose)


def _batches(network: Network, lengths: list[int], new_tokens: int) -> Iterator[list[int]]:
    """Groups prompts of like length, as many as the cache's budget allows."""
    config = network.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    per_token = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * width
    waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while waiting:
        size = max(1, CACHE_BYTES // (per_token * network.dtype.itemsize * (lengths[waiting[0]] + new_tokens)))
        yield waiting[:size]
        waiting = waiting[size:]


def _decode_from_trees(network: Network, prompts: list[Sequence[int]], drafts: list[Draft], choose: Choose) -> None:
    device, longest = network.device, max(map(len, prompts))
    cache = RowCache(len(prompts), longest, max(draft.budget for draft in drafts))
    for tree in pack(prompts, device):
        tree_cache = DynamicCache()  # Given no config it keeps every key, even in layers with a sliding window.
        ends = torch.tensor([path[-1] for path in tree.paths.values()], device=device)
        logits = network(**tree.inputs(network), cache=tree_cache, use_cache=True, logits_to_keep=ends).logits
        cache.fill(tree_cache, tree.paths)
        choose(logits[0], [drafts[row] for row in tree.paths])
    _decode(network, cache, drafts, torch.tensor([longest - len(prompt) for prompt in prompts], device=device), choose)


def _decode(network: Network, cache: RowCache, drafts: list[Draft], padding: torch.Tensor, choose: Choose) -> None:
    device = network.device
    while any(going_on := [draft.is_open for draft in drafts]):
        if not all(going_on):
            order = cache.keep(going_on)
            drafts, padding = [drafts[row] for row in order], padding[order]
        positions = torch.arange(cache.extent.length + 1, device=device) - padding[:, None]
        logits = network(
            input_ids=torch.tensor([draft.tokens[-1:] for draft in drafts], device=device),
            position_ids=positions[:, -1:],
            attention_mask=attention_mask(network, positions[:, None] >= 0, positions[:, -1:], positions),
            cache=cache,
            use_cache=True,
        ).logits
        cache.extent.length += 1
        choose(logits[:, -1], drafts)


def _decode_padded(network: Network, prompts: list[Sequence[int]], drafts: list[Draft], choose: Choose) -> None:
    """For any other architecture, `generate` keeps the state. The choice of tokens stays ours."""
    for budget in {draft.budget for draft in drafts}:  # A row with less room must not run past the model's context.
        rows = [row for row, draft in enumerate(drafts) if draft.budget == budget]
        _generate_together(network, [prompts[row] for row in rows], [drafts[row] for row in rows], choose)


def _generate_together(network: Network, prompts: list[Sequence[int]], drafts: list[Draft], choose: Choose) -> None:
    longest = max(map(len, prompts))

    def choosing(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        choose(logits, drafts)
        chosen = torch.tensor([draft.tokens[-1:] or [0] for draft in drafts], device=logits.device)
        return torch.full_like(logits, -math.inf).scatter(-1, chosen, 0.0)

    def closed(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([not draft.is_open for draft in drafts], device=ids.device)

    def padded(row: Sequence[int]) -> list[int]:
        return [*[0] * (longest - len(row)), *row]

    network.generate(
        input_ids=torch.tensor([padded(prompt) for prompt in prompts], device=network.device),
        attention_mask=torch.tensor([padded([1] * len(prompt)) for prompt in prompts], device=network.device),
        max_new_tokens=drafts[0].budget,
        max_length=None,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        min_length=0,
        **dict.fromkeys(("min_new_tokens", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids")),
        pad_token_id=0,
        logits_processor=[choosing],
        stopping_criteria=[closed],
    )
