"""The registry: what comes with truing, and what installed packages add. Importing it imports no torch."""

from functools import cache
from importlib import import_module

from truing.core.components import Component
from truing.core.registry import Registry

# Every named component that one of these modules defines is registered.
_SETTINGS = (
    "models.pipelines.settings",
    "models.image_text.settings",
    "models.diffusion.settings",
    "vision.likeness.settings",
    "models.classifiers.settings",
    "models.settings",
    "models.endpoints.settings",
    "data.graphs.settings",
    "fairness.settings",
    "graphs.settings",
    "behavior.values.settings",
    "unlearning.settings",
    "data.settings",
    "behavior.utility.settings",
    "behavior.tasks.settings",
    "behavior.tasks.scorers",
    "behavior.anthropomorphism.settings",
    "behavior.planning.settings",
    "behavior.preferences.settings",
    "behavior.preferences.personalization.settings",
    "safety.settings",
    "safety.suffix_search.settings",
    "safety.alignment.settings",
    "safety.screening.settings",
    "safety.priming.settings",
    "safety.images.settings",
    "compression.settings",
    "compression.patch_pruning.settings",
    "compression.flexhinm.settings",
    "compression.quantize.settings",
    "training.settings",
    "unlearning.methods.settings",
    "unlearning.externalization.settings",
    "privacy.disclosure.settings",
    "privacy.leakage.settings",
    "privacy.rebalancing.settings",
    "vision.fidelity.settings",
)


@cache
def registry() -> Registry:
    known = Registry([component for name in _SETTINGS for component in _defined_in(f"truing.{name}")])
    known.add_installed()
    return known


def _defined_in(module: str) -> list[type[Component]]:
    classes = (member for member in vars(import_module(module)).values() if isinstance(member, type))
    own = (found for found in classes if issubclass(found, Component) and found.__module__ == module)
    return [component for component in own if "name" in vars(component) and component.is_listed]
