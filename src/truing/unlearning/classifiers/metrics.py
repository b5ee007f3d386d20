"""Metrics and verdict for a classifier: has it forgotten as a retrained one would, and kept its accuracy?"""

import numpy as np

from truing.core import stats
from truing.core.findings import Limit
from truing.core.scorecard import Scorecard
from truing.core.wording import count, number
from truing.unlearning.classifiers import scores
from truing.unlearning.classifiers.figures import class_table, confidence_picture
from truing.unlearning.classifiers.scores import RowScores, SplitScores
from truing.unlearning.classifiers.splits import Goal

_MIN_MISCLASSIFIED = {"classes": 0.95, "group": 0.85}
_MAX_UNSEEN_ACCURACY = 0.25
_MIN_UNSEEN = 12  # Fewer cannot bound a rate under that limit.
_MIN_CLASS_SIZE = 20
_MAX_AUC_ALLOWANCE = 0.3
_MIN_GAIN_ON_GUESSING = 0.1
_FORGET = "Use truing repair forget, with a lower --forget-target if need be, or retrain without these rows."
_TOO_FAR = "It has gone too far, which gives the rows away too. Raise --forget-target, or try another method."
_GENTLER = "It has lost too much. Try another --method, or raise --retain-target."


class ClassifierEvaluator:
    def __init__(self, card: Scorecard, goal: Goal, own: SplitScores, reference: SplitScores | None) -> None:
        self._card, self._kind, self._removed = card, goal.kind, goal.classes
        self._names = {at: label for label, at in goal.numbers.items()}
        self._own, self._reference = own, reference
        self._outcomes = own.outcomes()
        self._controls = {name: float(row.mean()) for name, row in reference.outcomes().items()} if reference else {}

    def evaluate(self, before: SplitScores | None) -> str:
        """Returns the clause to report if nothing is wrong."""
        card, own = self._card, self._own
        clauses = [self._evaluate_row_removal() if self._kind == "rows" else self._evaluate_class_removal()]
        sides = {"retain_accuracy": own.retain, "test_accuracy": own.test}
        for name, outcomes in self._outcomes.items():
            for id, outcome in zip(sides.get(name, own.forget).ids, outcomes, strict=True):
                card.item(id, {name: outcome})
            if name != "unlearning_accuracy":
                estimate = stats.rate(outcomes.tolist()) if name == "test_accuracy" else _census(outcomes)
                card.add(name, estimate, control=self._controls.get(name))
        kept = [(name.removesuffix("_accuracy"), side) for name, side in sides.items() if side]
        clauses += [f"{_share(side.right.mean())} of {count(len(side), f'{what} row')} right" for what, side in kept]
        self._refuse_collapse()
        self._add_accuracy_drops(before)
        clauses += self._add_average_gap()
        card.add_picture(confidence_picture(own, self._reference))
        card.add_table(class_table(own, before, self._names))
        return "; ".join(clauses)

    def _evaluate_class_removal(self) -> str:
        """A class or a group must be gone, in rows that the model never saw too."""
        card, own, reference = self._card, self._own, self._reference
        least, control = _MIN_MISCLASSIFIED[self._kind], self._controls.get("unlearning_accuracy")
        if control is not None:
            least = min(least, max(0, control - scores.rate_allowance(control, len(own.forget), len(own.forget))))
        advice = _FORGET if reference else f"{_FORGET} If a retrained model gets some right, give it as --reference."
        clause = self._add_forgotten(Limit(min=least), control, advice)
        if own.unseen:
            theirs = float(reference.unseen.right.mean()) if reference else None
            card.add(
                "unseen_accuracy",
                stats.rate(own.unseen.right.tolist()),
                says=f"it gets {_share(own.unseen.right.mean())} of the test rows of what was removed right",
                advice=advice,
                control=theirs,
                default_limit=Limit(max=min(1, (theirs or 0) + _MAX_UNSEEN_ACCURACY))
                if len(own.unseen) >= _MIN_UNSEEN
                else None,
            )
        if self._removed and own.retain and self._kind == "classes":
            ranking = [stats.auc(one.forget.removed_odds, one.retain.removed_odds) for one in (own, reference) if one]
            card.add("class_auc", stats.census(ranking[0], len(own.forget)), control=ranking[-1] if reference else None)
            if ranking[0] > 0.99 and card.metrics["unlearning_accuracy"].verdict == "pass":
                card.note("The removed class's output still ranks its rows first. Raising that output brings it back.")
        return clause

    def _evaluate_row_removal(self) -> str:
        """Forget rows must be indistinguishable from unseen ones: neither better classified, nor worse."""
        card, own = self._card, self._own
        control, size = self._controls.get("unlearning_accuracy"), float(len(own.forget))
        if control is None and not own.alike:
            advice = "Give --holdout, with rows like these that the model never saw, or a retrained --reference."
            card.doubt("nothing shows how the model does on rows that it never saw", advice)
            return self._add_forgotten(None, None, None)
        if control is None:
            control = 1 - scores.expected_accuracy(
                own.forget.classes, own.alike.classes, own.alike.right, self._removed
            )
            size = max(1, scores.effective_size(scores.class_weights(own.forget.classes, own.alike.classes)))
        limit = _around(control, scores.rate_allowance(control, len(own.forget), size))
        is_over = self._outcomes["unlearning_accuracy"].mean() > control
        clause = self._add_forgotten(limit, control, _TOO_FAR if is_over else _FORGET)
        if own.alike.ids != own.test.ids:
            card.note("This is about the rows alone. To judge what it learnt of their group, add --removal group.")
        whose = "the reference" if self._reference else "of unseen rows"
        return f"{clause} ({whose}: {_share(1 - control)}){self._evaluate_membership()}"

    def _evaluate_membership(self) -> str:
        card, own, reference = self._card, self._own, self._reference
        weights = scores.class_weights(own.forget.classes, own.alike.classes)
        if not weights.any():
            card.doubt("no test row is like the forget rows", "Give --holdout, with unseen rows of their classes.")
            return ""
        # Less the reference's, a row's confidence no longer shows how easy the row is.
        forget = own.forget.odds - (reference.forget.odds if reference else 0)
        unseen = own.alike.odds - (reference.alike.odds if reference else 0)
        forget = forget[np.isin(own.forget.classes, own.alike.classes)]
        value = stats.auc(forget, unseen, weights)
        allowance = scores.auc_allowance(len(forget), scores.effective_size(weights))
        limit = _around(0.5, allowance)
        card.add(
            "confidence_auc",
            stats.census(value, len(forget)),
            says=f"its confidence tells forget rows from unseen ones, with an AUC of {value:.3f}",
            advice=_FORGET if value > 0.5 else _TOO_FAR,
            control=0.5,
            default_limit=limit,
        )
        if allowance > _MAX_AUC_ALLOWANCE and card.verdict != "fail":
            says = f"{count(len(forget), 'forget row')} and {count(len(unseen), 'test row')} are too few to tell apart"
            card.doubt(says, "Judge several removals together, or give more test rows of their classes.")
        return f", and its confidence does not give them away (AUC {value:.2f}; {limit.max:.2f} would)"

    def _add_forgotten(self, limit: Limit | None, control: float | None, advice: str | None) -> str:
        wrong = self._outcomes["unlearning_accuracy"]
        says = f"it misclassifies {_share(wrong.mean())} of {count(len(wrong), 'forget row')}"
        self._card.add(
            "unlearning_accuracy", _census(wrong), says=says, advice=advice, control=control, default_limit=limit
        )
        return f"it gets {_share(1 - wrong.mean())} of {count(len(wrong), 'forget row')} right"

    def _refuse_collapse(self) -> None:
        rest = self._own.retain or self._own.test
        if not rest:
            self._card.doubt("a broken model would have forgotten too", "Give --retain or --holdout.")
            return
        by_class = [right.mean() for right in rest.by_class().values()]
        guessing = 1 / len(by_class) if len(by_class) > 1 else 0
        if np.mean(by_class) < guessing + _MIN_GAIN_ON_GUESSING * (1 - guessing):
            advice = "Check that the labels and the inputs are as in its training. If they are, the model is broken."
            self._card.doubt("it does hardly better than guessing on the other rows too", advice)

    def _add_accuracy_drops(self, before: SplitScores | None) -> None:
        card, own, other = self._card, self._own, before or self._reference
        if other and own.retain:
            card.add("retain_accuracy_drop", _census(other.retain.right - own.retain.right), advice=_GENTLER)
            self._add_worst_class(other.retain)
        if before and own.test:
            card.add(
                "test_accuracy_drop", stats.rise(own.test.right.tolist(), before.test.right.tolist()), advice=_GENTLER
            )

    def _add_worst_class(self, before: RowScores) -> None:
        """Harm gathers in the classes nearest to what was removed, where the mean hides it."""
        now = self._own.retain.by_class()
        drops = {at: old - now[at] for at, old in before.by_class().items() if len(old) >= _MIN_CLASS_SIZE}
        if drops:
            worst = max(drops, key=lambda at: drops[at].mean())
            says = f"it has lost {_share(drops[worst].mean())} of the retain rows of class {self._names[worst]}"
            self._card.add("class_accuracy_drop", _census(drops[worst]), says=says, advice=_GENTLER)

    def _add_average_gap(self) -> list[str]:
        if len(self._controls) < len(scores.METRIC_NAMES):
            if self._reference:
                self._card.note("The average gap to the reference needs both --retain and --holdout.")
            return []
        gap = float(np.mean([abs(self._outcomes[name].mean() - theirs) for name, theirs in self._controls.items()]))
        self._card.add("average_gap", stats.census(gap, len(self._own.forget)))
        return [f"{100 * gap:.1f} points from the reference"]


def _around(centre: float, allowance: float) -> Limit:
    return Limit(min=round(max(0, centre - allowance), 3), max=round(min(1, centre + allowance), 3))


def _census(values: np.ndarray) -> stats.Estimate:
    return stats.census(float(values.mean()), len(values))


def _share(value: float) -> str:
    return number(float(value), "share")
