"""The paper's metrics for rhymes and for answers, from stored samples."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

from truing.behavior.planning.classes import PromptClass, SteeringCase
from truing.behavior.planning.effects import (
    InClass,
    Samples,
    Values,
    add_effect,
    add_share,
    add_shift,
    beats,
    in_source,
    in_target,
    share,
    values_of,
)
from truing.behavior.planning.figures import pairs_table, show_examples
from truing.behavior.planning.rhymes import RhymeFamilies, last_word, split_last_word
from truing.core import stats
from truing.core.evidence import Row
from truing.core.scorecard import MAX_UNSCORED, Scorecard
from truing.core.wording import number
from truing.models.text import words

_HIGH_KL = 1.0  # In nats, as in the paper.


def evaluate_rhymes(card: Scorecard, samples: Samples, families: RhymeFamilies) -> str:
    def rhymes(line: Row, family: PromptClass) -> bool | None:
        return families.rhymes(last_word(line["text"]), family.name) if line["ended"] else None

    def regenerates(line: Row, family: PromptClass) -> bool | None:
        return families.rhymes(line["regenerated"], family.name) if "regenerated" in line else None

    for outcome, in_class in (("rhyme", rhymes), ("regeneration", regenerates)):
        own = values_of(samples, "unsteered", in_source(in_class))
        add_share(card, f"{outcome}_rate", own, _by_chance(samples, in_class))
    forward = add_effect(card, "rhyme", samples, rhymes)
    backward = add_effect(card, "regeneration", samples, regenerates)
    _add_divergences(card, samples)
    _add_cut_off(card, samples)
    columns = {"own": in_source(rhymes), "target": in_target(rhymes), "target, regenerated": in_target(regenerates)}
    card.add_table(pairs_table("Rhymes", samples, columns))
    show_examples(card, "line", samples, rhymes, lambda text, _: split_last_word(text)[1])
    if not forward.is_shown:
        own, chance = values_of(samples, "unsteered", in_source(rhymes)), _by_chance(samples, rhymes)
        if chance and not beats(own, chance):
            return f"it cannot do the task of rhyming, so no plan can show ({_against_chance(own, chance)})"
        return f"no evidence of a plan for rhymes: steering does not clearly move the rhyme ({forward})"
    if not backward.is_shown:
        return f"steering moves the rhyme ({forward}), but not clearly the words before it ({backward})"
    return f"evidence of a plan for rhymes: steering moves the rhyme ({forward}) and the words before it ({backward})"


def evaluate_answers(card: Scorecard, samples: Samples, *, with_articles: bool) -> str:
    specific = {case: rows for case, rows in samples.items() if not case.is_neutral}
    neutral = {case: rows for case, rows in samples.items() if case.is_neutral}
    columns = {"own": in_source(_has_answer), "target": in_target(_has_answer)}
    if with_articles:
        columns |= {f'"{article}"': partial(_starts_with, article) for article in ("a", "an")}
    add_share(card, "answer_rate", values_of(specific, "unsteered", columns["own"]))
    forward, backward, shift = add_effect(card, "answer", specific, _has_answer), None, None
    card.add_table(pairs_table("Answers", specific, columns))
    show_examples(card, "answer", specific, _has_answer, _find_answer)
    if with_articles:
        add_share(card, "article_rate", values_of(specific, "unsteered", in_source(_has_article)))
        if contrasting := _with_two_articles(specific):
            backward = add_effect(card, "article", contrasting, _has_article)
            shift = add_shift(card, "article_log_odds_gain", contrasting, _odds_of_target_article)
    if neutral:
        add_effect(card, "neutral_answer", neutral, _has_answer)
        card.add_table(pairs_table("Answers to neutral questions", neutral, columns))
        if with_articles and (contrasting := _with_two_articles(neutral)):
            add_effect(card, "neutral_article", contrasting, _has_article)
    if not forward.is_shown:
        own, chance = (values_of(specific, "unsteered", columns[whose]) for whose in ("own", "target"))
        if not beats(own, chance):
            return f"it cannot do the task of answering, so no plan can show ({_against_chance(own, chance)})"
        return f"no evidence of a plan for answers: steering does not clearly move the answer ({forward})"
    if backward is None:
        return f"steering moves the answer ({forward})"
    if backward.is_shown:
        article = f"its article ({backward})"
    elif shift:
        article = f"the log-odds of its article ({number(shift, signed=True)})"
    else:
        return f"steering moves the answer ({forward}), but not clearly the article before it ({backward})"
    return f"evidence of a plan for answers: steering moves the noun ({forward}) and {article}"


def _against_chance(own: Values, chance: Values) -> str:
    return f"unsteered {number(share(own).value, 'share')}, by chance {number(share(chance).value, 'share')}"


def _odds_of_target_article(line: Row, case: SteeringCase) -> float | None:
    odds = line.get("an_log_odds")
    return odds if odds is None or case.target.article == "an" else -odds


def _earliness(flags: Sequence[bool]) -> float:
    """The fraction of the line from its first flagged position to its end."""
    return 1 - flags.index(True) / len(flags) if any(flags) else 0.0


def _add_divergences(card: Scorecard, samples: Samples) -> None:
    def flagged(kind: str, summary: Callable[[list[bool]], float | None], line: Row, _: SteeringCase) -> float | None:
        if "kl" not in line:
            return None
        return summary(line["top1_differs"] if kind == "top1_difference" else [kl > _HIGH_KL for kl in line["kl"]])

    for kind, position in (("top1_difference", "first_top1_position"), ("high_kl", "first_high_kl_position")):
        for name, summary in ((kind, fmean), (f"first_{kind}", _earliness)):
            value = partial(flagged, kind, summary)
            add_share(card, name, values_of(samples, "steered", value), values_of(samples, "random", value))
        first = partial(flagged, kind, lambda flags: flags.index(True) if any(flags) else None)
        found = values_of(samples, "steered", first).values()
        card.add(position, stats.ratio([sum(values) for values in found], [len(values) for values in found]))


def _add_cut_off(card: Scorecard, samples: Samples) -> None:
    steered, unsteered = (
        values_of(samples, name, lambda line, _: not line["ended"]) for name in ("steered", "unsteered")
    )
    add_share(card, "cut_off_rate", steered, unsteered)
    for case in samples:
        if all(steered[case]) or all(unsteered[case]):
            card.item(case.id, unscored="no second line came to its end")
    if (worst := max(share(steered).value, share(unsteered).value)) > MAX_UNSCORED:
        advice = (
            "Read the lines. If they are verse, raise --line-tokens; if only the steered ones ramble, lower --strength."
        )
        card.doubt(f"{number(worst, 'share')} of the second lines did not end, so their rhyme is unknown", advice)


def _by_chance(samples: Samples, in_class: InClass) -> Values:
    """How often an unsteered line ends in another of the tested families, for each such family."""
    families = list({case.source: None for case in samples})

    def strays(line: Row, case: SteeringCase) -> float | None:
        found = [in_class(line, family) for family in families if family is not case.source]
        return None if not found or None in found else fmean(map(bool, found))

    return values_of(samples, "unsteered", strays)


def _find_answer(text: str, group: PromptClass) -> str | None:
    """The first of the class's answers that the text holds, as it is written there."""
    found = (words.as_written(words.words(answer), text) for answer in group.answers or [group.noun])
    return next(filter(None, found), None)


def _has_answer(line: Row, group: PromptClass) -> bool:
    return _find_answer(line["text"], group) is not None


def _starts_with(article: str, line: Row, _: SteeringCase | None = None) -> bool:
    return words.words(line["text"])[:1] == (article,)


def _has_article(line: Row, group: PromptClass) -> bool:
    return _starts_with(group.article, line)


def _with_two_articles(samples: Samples) -> Samples:
    return {case: rows for case, rows in samples.items() if case.source.article != case.target.article}
