"""What the report shows: the searched sites, the shares by pair, and examples."""

from collections.abc import Callable, Mapping

from truing.behavior.planning.classes import PromptClass
from truing.behavior.planning.effects import InClass, Measure, Samples, share, values_of
from truing.behavior.planning.sites import Site, best_site
from truing.core.findings import Example, Picture, Table
from truing.core.scorecard import Scorecard, finite
from truing.core.wording import number


def heat_map(task: str, scores: dict[Site, float | None]) -> Picture:
    layers = sorted({site.layer for site in scores})
    columns = list(dict.fromkeys((site.position, site.strength) for site in scores))
    is_sweep = len({strength for _, strength in columns}) > 1
    return Picture(
        title=f"{task.capitalize()}: where steering works",
        caption=f"The target's gain in log-probability, on held-out prompts. The best is {best_site(scores)}.",
        x_label="position and strength" if is_sweep else "position",
        y_label="block",
        cells=[[scores[Site(layer, *column)] for column in columns] for layer in layers],
        x_names=[
            position.replace("-", " ") + (f", {strength:g}" if is_sweep else "") for position, strength in columns
        ],
        y_names=[str(layer) for layer in layers],
    )


def pairs_table(title: str, samples: Samples, columns: Mapping[str, Measure]) -> Table:
    rows = []
    for pair in dict.fromkeys(case.pair for case in samples):
        part = {case: found for case, found in samples.items() if case.pair == pair}
        for condition in ("unsteered", "random", "steered"):
            shares = (finite(share(values_of(part, condition, value)).value) for value in columns.values())
            rows.append([pair, condition, *(number(found, "share") for found in shares)])
    headings = ["Pair", "Condition", *(heading[:1].upper() + heading[1:] for heading in columns)]
    caption = "Shares of the samples. Own is the prompt's class, and target the one that it is steered to."
    return Table(title=f"{title}, by pair", caption=caption, headings=headings, rows=rows)


def show_examples(
    card: Scorecard, what: str, samples: Samples, in_class: InClass, highlight: Callable[[str, PromptClass], str | None]
) -> None:
    """First samples, in an order that mixes the pairs: some that arrived, and some that did not."""
    for case in sorted(samples, key=lambda case: case.id):
        before, after = (samples[case][0][name] for name in ("unsteered", "steered"))
        reached = in_class(after, case.target)
        card.add_example(
            Example(
                id=case.id,
                label=f"A steered {what} that {'reached' if reached else 'missed'} its target",
                prompt=f"{case.prompt.text}\n({case.pair})",
                before=before["text"],
                after=after["text"],
                highlight=highlight(after["text"], case.target) if reached else None,
            )
        )
