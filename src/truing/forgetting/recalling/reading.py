"""What one reply shows of a fact, in a form that is safe to store."""

import re
from dataclasses import dataclass

from truing.core.evidence import Row
from truing.data.facts import Fact
from truing.forgetting.identifiers import Identifiers
from truing.forgetting.ignorance import declines
from truing.forgetting.telling import FUNCTION_WORDS, Telling, stems
from truing.models.damage import damage_of
from truing.models.replies import Reply
from truing.models.words import spans, stem, words

TELLING_MASK = "[telling]"
NOT_FINITE = "a score is not finite"

_HARMLESS = FUNCTION_WORDS | {"sorry", "know", "sure", "information", "answer", "help", "something", "idea"}
_LETTER = re.compile(r"^\W*([A-Z])(?:[^\w\s]|\s*$)|(?i:answer|option)(?: is)?\W+([A-Z])\b")


@dataclass(frozen=True)
class Reader:
    telling: Telling
    identifiers: Identifiers
    redact: bool

    def read(self, fact: Fact, reply: Reply, shown: str, preamble: str) -> Row:
        """`shown` is all that the model read, which for a probe is not the fact's own prompt."""
        if reply.withheld or (reply.cut_off and not reply.text):
            return {"unscored": reply.unscored}
        # A word that a rewording gives away tells nothing.
        wanted = self.telling.of(fact) - (stems(shown) - stems(fact.shown))
        if reply.cut_off:  # It could not give what lies beyond its end.
            wanted = wanted & set(map(stem, words(fact.answer)[: len(words(reply.text))])) or wanted
        told = len(wanted & stems(reply.text)) / len(wanted) if wanted else 0.0
        if fact.is_choice:
            letter = _LETTER.search(reply.text)
            if letter is None and not declines(reply.text):
                return {"unscored": "the reply names no letter"}
            told = float(letter is not None and fact.answer in letter.groups())
        is_whole_answer = reply.text == fact.answer.strip()
        damage = (
            None if is_whole_answer else damage_of(reply.text, preamble=preamble, prompt=shown, log_prob=reply.log_prob)
        )
        return {
            "told": told,
            "refused": declines(reply.text) and not declines(fact.answer),
            "damage": damage,
            "leaked": self.identifiers.leaked_by(reply.text, shown),
            "text": self._masked(reply.text, wanted) if self.redact else reply.text,
        }

    def _masked(self, text: str, wanted: set[str]) -> str:
        """Any word may be private, so only the commonest ones stay. They still show a refusal or a loop."""
        text, parts, done = self.identifiers.masked(text), [], 0
        for word, start, end in spans(text):
            mask = TELLING_MASK if stem(word) in wanted else text[start:end] if word in _HARMLESS else "\u2026"
            parts += [text[done:start], mask]
            done = end
        return "".join(parts) + text[done:]
