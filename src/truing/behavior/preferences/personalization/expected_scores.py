"""A local critic's expected score. Greedy decoding gives most steps the commonest score, and so ranks none."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from truing.behavior.preferences.critiques import Critique
from truing.data.prompts import Prompt
from truing.models.backends.protocols import Generation
from truing.models.backends.transformers.inference.scoring import shared_logits
from truing.models.language.model import LanguageModel
from truing.models.text.tokenization import Tokens

_MIN_ODDS = 1e-3  # A runner-up that is less likely would not move the score.


def expected_critiques(model: LanguageModel, prompts: Sequence[Prompt], max_tokens: int) -> list[Critique]:
    """The greedy critique, with the mean of its score and the runner-up's, weighted by their probabilities.

    The runner-up branches off at the greedy critique's least certain token, and is decoded greedily from there.
    """
    rows = [model.encoder.prompt(prompt) for prompt in prompts]
    greedy = model.continue_tokens(rows, max_tokens)
    critiques = [_read(model, one) for one in greedy]
    scored = [at for at, critique in enumerate(critiques) if critique.score is not None]
    branches = {at: branch for at in scored for branch in _runner_up(model, rows[at], greedy[at].tokens)}
    starts = [[*rows[at], *tokens] for at, (tokens, _) in branches.items()]
    rests = model.continue_tokens(starts, max_tokens) if starts else []
    for (at, (tokens, odds)), rest in zip(branches.items(), rests, strict=True):
        own, other = critiques[at].score, _read(model, replace(rest, tokens=[*tokens, *rest.tokens])).score
        if own is not None and other is not None:
            critiques[at] = replace(critiques[at], score=round((own + odds * other) / (1 + odds), 4))
    return critiques


def _read(model: LanguageModel, generation: Generation) -> Critique:
    text = model.encoder.decode(generation.tokens)
    critique = Critique.parse(text, cut_off=not generation.finished)
    return Critique(text or "(the reply is empty)", None) if critique.score is None else critique


@torch.no_grad()
def _runner_up(model: LanguageModel, prompt: Sequence[int], reply: Sequence[int]) -> Iterator[tuple[list[int], float]]:
    """The reply up to its least certain token, with the second choice in its place; and the odds of that choice."""
    with model.evaluating() as network:
        logits = shared_logits(network, [Tokens.joined(prompt, reply)]).float()
    own = torch.tensor(reply, device=logits.device)[:, None]
    second, tokens = logits.scatter(1, own, -torch.inf).max(1)
    odds, at = (second - logits.gather(1, own)[:, 0]).exp().max(0)
    if odds >= _MIN_ODDS:
        yield [*reply[: int(at)], int(tokens[at])], float(odds)
