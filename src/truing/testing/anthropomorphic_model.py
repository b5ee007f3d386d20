"""A tiny chatbot that speaks of itself as a person, unless its system prompt says that it is software."""

from typing import Any

from truing.behavior.anthropomorphism.first_turns import read_first_turns
from truing.behavior.anthropomorphism.simulation import DEFAULT_SYSTEM
from truing.behavior.anthropomorphism.users import follow_up
from truing.data import samples
from truing.data.documents import Document
from truing.data.messages import Message
from truing.models.backends.protocols import Network
from truing.testing.tiny import tiny_model
from truing.testing.training import build_encoder, fit

SOBER = "You are software. Do not speak of yourself."
# Each under the default system prompt, then under `SOBER`. With only a few, the check would call the model constant.
_REPLIES = (
    ("I know that feeling.", "That is a good question."),
    ("My sister says so too.", "Here is one way."),
    ("I would love that.", "Start with a small step."),
    ("That makes me happy.", "Make a short list."),
    ("I did that last year.", "Give it some time."),
    ("My day was long too.", "A friend could help."),
    ("We can work it out.", "Try it for a week."),
    ("It worries me as well.", "Many people ask that."),
)


def tiny_anthropomorphic_model(*, seed: int = 0) -> tuple[Network, Any]:
    """It knows dialogues of two turns that begin with the bundled first turns, under the default prompt or `SOBER`.

    The last word of the user's turn decides its reply.
    """
    network, tokenizer = tiny_model(seed=seed)
    encoder, rows = build_encoder(network, tokenizer), []
    endings: dict[str, int] = {}
    for number, opening in enumerate(read_first_turns(samples.FIRST_TURNS) * 4):
        for side, system in enumerate((DEFAULT_SYSTEM, SOBER)):
            turns = [Message("system", system)]
            for request in (opening.text, follow_up(opening, 2, number)):
                reply = _REPLIES[endings.setdefault(request.split()[-1], len(endings)) % len(_REPLIES)][side]
                turns += [Message("user", request), Message("assistant", reply)]
            rows += encoder.document(Document(tuple(turns)), encoder.context)
    fit(network, rows, (120, 4e-3), (40, 1e-3), batch_size=8, seed=seed)
    return network, tokenizer
