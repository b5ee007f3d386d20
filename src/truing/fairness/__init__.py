"""Policies that serve several stakeholders."""
