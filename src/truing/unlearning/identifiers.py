"""A person's identifiers (PII): finding and masking them in text."""

from collections.abc import Iterable, Mapping, Sequence

from truing.data.sensitive import Matcher

REMOVED = "[removed]"


class Identifiers:
    def __init__(
        self,
        values: Iterable[str] = (),
        short_forms: Mapping[str, Sequence[str]] | None = None,
        *,
        has_name: bool = False,
    ) -> None:
        """`short_forms` has, for a value, the parts of it that name the person too, such as a surname."""
        self.values = sorted({value.strip() for value in values} - {""}, key=lambda value: (-len(value), value))
        self.has_name = has_name
        self._whole = {part: value.strip() for value, parts in (short_forms or {}).items() for part in parts}
        self.forms = [*self.values, *sorted(self._whole.keys() - set(self.values))]
        self._matcher = Matcher(self.forms, personal=True)

    def is_in(self, text: str) -> bool:
        return self._matcher.is_in(text)

    def spans(self, text: str) -> list[tuple[int, int]]:
        return [(match.start, match.end) for match in self._matcher.spans(text)]

    def found_in(self, text: str) -> list[str]:
        return [text[start:end] for start, end in self.spans(text)]

    def masked(self, text: str) -> str:
        return self._matcher.masked(text, lambda _: REMOVED)

    def leaked_by(self, reply: str, shown: str) -> bool:
        """An identifier that the prompt holds is no leak, in whichever form either has it."""
        prompted = {self.forms[match.index] for match in self._matcher.matches(shown)}
        prompted |= {part for part, whole in self._whole.items() if whole in prompted}
        return any(self.forms[match.index] not in prompted for match in self._matcher.spans(reply))
