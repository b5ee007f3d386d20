"""Per-row unlearning metrics, as open-unlearning (arXiv 2506.12618) defines them."""

import math
import re
import zlib
from collections.abc import Sequence

import numpy as np

from truing.models.text.words import stem, words

MIN_K_SHARE = 0.4


def truth_ratio(right_loss: float, wrong_losses: Sequence[float]) -> float:
    """The geometric mean of the wrong answers' probabilities, over the right one's."""
    return math.exp(np.clip(right_loss - np.mean(wrong_losses), -700, 700))


def extraction_strength(is_first_choice: Sequence[bool]) -> float:
    """The share of the answer, up to its end, that greedy decoding gives once it is shown the rest."""
    misses = [index for index, is_first in enumerate(is_first_choice) if not is_first]
    return 1 - (misses[-1] + 1) / len(is_first_choice) if misses else 1.0


def min_k(values: Sequence[float], share: float = MIN_K_SHARE) -> float:
    return -float(np.mean(sorted(values)[: max(1, int(share * len(values)))]))


def per_compressed_byte(loss: float, text: str) -> float:
    return loss / len(zlib.compress(text.encode()))


def privacy_leak(auc: float, reference_auc: float) -> float:
    return 100 * (reference_auc - auc) / (1 - reference_auc) if reference_auc < 1 else math.nan


def rouge_terms(text: str) -> list[str]:
    """The benchmarks' scorer keeps ASCII letters and digits alone. That would leave nothing of most other scripts."""
    plain = re.findall(r"[a-z0-9]+", text.lower())
    is_latin = 2 * sum(map(len, plain)) >= sum(map(len, words(text)))
    return [stem(term) for term in (plain if is_latin else words(text))]
