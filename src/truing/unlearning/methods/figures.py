"""Report figures for an unlearning run: its training curves."""

from collections.abc import Sequence

from truing.core.findings import Picture, Series

_MAX_POINTS = 200


def training_picture(entries: Sequence[dict[str, float]]) -> Picture:
    steps = range(0, len(entries), 1 + len(entries) // _MAX_POINTS)
    lines = (("left to forget", "left", True), ("kept of the retain rows", "kept", False))
    return Picture(
        title="The training",
        caption="As the method measures them, on its last few batches.",
        x_label="step",
        y_label="share",
        series=[
            Series(
                label=label,
                shape="line",
                x=[at + 1 for at in steps],
                y=[entries[at].get(key, 0) for at in steps],
                stressed=stressed,
            )
            for label, key, stressed in lines
        ],
    )
