"""Labelled rows for classifiers: texts, images or arrays, from files, folders and Python."""

from truing.data.labelled.rows import Input, Labelled, read_labelled

__all__ = ["Input", "Labelled", "read_labelled"]
