"""Batched generation and scoring, in which shared prefixes are computed once."""
