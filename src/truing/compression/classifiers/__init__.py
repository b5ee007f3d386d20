"""Pruning calibration and the `drift` check for classifiers."""
