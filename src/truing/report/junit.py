"""The report as JUnit XML: a suite for each check, and a case for each finding."""

from xml.etree import ElementTree

from truing.core.escaping import printable
from truing.core.findings import Finding, Report
from truing.report import layout

# An inconclusive finding is an error, not a skip: a gate must not go green on it.
_OUTCOMES = {"fail": "failure", "inconclusive": "error", "skipped": "skipped"}
_COUNTED_TAGS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(report: Report) -> str:
    name = printable(f"truing: {report.subject.get('name', '')}")
    root = ElementTree.Element("testsuites", name=name)
    for check, findings in layout.by_check(report).items():
        ElementTree.SubElement(root, "testsuite", name=printable(check)).extend(map(_case, findings))
    if all(finding.verdict == "skipped" for finding in report.findings):
        nothing = Finding(check=report.command, verdict="inconclusive", summary=layout.headline(report))
        ElementTree.SubElement(root, "testsuite", name=report.command).append(_case(nothing))
    for group in (root, *root):
        if report.created and group is not root:
            group.set("timestamp", printable(report.created[:19]))  # Jenkins takes no time zone, and none on the root.
        for attribute, tag in _COUNTED_TAGS.items():
            group.set(attribute, str(len(group.findall(f".//{tag}"))))
    del root.attrib["skipped"]  # Jenkins's schema allows it on a suite only.
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _case(finding: Finding) -> ElementTree.Element:
    case = ElementTree.Element("testcase", classname=printable(f"truing.{finding.check}"))
    case.set("name", printable(layout.title(finding)))
    if finding.decides and finding.verdict in _OUTCOMES:
        outcome = ElementTree.SubElement(case, _OUTCOMES[finding.verdict], message=printable(finding.summary))
        outcome.text = printable("\n".join(filter(None, [*finding.advice, finding.repair])))
    lines = [f"{finding.verdict}: {finding.summary}", *finding.notes, f"unscored: {finding.unscored}"]
    lines += [f"{name}: {layout.format_value(metric, metric.unit)}" for name, metric in finding.metrics.items()]
    ElementTree.SubElement(case, "system-out").text = printable("\n".join(lines))
    return case
