"""The `low-pass` repair."""
