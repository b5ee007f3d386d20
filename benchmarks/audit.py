"""Where the headline audit spends its time, with and without our linear layers: `python benchmarks/audit.py`."""

import tempfile
from collections import Counter
from contextlib import ExitStack
from unittest import mock

from common import MODEL, stored_replies, timed

import truing
from truing.models.backends import logits
from truing.models.backends.transformers.inference import generation
from truing.models.nn import cpu_matmul
from truing.report import html
from truing.run import runner

PARTS = {
    "Replies": (generation, "generate"),
    "Scoring": (logits, "score_tokens"),
    "The two steps": (runner, "_apply_transforms"),
    "The page": (html, "render_html"),
}


def counted(function, part, seconds):
    def counting(*arguments, **options):
        spent, result = timed(lambda: function(*arguments, **options))
        seconds[part] += spent
        return result

    return counting


def audit(*, is_plain, **options):
    """The seconds of each part, the verdicts, and the replies."""
    seconds = Counter()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        for part, (owner, name) in PARTS.items():
            patches.enter_context(mock.patch.object(owner, name, counted(getattr(owner, name), part, seconds)))
        if is_plain:
            patches.enter_context(mock.patch.object(cpu_matmul, "_gains", return_value=False))
        whole, report = timed(lambda: truing.audit(MODEL, out=folder, quiet=True, **options))
        replies = [row["reply"] for row in stored_replies(report.folder)]
    row = [*(seconds[part] for part in PARTS), whole - seconds.total(), whole]
    return row, [finding.verdict for finding in report.findings], replies


def main():
    audit(is_plain=False, limit=1, reply_tokens=4)  # Imports, and the download.
    plain, ours = (audit(is_plain=is_plain, after="int4,wanda-50") for is_plain in (True, False))
    print("| Part | On torch's linear layers | truing | Ratio |\n|---|---|---|---|")
    for part, slow, fast in zip([*PARTS, "The rest", "All"], plain[0], ours[0], strict=True):
        print(f"| {part} | {slow:.1f} s | {fast:.1f} s | {slow / fast:.2f} |")
    same = sum(one == other for one, other in zip(plain[2], ours[2], strict=True))
    print(f"\nSame verdicts: {plain[1] == ours[1]}. Same replies: {same} of {len(ours[2])}.")


if __name__ == "__main__":
    main()
