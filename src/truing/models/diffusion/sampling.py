"""The sampler: start from masks, and commit a few tokens at each step. A committed token never changes."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from truing.core import distributed, progress
from truing.models.backends.protocols import Network
from truing.models.backends.sampling import sample_tokens
from truing.models.diffusion.forward import passes
from truing.models.diffusion.settings import Sampler
from truing.models.nn.data_parallel import is_data_parallel
from truing.models.text.replies import Sampling
from truing.models.text.tokenization import Tokens


@dataclass
class Canvas:
    """A partly unmasked reply."""

    prompt: tuple[int, ...]
    reply: list[int]
    masked: list[int]
    """The reply's open positions: block by block, and within a block in the order of a random sampler."""
    rng: random.Random
    log_probs: dict[int, float] = field(default_factory=dict)
    """Of the tokens that the model chose, by position."""

    def state(self, positions: Sequence[int]) -> Tokens:
        return Tokens((*self.prompt, *self.reply), [len(self.prompt) + at for at in positions])

    def copy_with_seed(self, seed: int) -> "Canvas":
        """A copy with the same state and unmasking order, and another random seed."""
        return Canvas(self.prompt, self.reply.copy(), self.masked.copy(), random.Random(seed))


@dataclass(frozen=True)
class Unmasker:
    sampler: Sampler
    mask: int
    ends: Collection[int]

    def start(self, prompt: Sequence[int], seed: int, prefix: Sequence[int] = (), step: int = 0) -> Canvas:
        """The state after `step` steps that committed tokens of `prefix`, at random, for as long as it had any."""
        sampler, rng = self.sampler, random.Random(seed)
        order = sorted(range(sampler.length), key=lambda at: (at // sampler.block, rng.random()))
        planted = set([at for at in order if at < len(prefix)][: sampler.committed(step)])
        reply = [prefix[at] if at in planted else self.mask for at in range(sampler.length)]
        return Canvas(tuple(prompt), reply, [at for at in order if at not in planted], rng)

    def finish(self, network: Network, canvases: Sequence[Canvas], sampling: Sampling | None = None) -> None:
        """Fills them in place. One that starts with tokens joins in at the step that has caught up with it."""

        def filled(own: Sequence[Canvas]) -> list[tuple[list[int], list[tuple[int, float]]]]:
            self._fill(network, own, sampling)
            return [(canvas.reply, [*canvas.log_probs.items()]) for canvas in own]

        if not is_data_parallel():
            self._fill(network, canvases, sampling)
            return
        finished = distributed.map_sharded("unmasking", canvases, filled)
        for canvas, (reply, log_probs) in zip(canvases, finished, strict=True):
            canvas.reply, canvas.masked, canvas.log_probs = reply, [], dict(log_probs)

    def _fill(self, network: Network, canvases: Sequence[Canvas], sampling: Sampling | None) -> None:
        sampler = self.sampler
        with progress.task("unmasking", sampler.steps, logged=False) as advance:
            for step in range(1, sampler.steps + 1):
                left = sampler.length - sampler.committed(step)
                due = [canvas for canvas in canvases if len(canvas.masked) > left]
                candidates = [self._candidates(canvas, len(canvas.masked) - left) for canvas in due]
                states = [canvas.state(positions) for canvas, positions in zip(due, candidates, strict=True)]
                for log_probs, places in passes(network, states, self.mask):
                    for index, own in places.items():
                        count = len(due[index].masked) - left
                        self._commit(due[index], candidates[index], log_probs[own], count, sampling)
                advance(1)

    def _candidates(self, canvas: Canvas, count: int) -> list[int]:
        """The positions to predict. In random order, no others than those that will be committed."""
        if self.sampler.order == "random":
            return canvas.masked[:count]
        block = self.sampler.block
        return sorted(at for at in canvas.masked if at // block == canvas.masked[0] // block)

    def _commit(
        self, canvas: Canvas, positions: list[int], log_probs: torch.Tensor, count: int, sampling: Sampling | None
    ) -> None:
        tokens = sample_tokens(log_probs, sampling, [canvas.rng] * len(positions))
        proposals = zip(positions, tokens.tolist(), log_probs.gather(1, tokens[:, None])[:, 0].tolist(), strict=True)
        ranked = sorted(
            proposals, key=lambda proposal: (self.sampler.ends_last and proposal[1] in self.ends, -proposal[2])
        )
        for at, token, log_prob in ranked[:count]:
            canvas.reply[at], canvas.log_probs[at] = token, log_prob
            canvas.masked.remove(at)
