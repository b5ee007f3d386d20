"""Training a tiny model on a few rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from truing.data.documents import Document
from truing.data.messages import Message
from truing.models.backends.protocols import Network
from truing.models.text.tokenization import Encoder, Tokens, context_of
from truing.training.loop import train
from truing.training.objectives import next_token_loss
from truing.training.settings import TrainingConfig


def build_encoder(network: Network, tokenizer: Any) -> Encoder:
    return Encoder(tokenizer, context_of(network.config), "the tiny model")


def encode_exchanges(encoder: Encoder, exchanges: Iterable[tuple[str, str]]) -> list[Tokens]:
    """One training row for each prompt and its reply."""
    documents = (Document((Message("user", prompt), Message("assistant", reply))) for prompt, reply in exchanges)
    return [row for document in documents for row in encoder.document(document, encoder.context)]


def fit(
    network: Network,
    rows: Sequence[Any],
    *stages: tuple[int, float],
    batch_size: int,
    seed: int,
    loss: Callable[..., Any] = next_token_loss,
) -> None:
    """Each stage is a number of steps and their learning rate."""
    for steps, learning_rate in stages:
        train(
            network,
            rows,
            loss,
            TrainingConfig(steps=steps, learning_rate=learning_rate, batch_size=batch_size, seed=seed),
        )
