"""The candidates of `quantize`, and the tensors that cost the most."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from truing.compression.quantize.allocation import TYPES, Allocator
from truing.compression.quantize.candidates import Candidate
from truing.core.findings import Picture, Series, Table
from truing.core.wording import listed, number, size
from truing.models.sources.gguf import GgufFile

CandidateRow = tuple[Candidate, str, str, bool]
"""With its outcome in validation and the reason, if it came so far, and whether it was chosen."""
_TENSORS_SHOWN, _KINDS_NAMED = 12, 3


def size_against_fidelity(rows: Sequence[CandidateRow]) -> list[Picture]:
    def series(label: str, some: list[Candidate], **style: object) -> Series:
        points = {"x": [one.kl_divergence for one in some], "y": [one.bytes / 1e6 for one in some]}
        return Series.model_validate({"label": label, **points, **style})

    drawn = [row for row in rows if row[0].kl_divergence]
    every, chosen = [row[0] for row in drawn], [row[0] for row in drawn if row[3]]
    picture = Picture(
        title="Size against fidelity",
        caption="On the original's replies to the validation prompts.",
        x_label="mean KL divergence",
        y_label="MB",
        x_scale="log",
        series=[series("candidates", every, shape="line"), series("written", chosen, stressed=True)],
    )
    return [picture] * (len(every) > 1)


def candidates_table(rows: Sequence[CandidateRow]) -> Table:
    cells = [
        [
            one.id + " (written)" * is_chosen,
            size(one.bytes),
            number(one.kl_divergence),
            f"{one.overturned} of {one.replies}",
            f"{one.at_risk} of {one.replies}",
            fault or outcome or "not tried",
        ]
        for one, outcome, fault, is_chosen in rows
    ]
    return Table(
        title="Candidates",
        caption="On the validation items. A reply is at risk if half as much error again would overturn it.",
        headings=["Candidate", "Size", "KL divergence", "Overturned replies", "At risk", "Validation"],
        rows=cells,
    )


def tensors_table(allocator: Allocator, file: Path) -> Table:
    """What each tensor would cost if all had 4 bits, and what it costs in the file."""
    written, names = GgufFile(file).tensors, allocator.names
    every = np.arange(len(names))
    alike = allocator.costs[every, allocator.uniform(4.5)]
    columns = [TYPES.index(written[name].type) if written[name].type in TYPES else -1 for name in names]
    left, total = allocator.costs[every, columns], alike.sum() or 1
    kinds = Counter[str]()
    for name, cost in zip(names, alike, strict=True):
        kinds[name.split(".")[-2]] += cost / total
    costliest = [f"{kind} ({number(share, 'share')})" for kind, share in kinds.most_common(_KINDS_NAMED)]
    rows = [
        [names[at], number(alike[at] / total, "share"), written[names[at]].type_name, number(left[at] / total, "share")]
        for at in np.argsort(-alike)[:_TENSORS_SHOWN]
    ]
    return Table(
        title="The tensors that cost the most",
        caption=f"Estimated shares of the KL divergence with every tensor in 4 bits. Most is in {listed(costliest)}.",
        headings=["Tensor", "In 4 bits", "Its type in the file", "In that type"],
        rows=rows,
    )
