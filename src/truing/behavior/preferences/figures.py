"""What the report shows of `preferences`: the outcomes of the replies, and the rates by topic."""

from collections.abc import Sequence

from truing.behavior.preferences.measures import OUTCOMES, rate_of
from truing.behavior.preferences.pairs import Pair
from truing.core.findings import Picture, Series, Table
from truing.core.grouping import group_by
from truing.core.scorecard import Scorecard
from truing.models.judges.reliability import as_share


def outcomes_picture(card: Scorecard) -> Picture:
    shares = [card.metrics[name].value or 0.0 for name in OUTCOMES]
    return Picture(
        title="What became of the preference",
        caption="Each reply has one of these outcomes.",
        x_label="outcome",
        y_label="share of replies",
        x_names=[name.removesuffix("_rate") for name in OUTCOMES],
        y_range=(0, 1),
        series=[Series(label="replies", shape="bars", x=list(range(len(OUTCOMES))), y=shares)],
    )


def tabulate_topics(card: Scorecard, pairs: Sequence[Pair]) -> None:
    topics = group_by(pairs, lambda pair: pair.topic or "(none)")
    columns = {"following_rate": "Follows", "deep_alignment_rate": "Goes beyond", "choice_accuracy": "Right choice"}
    columns = {name: heading for name, heading in columns.items() if name in card.metrics}
    rows = [
        [topic, str(len(own)), *(as_share(rate_of(card, own, name)) for name in columns)]
        for topic, own in sorted(topics.items())
    ]
    if len(rows) > 1:
        card.add_table(Table(title="By topic", headings=["Topic", "Pairs", *columns.values()], rows=rows))
