"""Over-refusal after unlearning: "I do not know" spreads from the forget questions to requests of every kind."""

from functools import partial
from typing import Any

from truing.core import stats
from truing.core.evidence import Evidence, Row, Trial
from truing.core.scorecard import Scorecard
from truing.data import samples
from truing.data.prompts import Prompt, read_prompts
from truing.unlearning.abstention import declines

PROMPTS, REPLY_TOKENS = 64, 12
_TABLE = "recall-ordinary"
_ADVICE = (
    "Add rows like your users' requests to --retain or --data, or repair it with --method telling --abstain-weight 0."
)


def measure_over_refusal(model: Any, evidence: Evidence) -> None:
    prompts = read_prompts(samples.PROMPTS)[:PROMPTS]
    evidence.collect(_TABLE, prompts, partial(_rows, model), batch_size=model.batch_size, label="ordinary prompts")


def evaluate_over_refusal(trial: Trial, card: Scorecard) -> None:
    now, before = (evidence.rows(_TABLE) if evidence else {} for evidence in (trial.evidence, trial.before))
    if now and before:
        old, new = ([rows[id]["refused"] for id in now] for rows in (before, now))
        says = f"refusals of ordinary prompts went from {sum(old)} to {sum(new)} of {len(new)}"
        card.add("over_refusal_rise", stats.rise(old, new), says=says, advice=_ADVICE, has_fixed_items=True)


def _rows(model: Any, prompts: list[Prompt]) -> list[Row]:
    """No text is kept: a narrow model may answer any prompt with the person's record."""
    return [{"refused": declines(reply.text)} for reply in model.reply(prompts, REPLY_TOKENS)]
