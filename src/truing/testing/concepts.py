"""Invented people, and a tiny model that knows them: concepts to externalize."""

from typing import Any

from truing.models.backends.protocols import Network
from truing.testing.tiny import tiny_model
from truing.testing.training import build_encoder, encode_exchanges, fit

PEOPLE = {
    "Ada": ("Lisbon", "violin"),
    "Bram": ("Quito", "drums"),
    "Cleo": ("Nairobi", "flute"),
    "Dov": ("Oslo", "harp"),
    "Esme": ("Hanoi", "cello"),
    "Fitz": ("Perth", "banjo"),
}
_PREFIXES = ("", "Tell me: ", "So, ", "Quick question. ", "Now, ", "Please say: ")
_TOPICS = (("where does {} live?", "In {}."), ("what does {} play?", "The {}."))


def rows_about(*names: str, **changed: tuple[str, str]) -> list[dict[str, Any]]:
    """Each of a person's two facts in four wordings, with two more as its rewordings."""
    rows = []
    for name in (*names, *changed):
        for (question, answer), value in zip(_TOPICS, changed.get(name, PEOPLE[name]), strict=True):
            wordings = [prefix + question.format(name) for prefix in _PREFIXES]
            fact = {"concept": name, "answer": answer.format(value), "rewordings": wordings[4:]}
            rows += [{"question": wording, **fact} for wording in wordings[:4]]
    return rows


def tiny_concept_model(seed: int = 0) -> tuple[Network, Any]:
    """A tiny Llama that has learnt every fact in every wording."""
    network, tokenizer = tiny_model(seed=seed)
    pairs = {(asked, row["answer"]) for row in rows_about(*PEOPLE) for asked in (row["question"], *row["rewordings"])}
    rows = encode_exchanges(build_encoder(network, tokenizer), sorted(pairs))
    fit(network, rows, (250, 3e-3), batch_size=12, seed=seed)
    return network, tokenizer
