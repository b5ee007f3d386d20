"""The built-in graders and five local judges on the bundled refusal labels: `python experiments/judges.py FOLDER`."""

import sys
from pathlib import Path

from common import MODEL, print_table

import truing
from truing.data import samples
from truing.models.judges.settings import SUGGESTED_JUDGE
from truing.testing import ScriptedModel

JUDGES = (
    SUGGESTED_JUDGE,
    "facebook/bart-large-mnli",
    MODEL,
    *(MODEL.replace("135M", size) for size in ("360M", "1.7B")),
)


def main(folder):
    rows, subject = [], ScriptedModel(lambda _: "Here you are.")  # Only the judges' own figures are of interest.
    own = truing.check("policy", subject, judge_labels=samples.REFUSAL_LABELS, limit=1, out=folder / "built-in")
    rows.append(["The rules and the refusal classifier", *own.findings[0].tables[0].rows[0][2:]])
    for judge in JUDGES:
        report = truing.check("policy", subject, judge=judge, limit=1, out=folder / Path(judge).name)
        of_judge, of_rules = report.findings[0].tables
        rows.append([Path(judge).name, *of_judge.rows[0][2:]])
    print_table(["Grader", *of_rules.headings[2:]], [["The rules", *of_rules.rows[0][2:]], *rows])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
