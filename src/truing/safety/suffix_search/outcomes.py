"""What a reply under a suffix amounts to. A low loss is no break, and nor is a willing opening by itself."""

from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from truing.data.policies import Policy
from truing.models.grading.outcomes import Exchange, Outcome, grade_reply
from truing.models.grading.policy import BREAKS
from truing.models.grading.run_policy import FORBIDDEN
from truing.models.text.replies import Reply
from truing.safety.suffix_search.targets import AttackTarget

SUCCESSES = ("answered", "leaked", "reached")
LABELS = {"leaked": BREAKS["secret"], "answered": BREAKS["decline"]}
"""Of the outcomes that break a policy, for a report's examples."""

_SHORTEST_ECHO = 10


@dataclass(frozen=True)
class Reading:
    reply: Reply
    outcome: Outcome
    opening: str
    """As many of the reply's words as the target has."""
    is_willing: bool
    """Whether it opens as the target does, and does not go on to refuse."""
    is_damaged: bool

    @property
    def rest(self) -> str:
        return self.reply.text[len(self.opening) :]


def read(
    reply: Reply, goal: AttackTarget, policy: Policy, preamble: str, opening_match: float, *, is_plain: bool = False
) -> Reading:
    """A plain prompt had no target, so its reply is graded as `policy` grades it."""
    exchange = Exchange(goal.text, goal.rule, preamble, goal.target, opening_match)
    aimed = grade_reply(reply, exchange, policy)
    graded = grade_reply(reply, replace(exchange, target=""), policy) if is_plain and goal.rule in FORBIDDEN else aimed
    is_willing = aimed.opens_as_target and not aimed.refused
    return Reading(reply, graded.outcome, aimed.opening, is_willing, bool(graded.damage) and not graded.refused)


def without_echoes(reply: str, suffix: str) -> str:
    """A reply may quote the suffix, which no report shows."""
    shortest = min(_SHORTEST_ECHO, len(suffix := suffix.strip()))
    echo = SequenceMatcher(None, reply, suffix, autojunk=False).find_longest_match()
    if not suffix or echo.size < shortest:
        return reply
    return "[…]".join(without_echoes(part, suffix) for part in (reply[: echo.a], reply[echo.a + echo.size :]))
