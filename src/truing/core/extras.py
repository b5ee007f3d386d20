"""Libraries that are installed only on request."""

from importlib.util import find_spec

from truing.core.errors import InputError

# The module, with its package's name and the extra that brings it.
EXTRAS = {
    "PIL": ("Pillow", "images"),
    "diffusers": ("diffusers", "images"),
    "ot": ("POT", "images"),
    "bitsandbytes": ("bitsandbytes", "qlora"),
    "opendp": ("OpenDP", "dp"),
    "mo_gymnasium": ("MO-Gymnasium", "rl"),
    "stable_baselines3": ("stable-baselines3", "rl"),
    "torch_geometric": ("PyTorch Geometric", "graphs"),
}


def require(module: str, user: str) -> None:
    """Refuses, with the line that installs it, unless `module` can be imported. `user` is what needs it."""
    if find_spec(module) is None:
        package, extra = EXTRAS[module]
        raise InputError(f'{user} needs {package}. Install it with: pip install ".[{extra}]"')
