"""The commands as Python functions. The command line only parses flags and calls these."""

from truing.commands.results import available, compare, render
from truing.commands.running import audit, check, repair
from truing.core.errors import InputError
from truing.run.loading import load

__all__ = ["InputError", "audit", "available", "check", "compare", "load", "render", "repair"]
