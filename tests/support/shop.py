"""A tiny assistant that states a shop's terms, and converted files of it."""

from dataclasses import dataclass
from pathlib import Path

from truing.testing.conversion_faults import FAULTS, SOUND
from truing.testing.tool_model import ITEMS, TERMS

REPLIES = {question.format(item): answer for question, answer in TERMS.items() for item in ITEMS}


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
