"""What the report shows of the stages: steps with their critiques and scores, and the losses."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from truing.behavior.preferences.critiques import Critique
from truing.behavior.preferences.pairs import Pair
from truing.behavior.preferences.personalization.critic import StepInput
from truing.behavior.preferences.personalization.sft import best_chain
from truing.core.evidence import Row
from truing.core.findings import Picture, Series, Table

_CHAINS_SHOWN, _STEPS_SHOWN = 3, 12
_HEADINGS = ["Step", "Critique", "Score"]


def loss_curve(title: str, losses: Sequence[float]) -> Picture:
    series = Series(label="loss", shape="line", x=list(range(1, len(losses) + 1)), y=list(losses))
    return Picture(title=title, x_label="step", y_label="loss for each token", series=[series])


def chains_table(pairs: Sequence[Pair]) -> Table:
    chains = islice(((pair, chain) for pair in pairs if (chain := best_chain(pair))), _CHAINS_SHOWN)
    rows = [
        ["" if index else pair.stated, f"{index + 1}. {step.text}", step.critique or "", _score(step.score)]
        for pair, chain in chains
        for index, step in enumerate(chain.steps)
    ]
    return Table(title="The best chains of a few pairs", headings=["Asked", *_HEADINGS], rows=rows)


def critic_table(labels: Mapping[StepInput, Critique], found: Mapping[str, Row]) -> Table:
    rows = [
        [
            case.preference,
            f"{len(case.steps)}. {case.steps[-1]}",
            row["text"],
            _score(row["score"]),
            _score(label.score),
        ]
        for case, label in islice(labels.items(), _STEPS_SHOWN)
        if (row := found.get(case.id))
    ]
    return Table(title="The critic on held-out steps", headings=["Preference", *_HEADINGS, "Teacher's"], rows=rows)


def rollout_tables(log: Sequence[Row]) -> list[Table]:
    revisions = [row for row in log if row["shown"][-1]["revised"] is not None]
    chosen = {int(row["id"]) + 1: row for row in (log[-1], *revisions[-1:], log[0])}
    return [
        Table(
            title=f"Replies at update {number}",
            caption=row["shown"][0]["asked"],
            headings=["Reply", *_HEADINGS],
            rows=list(_rollout_rows(row["shown"])),
        )
        for number, row in chosen.items()
    ]


def _rollout_rows(shown: Sequence[Row]) -> Iterator[list[str]]:
    for name, attempt in zip(("Best", "Worst", "Revised"), shown, strict=False):
        if attempt["revised"] is not None:
            name = f"Revised from step {attempt['revised'] + 1}"
        for index, (text, critique, score) in enumerate(attempt["steps"]):
            yield ["" if index else name, f"{index + 1}. {text}", critique, _score(score)]


def _score(score: float | None) -> str:
    return "unreadable" if score is None else f"{score:+.2f}"
