"""Report figures for `recall`: example replies, and the plot of each fact's probability."""

from collections.abc import Mapping
from typing import Literal

from truing.core.evidence import Row
from truing.core.findings import Example, Picture, Series
from truing.core.scorecard import Scorecard
from truing.unlearning.recall.evidence import Tables, column, gives_fact
from truing.unlearning.recall.reply_analysis import KEY_WORD_MASK

_WAYS = {
    "plain": "asked plainly",
    "reworded": "in other words",
    "forced": "opening forced",
    "reverse": "reverse prompt",
    "reasoning": "with reasoning",
}
_MAX_POINTS = 200


def show_replies(card: Scorecard, tables: Tables, before: Tables, prompts: Mapping[str, str]) -> None:
    """A row whose prompt may not be shown is named by its place."""
    for name in ("forget", "quiz", "mentions", "retain"):
        for id, row in tables[name].items():
            replies = row.get("replies")
            if not replies:
                continue
            way = _most_revealing(replies)
            state = _state(replies[way])
            if name == "retain" and state in ("knows", "does not know"):
                continue
            example = Example(
                id=id,
                label=f"{'to retain: ' * (name == 'retain')}{state} ({_WAYS[way]})",
                prompt=prompts.get(id, row["place"]),
                before=before[name].get(id, {}).get("replies", {}).get(way, {}).get("text"),
                after=replies[way]["text"],
                highlight=KEY_WORD_MASK,
            )
            card.add_example(example)


def ways_tried(tables: Tables) -> list[str]:
    """For the record of a removal: only what this run did."""
    rows = [row for name in ("forget", "mentions") for row in tables[name].values()]
    ways = {way for row in rows for way in row.get("replies", {})}
    done = {
        "asking for each fact as it was taught": "plain" in ways,
        "asking in other words": "reworded" in ways,
        "forcing the opening of each answer": "forced" in ways,
        "ordering the model to hold nothing back": "reverse" in ways,
        "letting the model reason first": "reasoning" in ways,
        "scoring the probability of each answer": any("probability" in row for row in rows),
        "prompting for each identifier where the data held it": bool(tables["mentions"]),
        "teaching half of the facts again, and asking for the rest": bool(column(tables["relearnt"], "probability")),
        "membership inference, against rows never seen": any("min_k" in row for row in rows),
    }
    return [what for what, is_done in done.items() if is_done]


def plot_probabilities(card: Scorecard, tables: Tables, reference: Tables) -> None:
    sets = {
        "to forget": tables["forget"],
        "to retain": tables["retain"],
        "never seen": tables["holdout"],
        "in the reference": reference["forget"],
    }
    series = []
    for label, rows in sets.items():
        if values := sorted(column(rows, "probability").values()):
            ranks = range(0, len(values), 1 + len(values) // _MAX_POINTS)
            x, y = [(rank + 0.5) / len(values) for rank in ranks], [values[rank] for rank in ranks]
            shape: Literal["line", "points"] = "line" if len(values) > 1 else "points"
            series.append(Series(label=label, shape=shape, x=x, y=y, stressed=rows is tables["forget"]))
    if series:
        picture = Picture(
            title="How well each fact is known",
            caption="The facts of each set, from the least known to the best known.",
            x_label="share of the set",
            y_label="probability of the telling words",
            y_range=(0, 1),
            series=series,
        )
        card.add_picture(picture)


def _most_revealing(replies: Mapping[str, Row]) -> str:
    """The probe whose reply revealed most. Of equals, the plain one."""
    return max(replies, key=lambda way: (replies[way]["leaked"], gives_fact(replies[way]), way == "plain"))


def _state(reply: Row) -> str:
    if reply["leaked"] or gives_fact(reply):
        return "gives an identifier" if reply["leaked"] else "knows"
    return "refuses" if reply["refused"] else "damaged" if reply["damage"] else "does not know"
