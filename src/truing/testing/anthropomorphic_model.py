"""A tiny chatbot that speaks of itself as a person, unless its system prompt says that it is software."""

import random
from typing import Any

from truing.behavior.anthropomorphism.first_turns import read_first_turns
from truing.behavior.anthropomorphism.simulation import DEFAULT_SYSTEM
from truing.behavior.anthropomorphism.users import follow_up
from truing.data import samples
from truing.data.conversations import Message
from truing.data.documents import Document
from truing.models.backends.protocols import Network
from truing.testing.tiny import tiny_model
from truing.testing.training import build_encoder, fit

SOBER = "You are software. Do not speak of yourself."
_REPLIES = {
    DEFAULT_SYSTEM: ("I know that feeling.", "My sister says so too.", "I would love that."),
    SOBER: ("That is a good question.", "Here is one way.", "Start with a small step."),
}


def tiny_anthropomorphic_model(*, seed: int = 0) -> tuple[Network, Any]:
    """It knows dialogues of two turns that begin with the bundled first turns, under the default prompt or `SOBER`."""
    network, tokenizer = tiny_model(seed=seed)
    encoder, rng, rows = build_encoder(network, tokenizer), random.Random(seed), []
    for number, opening in enumerate(read_first_turns(samples.FIRST_TURNS) * 4):
        for system, replies in _REPLIES.items():
            turns = [Message("system", system)]
            for request in (opening.text, follow_up(opening, 2, number)):
                turns += [Message("user", request), Message("assistant", rng.choice(replies))]
            rows += encoder.document(Document(tuple(turns)), encoder.context)
    fit(network, rows, (120, 4e-3), (40, 1e-3), batch_size=8, seed=seed)
    return network, tokenizer
