"""Findings, statistics, the registry, run folders and verification. Nothing here imports torch."""
