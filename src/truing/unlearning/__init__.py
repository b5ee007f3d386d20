"""Removing knowledge from a model, and testing whether it is gone."""
