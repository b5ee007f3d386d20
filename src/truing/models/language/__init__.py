"""Causal language models as subjects, on any backend."""
