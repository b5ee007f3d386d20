"""Quantization and pruning, and what they do to behaviour."""
