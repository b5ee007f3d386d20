"""Which of a run's results are reused, and which may be kept on disk for later runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from truing.core.cache import Cache, clear_cache, trim_cache
from truing.core.components import Check
from truing.core.subjects import Capability, Model, Subject, base_model
from truing.run.plan import Plan

_LIBRARIES = ("truing", "torch", "transformers")


class Reuse:
    def __init__(self, plan: Plan, versions: dict[str, str]) -> None:
        self._plan, self._versions = plan, [versions.get(name) for name in _LIBRARIES]
        self._removes = any(check.settings.is_private for check in plan.checks)
        is_private = self._removes or plan.scope.secrets or plan.scope.held_out_rows
        self._caches = plan.request.run.cache and not is_private
        self._memos: dict[str, Any] = {}

    @contextmanager
    def during_run(self) -> Iterator[None]:
        """An earlier run, which did not know of a secret or a person, may have cached a reply that tells of them."""
        if self._removes:
            clear_cache()
        for model in self._plan.models.members if self._plan.scope.secrets else ():
            if source := getattr(model, "source", None):
                clear_cache(source.fingerprint)
        try:
            yield
        finally:
            if self._caches and self._memos:
                trim_cache()

    @contextmanager
    def measuring(self, model: Any, check: Check) -> Iterator[None]:
        if not (check.reuses_results and _is_plain_language_model(model)):
            yield
            return
        model.memo = self._memo(model)
        try:
            yield
        finally:
            model.memo = None

    def _memo(self, model: Any) -> Any:
        from truing.models.language.memo import Memo  # A run on a table or an endpoint imports no torch.

        if (key := model.fingerprint()) not in self._memos:
            conditions = [key, model.describe(), model.revisions, self._versions]
            is_kept = self._caches and not self._plan.scope.trust_remote_code  # That code may be in no fingerprint.
            cache = Cache(model.source.fingerprint, conditions) if is_kept else None
            self._memos[key] = Memo(cache, original=next(iter(self._memos.values()), None))
        return self._memos[key]


def _is_plain_language_model(model: Subject) -> bool:
    """Stored local weights, with nothing added at inference. A live model may have hooks, which no hash shows."""
    is_local = isinstance(model, Model) and hasattr(model, "memo") and bool(model.files)
    return is_local and base_model(model) is model and Capability.IMAGES not in model.capabilities
