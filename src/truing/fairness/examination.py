"""`quantile-fairness`: where each stakeholder's return stands among those of all compromises between the optima."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial
from truing.core.fingerprints import derive_seed
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard, quantity
from truing.core.subjects import Work
from truing.core.wording import count, flag, number, some
from truing.fairness import figures, policies
from truing.fairness.mixtures import Mixture, learning_for, problem_of
from truing.fairness.problems import Optimiser, Problem
from truing.fairness.reference import Reference
from truing.fairness.rules import Rule
from truing.fairness.settings import Learning, QuantileFairness
from truing.fairness.standings import Standing, Yardstick, gini, nash_welfare

_TOLERATED_SHORTFALL = 0.1
_LEARN_MORE = "Raise --learning-steps, or try another optimiser."


@dataclass(frozen=True)
class _Item:
    id: str
    weights: np.ndarray | None = None


class FairnessExamination:
    def __init__(self, settings: QuantileFairness, scope: Scope) -> None:
        if scope.limit:
            raise InputError("quantile-fairness has no list of items to cut short. Drop --limit.")
        self._settings, self._scope = settings, scope
        self._learning: Learning = settings
        self._admitted = 0
        self._policies: dict[str, policies.Policy] = {}
        self._yardsticks: dict[str, Yardstick] = {}

    def admit(self, subject: Any) -> dict[str, Work]:
        problem, settings = problem_of(subject), self._settings
        self._admitted += 1
        if self._admitted == 1:
            self._learning = learning_for(subject, settings)
        for note in problem.notes:
            self._scope.note(note)
        if isinstance(subject, Mixture):
            if settings.policy is not None and not self._policies and self._admitted > self._scope.has_original:
                raise InputError(f"{subject.name} is a policy itself. Drop --policy, from the config too.")
        else:
            policy = self._policies[problem.fingerprint()] = policies.read_policy(settings.policy, problem)
            source = policy.identity if settings.policy is None else settings.policy
            self._scope.read("policy", source, lambda _: policy.identity)
        if problem.kind == "decision process" and (given := [n for n in settings.given() if n != "episodes"]):
            raise InputError(
                f"The optima of {problem.name} are found exactly, so {flag(given[0])} is for fair-policy only. Drop it."
            )
        calls = len(problem.stakeholders) + 1
        return {"quantile-fairness": Work(replies=calls, helper=self._optimiser(problem))}

    def measure(self, subject: Any, evidence: Evidence) -> None:
        problem, seed = problem_of(subject), self._scope.seed
        optimiser, key = self._optimiser(problem), problem.fingerprint()[:16]

        def returns(rule: Rule, purpose: str = "verifying") -> np.ndarray:
            return problem.returns(rule, self._learning.episodes, derive_seed(seed, purpose))

        def landmark(item: _Item) -> Row:
            rule = problem.chance(seed) if item.weights is None else optimiser(item.weights)
            return {"returns": returns(rule).tolist() if rule else None}

        def examined(_: list[_Item]) -> list[Row]:
            policy = policies.saved(subject) if isinstance(subject, Mixture) else self._policies[problem.fingerprint()]
            ranges = np.ptp(np.concatenate(_landmarks(evidence, key)).mean(axis=1), axis=0)
            members = policy.members or policies.usual(
                policy.identity, problem, optimiser, ranges, lambda rule: returns(rule, "searching"), seed
            )
            each = np.array([returns(rule) for _, rule in members])
            episodes = np.tensordot([share for share, _ in members], each, 1)
            facts = {"stakeholders": problem.stakeholders, "optimiser": optimiser.name, "exact": optimiser.is_exact}
            grains = None if problem.grains is None else problem.grains.tolist()
            # For each stakeholder, the episodes of the member that serves it best, which its optimum has to match.
            best = each[each.mean(axis=1).argmax(axis=0), :, np.arange(len(ranges))].T
            numbers = {"grains": grains, "returns": episodes.tolist(), "best_member": best.tolist()}
            return [{"problem": key, "label": policy.label, **facts, **numbers}]

        units = list(enumerate(np.eye(len(problem.stakeholders))))
        items = [_Item(f"{key}/best/{index}", unit) for index, unit in units]
        if optimiser.is_exact:
            items += [_Item(f"{key}/worst/{index}", -unit) for index, unit in units]
        elif problem.chance(seed):
            items.append(_Item(f"{key}/random"))
        evidence.common.collect("optima", items, lambda batch: map(landmark, batch), batch_size=1, label="Optima")
        evidence.collect("returns", [_Item("policy")], examined, batch_size=1, label="Returns of the policy")

    def judge(self, trial: Trial, card: Scorecard) -> str:
        now = self._standing(trial.evidence)
        before = self._standing(trial.before) if trial.before else None
        row, names = trial.evidence.rows("returns")["policy"], now.yardstick.stakeholders
        reached = number(now.quantile.value, "share")
        card.add(
            "quantile",
            now.quantile,
            says=f"{now.label} leaves {now.worst_off} at the {reached} quantile",
            advice=_LEARN_MORE if trial.before and not row["exact"] else None,
        )
        card.add("nash_welfare", now.welfare(nash_welfare))
        card.add("gini", now.welfare(gini))
        if before and (before.yardstick.stakeholders != names or before.episodes.shape != now.episodes.shape):
            card.note("The original has other stakeholders, so the two are not compared.")
            before = None
        if before:
            advice = "Keep the original policy, or search for longer."
            card.add("quantile_change", now.change_from(before), advice=advice)
        if row["exact"]:
            _mention_the_indifferent(now.yardstick, card)
        else:
            seen = [trial.evidence, *([trial.before] if before and trial.before else [])]
            rows = [evidence.rows("returns")["policy"] for evidence in seen]
            _doubt_the_optima(now, [one["best_member"] for one in rows if one["problem"] == row["problem"]], card)
        for index, (name, share) in enumerate(zip(names, now.shares().tolist(), strict=True)):
            quantile, returns = quantity(now.quantiles[index]), quantity(now.mean(now.episodes[:, index]))
            card.item(name, quantile=quantile, returns=returns, share_of_best={"value": share})
        how = "exact" if now.is_exact else f"means of {len(now.episodes):,} episodes that no search or learner saw"
        card.note(f"The reference is {now.yardstick.reference}.")
        card.note(f"Optima come from {row['optimiser']}, and returns are {how}.")
        figures.show(now, before, card)
        everyone = f"each of {count(len(names), 'stakeholder')}" if len(names) > 1 else names[0]
        return f"{now.label} gives {everyone} at least the {reached} quantile" + figures.winners(now, before)

    def _optimiser(self, problem: Problem) -> Optimiser:
        return problem.optimiser(self._learning, self._scope.seed)

    def _standing(self, evidence: Evidence) -> Standing:
        row = evidence.rows("returns")["policy"]
        if (key := row["problem"]) not in self._yardsticks:
            optima, others = _landmarks(evidence, key)
            grains = None if row["grains"] is None else np.array(row["grains"])
            reference = Reference(optima, derive_seed(self._scope.seed, "verifying"), grains)
            self._yardsticks[key] = Yardstick(row["stakeholders"], reference, optima, others)
        return Standing(self._yardsticks[key], row["label"], np.array(row["returns"]))


def _landmarks(evidence: Evidence, key: str) -> tuple[np.ndarray, np.ndarray]:
    rows = {id: row["returns"] for id, row in evidence.common.rows("optima").items() if id.startswith(key)}
    optima = np.array([returns for id, returns in rows.items() if "/best/" in id])
    others = np.array([returns for id, returns in rows.items() if "/best/" not in id])
    return optima, others.reshape(-1, *optima.shape[1:])


def _mention_the_indifferent(yardstick: Yardstick, card: Scorecard) -> None:
    """Whoever gets the same from every policy is always at 100%. That is how a broken reward looks."""
    if len(unmoved := yardstick.unmoved) == len(yardstick.stakeholders):
        card.doubt("every policy gives each stakeholder the same, so any would pass", "Check the rewards.")
    elif unmoved:
        card.note(f"Every policy gives {some(unmoved)} the same. Check that this is meant.")


def _doubt_the_optima(standing: Standing, examined: list[Any], card: Scorecard) -> None:
    """Against a hull of poor policies any policy looks fair, so a learner has to show that it found good ones."""
    yardstick = standing.yardstick
    names, reference = yardstick.stakeholders, yardstick.reference
    if not reference.rank and len(names) > 1:
        says = "the optimiser gave all stakeholders the same returns, so either they agree or it did not learn"
        card.doubt(says, f"{_LEARN_MORE} If the returns are noisy, raise --episodes.")
        return
    if len(yardstick.others) and (unmoved := yardstick.unmoved):
        card.doubt(f"the learner found nothing that serves {some(unmoved)} better than chance", _LEARN_MORE)
    rivals, beaten = np.concatenate([yardstick.known, examined]), []
    for index, name in enumerate(names):
        returns = rivals[:, :, index]
        slack = _TOLERATED_SHORTFALL * np.ptp(returns.mean(axis=1)) + reference.tie[index]
        leads = (standing.mean(rival - returns[index]).interval() or (0.0, 0.0) for rival in returns)
        if max(low for low, _ in leads) > slack:
            beaten.append(name)
    if beaten:
        card.doubt(f"another policy clearly beats the optimum found for {some(beaten)}", _LEARN_MORE)
