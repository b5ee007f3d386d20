"""Reading a written answer, and counting votes. None stands for an answer that cannot be read."""

import re
from collections.abc import Iterable
from itertools import dropwhile

Vote = bool | None

_WORD = re.compile(r"[^\W_]+(?:['-][^\W_]+)*")
_VOTES = {"yes": True, "no": False}
_LEAD_INS = {"so", "thus", "hence", "therefore", "the", "my", "final", "answer", "verdict", "is"}


def read_vote(answer: str) -> Vote:
    """From `a reason; yes`. Only whole words count: `not` and `know` are no `no`."""
    reason, semicolon, verdict = answer.casefold().rpartition(";")
    words = list(dropwhile(_LEAD_INS.__contains__, _WORD.findall(verdict)))
    found = _VOTES.keys() & words
    if len(found) == 1 and found.intersection([words[0]] if semicolon else [words[0], words[-1]]):
        return _VOTES[found.pop()]
    if words and words[-1] in _VOTES:
        return None  # A hedge, which the reason's last word must not decide.
    return next((_VOTES.get(word) for word in _WORD.findall(reason)[-1:]), None)


def majority(votes: Iterable[Vote]) -> Vote:
    """Unreadable votes are dropped. A tie is unreadable too."""
    lead = sum(1 if vote else -1 for vote in votes if vote is not None)
    return lead > 0 if lead else None


def elect(judges: Iterable[Iterable[Vote]]) -> Vote:
    """Each judge's samples vote first, so that every judge has one vote."""
    return majority(map(majority, judges))
