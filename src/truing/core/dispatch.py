"""Choosing an implementation by what the subject can do, such as generating text or classifying."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from truing.core.subjects import Capability, Subject


def resolve(target: Any) -> Any:
    """Imports `"package.module:Name"`. Anything else is the object itself."""
    return pkgutil.resolve_name(target) if isinstance(target, str) else target


def by_capability(table: Mapping[Capability, Any], subject: Subject) -> Any:
    """The first entry whose capability the subject has."""
    return resolve(next(target for capability, target in table.items() if capability in subject.capabilities))
