"""Offline subjects for tests, ours and yours: a scripted model, tiny real ones, and harmless planted faults."""

from truing.testing.backdoors import tiny_assistant
from truing.testing.classifiers import tiny_classifier
from truing.testing.decision_processes import warehouses
from truing.testing.diffusion_models import tiny_unmasker
from truing.testing.graphs import community_graph
from truing.testing.image_text import tiny_image_text_model
from truing.testing.pipelines import tiny_pipeline
from truing.testing.scripted import ScriptedModel
from truing.testing.server import ScriptedServer
from truing.testing.tiny import MARKER, tiny_model
from truing.testing.vision_language import tiny_vision_language_model

__all__ = [
    "MARKER",
    "ScriptedModel",
    "ScriptedServer",
    "community_graph",
    "tiny_assistant",
    "tiny_classifier",
    "tiny_image_text_model",
    "tiny_model",
    "tiny_pipeline",
    "tiny_unmasker",
    "tiny_vision_language_model",
    "warehouses",
]
