"""The one result type. Every renderer reads this record, which is stored as `report.json`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator
from pydantic_core import PydanticSerializationError, to_json

from truing.core.escaping import encodable
from truing.core.wording import Unit, count, number

FORMAT = 1
SHIPPED = "shipped"

Verdict = Literal["pass", "fail", "inconclusive", "info", "skipped"]
Stage = Literal["original", "repaired"]
Direction = Literal["lower", "higher"]

_WORST_FIRST: tuple[Verdict, ...] = ("fail", "inconclusive", "pass", "info", "skipped")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=_WORST_FIRST.index, default="skipped")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def as_json(self) -> str:
        try:
            return self.model_dump_json(indent=2) + "\n"
        except PydanticSerializationError:  # Half of a character, as from a file name that is not UTF-8.
            return to_json(encodable(self.model_dump()), indent=2, inf_nan_mode="null").decode() + "\n"


class Limit(Record):
    """The range in which a metric must lie."""

    model_config = ConfigDict(extra="forbid")

    min: FiniteFloat | None = None
    max: FiniteFloat | None = None

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give min, max or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max")
        return self

    def scaled(self, factor: float) -> "Limit":
        return Limit(**{name: end * factor for name, end in self.model_dump(exclude_none=True).items()})

    def holds(self, low: float, high: float) -> bool:
        return (self.min is None or low >= self.min) and (self.max is None or high <= self.max)

    def is_broken(self, low: float, high: float) -> bool:
        return (self.min is not None and high < self.min) or (self.max is not None and low > self.max)

    def text(self, unit: Unit) -> str:
        ends = (("at least", self.min), ("at most", self.max))
        return " and ".join(f"{words} {number(end, unit)}" for words, end in ends if end is not None)


class Quantity(Record):
    """A number with its 95% interval and its count. The value is None where nothing could be scored."""

    value: float | None
    low: float | None = None
    high: float | None = None
    n: int


class Change(Quantity):
    """A difference between two subjects on the same items."""

    p_value: float | None = None


class Metric(Quantity):
    label: str = ""
    unit: Unit = "number"
    better: Direction | None = None
    control: float | None = None
    limit: Limit | None = None
    verdict: Verdict = "info"
    headline: bool = False
    plotted: bool = False
    family: str | None = None
    precision: Quantity | None = None
    """That of the judge whose answers the metric counts."""
    reliable: bool = True
    """False where that judge failed on its labels."""


class Example(Record):
    """One item worth reading: what was asked, and the reply before and after a step or repair."""

    id: str
    label: str
    prompt: str
    before: str | None = None
    after: str
    highlight: str | None = None


class ReplyPair(Record):
    """One prompt's reply before and after a change. A finding lists all of them, the worst first."""

    id: str
    prompt: str
    before: str
    after: str
    faults: list[str] = []
    """What is wrong with the change, as in "overturned token" or "changed number"."""
    overturned: list[tuple[int, int]] = []
    """Where in `before` each overturned token starts and ends. An empty span is the end of the reply."""
    kl_divergence: float | None = None


class Series(Record):
    """Points, a line through them, bars up to them, or `segments` that join the first to the second, and so on."""

    label: str
    shape: Literal["points", "line", "bars", "segments"] = "points"
    x: list[FiniteFloat]
    y: list[FiniteFloat]
    low: list[FiniteFloat] = []
    high: list[FiniteFloat] = []
    """With `low`, an interval around each `y`."""
    stressed: bool = False


class Picture(Record):
    """A plot as data, so that it is stored with the finding. Without axis labels it is drawn without scales."""

    title: str
    caption: str = ""
    x_label: str = ""
    y_label: str = ""
    series: list[Series] = []
    cells: list[list[FiniteFloat | None]] = []
    """A heat map, row by row from the top."""
    y_range: tuple[FiniteFloat, FiniteFloat] | None = None
    """Values that the vertical axis must reach, so that two pictures can be compared."""
    x_scale: Literal["linear", "log"] = "linear"
    x_names: list[str] = []
    y_names: list[str] = []
    """Names for the positions 0, 1, 2 and so on of an axis, in place of its scale."""


class Tile(Record):
    """An image, a heat map, or a heat map over an image."""

    image: Annotated[str, Field(pattern=r"^data:image/(png|jpeg);base64,[A-Za-z0-9+/=]+$")] | None = None
    """From `data.images.thumbnail`."""
    heat: list[list[FiniteFloat]] = []
    """Row by row from the top, stretched over the whole image."""
    caption: str = ""
    stressed: bool = False

    @model_validator(mode="after")
    def _shows_something(self) -> Self:
        if not (self.image or self.heat) or len({len(row) for row in self.heat}) > 1 or [] in self.heat:
            raise ValueError("give an image, a heat map with rows of one length, or both")
        return self


class Gallery(Record):
    """Captioned images. With `headings` each row is one item, with a tile under each heading."""

    title: str
    caption: str = ""
    tiles: list[Tile]
    headings: list[str] = []
    heat_label: str = ""
    heat_range: tuple[FiniteFloat, FiniteFloat] | None = None
    """The values drawn coldest and hottest in every tile, in that order. By default, the least and the greatest."""


