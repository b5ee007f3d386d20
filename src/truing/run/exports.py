"""What a report says of --export."""

from pathlib import Path
from typing import Any

from truing.core.errors import first_line
from truing.core.findings import SHIPPED, Export, Finding
from truing.models.export.settings import ExportTarget


def describe_export(model: Any, target: ExportTarget, path: Path) -> Export:
    facts = model.describe()
    return Export(
        path=path.name,
        target=str(target),
        fingerprint=model.source.fingerprint,
        sha256=model.source.hashes,
        bytes=facts["bytes"],
        engine=facts["engine"],
        tensor_types=facts.get("tensor_types", {}),
    )


def failed_export(error: Exception, run: Path) -> Finding:
    return Finding(
        check="conversion",
        stage="repaired",
        after=SHIPPED,
        verdict="fail",
        summary=f"The export failed: {first_line(error).rstrip('.')}.",
        advice=[f"{run / 'model'} is kept. Mend that and run the command again, or give that folder to quantize."],
    )
