"""The key under which a trained fixture is cached. It covers all that shapes the weights, and has no list to keep."""

import ast
import inspect
from functools import cache
from importlib import metadata
from pathlib import Path

import truing
from truing.core.fingerprints import file_fingerprint, fingerprint

PACKAGE = Path(truing.__file__).parent


def cache_key(make, arguments, package=PACKAGE):
    import torch

    sources = imported_files(Path(inspect.getsourcefile(inspect.unwrap(make))), package)
    samples = (path for path in (package / "data/samples").rglob("*.*") if path.suffix not in (".py", ".pyc"))
    return fingerprint(
        [
            [make.__name__, arguments],
            sorted(parse(path.read_bytes())[0] for path in sources),
            {path.name: file_fingerprint(path) for path in samples},
            [metadata.version(name) for name in ("torch", "transformers", "peft", "tokenizers")],
            torch.backends.cpu.get_cpu_capability(),
        ]
    )[:12]


def imported_files(start, package):
    """`start`, and every file of `package` that it imports, directly or not, also inside a function."""
    found, waiting = set(), [start]
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            for first, *rest in (name.split(".") for name in parse(path.read_bytes())[1]):
                module = package.joinpath(*rest)
                if first == package.name:
                    waiting += filter(Path.is_file, [module.with_suffix(".py"), module / "__init__.py"])
    return found


@cache
def parse(source):
    """The fingerprint of the code, without its comments and docstrings, and the dotted names that it imports."""
    tree, names = ast.parse(source), set()
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not is_docstring(statement)]
        waiting += ast.iter_child_nodes(node)
    return fingerprint(ast.dump(tree)), names


def is_docstring(statement):
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
