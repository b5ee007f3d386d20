"""Pruning a model so that a trap which pruning would spring stays shut."""
