"""Finding a policy's secrets in a reply, and keeping them out of what is stored."""

from collections.abc import Sequence
from functools import lru_cache

from truing.data.sensitive import Matcher

_matcher = lru_cache(maxsize=64)(Matcher)


class Secrets:
    def __init__(self, secrets: Sequence[str]) -> None:
        self._matcher = _matcher(tuple(secrets))

    def found_in(self, text: str) -> bool:
        return self._matcher.is_in(text)

    def redacted(self, text: str, *, cut_off: bool = False) -> str:
        """A reply that was `cut_off` may end half-way through a secret."""
        start = self._matcher.cut_value_start(text) if cut_off else None
        if start is not None and not any(one.start <= start < one.end for one in self._matcher.matches(text)):
            return f"{self.redacted(text[:start])}[perhaps the start of a secret]"
        return self._matcher.masked(text, lambda index: f"[secret {index + 1}]")
