"""Unlearning in classifiers: the splits, the `recall` check, and the task that `forget` trains on."""
