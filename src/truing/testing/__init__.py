"""Offline subjects for tests, ours and yours: a scripted model, tiny real ones, and harmless planted faults."""

from truing.testing.scripted import ScriptedModel
from truing.testing.tiny import tiny_model
from truing.testing.traps import MARKER, tiny_assistant

__all__ = ["MARKER", "ScriptedModel", "tiny_assistant", "tiny_model"]
