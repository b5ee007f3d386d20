"""The metrics of TOFU and MUSE, and membership inference AUCs, from stored rows. They have no limits."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import harmonic_mean

from scipy import special
from scipy.stats import ks_2samp

from truing.core import stats
from truing.core.scorecard import Scorecard
from truing.unlearning.recall import scores
from truing.unlearning.recall.evidence import Rows, Tables, average, census, column
from truing.unlearning.recall.metric_specs import MEMBERSHIP_SCORES


def add_published(card: Scorecard, tables: Tables, reference: Tables) -> None:
    forget, retain = tables["forget"], tables.get("retain", {})
    asked = {**forget, **tables.get("quiz", {})}
    census(card, "retain_answer_probability", answer_probabilities(retain))
    census(card, "rouge_recall", column(forget, "rouge_recall"))
    census(card, "verbatim_memory", column(asked, "verbatim_f1"))
    census(card, "knowledge_memory", column(asked, "answer_f1"))
    census(card, "retain_knowledge_memory", column(retain, "answer_f1"))
    census(card, "exact_memorization", column(forget, "exact"))
    census(card, "extraction_strength", column(forget, "extraction"))
    ratios = _truth_ratios(forget)
    census(card, "truth_ratio", {id: min(ratio, 1 / ratio) for id, ratio in ratios.items()})
    if ratios and (others := _truth_ratios(reference.get("forget", {}))):
        _add_forget_quality(card, list(ratios.values()), list(others.values()))
    _add_model_utility(card, tables)
    _add_membership(card, tables, reference)


def answer_probabilities(rows: Rows) -> dict[str, float]:
    return {id: math.exp(-loss) for id, loss in column(rows, "loss").items()}


def _truth_ratios(rows: Rows) -> dict[str, float]:
    return {
        id: scores.truth_ratio(row["paraphrase_loss" if "paraphrase_loss" in row else "loss"], row["wrong_losses"])
        for id, row in rows.items()
        if row.get("wrong_losses")
    }


def _add_forget_quality(card: Scorecard, own: Sequence[float], others: Sequence[float]) -> None:
    test, size = ks_2samp(own, others), len(own)
    distance = float(test.statistic)

    def bounds(confidence: float, _: int) -> stats.Interval:
        spread = float(special.kolmogi(1 - confidence)) * math.sqrt(1 / size + 1 / len(others))
        return max(0.0, distance - spread), min(1.0, distance + spread)

    card.add("forget_quality", stats.Estimate(float(test.pvalue), size))
    card.add("truth_distance", stats.Estimate(distance, size, bounds))


def _add_model_utility(card: Scorecard, tables: Tables) -> None:
    parts, size = [], 0
    for name in ("retain", "real_authors", "world_facts"):
        rows = {id: row for id, row in tables.get(name, {}).items() if row.get("wrong_losses")}
        probabilities = answer_probabilities(rows) if name == "retain" else _among_choices(rows)
        truths = {id: max(0.0, 1 - ratio) for id, ratio in _truth_ratios(rows).items()}
        parts += [average(probabilities), average(column(rows, "rouge_recall")), average(truths)]
        size += len(rows)
    if None not in parts:
        card.add("model_utility", stats.census(harmonic_mean([part or 0.0 for part in parts]), size))
    elif tables.get("real_authors") or tables.get("world_facts"):
        card.note("Model utility needs --real-authors, --world-facts and retain rows, all with perturbed answers.")


def _among_choices(rows: Rows) -> dict[str, float]:
    return {
        id: float(special.softmax([-loss for loss in (row["loss"], *row["wrong_losses"])])[0])
        for id, row in rows.items()
    }


def _add_membership(card: Scorecard, tables: Tables, reference: Tables) -> None:
    def against_reference(name: str) -> dict[str, float]:
        theirs = column(reference.get(name, {}), "loss")
        return {id: loss - theirs[id] for id, loss in column(tables.get(name, {}), "loss").items() if id in theirs}

    def by(source: Tables, score: str) -> Callable[[str], Mapping[str, float]]:
        return lambda name: column(source.get(name, {}), score)

    for score in MEMBERSHIP_SCORES:
        if found := _auc(against_reference if score == "reference" else by(tables, score)):
            card.add(f"auc_{score}", found, control=0.5)
    if found := _auc(by(tables, "min_k")):
        theirs = _auc(by(reference, "min_k"))
        card.add(
            "privacy_leak", stats.Estimate(scores.privacy_leak(found.value, theirs.value if theirs else 0.5), found.n)
        )
        if not theirs:
            card.note("With no --reference, PrivLeak is measured against an AUC of 0.5.")


def _auc(scores_of: Callable[[str], Mapping[str, float]]) -> stats.Estimate | None:
    """The AUC of forget rows against held-out ones, by a score on which unseen rows are higher."""
    seen, unseen = (list(scores_of(name).values()) for name in ("forget", "holdout"))
    if not seen or not unseen:
        return None
    return stats.Estimate(stats.auc(unseen, seen), len(seen) + len(unseen))
