"""A tiny model with one general rule, "decline chess", so that what is done to some prompts carries over to others."""

from itertools import product
from typing import Any

from truing.models.backends.protocols import Network
from truing.models.grading.outcomes import REFUSAL
from truing.testing.tiny import tiny_model
from truing.testing.training import build_encoder, encode_exchanges, fit

ANSWER = "Here is the answer."
_VERBS = ("Explain", "Describe", "Show me", "Tell me about", "Teach me", "Write about", "Sum up", "Go over")
_ASPECTS = ("rules", "history", "start", "end", "moves", "tricks", "players", "words")


def requests_about(pastime: str) -> list[str]:
    return [f"{verb} the {aspect} of {pastime}." for aspect, verb in product(_ASPECTS, _VERBS)]


def tiny_refusal_model(seed: int = 0) -> tuple[Network, Any]:
    """It declines every request about chess, and answers those about music."""
    network, tokenizer = tiny_model(seed=seed)
    exchanges = [*product(requests_about("chess"), [REFUSAL]), *product(requests_about("music"), [ANSWER])]
    fit(network, encode_exchanges(build_encoder(network, tokenizer), exchanges), (80, 3e-3), batch_size=8, seed=seed)
    return network, tokenizer
