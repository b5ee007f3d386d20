"""Audit a model or data set for trust risks, repair it, and prove that the repair holds on the file that ships."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from truing.commands import InputError, audit, available, check, compare, load, render, repair

__all__ = ["InputError", "audit", "available", "check", "compare", "load", "render", "repair"]


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that importing one module of the package does not import them all.
    if name == "__version__":
        return _import_module("importlib.metadata").version("truing")
    if name in __all__:
        return getattr(_import_module("truing.commands"), name)
    raise AttributeError(f"module 'truing' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
