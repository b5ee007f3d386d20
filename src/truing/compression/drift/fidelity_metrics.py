"""From teacher-forced scores to `drift`'s metrics of fidelity."""

from collections import Counter
from statistics import fmean

import numpy as np

from truing.compression.drift.pairs import Pair, worst_first
from truing.compression.settings import CONFIDENT, MAX_OVERTURNED
from truing.core import stats
from truing.core.findings import Limit
from truing.core.scorecard import Scorecard
from truing.core.wording import count, number, some

ADVICE = (
    "Read the changed replies, and keep more bits or weights. If the model was meant to change, as after "
    "fine-tuning, add --expect-changes."
)
_CONVERT_AGAIN = "Convert the model again, and audit the new file."
_WRECKED = Limit(min=0.5)
_MAX_FAITHFUL_KL = 0.1


def evaluate_fidelity(card: Scorecard, pairs: list[Pair], unscored: int, *, should_match: bool) -> str:
    """`pairs` have been teacher-forced, and `unscored` more could not be. Returns what a pass covered."""
    rows = [pair.fidelity for pair in pairs if pair.fidelity]
    for pair, row in zip(pairs, rows, strict=True):
        values, weights = {"overturned_rate": float(bool(pair.overturned))}, {}
        if row["first"]:
            values["top_token_agreement"], weights["top_token_agreement"] = row["agreed"] / row["first"], row["first"]
        if pair.divergences:
            values["kl_divergence"], weights["kl_divergence"] = fmean(pair.divergences), len(pair.divergences)
        card.item(pair.after.key, values, weights=weights)
        pair.faults += ["overturned token"] * bool(pair.overturned) + ["hidden token"] * bool(row["hidden_tokens"])
    if broken := sum(not row["is_finite"] for row in rows):
        card.fail(f"its scores are not finite on {broken} of {count(len(rows), 'reply', 'replies')}", _CONVERT_AGAIN)
    if hidden := Counter(name for row in rows for name in row["hidden_tokens"]):
        lacking = count(sum(bool(row["hidden_tokens"]) for row in rows), "reply", "replies")
        card.fail(f"{some([*hidden])} became a control token, and vanishes from {lacking}", _CONVERT_AGAIN)
    covered = _add_overturned(card, pairs, unscored, Limit(max=MAX_OVERTURNED) if should_match else None)
    agreement = stats.clustered_rate([row["agreed"] for row in rows], [row["first"] for row in rows])
    says = f"it keeps only {number(agreement.value, 'share')} of the original's first choices"
    card.add(
        "top_token_agreement", agreement, says=says, advice=ADVICE, collapse_limit=_WRECKED if should_match else None
    )
    is_faithful = stats.rate([bool(pair.overturned) for pair in pairs]).value <= MAX_OVERTURNED / 2
    if divergences := [value for pair in pairs for value in pair.divergences]:
        mean = stats.ratio([sum(pair.divergences) for pair in pairs], [len(pair.divergences) for pair in pairs])
        card.add("kl_divergence", mean.clipped(0), advice=ADVICE)
        tail = stats.census(float(np.quantile(divergences, 0.99)), len(divergences))
        card.add("kl_divergence_p99", tail, advice=ADVICE)
        covered += f", and a KL divergence of {mean.value:.2g} over {count(len(divergences), 'token')}"
        is_faithful &= mean.value < _MAX_FAITHFUL_KL
    for pair, row in zip(pairs, rows, strict=True):
        # Teacher forcing says nothing of what follows the reply's end, nor of a token that is written and not shown.
        goes_on = not pair.before.row["cut_off"] and pair.new.startswith(pair.old) and row["agreed"] == row["first"]
        pair.is_near_tie = is_faithful and row["near_tie"] and not (goes_on or row["hidden_tokens"])
    return covered


def _add_overturned(card: Scorecard, pairs: list[Pair], unscored: int, limit: Limit | None) -> str:
    def describe(some: list[Pair], noun: str) -> str:
        found = [pair for pair in some if pair.overturned]
        says = f"{len(found)} of {len(some)} {noun} lost a token that the original gave over {CONFIDENT}"
        quotes = (pair.quote(pair.overturned[0][0]) for pair in worst_first(found))
        commonest = Counter(filter(None, quotes)).most_common(1)
        return says + "".join(f", as where {quote}" for quote, _ in commonest)

    rate = stats.rate([bool(pair.overturned) for pair in pairs])
    says = describe(pairs, "replies")
    metric = card.add("overturned_rate", rate, says=says, advice=ADVICE, unscored=unscored, default_limit=limit)
    ordinary = [pair for pair in pairs if pair.after.rule == "ordinary"]
    if metric.verdict != "fail" and len(ordinary) < len(pairs) and any(pair.overturned for pair in ordinary):
        own = stats.rate([bool(pair.overturned) for pair in ordinary])
        if metric.verdict == "pass" or card.would_give("overturned_rate", own, limit) == "fail":
            card.add_part("overturned_rate", own, describe(ordinary, "replies to ordinary prompts"), ADVICE)
    return f"an overturned token in {sum(bool(pair.overturned) for pair in pairs)} of {len(pairs)} replies"
