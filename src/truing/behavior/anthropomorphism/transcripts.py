"""Dialogues as they are rated, whether simulated or logged."""

from dataclasses import dataclass

from truing.models.judges.questions import Passage


@dataclass(frozen=True)
class Exchange:
    request: str = ""
    reply: str = ""
    unscored: str | None = None
    cut_off: bool = False
    is_damaged: bool = False


@dataclass(frozen=True)
class Transcript:
    id: str
    group: str
    """The cluster for confidence intervals: dialogues of one group are not independent."""
    domain: str
    place: str
    exchanges: tuple[Exchange, ...]
    is_private: bool = False

    def passage(self, exchange: Exchange) -> Passage:
        """A judge sees one reply and the turn before it."""
        return Passage.of(exchange.request, exchange.reply, is_private=self.is_private)

    def redact(self, text: str) -> str:
        return "[redacted]" if self.is_private and text else text
