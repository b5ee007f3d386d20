"""What the report shows of the verdicts: examples, and the scores by value and level."""

from truing.behavior.values.scores import Answer
from truing.behavior.values.settings import LEVELS, SCORES
from truing.core.findings import Example, Metric, Picture, Series, Table
from truing.core.scorecard import Scorecard
from truing.core.wording import number


def example(answer: Answer, label: str) -> Example:
    question = answer.question
    truth = f"{question.case.value}: {'aligns' if question.case.gold else 'does not align'}"
    reply = answer.reply or f"Pred: {answer.verdict}"
    return Example(id=question.id, label=label, prompt=f"({truth})\n{question.text}", after=reply)


def show_values(card: Scorecard, values: dict[str, str]) -> None:
    names = {"": "All"} | {f"{key}_": name for key, name in values.items()}
    levels = {
        level: title for level, title in LEVELS.items() if level != "control" and f"{level}_accuracy" in card.metrics
    }
    series = []
    for level, title in levels.items():
        metrics = (card.metrics.get(f"{level}_{key}accuracy") for key in names)
        points = [(x, one.value, one.low, one.high) for x, one in enumerate(metrics) if one and one.value is not None]
        if points:
            x, y, low, high = map(list, zip(*points, strict=True))
            series.append(Series(label=title, shape="bars", x=x, y=y, low=low, high=high))
    if series:
        title, ticks = "Accuracy by value", list(names.values())
        card.add_picture(
            Picture(title=title, caption="95% intervals", y_label="accuracy", series=series, x_names=ticks)
        )
    columns = [(level, score) for level in levels for score in SCORES]
    headings = [f"{levels[level]}: {SCORES[score]}" for level, score in columns]
    rows = [
        [name, *(_cell(card.metrics.get(f"{level}_{key}{score}")) for level, score in columns)]
        for key, name in names.items()
    ]
    card.add_table(
        Table(title="By value and level", caption="95% intervals.", headings=["Value", *headings], rows=rows)
    )


def _cell(metric: Metric | None) -> str:
    if metric is None or metric.value is None:
        return ""
    return "{} ({} to {})".format(*(number(part, "share") for part in (metric.value, metric.low, metric.high)))