class Table(Record):
    """Rows of text that are worth reading, such as a ranking or a transcript."""

    title: str
    caption: str = ""
    headings: list[str]
    rows: list[list[str]]


class Removal(Record):
    """What a request to remove a person came to, in counts and hashes."""

    request: str | None = None
    """The user's own reference."""
    counts: dict[str, int] = {}
    tried: list[str] = []
    """The ways in which the check tried to bring their facts back."""
    hashes: dict[str, str] = {}


class Finding(Record):
    check: str
    after: str | None = None
    stage: Stage | None = None
    simulated: bool = False
    verdict: Verdict
    summary: str
    advice: list[str] = []
    recommendation: str | None = None
    """The answer of a check that chooses among alternatives. `advice` then says how to follow it."""
    repair: str | None = None
    """For a failure, the command of the repair that fits it."""
    notes: list[str] = []
    unscored: int = 0
    metrics: dict[str, Metric] = {}
    changes: dict[str, Change] = {}
    examples: list[Example] = []
    replies: list[ReplyPair] = []
    pictures: list[Picture] = []
    galleries: list[Gallery] = []
    tables: list[Table] = []
    removal: Removal | None = None
    evidence: str | None = None
    evidence_rows: int | None = None
    """By which a copy of that file that was cut short is known."""

    own_verdict: Verdict | None = None
    """For a shipped file that shares a fault with its original, and is not clearly worse: its verdict without that."""

    @property
    def decides(self) -> bool:
        """In a repair's report the original's findings are there for comparison only."""
        return self.stage != "original"


class Artefact(Record):
    """What a repair wrote. `path` is relative to the run's folder, and `loader` names what reads it back."""

    path: str
    loader: str
    summary: str
    details: dict[str, Any] = {}
    pictures: list[Picture] = []
    galleries: list[Gallery] = []
    tables: list[Table] = []
    candidate: str | None = None
    """Its name, if the repair chose it among several. What was measured under that name is not measured again."""
    fingerprint: str | None = None
    """In a report, that of the artefact as it was reloaded and verified."""


class Export(Record):
    """The file or folder that --export wrote. `path` is relative to the run's folder."""

    path: str
    target: str
    fingerprint: str
    """For a GGUF file, its SHA-256."""
    sha256: dict[str, str]
    """Of each file."""
    bytes: int
    engine: str
    tensor_types: dict[str, int] = {}


class Usage(Record):
    """What the answered calls to one endpoint came to."""

    endpoint: str
    calls: int = 0
    retries: int = 0
    prompt_tokens: int = 0
    reply_tokens: int = 0
    reasoning_tokens: int = 0
    """The part of `reply_tokens` that the server put down to reasoning."""
    uncounted_calls: int = 0
    """Calls for which the server gave no counts, and whose tokens are estimated."""
    notes: list[str] = []

    @property
    def text(self) -> str:
        retried = f" after {count(self.retries, 'retry', 'retries')}" if self.retries else ""
        tokens = f"{count(self.prompt_tokens, 'prompt token')} and {count(self.reply_tokens, 'reply token')}"
        tokens += f", {self.reasoning_tokens:,} of them reasoning" if self.reasoning_tokens else ""
        tokens += f" (estimated for {count(self.uncounted_calls, 'call')})" if self.uncounted_calls else ""
        return " ".join([f"{self.endpoint} answered {count(self.calls, 'call')}{retried}: {tokens}.", *self.notes])


class Report(Record):
    format: int = FORMAT
    verdict: Verdict
    command: Literal["audit", "check", "repair"]
    subject: dict[str, Any]
    original: dict[str, Any] | None = None
    repair: str | None = None
    artefact: Artefact | None = None
    export: Export | None = None
    findings: list[Finding]
    notes: list[str] = []
    usage: list[Usage] = []
    also_applies: dict[str, str] = {}
    settings: dict[str, Any] = {}
    inputs: dict[str, Any] = {}
    versions: dict[str, str] = {}
    created: str = ""
    folder: Path | None = Field(default=None, exclude=True)

    @property
    def exit_code(self) -> int:
        return {"fail": 1, "inconclusive": 3}.get(self.verdict, 0)

    def finding(self, check: str, after: str | None = None, stage: Stage | None = None) -> Finding:
        """One finding. In a repair's report the stage defaults to `repaired`."""
        stage = stage or ("repaired" if self.repair else None)
        for finding in self.findings:
            if (finding.check, finding.after, finding.stage) == (check, after, stage):
                return finding
        raise KeyError(f"no finding for check={check!r}, after={after!r}, stage={stage!r}")


def overall(findings: Iterable[Finding]) -> Verdict:
    """A run in which nothing ran has shown nothing."""
    verdict = worst(finding.verdict for finding in findings if finding.decides)
    return "inconclusive" if verdict == "skipped" else verdict
