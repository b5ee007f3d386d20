"""With markup in every text of a record, each format has the structure that it has with a plain word there."""

import base64
import io
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from pydantic import BaseModel
from rich.console import Console

import truing
from truing.core.findings import Example, Picture, ReplyPair, Series, Table
from truing.core.history import report_of
from truing.core.leaderboard import Comparison
from truing.report.terminal import print_comparison, print_report

STORED = Path(__file__).parents[1] / "formats" / "stored"
NAMED = ("entries", "verdicts", "metrics", "changes", "also_applies")
CHOSEN = ("verdict", "verdicts", "command", "stage", "better", "unit", "shape", "x_scale", "outcome")
OPENINGS = ["", "1. ", "- ", "+ ", "---", "# ", "> ", "    ", "```", "\n\n::error::", '"><i>', "\u2028"]


def with_text(value, text, field=""):
    """Each free text gets `text` in front."""
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: with_text(part, text, name) for name, part in value})
    if isinstance(value, dict):
        return {text * (field in NAMED) + key: with_text(part, text, field) for key, part in value.items()}
    if isinstance(value, list):
        return [with_text(part, text) for part in value]
    return text + value if isinstance(value, str) and value and field not in CHOSEN else value


@pytest.fixture(scope="module", params=["report", "comparison"])
def record(request):
    report = report_of(STORED / "repair-run")
    if request.param == "comparison":
        comparison = truing.compare(STORED / "check-run", STORED / "check-run" / "report.json")
        return comparison.model_copy(update={"notes": ["A note."], "rankings": comparison.rankings[:1]})
    series = [Series(label="line", x=[0], y=[1])]
    parts = {
        "verdict": "fail",
        "advice": ["Mend it."],
        "recommendation": "Choose it.",
        "repair": "truing repair it",
        "notes": ["A note."],
        "examples": [Example(id="a", label="b", prompt="c", before="d", after="e", highlight="e")],
        "replies": [ReplyPair(id="a", prompt="c", before="so it is one", after="so it is two", faults=["f"])],
        "pictures": [Picture(title="t", caption="c", x_label="x", y_label="y", x_names=["n"], series=series)],
        "tables": [Table(title="t", caption="c", headings=["h"], rows=[["r"]])],
    }
    findings = [report.findings[-1].model_copy(update=parts)]
    return report.model_copy(update={"findings": findings, "notes": ["A note."], "also_applies": {"a": "Run it."}})


def markdown_structure(text):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    return [part.type for token in tokens for part in [token, *(token.children or [])] if part.type != "text"]


def html_structure(text):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, [name for name, _ in attributes]))
    parser.feed(text)
    plots = re.findall(r"data:image/svg\+xml;base64,([\w+/=]+)", text)
    drawn = {node.tag for plot in plots for node in ElementTree.fromstring(base64.b64decode(plot)).iter()}
    return tags, drawn


def printed(record):
    console = Console(file=io.StringIO(), width=10_000)
    (print_comparison if isinstance(record, Comparison) else print_report)(record, console)
    return console.file.getvalue()


def test_text_formats(record, hostile_text):
    structures = {"markdown": markdown_structure}
    if not isinstance(record, Comparison):
        structures["card"] = markdown_structure
        structures["junit"] = lambda text: [node.tag for node in ElementTree.fromstring(text).iter()]
    plain = {form: structure(truing.render(with_text(record, "word"), form)) for form, structure in structures.items()}
    for opening in OPENINGS:
        hostile = with_text(record, opening + hostile_text + " ~~a~~ `b` \\")
        assert {form: structure(truing.render(hostile, form)) for form, structure in structures.items()} == plain


def test_the_terminal(record, hostile_text):
    plain, hostile = (printed(with_text(record, text)) for text in ("word", f"\nPASS:\r\u2028{hostile_text}"))
    assert len(hostile.splitlines()) == len(plain.splitlines())
    assert hostile.count("[bold red]x[/]") == plain.count("word") > 5
    assert "\x1b" not in hostile


@pytest.mark.page
@pytest.mark.filterwarnings("ignore:constrained_layout")
def test_html_and_its_plots(record, hostile_text):
    plain, hostile = (truing.render(with_text(record, text), "html") for text in ("word", f"'\">{hostile_text}"))
    assert html_structure(hostile) == html_structure(plain)
    assert "\x1b" not in hostile
