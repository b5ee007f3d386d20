"""The registry: what comes with truing, and what installed packages add. Importing it imports no torch."""

from functools import cache

from truing.behavior.settings import Utility
from truing.compression.settings import Drift, Int4, Int8, Magnitude, Prune, PruningGrid, SparseGpt, Wanda
from truing.core.registry import Registry
from truing.data.settings import TableKind
from truing.models.settings import LanguageModelKind, ModelFolder
from truing.privacy.leakage.settings import SmoteLeakage
from truing.privacy.rebalancing.settings import Rebalance, TableFile, WeightsFile
from truing.safety.settings import PolicyCheck
from truing.training.settings import Finetune


@cache
def registry() -> Registry:
    checks = (Utility, PolicyCheck, Drift, SmoteLeakage)
    repairs = (Prune, Rebalance)
    steps = (Int8, Int4, Magnitude, Wanda, SparseGpt, Finetune, PruningGrid)
    kinds = (LanguageModelKind, TableKind)
    loaders = (ModelFolder, TableFile, WeightsFile)
    known = Registry([*checks, *repairs, *steps, *kinds, *loaders])
    known.add_installed()
    return known
