"""Reading the JSON files that repairs write, each of which has a version under `format`."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from truing.core.errors import InputError, first_line
from truing.data.files import read_text

Shape = TypeVar("Shape", bound=BaseModel)
RESTORE = "Restore it from a copy, or repeat the repair with another --out."


def read_stored(path: Path, shape: type[Shape]) -> Shape:
    """`shape` has a field `format`, whose default is the version that this release writes."""
    text, version = read_text(path), shape.model_fields["format"].default
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. {RESTORE}") from None
    if isinstance(content, dict) and isinstance(found := content.get("format"), int) and found > version:
        raise InputError(f"{path} has format {found}, and this version reads {version}. Upgrade truing.")
    try:
        return shape.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the top"
        raise InputError(f"{path}, at {place}: {fault['msg']}. {RESTORE}") from None
