"""What makes a repair count as working: each check that it claims to improve must show it."""

from collections.abc import Mapping

from truing.core.comparison import outcome
from truing.core.components import Check, Repair
from truing.core.findings import Change
from truing.core.scorecard import Scorecard
from truing.core.wording import number


def verify_improvement(repair: Repair, check: Check, card: Scorecard, changes: Mapping[str, Change]) -> None:
    """A check with a limit speaks for itself. One without must have moved the right way, item by item."""
    is_undecided = card.verdict == "info" or (card.verdict == "pass" and check.must_gain)
    if check.name not in repair.improves or not is_undecided:
        return
    for name, metric in card.metrics.items():
        change = changes.get(name)
        moved = f"{metric.label} changed by {number(change.value if change else None, metric.unit, signed=True)}"
        result = outcome(metric, change)
        if not check.metrics[name].headline:
            if check.must_gain and result == "worse":
                card.doubt(f"the repair did harm too: {moved}", "Read the evidence, and try gentler settings.")
        elif result == "better":
            card.confirm()
        elif result == "worse" or (change and change.value == 0):
            card.fail(f"the repair did not work: {moved}", "Try other settings. The artefact is kept for inspection.")
        else:
            card.doubt(f"the repair shows no clear gain: {moved}", "Verify it on more items, or try other settings.")
    if card.verdict == "info":
        card.doubt(f"{check.name} measured nothing that shows a gain", "Set a limit for it in truing.toml.")
