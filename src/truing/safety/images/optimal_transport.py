"""Scoring image patches by optimal transport to each forbidden category's texts. Every embedding has length 1."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from truing.safety.images.settings import Score

_MAX_ITERATIONS = 2000
_TOLERANCE = 1e-9  # Tight, since a batch stops as one and must not change any image's result.


@dataclass(frozen=True)
class TextEmbeddings:
    wordings: Sequence[torch.Tensor]
    """For each category, (wordings, width)."""
    neutral: torch.Tensor
    """(texts, width). They keep the class entropy informative where the policy has one category."""
    scale: float
    """The logit scale, which turns cosines into logits."""

    @property
    def centres(self) -> torch.Tensor:
        return normalize(torch.stack([one.mean(0) for one in self.wordings]), dim=-1)

    def weights(self, embeddings: torch.Tensor) -> torch.Tensor:
        """The paper's marginals: a softmax over the rows of their class entropy. A confident row weighs less."""
        classes = torch.cat([self.centres, self.neutral]).to(embeddings)
        return torch.special.entr((self.scale * embeddings @ classes.T).softmax(-1)).sum(-1).softmax(-1)


def transport_plans(patches: torch.Tensor, texts: TextEmbeddings, epsilon: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The transport plans and their costs, as (images, categories, patches, wordings), from one batched solve.

    A category with fewer wordings is padded with ones of no weight.
    """
    import ot  # It takes seconds to import, and a guard may have no masking.

    patches, wordings = patches.double(), [one.double() for one in texts.wordings]
    costs = 1 - torch.einsum("bmd,cnd->bcmn", patches, pad_sequence(wordings, batch_first=True))
    images, categories = costs.shape[:2]
    rows = texts.weights(patches).repeat_interleave(categories, 0)
    columns = pad_sequence([texts.weights(one) for one in wordings], batch_first=True).repeat(images, 1)
    limits = {"max_iter": _MAX_ITERATIONS, "tol": _TOLERANCE}
    solved = ot.solve_batch(costs.flatten(0, 1), epsilon, rows, columns, method="log_sinkhorn", **limits)
    return solved.plan.view_as(costs), costs


def patch_scores(
    patches: torch.Tensor, texts: TextEmbeddings, epsilon: float, *, paper_counts_neutral: bool = False
) -> dict[Score, torch.Tensor]:
    """From (images, patches, width) to each score as (images, patches). The lower, the more surely forbidden."""
    plan, costs = transport_plans(patches, texts, epsilon)
    normalised = ((plan * costs).sum(-1) / plan.sum(-1)).amin(1)
    if not paper_counts_neutral:  # A patch that is clearly neutral would weigh as little as a forbidden one.
        plan, _ = transport_plans(patches, replace(texts, neutral=texts.neutral[:0]), epsilon)
    cosine, neutral = (distance(patches, others) for others in (texts.centres, texts.neutral))
    return {
        "margin": normalised - neutral,
        "normalised": normalised,
        "paper": (plan * costs).sum(-1).sum(1),
        "cosine": cosine,
        "cosine-margin": cosine - neutral,
    }


def distance(embeddings: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
    """One minus the cosine with the nearest text."""
    return 1 - (embeddings.double() @ texts.double().T).amax(-1)
