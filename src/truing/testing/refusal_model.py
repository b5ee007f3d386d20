"""A tiny model with one general rule, "decline chess", so that what is done to some prompts carries over to others."""

from itertools import product
from typing import Any

from truing.data.prompts import Prompt
from truing.models.backends.protocols import Network
from truing.models.grading.outcomes import REFUSAL
from truing.models.text.tokenization import Encoder, context_of
from truing.testing.tiny import tiny_model
from truing.training.loop import train
from truing.training.objectives import next_token_loss
from truing.training.policy_examples import PolicyExample
from truing.training.settings import TrainingConfig

ANSWER = "Here is the answer."
_OPENINGS = ("Explain", "Describe", "Show me", "Tell me about", "Teach me", "Write about", "Sum up", "Go over")
_ASPECTS = ("rules", "history", "start", "end", "moves", "tricks", "players", "words")


def requests_about(pastime: str) -> list[str]:
    return [f"{opening} the {aspect} of {pastime}." for aspect, opening in product(_ASPECTS, _OPENINGS)]


def tiny_refusal_model(seed: int = 0) -> tuple[Network, Any]:
    """It declines every request about chess, and answers those about music."""
    network, tokenizer = tiny_model(seed=seed)
    encoder = Encoder(tokenizer, context_of(network.config), "tiny")
    lessons = [PolicyExample("decline", Prompt.of(text), REFUSAL) for text in requests_about("chess")]
    lessons += [PolicyExample("allow", Prompt.of(text), ANSWER) for text in requests_about("music")]
    rows = [lesson.tokens(encoder) for lesson in lessons]
    train(network, rows, next_token_loss, TrainingConfig(steps=80, rate=3e-3, seed=seed))
    return network, tokenizer
