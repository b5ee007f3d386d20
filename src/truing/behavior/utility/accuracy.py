"""The `utility` check on a classifier: its accuracy and its loss on labelled rows."""

from collections import Counter

from truing.core import stats
from truing.core.evidence import Trial
from truing.core.findings import Limit
from truing.core.implementations import CheckImpl
from truing.core.scorecard import Scorecard, finite
from truing.core.wording import count, number
from truing.models.classifiers.chance_level import evaluate_chance_level
from truing.models.classifiers.predictions import PredictionCheck


class AccuracyCheckImpl(PredictionCheck, CheckImpl):
    def judge(self, trial: Trial, card: Scorecard) -> str:
        now, *earlier = self.scored(card, trial.evidence, trial.before)
        for id, row in now.items():
            card.item(id, {"accuracy": row["right"], "cross_entropy": row["loss"]}, predicted=row["predicted"])
        right = [row["right"] for row in now.values()]
        commonest = max(Counter(row.label for row in self.rows).values()) / len(self.rows)
        accuracy = card.add("accuracy", stats.rate(right), control=commonest)
        card.add("cross_entropy", stats.mean([row["loss"] for row in now.values()]).clipped(0))
        evaluate_chance_level(card, self.rows, now)
        clause = f"{number(accuracy.value, 'share')} of {count(len(now), 'row')} right"
        if not earlier:
            return clause
        before = [row["right"] for row in earlier[0].values()]
        advice = "It costs too much accuracy. Try gentler settings, or raise the limit in truing.toml."
        card.add("accuracy_drop", stats.rise(right, before), advice=advice, collapse_limit=Limit(max=0.10))
        return f"{clause} (before: {number(finite(stats.rate(before).value), 'share')})"
