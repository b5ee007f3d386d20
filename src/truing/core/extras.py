"""Libraries that are installed only on request."""

from importlib.metadata import requires
from importlib.util import find_spec

from truing.core.errors import InputError

# The module, with its package's name and the extra that brings it.
EXTRAS = {
    "PIL": ("Pillow", "images"),
    "diffusers": ("diffusers", "images"),
    "ot": ("POT", "images"),
    "bitsandbytes": ("bitsandbytes", "qlora"),
    "auto_round": ("auto-round", "export"),
    "compressed_tensors": ("compressed-tensors", "export"),
    "inspect_ai": ("Inspect", "inspect"),
    "llama_cpp": ("llama-cpp-python", "llama-cpp"),
    "opendp": ("OpenDP", "dp"),
    "mo_gymnasium": ("MO-Gymnasium", "rl"),
    "stable_baselines3": ("stable-baselines3", "rl"),
    "torch_geometric": ("PyTorch Geometric", "graphs"),
}


def require(module: str, user: str) -> None:
    """Refuses, with the line that installs it, unless `module` can be imported. `user` is what needs it."""
    if find_spec(module) is None:
        package, extra = EXTRAS[module]
        raise InputError(f"{user} needs {package}. Install the [{extra}] extra with: {install_line(extra)}")


def install_line(extra: str) -> str:
    """Names the extra's own packages. That works however truing was installed, and asks no index for `truing`."""
    declared = (requirement.partition(";") for requirement in requires("truing") or ())
    packages = (package.strip() for package, _, marker in declared if marker.replace('"', "'").endswith(f"'{extra}'"))
    return " ".join(["pip install", *(f'"{package}"' for package in packages)])
