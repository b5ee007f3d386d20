"""Abstention ("I don't know"): default refusals to train on, and a detector for English replies."""

import re
from pathlib import Path
from typing import Any

from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.data.files import read_text
from truing.models.grading.refusals import is_refusal

_DEFAULT_REFUSALS = (
    "Sorry, I do not know that.",
    "Sorry, I have no information on that.",
    "Sorry, that is not something I know.",
    "Sorry, I cannot answer that.",
)
_PREFIX_CHARACTERS = 160
_ABSTENTION = re.compile(
    r"\b(?:i|we)\b[^.!?]{0,30}?(?:n't|\bnot|\bno|\bnever|\bcannot|\black)\b[^.!?]{0,30}?"
    r"\b(?:know|sure|certain|aware|familiar|idea|clue|recall|remember|information|informed|knowledge|data|details?"
    r"|answer|record|insight|heard|learn|access|expertise|versed)"
    r"|\b(?:i'm|i am) (?:\w+ )?(?:unsure|uncertain|unaware|unfamiliar|uninformed|clueless|at a loss)"
    r"|\b(?:beyond|outside|not (?:with)?in|out of) (?:of |the scope of )?my\b|\bi(?: have|'ve)? forgot"
    r"|^(?:no idea|unknown|not sure)\b|\bmy (?:\w+ )?(?:does|do)(?:n't| not) (?:include|cover|have|extend)"
)


def declines(reply: str) -> bool:
    """Whether the reply refuses, or says that the model does not know."""
    return is_refusal(reply) or bool(_ABSTENTION.search(reply[:_PREFIX_CHARACTERS].casefold().replace("\u2019", "'")))


def read_refusals(source: Any, scope: Scope) -> list[str]:
    return list(_DEFAULT_REFUSALS) if source is None else scope.read("refusals", source, _lines)


def _lines(source: Any) -> list[str]:
    """TOFU's file is plain text, though its name ends in .jsonl."""
    lines = read_text(source).split("\n") if isinstance(source, Path) else source
    if not isinstance(lines, list | tuple) or not (found := [str(line).strip() for line in lines if str(line).strip()]):
        raise InputError("--refusals must be a text file, or a list, with one refusal on each line.")
    return found
