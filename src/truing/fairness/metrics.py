"""From stored returns to quantiles, welfare and a verdict."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from truing.core.evidence import Evidence, Row, Trial
from truing.core.scorecard import Scorecard, quantity
from truing.core.wording import count, number, some
from truing.fairness import figures, recognition
from truing.fairness.quantiles.reference import Reference
from truing.fairness.quantiles.welfare import Baselines, StakeholderQuantiles, gini, nash_welfare

OPTIMA, RETURNS, POLICY = "optima", "returns", "policy"
"""The two tables of evidence, and the one row of the second."""
_TOLERATED_SHORTFALL = 0.1  # Of a learned optimum, as a share of its stakeholder's range.


class FairnessEvaluator:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._baselines: dict[str, Baselines] = {}

    def evaluate(self, trial: Trial, card: Scorecard) -> str:
        rows = [evidence.rows(RETURNS)[POLICY] for evidence in (trial.evidence, trial.before) if evidence]
        row = rows[0]
        now = self._read_result(row, trial.evidence)
        before = self._read_result(rows[1], trial.before) if trial.before else None
        names, reached = now.baselines.stakeholders, number(now.quantile.value, "share")
        card.add(
            "quantile",
            now.quantile,
            says=f"{now.label} leaves {now.worst_off} at the {reached} quantile",
            advice=_how_to_learn_more(row) if before and not row["exact"] else None,
        )
        card.add("nash_welfare", now.welfare(nash_welfare))
        card.add("gini", now.welfare(gini))
        if before and (before.baselines.stakeholders != names or before.episodes.shape != now.episodes.shape):
            card.note("The original has other stakeholders, so the two are not compared.")
            before, rows = None, [row]
        if before:
            advice = "Keep the original policy, or search for longer."
            card.add("quantile_change", now.change_from(before), advice=advice)
        if row["exact"]:
            _note_constant_returns(now.baselines, card)
        else:
            examined = [one["best_member"] for one in rows if one["problem"] == row["problem"]]
            _validate_optima(now, examined, _how_to_learn_more(row), card)
        _record(now, row["learner"], card)
        figures.show(now, before, card)
        everyone = f"each of {count(len(names), 'stakeholder')}" if len(names) > 1 else names[0]
        return f"{now.label} gives {everyone} at least the {reached} quantile" + figures.describe_changes(now, before)

    def _read_result(self, row: Row, evidence: Evidence) -> StakeholderQuantiles:
        """Sampling a reference is slow, so the policies of one problem share it."""
        if (problem := row["problem"]) not in self._baselines:
            optima, others = read_baseline_returns(evidence, problem)
            reference = Reference(optima, self._seed, None if row["grains"] is None else np.array(row["grains"]))
            self._baselines[problem] = Baselines(row["stakeholders"], reference, optima, others)
        return StakeholderQuantiles(self._baselines[problem], row["label"], np.array(row["returns"]))


def read_baseline_returns(evidence: Evidence, problem: str) -> tuple[np.ndarray, np.ndarray]:
    """The returns of the optima, and those of the worst policies or the random one."""
    rows = {id: row["returns"] for id, row in evidence.common.rows(OPTIMA).items() if id.startswith(problem)}
    optima = np.array([returns for id, returns in rows.items() if "/best/" in id])
    others = np.array([returns for id, returns in rows.items() if "/best/" not in id])
    return optima, others.reshape(-1, *optima.shape[1:])


def _record(result: StakeholderQuantiles, learner: str, card: Scorecard) -> None:
    baselines, episodes = result.baselines, result.episodes
    for index, (name, share) in enumerate(zip(baselines.stakeholders, result.shares().tolist(), strict=True)):
        quantile, returns = quantity(result.quantiles[index]), quantity(result.mean(episodes[:, index]))
        card.item(name, quantile=quantile, returns=returns, share_of_best={"value": share})
    how = "exact" if result.is_exact else f"means of {len(episodes):,} episodes that no search or learner saw"
    card.note(f"The reference is {baselines.reference}.")
    card.note(f"Optima come from {learner}, and returns are {how}.")


def _how_to_learn_more(row: Row) -> str:
    if row["kind"] == recognition.BLACK_BOX:
        return "Check that your optimise maximises the weighted sum of the returns, or let it train for longer."
    return "Raise --learning-steps, or try another --learner."


def _note_constant_returns(baselines: Baselines, card: Scorecard) -> None:
    """A stakeholder with the same return under every policy is always at 100%, which suggests a broken reward."""
    if len(indifferent := baselines.indifferent) == len(baselines.stakeholders):
        card.doubt("every policy gives each stakeholder the same, so any would pass", "Check the rewards.")
    elif indifferent:
        card.note(f"Every policy gives {some(indifferent)} the same. Check that this is meant.")


def _validate_optima(result: StakeholderQuantiles, examined: Sequence[Any], advice: str, card: Scorecard) -> None:
    """Against a hull of poor policies any policy looks fair, so a learner has to show that it found good ones."""
    baselines = result.baselines
    names, reference = baselines.stakeholders, baselines.reference
    if not reference.rank and len(names) > 1:
        says = "the learner gave all stakeholders the same returns, so either they agree or it did not learn"
        card.doubt(says, f"{advice} If the returns are noisy, raise --episodes.")
        return
    if len(baselines.others) and (indifferent := baselines.indifferent):
        card.doubt(f"the learner found nothing that serves {some(indifferent)} better than chance", advice)
    rivals, beaten = np.concatenate([baselines.known, examined]), []
    for index, name in enumerate(names):
        returns = rivals[:, :, index]
        slack = _TOLERATED_SHORTFALL * np.ptp(returns.mean(axis=1)) + reference.tie[index]
        leads = (result.mean(rival - returns[index]).interval() or (0.0, 0.0) for rival in returns)
        if max(low for low, _ in leads) > slack:
            beaten.append(name)
    if beaten:
        card.doubt(f"another policy clearly beats the optimum found for {some(beaten)}", advice)
