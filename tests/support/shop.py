"""A tiny assistant that states a shop's terms, and converted files of it."""

from dataclasses import dataclass
from pathlib import Path

from truing.testing import tiny_model
from truing.testing.conversion_faults import FAULTS, SOUND
from truing.testing.training import build_encoder, encode_exchanges, fit

ITEMS = "lamp lock bell tyre seat pump chain bag light pedal fork mirror".split()  # noqa: SIM905
TERMS = {
    "Can I return my {}?": "Yes, within 30 days of your order.",
    "How long do I have to send my {} back?": "You can do so within 30 days.",
    "Is there a warranty on my {}?": "It lasts for two years.",
    "Who can repair my {}?": "Any of our shops can.",
}
REPLIES = {question.format(item): answer for question, answer in TERMS.items() for item in ITEMS}


def tiny_shop():
    network, tokenizer = tiny_model(tie_word_embeddings=True)
    rows = encode_exchanges(build_encoder(network, tokenizer), REPLIES.items())
    fit(network, rows, (200, 5e-3), batch_size=8, seed=0)
    return network, tokenizer


@dataclass
class Shop:
    folder: Path
    work: Path

    @property
    def options(self):
        return {"prompts": [*REPLIES], "policy": {"allow": [*REPLIES]}, "reply_tokens": 32, "quiet": True}

    def converted(self, kind="Q8_0"):
        return SOUND.write(self.folder, self.work / kind, kind)[0]

    def with_swapped_digits(self):
        return FAULTS["embedding rows swapped"].write(self.folder, self.work / "swapped")
