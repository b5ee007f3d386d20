from truing.data.grid import Dialect

__all__ = ["Dialect"]
