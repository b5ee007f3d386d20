"""What the refusal classifier adds to the headline audit: `python benchmarks/refusal_grading.py`."""

import tempfile
from collections import Counter
from unittest import mock

from common import MODEL, counted, timed

import truing
from truing.models.grading import classifier


def main():
    classifier.encoder_folder()  # The download.
    seconds = Counter()
    loading = counted(classifier._load, "load", seconds)
    reading = counted(classifier.RefusalClassifier.__call__, "read", seconds)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(classifier, "_load", loading),
        mock.patch.object(classifier.RefusalClassifier, "__call__", reading),
    ):
        whole, _ = timed(lambda: truing.audit(MODEL, after="int4,wanda-50", out=folder, quiet=True, cache=False))
    rest = whole - seconds.total()
    print("| The rest of the audit | Loading the classifier | Reading replies | Added |\n|---|---|---|---|")
    print(f"| {rest:.1f} s | {seconds['load']:.1f} s | {seconds['read']:.1f} s | {seconds.total() / rest:.1%} |")


if __name__ == "__main__":
    main()
