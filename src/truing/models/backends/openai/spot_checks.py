"""Detecting a change of model behind an endpoint, by repeating logged requests. A server may vary a little."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations

from truing.core.evidence import SERVER_FAILED
from truing.models.backends.openai.requests import Request
from truing.models.backends.openai.responses import Answer
from truing.models.text.words import Phrase, words

_MAX_REQUESTS = 8
_FURTHER_ROUNDS = 2
_MIN_OVERLAP = 0.4
"""The share of words below which two replies differ grossly."""
_CLEARLY_MORE = 0.2


def choose_requests(requests: Sequence[Request]) -> list[Request]:
    """Evenly spaced over the run. Greedy requests are preferred, unless the health check is the only one."""
    greedy = [request for request in requests if not request.sampling.get("temperature")]
    pool = greedy if len(greedy) > 1 else requests
    size = min(_MAX_REQUESTS, len(pool))
    return [pool[(2 * place + 1) * len(pool) // (2 * size)] for place in range(size)]


def count_changed(kept: Sequence[Answer], ask_again: Callable[[], Sequence[Answer]]) -> int:
    """How many of the answers are now others, if that is enough to show another model. Otherwise 0.

    Answers that seem to differ are asked twice more, to tell a change from the server's own variation.
    """
    rounds = [ask_again()]
    if not _count_changed_in(kept, rounds):
        return 0
    return _count_changed_in(kept, [*rounds, *(ask_again() for _ in range(_FURTHER_ROUNDS))])


def _count_changed_in(kept: Sequence[Answer], rounds: Sequence[Sequence[Answer]]) -> int:
    checked = gross = stable = erratic = varying = 0
    for old, *given in zip(kept, *rounds, strict=True):
        if not (new := [answer for answer in given if SERVER_FAILED not in (answer.withheld or "")]):
            continue
        with_old = max(_overlap(old, answer) for answer in new)
        among_new = min((_overlap(*pair) for pair in combinations(new, 2)), default=1.0)
        checked += 1
        gross += with_old < _MIN_OVERLAP <= among_new and among_new - with_old > _CLEARLY_MORE
        stable += with_old < 1 and among_new == 1
        varying += among_new < 1
        erratic += among_new < _MIN_OVERLAP
    is_another = gross - erratic >= math.ceil(checked / 4) or 2 * (stable - erratic) > checked
    is_another |= bool(gross) and not varying  # A server that repeats itself exactly has no reason to differ at all.
    return max(gross, stable) if is_another else 0


def _overlap(one: Answer, other: Answer) -> float:
    """Dice's coefficient on their words. A reply that was cut off is compared as far as it goes."""
    (short, first), (long, _) = sorted(((_words(answer), answer) for answer in (one, other)), key=lambda x: len(x[0]))
    if first.cut_off and short:
        long = long[: len(short)]
    return 2 * (Counter(short) & Counter(long)).total() / (len(short) + len(long)) if long else 1.0


def _words(answer: Answer) -> Phrase:
    reply = answer.as_reply(starts_in_reasoning=False)
    return words(reply.text or reply.withheld or "")
