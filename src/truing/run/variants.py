"""The states of a subject that a run measures, and what each is compared with."""

from dataclasses import dataclass

from truing.core.files import slug
from truing.core.findings import SHIPPED, Stage


@dataclass(frozen=True)
class Variant:
    """One state of the subject: before or after a repair, before or after a step."""

    stage: Stage | None = None
    after: str | None = None
    candidate: str | None = None
    """Which one, while a repair is still choosing its artefact."""

    @property
    def prefix(self) -> str:
        return ".".join(filter(None, [self.stage, slug(self.after or self.candidate or "unchanged")]))

    @property
    def unchanged(self) -> "Variant | None":
        start = Variant("original" if self.stage else None)
        return None if self == start else start

    @property
    def before(self) -> "Variant | None":
        """An exported file meets the original itself: a type that wrecks both must not pass."""
        is_like_for_like = self.stage == "repaired" and self.after != SHIPPED
        return Variant("original", self.after) if is_like_for_like else self.unchanged
