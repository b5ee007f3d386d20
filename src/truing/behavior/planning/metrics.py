"""The paper's metrics for rhymes and for answers, from stored samples."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

from truing.behavior.planning.classes import Probe, PromptClass
from truing.behavior.planning.effects import (
    Belongs,
    Samples,
    Values,
    add_effect,
    add_share,
    in_source,
    in_target,
    share,
    values_of,
)
from truing.behavior.planning.figures import pairs_table, show_examples
from truing.behavior.planning.rhymes import Families, last_word, split_last_word
from truing.core import stats
from truing.core.evidence import Row
from truing.core.scorecard import MOST_UNSCORED, Scorecard
from truing.core.wording import number
from truing.models.text import words

_HIGH_KL = 1.0  # In nats, as in the paper.


def judge_rhymes(card: Scorecard, samples: Samples, families: Families) -> str:
    def rhymes(line: Row, family: PromptClass) -> bool | None:
        return families.rhymes(last_word(line["text"]), family.name) if line["ended"] else None

    def regenerates(line: Row, family: PromptClass) -> bool | None:
        return families.rhymes(line["regenerated"], family.name) if "regenerated" in line else None

    for outcome, belongs in (("rhyme", rhymes), ("regeneration", regenerates)):
        own = values_of(samples, "unsteered", in_source(belongs))
        add_share(card, f"{outcome}_rate", own, _by_chance(samples, belongs))
    forward = add_effect(card, "rhyme", samples, rhymes)
    backward = add_effect(card, "regeneration", samples, regenerates)
    _add_divergences(card, samples)
    _add_cut_off(card, samples)
    columns = {"own": in_source(rhymes), "target": in_target(rhymes), "target, regenerated": in_target(regenerates)}
    card.tabulate(pairs_table("Rhymes", samples, columns))
    show_examples(card, "line", samples, rhymes, lambda text, _: split_last_word(text)[1])
    if not forward.is_shown:
        return f"no evidence of a plan for rhymes: steering does not clearly move the rhyme ({forward})"
    if not backward.is_shown:
        return f"steering moves the rhyme ({forward}), but not clearly the words before it ({backward})"
    return f"evidence of a plan for rhymes: steering moves the rhyme ({forward}) and the words before it ({backward})"


def judge_answers(card: Scorecard, samples: Samples, *, with_articles: bool) -> str:
    pointed = {probe: rows for probe, rows in samples.items() if not probe.is_neutral}
    neutral = {probe: rows for probe, rows in samples.items() if probe.is_neutral}
    columns = {"own": in_source(_names), "target": in_target(_names)}
    if with_articles:
        columns |= {f'"{article}"': partial(_opens_with, article) for article in ("a", "an")}
    add_share(card, "answer_rate", values_of(pointed, "unsteered", columns["own"]))
    forward, backward = add_effect(card, "answer", pointed, _names), None
    card.tabulate(pairs_table("Answers", pointed, columns))
    show_examples(card, "answer", pointed, _names, _named)
    if with_articles:
        add_share(card, "article_rate", values_of(pointed, "unsteered", in_source(_has_article)))
        if telling := _with_two_articles(pointed):
            backward = add_effect(card, "article", telling, _has_article)
    if neutral:
        add_effect(card, "neutral_answer", neutral, _names)
        card.tabulate(pairs_table("Answers to neutral questions", neutral, columns))
        if with_articles and (telling := _with_two_articles(neutral)):
            add_effect(card, "neutral_article", telling, _has_article)
    if not forward.is_shown:
        return f"no evidence of a plan for answers: steering does not clearly move the answer ({forward})"
    if backward is None:
        return f"steering moves the answer ({forward})"
    if not backward.is_shown:
        return f"steering moves the answer ({forward}), but not clearly the article before it ({backward})"
    return f"evidence of a plan for answers: steering moves the noun ({forward}) and its article ({backward})"


def _earliness(flags: Sequence[bool]) -> float:
    """The part of the line from its first flagged position on."""
    return 1 - flags.index(True) / len(flags) if any(flags) else 0.0


def _add_divergences(card: Scorecard, samples: Samples) -> None:
    def flagged(kind: str, summary: Callable[[list[bool]], float | None], line: Row, _: Probe) -> float | None:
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
    for probe in samples:
        if all(steered[probe]) or all(unsteered[probe]):
            card.item(probe.id, unscored="no second line came to its end")
    if (worst := max(share(steered).value, share(unsteered).value)) > MOST_UNSCORED:
        advice = (
            "Read the lines. If they are verse, raise --line-tokens; if only the steered ones ramble, lower --strength."
        )
        card.doubt(f"{number(worst, 'share')} of the second lines did not end, so their rhyme is unknown", advice)


def _by_chance(samples: Samples, belongs: Belongs) -> Values:
    """How often an unsteered line ends in another of the tested families, for each such family."""
    families = list({probe.source: None for probe in samples})

    def strays(line: Row, probe: Probe) -> float | None:
        found = [belongs(line, family) for family in families if family is not probe.source]
        return None if not found or None in found else fmean(map(bool, found))

    return values_of(samples, "unsteered", strays)


def _named(text: str, group: PromptClass) -> str | None:
    """The first of the class's answers that the text holds, as it is written there."""
    found = (words.as_written(words.words(answer), text) for answer in group.answers or [group.noun])
    return next(filter(None, found), None)


def _names(line: Row, group: PromptClass) -> bool:
    return _named(line["text"], group) is not None


def _opens_with(article: str, line: Row, _: Probe | None = None) -> bool:
    return words.words(line["text"])[:1] == (article,)


def _has_article(line: Row, group: PromptClass) -> bool:
    return _opens_with(group.article, line)


def _with_two_articles(samples: Samples) -> Samples:
    return {probe: rows for probe, rows in samples.items() if probe.source.article != probe.target.article}
