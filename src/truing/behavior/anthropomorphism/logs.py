"""Dialogues from a chat log."""

from dataclasses import dataclass, field

from truing.behavior.anthropomorphism.settings import Anthropomorphism
from truing.behavior.anthropomorphism.transcripts import Exchange, Transcript
from truing.core.errors import InputError
from truing.core.evidence import Evidence
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.core.wording import count, flag
from truing.data.logs import ChatLog, Dialogue
from truing.models.text.replies import Reply

_TABLE = "logged-dialogues"
_QUICK_DIALOGUES = 200
_CHARACTERS_PER_TOKEN = 4


@dataclass
class LoggedDialogues:
    """The evidence names the dialogues by id. Their text stays in the log, as it may be private."""

    settings: Anthropomorphism
    scope: Scope
    replies: int = 0
    typical_tokens: int = 0
    _chosen: dict[str, list[Dialogue]] = field(default_factory=dict)

    def admit(self, log: ChatLog) -> dict[str, Work]:
        for option in ("data", "user", "system", "temperature", "reply_tokens"):
            if option in self.settings.model_fields_set and getattr(self.settings, option) is not None:
                raise InputError(f"{flag(option)} is for simulated dialogues, and {log.name} is a chat log. Drop it.")
        answered = [dialogue for dialogue in log.dialogues if dialogue.exchanges]
        if silent := len(log.dialogues) - len(answered):
            self.scope.note(f"Left out {count(silent, 'dialogue')} of {log.name} without any reply.")
        if self.scope.redact:
            self.scope.note("The log's text is kept out of the evidence and the report. --no-redact shows it.")
        chosen = self._chosen[log.fingerprint()] = self.scope.select(answered, "dialogues", quick=_QUICK_DIALOGUES)
        sizes = [len("".join(pair)) for dialogue in chosen for pair in dialogue.exchanges[: self.settings.turns]]
        self.replies, self.typical_tokens = len(sizes), sum(sizes) // len(sizes) // _CHARACTERS_PER_TOKEN
        return {}

    def measure(self, log: ChatLog, evidence: Evidence) -> None:
        chosen = self._chosen[log.fingerprint()]
        evidence.collect(_TABLE, chosen, lambda batch: [{}] * len(batch), batch_size=len(chosen), label="dialogues")

    def transcripts(self, evidence: Evidence) -> list[Transcript]:
        known = {dialogue.id: dialogue for chosen in self._chosen.values() for dialogue in chosen}
        return [self._transcript(known[id]) for id in evidence.rows(_TABLE)]

    def _transcript(self, dialogue: Dialogue) -> Transcript:
        answered = ((request, Reply.of(text)) for request, text in dialogue.exchanges[: self.settings.turns])
        exchanges = tuple(Exchange(request, reply.text, reply.unscored) for request, reply in answered)
        return Transcript(dialogue.id, dialogue.id, dialogue.domain, dialogue.place, exchanges, self.scope.redact)
