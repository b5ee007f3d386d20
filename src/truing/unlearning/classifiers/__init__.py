"""Forgetting in classifiers: what is to go, how `recall` judges it, and the task that `forget` trains on."""
