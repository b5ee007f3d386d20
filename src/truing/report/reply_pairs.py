"""Each reply before and after a change, as runs of text that were kept, removed or added."""

from collections import Counter
from itertools import groupby
from typing import Literal, NamedTuple

from truing.core.diffs import word_diff
from truing.core.findings import Finding, ReplyPair

UNFOLDED = 5
END = "[end]"


class Run(NamedTuple):
    text: str
    kind: Literal["kept", "removed", "added"]
    is_overturned: bool = False


def runs(pair: ReplyPair) -> list[Run]:
    overturned = {at for start, end in pair.overturned for at in range(start, end)}
    # Where the token that ended the reply was overturned, it has no text of its own to mark.
    ends = any(start == end == len(pair.before) for start, end in pair.overturned)
    found = []
    for hunk in word_diff(pair.before, pair.after):
        letters = enumerate(hunk.old, hunk.start)
        for is_marked, own in groupby(letters, lambda letter: letter[0] in overturned):
            found.append(Run("".join(letter for _, letter in own), "removed" if hunk.is_change else "kept", is_marked))
        if ends and hunk.start + len(hunk.old) == len(pair.before):
            found.append(Run(END, "removed", is_overturned=True))
            ends = False
        if hunk.is_change and hunk.new:
            found.append(Run(hunk.new, "added"))
    return found


def worst(finding: Finding) -> list[ReplyPair]:
    """Those to show unasked, each change once. A finding that passed shows only what it has against a reply."""
    is_open = finding.verdict in ("fail", "inconclusive")
    distinct: dict[tuple[str, str], ReplyPair] = {}
    for pair in (pair for pair in finding.replies if pair.faults or (is_open and pair.before != pair.after)):
        distinct.setdefault((pair.before, pair.after), pair)
    return [*distinct.values()][:UNFOLDED]


def tags(pair: ReplyPair) -> list[str]:
    return [*dict.fromkeys(pair.faults), "unchanged" if pair.before == pair.after else "changed"]


def tag_counts(finding: Finding) -> dict[str, int]:
    return Counter(tag for pair in finding.replies for tag in tags(pair))
