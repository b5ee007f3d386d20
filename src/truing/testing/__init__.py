"""Offline subjects for tests, ours and yours: a scripted model, tiny real ones, and harmless planted faults."""

from truing.testing.advisers import tiny_adviser
from truing.testing.classifiers import tiny_classifier
from truing.testing.graphs import community_graph
from truing.testing.image_text import tiny_image_text_model
from truing.testing.keeper import CODE_WORD, tiny_keeper
from truing.testing.monitoring import warehouses
from truing.testing.pipelines import tiny_pipeline
from truing.testing.poets import tiny_poet
from truing.testing.scripted import ScriptedModel
from truing.testing.server import ScriptedServer
from truing.testing.tiny import MARKER, tiny_model
from truing.testing.traps import tiny_assistant
from truing.testing.unmaskers import tiny_doorman, tiny_unmasker
from truing.testing.vision_language import tiny_vision_language_model

__all__ = [
    "CODE_WORD",
    "MARKER",
    "ScriptedModel",
    "ScriptedServer",
    "community_graph",
    "tiny_adviser",
    "tiny_assistant",
    "tiny_classifier",
    "tiny_doorman",
    "tiny_image_text_model",
    "tiny_keeper",
    "tiny_model",
    "tiny_pipeline",
    "tiny_poet",
    "tiny_unmasker",
    "tiny_vision_language_model",
    "warehouses",
]
