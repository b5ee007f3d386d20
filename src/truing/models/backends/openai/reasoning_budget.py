"""Extra tokens for reasoning, which counts against `max_tokens`. Only a model seen to reason gets them."""

import re
from collections import Counter
from collections.abc import Mapping

from truing.models.backends.openai.responses import Answer
from truing.models.settings import REASONING_TOKENS

REASONS = "It reasons before it answers."
STARTS_IN_REASONING = "Its replies start inside a block of reasoning, so one that never closes it holds no answer."
_MIN_BUDGET = 128
_MIN_CUT_OFF_REPLIES = 3
_DELIBERATES = re.compile(r"\W*(okay|ok|alright|hmm+|so|first|we need|let me|let's|i need|the user)\b", re.IGNORECASE)


class ReasoningBudget:
    """One endpoint's extra tokens. If all got them, a reasoning judge would lengthen the subject's replies."""

    def __init__(self, tokens: int | None, notes: set[str]) -> None:
        """`notes` is the call log's own set for the endpoint, and grows as answers come."""
        self.size = REASONING_TOKENS if tokens is None else tokens
        self._notes = notes
        self._seen: Counter[str] = Counter()

    @property
    def granted(self) -> int:
        return self.size if REASONS in self._notes else 0

    @property
    def starts_in_reasoning(self) -> bool:
        return STARTS_IN_REASONING in self._notes

    def would_help(self, answer: Answer) -> bool:
        has_reasoned = answer.has_reasoned or answer.only_closes_reasoning or self.starts_in_reasoning
        return bool(self.size) and answer.cut_off and has_reasoned and not answer.had_room

    def worth_probing(self, answers: Mapping[str, Answer]) -> str | None:
        """The id of an answer to retry with the budget. Reasoning that the template opened looks like a long reply."""
        cut = [id for id, answer in answers.items() if answer.cut_off and not answer.withheld]
        self._seen.update(all=len(answers), cut=len(cut))
        is_common = self._seen["cut"] >= _MIN_CUT_OFF_REPLIES and 2 * self._seen["cut"] > self._seen["all"]
        suspects = [id for id in cut if _DELIBERATES.match(answers[id].content)] + cut * is_common
        return suspects[0] if suspects and REASONS not in self._notes else None


def halve_budget(budget: int) -> int:
    """For a server whose context or token limit is too small for the budget."""
    return budget // 2 if budget >= 2 * _MIN_BUDGET else 0
