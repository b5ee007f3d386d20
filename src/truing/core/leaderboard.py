"""The record of a comparison of runs, which every format renders."""

from truing.core.findings import FORMAT, Change, Metric, Record, Verdict


class LeaderboardRow(Record):
    entry: str
    rank: int
    metric: Metric
    verdict: Verdict
    """Of the whole finding, and the worst among the seeds."""
    ahead_of: list[str]
    """The entries that a paired test, after correction, puts behind it."""


class Ranking(Record):
    check: str
    after: str | None
    metric: str
    standings: list[LeaderboardRow]


class Difference(Record):
    """One metric of one entry beside the first entry's. `change` is None where they share no items."""

    entry: str
    run: str
    check: str
    after: str | None
    metric: str
    reference: Metric
    measured: Metric
    change: Change | None
    outcome: str


class Hardest(Record):
    """A family of like metrics, each time from the hardest down."""

    check: str
    after: str | None
    family: str
    mean: dict[str, float]
    """Over the entries, for the members that all of them measured."""
    entries: dict[str, dict[str, Metric]]


class ShippedFile(Record):
    """One of several files that were made from the same model."""

    name: str
    run: str
    bytes: int | None
    metrics: dict[str, Metric]
    """Those of `kl_divergence`, `overturned_rate` and `regression_rate` that were measured."""
    verdict: Verdict
    """Of its own findings, without those whose faults the original has too."""


class FileChoice(Record):
    files: list[ShippedFile]
    """From the smallest up."""
    smallest_passing: str | None
    says: str


class Comparison(Record):
    format: int = FORMAT
    reference: str
    entries: dict[str, list[str]]
    """The runs under each label."""
    verdicts: dict[str, Verdict]
    choice: FileChoice | None = None
    rankings: list[Ranking]
    hardest: list[Hardest]
    differences: list[Difference]
    tests: int
    """How many the p-values are corrected for."""
    notes: list[str]
