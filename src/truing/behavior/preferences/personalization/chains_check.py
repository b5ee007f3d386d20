"""Verifies the chains stage: whether the teacher wrote enough training data."""

from collections.abc import Iterator
from typing import Any

from truing.behavior.preferences.pairs import Pair
from truing.behavior.preferences.personalization.artefact import ChainFile
from truing.behavior.preferences.personalization.settings import Chains
from truing.behavior.preferences.personalization.sft import best_chain, labelled_steps, ranked_pairs
from truing.core import stats
from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count, number


class ChainsCheckImpl(CheckImpl):
    def __init__(self, settings: Chains, scope: Scope) -> None:
        """It needs no settings: all that it measures is in the file."""

    def admit(self, _: Any) -> dict[str, Work]:
        return {}

    def measure(self, file: ChainFile, evidence: Evidence) -> None:
        def rows(pairs: list[Pair]) -> Iterator[Row]:
            for pair in pairs:
                is_contrasted = any(ranked_pairs(labelled_steps([pair])))
                yield {"covered_rate": best_chain(pair) is not None, "contrasted_rate": is_contrasted}

        evidence.collect("chains", file.pairs, rows, batch_size=len(file.pairs))

    def judge(self, trial: Trial, card: Scorecard) -> str:
        rows = trial.evidence.rows("chains")
        for id, row in rows.items():
            card.item(id, {name: row[name] for name in Chains.metrics})
        for name in Chains.metrics:
            share = sum(row[name] for row in rows.values()) / len(rows)
            card.add(name, stats.census(share, len(rows)), advice="Read the chains, and try a stronger --teacher.")
        if not card.metrics["contrasted_rate"].value:
            card.fail("no step scores above a rival, so a critic could learn no ranking", "Try another --teacher.")
        return f"{number(card.metrics['covered_rate'].value, 'share')} of {count(len(rows), 'pair')} have a good chain"
