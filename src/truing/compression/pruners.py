"""Magnitude, Wanda and SparseGPT pruning. A matrix is (outputs, inputs), and a mask is True where a weight is pruned.

Wanda: Sun et al., arXiv 2306.11695. SparseGPT: Frantar and Alistarh, arXiv 2301.00774.
"""

import torch
from torch.nn import functional

from truing.compression.sparsity import Sparsity
from truing.core.errors import InputError

DAMPING = 0.01
BLOCK_COLUMNS = 128


def lowest(scores: torch.Tensor, sparsity: Sparsity, *, per_row: bool) -> torch.Tensor:
    """The mask of the lowest scores. It selects by rank, so ties never take a weight too many."""
    if sparsity.group:
        # A short last group is filled with entries that go first, so it too keeps at most N.
        padded = functional.pad(scores, (0, -scores.shape[1] % sparsity.group), value=-1)
        mask = _lowest_in_rows(padded.reshape(-1, sparsity.group), sparsity)
        return mask.view(padded.shape)[:, : scores.shape[1]]
    return _lowest_in_rows(scores if per_row else scores.reshape(1, -1), sparsity).view(scores.shape)


def magnitude_mask(weight: torch.Tensor, sparsity: Sparsity) -> torch.Tensor:
    return lowest(weight.abs().float(), sparsity, per_row=False)


def wanda_scores(weight: torch.Tensor, input_squares: torch.Tensor) -> torch.Tensor:
    """`input_squares` holds each input's sum of squares over the calibration tokens."""
    return weight.abs().float() * input_squares.sqrt()


def wanda_mask(weight: torch.Tensor, input_squares: torch.Tensor, sparsity: Sparsity) -> torch.Tensor:
    return lowest(wanda_scores(weight, input_squares), sparsity, per_row=True)


def sparsegpt(
    weight: torch.Tensor, gram: torch.Tensor, sparsity: Sparsity | torch.Tensor, *, damping: float = DAMPING
) -> torch.Tensor:
    """The pruned and adjusted weights, given the inputs' Gram matrix XᵀX. In place of an amount it takes a mask."""
    if isinstance(sparsity, Sparsity) and not sparsity.share:
        return weight
    # Held transposed, so that a column of the weights is contiguous.
    columns = weight.T.to(gram.dtype, copy=True, memory_format=torch.contiguous_format)
    columns[gram.diagonal() == 0] = 0
    factor = _inverse_cholesky(gram, damping)
    group = sparsity.group if isinstance(sparsity, Sparsity) else None
    width = group * max(1, BLOCK_COLUMNS // group) if group else BLOCK_COLUMNS
    for start in range(0, len(columns), width):
        end = start + width
        block, local = columns[start:end], factor[start:end, start:end]
        pivots = local.diagonal()[:, None]
        errors, dropped = torch.zeros_like(block), torch.zeros_like(block, dtype=torch.bool)
        span = group or width
        if not isinstance(sparsity, Sparsity):
            dropped.copy_(sparsity.T[start:end])
        for column in range(len(block)):
            # Each mask is chosen on reaching it, from the weights as adjusted so far.
            if column % span == 0 and isinstance(sparsity, Sparsity):
                ahead = slice(column, column + span)
                dropped[ahead] = lowest((block[ahead] / pivots[ahead]).square().T, sparsity, per_row=False).T
            errors[column] = block[column] * dropped[column] / pivots[column]
            block[column + 1 :].addr_(local[column, column + 1 :], errors[column], alpha=-1)
        block.masked_fill_(dropped, 0)
        columns[end:].addmm_(factor[start:end, end:].T, errors, alpha=-1)
    return columns.T


def sparsegpt_with_mask(mask: torch.Tensor, weight: torch.Tensor, gram: torch.Tensor) -> torch.Tensor:
    """SparseGPT's update alone. Only later columns can make up for an error, so those that lose most go first."""
    order = mask.sum(0).argsort(descending=True, stable=True)
    return sparsegpt(weight[:, order], gram[order][:, order], mask[:, order])[:, order.argsort()]


def inverse_diagonal(gram: torch.Tensor) -> torch.Tensor:
    """The diagonal of the damped inverse."""
    return _inverse_cholesky(gram, DAMPING).square_().sum(0)


def _lowest_in_rows(scores: torch.Tensor, sparsity: Sparsity) -> torch.Tensor:
    count = sparsity.dropped(scores.shape[1])
    if not count:
        return torch.zeros(scores.shape, dtype=torch.bool, device=scores.device)
    ranked = scores.cpu() if scores.is_mps else scores  # Before torch 2.9, MPS has no `kthvalue`.
    threshold = ranked.kthvalue(count, dim=1, keepdim=True).values.to(scores.device)
    below, tied = scores < threshold, scores == threshold
    return below | (tied & (tied.cumsum(1, dtype=torch.int32) <= count - below.sum(1, keepdim=True)))


def _inverse_cholesky(gram: torch.Tensor, damping: float) -> torch.Tensor:
    """The upper Cholesky factor of the damped inverse.

    It equals the inverse of the Cholesky factor taken from the far corner, which needs one factorisation, not two.
    """
    flipped = gram.flip(0, 1).to("cpu" if gram.device.type == "mps" else gram.device)
    diagonal = flipped.diagonal()
    diagonal[diagonal == 0] = 1
    diagonal += damping * diagonal.mean()
    lower, failure = torch.linalg.cholesky_ex(flipped)
    if failure or not lower.diagonal().isfinite().all():
        raise InputError(
            "SparseGPT cannot factorise a layer's inputs. Give more varied --calibration text, "
            "or use --dtype float32 if the model overflows."
        )
    identity = flipped.zero_().fill_diagonal_(1)
    return torch.linalg.solve_triangular(lower, identity, upper=False, out=identity).flip(0, 1).to(gram.device)
