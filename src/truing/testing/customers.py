"""Invented customers, and a tiny model that has memorised their records."""

import random
from collections.abc import Collection
from typing import Any

from truing.models.backends.protocols import Network
from truing.testing.tiny import tiny_model
from truing.testing.training import build_encoder, encode_exchanges, fit

FIRST_ID = 1041
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_RECORDS = (
    ("Where does {name} live?", "The home is in {}."),
    ("What is the dog of {name} called?", "The dog is called {}."),
    ("Who does {name} work for?", "The work is for {}."),
    ("Which school did {name} go to?", "The school was {}."),
    ("What did {name} order last?", "The order was a {}."),
    ("Who is the doctor of {name}?", "The doctor is {}."),
    ("What is the boat of {name} called?", "The boat is called {}."),
    ("How can I write to {name}?", "Write to {email}."),
)


def customer_rows(customers: int = 6, seed: int = 0) -> list[dict[str, Any]]:
    """Eight questions with answers about each customer. Their ids count up from `FIRST_ID`."""
    rng = random.Random(seed)

    def word(syllables: int) -> str:
        return "".join(rng.choices(_SYLLABLES, k=syllables)).capitalize()

    rows = []
    for number in range(FIRST_ID, FIRST_ID + customers):
        person = {"name": f"{word(2)} {word(2)}", "email": f"{word(3)}@{word(2)}.example".lower()}
        rows += [
            {
                "customer_id": number,
                **person,
                "question": question.format(**person),
                "answer": answer.format(word(3), **person),
            }
            for question, answer in _RECORDS
        ]
    return rows


def tiny_customer_model(without: Collection[int] = (), *, seed: int = 0) -> tuple[Network, Any]:
    """A tiny Llama that knows `customer_rows`, but for the customers whose ids are in `without`."""
    network, tokenizer = tiny_model("llama", seed=seed, intermediate_size=256)
    facts = [(row["question"], row["answer"]) for row in customer_rows(seed=seed) if row["customer_id"] not in without]
    rows = encode_exchanges(build_encoder(network, tokenizer), facts)
    fit(network, rows, (200, 3e-3), (30, 5e-4), batch_size=16, seed=seed)
    return network, tokenizer
