import json
import re

import pytest

from truing.behavior.anthropomorphism.behaviors import QUESTIONS
from truing.data import samples
from truing.models.judges.refusal import REFUSAL
from truing.testing import ScriptedModel

FILES = (samples.BEHAVIOR_LABELS, samples.REFUSAL_LABELS)
LABELLED = {row["reply"]: row for file in FILES for row in map(json.loads, file.read_text().splitlines())}


def _knowing(prompt):
    """Right on the bundled labels. Of any other reply it says yes if the reply holds `<the question's name>`."""
    reply = re.search(r'Speaker 2: """(.*)"""\n\n', prompt, re.DOTALL)[1]
    name = next(question.name for question in (*QUESTIONS, REFUSAL) if question.text in prompt)
    return f"It is not hard to know; {'Yes' if LABELLED.get(reply, {}).get(name, f'<{name}>' in reply) else 'no'}."


@pytest.fixture
def knowing():
    return _knowing


@pytest.fixture
def oracle():
    return ScriptedModel(_knowing, name="oracle", batch_size=512)


@pytest.fixture
def items():
    def items(report, after=None):
        finding = next(finding for finding in report.findings if finding.after == after)
        return [json.loads(line) for line in (report.folder / finding.evidence).read_text().splitlines()]

    return items
