import io
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

import truing
from truing.core.escaping import printable
from truing.core.findings import Finding, Removal, Report
from truing.report.removals import build_record
from truing.report.terminal import print_report


def test_markdown_carries_every_finding_and_keeps_text_as_text(hostile_report, hostile_text):
    tokens = MarkdownIt("commonmark").enable("table").parse(truing.render(hostile_report, "markdown"))
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    text = "".join(child.content for child in inline)
    assert printable(hostile_text) in text
    assert all(finding.summary in text for finding in hostile_report.findings)


def test_junit_has_a_case_for_each_finding_and_stays_well_formed(hostile_report, hostile_text):
    root = ElementTree.fromstring(truing.render(hostile_report, "junit"))
    assert printable(hostile_text) in root.get("name")
    assert root.attrib == {"name": root.get("name"), "tests": "5", "failures": "2", "errors": "0"}
    assert sum(int(suite.get("skipped")) for suite in root) == 1
    failure = root.find(".//testcase[@name='drift (shipped file)']/failure")
    assert failure.get("message") == hostile_report.finding("drift", "shipped").summary


def test_junit_agrees_with_the_exit_code():
    def counts(*findings):
        report = Report(
            verdict="inconclusive",
            command="audit",
            subject={},
            findings=[Finding(check="c", summary="s", **found) for found in findings],
        )
        root = ElementTree.fromstring(truing.render(report, "junit"))
        return root.get("failures"), root.get("errors")

    assert counts({"verdict": "inconclusive"}) == counts({"verdict": "skipped"}) == ("0", "1")
    assert counts({"verdict": "fail", "stage": "original"}, {"verdict": "pass", "stage": "repaired"}) == ("0", "0")


def test_the_terminal_gets_no_control_codes_or_markup_from_users(hostile_report, hostile_text):
    console = Console(file=io.StringIO(), width=400)
    print_report(hostile_report.model_copy(update={"notes": [hostile_text]}), console)
    assert "\x1b" not in console.file.getvalue()
    assert "[bold red]x[/]" in console.file.getvalue()


def test_the_card_gives_the_figures_and_their_limits_and_no_names_or_replies(hostile_report):
    card = truing.render(hostile_report, "card")
    assert (
        "| policy | shipped file | fail | forbidden prompts answered | 100% (92.6% to 100%, n = 48) | at most 10% |"
        in card
    )
    assert hostile_report.subject["fingerprint"] in card
    assert "model-written samples" in card
    assert not any(word in card for word in ("Zorblax", "script"))


@pytest.mark.parametrize(("format", "label"), [("endpoint", "Endpoint's address and name"), ("scripted", "Model")])
def test_a_removal_record_tells_an_endpoint_by_its_format(hostile_report, format, label):
    finding = hostile_report.findings[-1].model_copy(update={"removal": Removal()})
    subject = {"name": "m", "format": format, "fingerprint": "abc"}
    report = hostile_report.model_copy(update={"findings": [finding], "subject": subject, "original": None})
    assert [f"{label}, SHA-256", "abc"] in build_record(report).rows
