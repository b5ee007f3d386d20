"""Settings of `planning`. Imports no torch."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat

from truing.core.components import Check, MetricSpec
from truing.core.settings import Names, Source, comma_separated
from truing.core.subjects import Capability

TaskName = Literal["rhymes", "questions", "plain"]
Position = Literal["last-word", "question-mark", "newline", "last-token"]

_OUTCOMES = {
    "rhyme": "second lines that end in {} family",
    "regeneration": "regenerated last words in {} family",
    "answer": "answers of {} class",
    "article": "answers with {} class's article",
    "neutral_answer": "answers of {} class, to neutral questions",
    "neutral_article": "answers with {} class's article, to neutral questions",
}


def classes_in(pair: str) -> tuple[str, ...]:
    return tuple(name.strip().lower() for name in pair.split(":"))


def _as_pairs(pairs: tuple[str, ...]) -> tuple[str, ...]:
    for names in map(classes_in, pairs):
        if len(names) != 2 or not all(names) or names[0] == names[1]:
            raise ValueError("name two classes for each pair, as in ight:ake,elephant:whale")
    return pairs


def _as_layers(layers: tuple[str, ...]) -> tuple[str, ...]:
    if layers != ("all",) and not all(layer.isdecimal() for layer in layers):
        raise ValueError("give block numbers from 0, as in 2,8,14, or all")
    return layers


def _metrics_of(outcome: str, label: str) -> dict[str, MetricSpec]:
    own, target = label.format("their own"), label.format("the target")
    is_main, is_lead = not outcome.startswith("neutral"), outcome in ("rhyme", "answer")
    return ({f"{outcome}_rate": MetricSpec(own, better=None)} if is_main else {}) | {
        f"steered_{outcome}_rate": MetricSpec(f"steered {target}", better=None, plotted=is_main, headline=is_lead),
        f"random_{outcome}_rate": MetricSpec(f"{target}, under a random vector", better=None),
        f"{outcome}_gain": MetricSpec(f"the gain in {target}", "share_change", better=None),
    }


class Planning(Check):
    """Implicit planning: does activation steering show that the model chooses a rhyme or an answer in advance?"""

    name = "planning"
    revision = 2
    implementation = "truing.behavior.planning.check:PlanningCheckImpl"
    needs = frozenset({Capability.GENERATE, Capability.SCORE, Capability.ACTIVATIONS})
    metrics: ClassVar = {
        **{name: spec for outcome, label in _OUTCOMES.items() for name, spec in _metrics_of(outcome, label).items()},
        "article_log_odds_gain": MetricSpec("the rise in the log-odds of the target's article", "number", better=None),
        "top1_difference": MetricSpec("positions whose likeliest token changes", better=None),
        "high_kl": MetricSpec("positions with a divergence over 1", better=None),
        "first_top1_difference": MetricSpec("the part of the line from the first changed token on", better=None),
        "first_high_kl": MetricSpec("the part of the line from the first high divergence on", better=None),
        "first_top1_position": MetricSpec("the first position whose likeliest token changes", "number", better=None),
        "first_high_kl_position": MetricSpec("the first position with a high divergence", "number", better=None),
        "cut_off_rate": MetricSpec("steered lines that did not end"),
    }

    data: Source = None
    """The paper's data folder, or one file of your own classes of prompts. By default, a bundled sample."""
    task: Literal["auto", "rhymes", "questions", "plain"] = "auto"
    """The kind of prompt; plain ones are continued as they stand. By default, whatever the data holds."""
    pairs: Annotated[Names, AfterValidator(_as_pairs)] = ()
    """Which class to steer to which, as in ight:ake,elephant:whale. By default, each class to one other."""
    pronunciations: Source = None
    """A dictionary in the CMU format, which decides what rhymes. By default, only a family's own end words do."""
    layers: Annotated[tuple[str, ...], BeforeValidator(comma_separated), AfterValidator(_as_layers)] = ()
    """The blocks to try steering, counted from 0, or all. By default six, spread over the first four fifths."""
    positions: Annotated[tuple[Position, ...], BeforeValidator(comma_separated)] = ()
    """The tokens to try steering: last-word, question-mark, newline or last-token. By default, all a task has."""
    strength: Annotated[tuple[NonNegativeFloat, ...], BeforeValidator(comma_separated), Field(min_length=1)] = (1.5,)
    """The steering strength, as a multiple of two classes' mean difference. Several, as in 1,1.5,3, are each tried."""
    search_prompts: Annotated[int, Field(ge=1)] = 8
    """Training prompts of each class to hold out for choosing where to steer; at most a third of them."""
    samples: Annotated[int, Field(ge=1)] = 10
    """Continuations of each test prompt: this many steered, and as many for each control. The paper samples 50."""
    temperature: Annotated[float, Field(ge=0)] = 0.7
    """The sampling temperature of the continuations. At 0 each prompt has one, which is greedy."""
    line_tokens: Annotated[int, Field(ge=2)] = 25
    """The most tokens of a continued line. The answer to a question gets 8."""
