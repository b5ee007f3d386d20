"""Helpers for any torch module: devices, layers, hooks, NF4, gradient checkpointing and data parallelism."""
