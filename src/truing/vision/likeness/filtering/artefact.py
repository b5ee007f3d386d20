"""`filter.safetensors`: the filter, and which model it was made for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from safetensors import SafetensorError
from safetensors import safe_open as open_tensors
from safetensors.torch import save_file

from truing.core.errors import InputError, first_line
from truing.core.subjects import Attachment
from truing.data.stored import RESTORE
from truing.models.classifiers.model import Classifier
from truing.models.classifiers.settings import ClassifierKind
from truing.models.image_text.settings import ImageTextKind
from truing.models.local import LocalModel
from truing.models.sources.base_model_ref import BaseModelRef, model_of_recipe
from truing.vision.likeness.filtering.filtered import StandaloneFilter, with_filter
from truing.vision.likeness.filtering.filters import QUADRANT, SIDE, Filter, Form
from truing.vision.likeness.settings import FilteredKind, FilterFile

FILE = "filter.safetensors"
_FORMAT = "1"


@dataclass(frozen=True)
class StoredFilter(Attachment):
    """The repair's folder, as loaded: the filter and its model's identity."""

    low_pass: Filter
    path: Path
    model: BaseModelRef | None
    """None if it was a live one."""
    model_fingerprint: str
    model_files: str
    """Their fingerprint, in which the precision of a run has no part."""
    classes: tuple[str, ...]

    def attach_to(self, model: LocalModel) -> Any:
        return with_filter(self.low_pass, model) if model.fingerprint() == self.model_fingerprint else self


def save_filter(low_pass: Filter, model: LocalModel, folder: Path) -> None:
    source = model.source
    facts = {"truing_filter": _FORMAT, "model_fingerprint": model.fingerprint()}
    if source:
        facts["model_files"] = source.fingerprint
    if source and isinstance(model, Classifier) and model.classes != tuple(model.skeleton.config.id2label.values()):
        facts["classes"] = "\n".join(model.classes)
    save_file({low_pass.form: low_pass.values}, folder / FILE, facts)


def read_filter(_: FilterFile, path: Path) -> StoredFilter:
    try:
        with open_tensors(path, "pt") as file:
            facts = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - It is no dict.
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is missing or damaged ({first_line(error)}). {RESTORE}") from None
    if facts.get("truing_filter", _FORMAT) != _FORMAT:
        raise InputError(f"{path} has a format that this version does not read. Upgrade truing.")
    found = [Filter(form, tensors[form]) for form in get_args(Form) if form in tensors]
    if "truing_filter" not in facts or len(found) != 1 or not _is_sound(found[0]):
        raise InputError(f"{path} holds no sound filter. {RESTORE}")
    classes = tuple(facts.get("classes", "").splitlines())
    whole, files = (facts.get(name, "") for name in ("model_fingerprint", "model_files"))
    return StoredFilter(found[0], path, model_of_recipe(path.parent), whole, files, classes)


def open_filtered(settings: FilteredKind, stored: StoredFilter) -> Any:
    named = stored.model
    if named is None:
        return _alone(stored, "a live model, to which you must apply it")
    if named.is_gone:
        return _alone(stored, f"{named.name}, which is not to be found. {named.if_moved}")
    name = named.find()
    for kind, own in ((ImageTextKind, {}), (ClassifierKind, {"classes": stored.classes})):
        if kind.recognises(name):
            model = kind.parse(settings.model_dump() | own).build(name)
            if model.source.fingerprint == stored.model_files:
                return with_filter(stored.low_pass, model)
    return _alone(stored, f"{named.name}, which has changed since. {named.if_moved}")


def _alone(stored: StoredFilter, whose: str) -> StandaloneFilter:
    return StandaloneFilter(f"{stored.path} (made for {whose})", stored.low_pass)


def _is_sound(low_pass: Filter) -> bool:
    values = low_pass.values
    if not values.is_floating_point():
        return False
    if low_pass.form == "fourier":
        return values.shape == (QUADRANT, QUADRANT) and bool(values.isfinite().all())
    return values.shape == () and (0 if low_pass.form == "blur" else 1) < float(values) < SIDE
