"""The record of an unlearning request, for a privacy officer. It holds counts and hashes, and names nobody."""

from truing.core.findings import Finding, Report, Table
from truing.report import layout


def build_record(report: Report) -> Table | None:
    findings = [finding for finding in report.findings if finding.removal and finding.decides]
    if not findings or not (removal := findings[0].removal):
        return None
    tried = dict.fromkeys(way for finding in findings if finding.removal for way in finding.removal.tried)
    rows = {
        "Date": report.created.replace("T", " ").replace("+00:00", " UTC"),
        "Request": removal.request or "none given (--request)",
        "Verdict": report.verdict,
        **{name: f"{number:,}" for name, number in removal.counts.items()},
        "What was done": report.artefact.summary if report.artefact else "The model was tested, and not changed.",
        "What was tried": "; ".join(tried),
        **{f"Result, {layout.variant_name(one)}": _result(one) for one in findings},
        **{f"{name}, SHA-256": value for name, value in (_models(report) | removal.hashes).items() if value},
        "Measured with": f"truing {report.versions.get('truing', '')}",
    }
    caption = "It covers these files alone, and no other copy of the model or the data."
    return Table(
        title="Record of the removal", caption=caption, headings=["Item", "Value"], rows=[*map(list, rows.items())]
    )


def _result(finding: Finding) -> str:
    return f"{finding.verdict}{' (simulated)' * finding.simulated}: {finding.summary}"


def _models(report: Report) -> dict[str, str | None]:
    subject = report.subject.get("fingerprint")
    if report.artefact:
        exported = report.export.fingerprint if report.export else None
        return {"Old model": subject, "New model": report.artefact.fingerprint, "Exported file": exported}
    if report.original:
        return {"Original model": report.original.get("fingerprint"), "Shipped model": subject}
    return {"Endpoint's address and name" if report.subject.get("format") == "endpoint" else "Model": subject}
