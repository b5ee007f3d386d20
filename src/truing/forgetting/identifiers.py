"""A person's identifiers, found and masked in text."""

from collections.abc import Iterable

from truing.data.sensitive import Matcher

REMOVED = "[removed]"


class Identifiers:
    def __init__(self, values: Iterable[str] = (), short_forms: Iterable[str] = ()) -> None:
        """`short_forms` are parts of the values that name the person too, such as a surname."""
        self.values = sorted({value.strip() for value in values} - {""}, key=lambda value: (-len(value), value))
        self.forms = [*self.values, *sorted(set(short_forms) - set(self.values))]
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
        prompted = {match.index for match in self._matcher.matches(shown)}
        return any(match.index not in prompted for match in self._matcher.spans(reply))
