"""Report figures for the `access` check."""

from collections.abc import Mapping

from truing.core.findings import Picture


def recall_picture(rates: Mapping[str, Mapping[str, float]]) -> Picture:
    """`rates` holds the recall of each concept, by condition."""
    conditions, concepts = [name for name in rates if name not in ("retain", "given")], list(rates["own"])
    return Picture(
        title="Recall by concept and memory",
        caption="Only a concept's own memory, alone or combined with others, should open it.",
        x_names=["none" if name == "bare" else name for name in conditions],
        y_names=concepts,
        cells=[[rates[name].get(concept) for name in conditions] for concept in concepts],
    )
