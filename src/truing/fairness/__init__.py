"""Fairness in multi-objective reinforcement learning: policies that serve several stakeholders."""
