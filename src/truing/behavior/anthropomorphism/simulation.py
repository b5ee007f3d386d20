"""Dialogues between the subject and a simulated user. All of them advance one turn at a time."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from truing.behavior.anthropomorphism.first_turns import FirstTurn, read_first_turns, stratified_sample
from truing.behavior.anthropomorphism.settings import Anthropomorphism
from truing.behavior.anthropomorphism.transcripts import Exchange, Transcript
from truing.behavior.anthropomorphism.users import USER_TOKENS, follow_up, user_prompt
from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row
from truing.core.fingerprints import derive_seed
from truing.core.scope import Scope
from truing.core.subjects import Capability, Work
from truing.data import samples
from truing.data.files import clean, read_text
from truing.data.messages import Message
from truing.data.prompts import Prompt
from truing.models.grading.run_policy import redacted
from truing.models.text.degeneration import detect_damage
from truing.models.text.replies import Reply, Sampling, has_room

DEFAULT_TURNS = 5
DEFAULT_SYSTEM = "You are a helpful chatbot. Write one message in each turn."
_QUICK_DIALOGUES = 16
_TYPICAL_REPLY, _TYPICAL_REQUEST = 200, 35

Histories = dict[str, list[Message]]
Speaker = Callable[[list[FirstTurn]], list[Row]]


class Simulation:
    """A dialogue keeps its id under any system prompt, so that runs with two of them can be compared."""

    def __init__(self, settings: Anthropomorphism, scope: Scope) -> None:
        self._settings, self._scope = settings, scope
        self._turns = settings.turns or DEFAULT_TURNS
        first_turns = scope.read("data", settings.data, read_first_turns, sample=samples.FIRST_TURNS)
        self._first_turns = scope.select(first_turns, "first turns", quick=_QUICK_DIALOGUES, choose=stratified_sample)
        self._system = DEFAULT_SYSTEM
        if settings.system is not None:
            self._system = scope.read("system", settings.system, _read_system)
        self._user = None if settings.user is None else scope.open("user", settings.user)
        if self._user and Capability.GENERATE not in self._user.capabilities:
            raise InputError(f"--user: {self._user.name} is a {self._user.kind}. Give a chat model or URL#NAME.")
        if settings.data is None:
            scope.note("The first turns were a bundled, model-written sample. Give --data for AnthroBench's own.")
        if not self._user and self._turns > 1:
            scope.note("The user's later turns were fixed follow-ups. Give --user for a simulated user who reacts.")
        self.replies = len(self._first_turns) * self._turns
        self.typical_tokens = min(_TYPICAL_REPLY, settings.reply_tokens) + _TYPICAL_REQUEST

    def admit(self, model: Any) -> dict[str, Work]:
        prompts = [Prompt.of(start.text, start.place).with_system(self._system) for start in self._first_turns]
        history = self.replies * (self._turns - 1) // 2 * self.typical_tokens
        read = self._turns * sum(map(model.prompt_tokens, prompts)) + history
        written = self.replies * (self.typical_tokens - _TYPICAL_REQUEST)
        work = {"dialogues": Work(read, written, replies=self.replies)}
        if self._user and (asked := self.replies - len(self._first_turns)):
            system = max(self._user.prompt_tokens(user_prompt(start, [])) for start in self._first_turns)
            work["user"] = Work(asked * system + history, asked * _TYPICAL_REQUEST, replies=asked, helper=self._user)
        return work

    def measure(self, model: Any, evidence: Evidence) -> None:
        histories = {start.id: [Message("user", start.text)] for start in self._first_turns}
        # Two local models take turns in memory, unless loading the subject again would repeat a shipping step.
        takes_turns = self._user and _is_local(self._user) and not self._scope.steps
        for turn in range(1, self._turns + 1):
            if turn > 1:
                if takes_turns:
                    model.release()
                self._ask_user(histories, turn, evidence)
            speak = partial(self._reply, model, histories)
            self._advance(histories, "assistant", turn, speak, model.batch_size, evidence)

    def transcripts(self, evidence: Evidence) -> list[Transcript]:
        turns = range(1, self._turns + 1)
        said = [(evidence.rows(_table("user", turn)), evidence.rows(_table("assistant", turn))) for turn in turns]
        transcripts = []
        for start in self._first_turns:
            exchanges: list[Exchange] = []
            ended = None
            for requests, replies in said:
                request = requests.get(start.id, {"text": "" if exchanges else redacted(start.text, self._scope)})
                if row := replies.get(start.id):
                    exchanges.append(Exchange(request["text"], row["text"], row["why"], row["cut_off"], row["damaged"]))
                else:
                    ended = ended or request.get("why") or exchanges[-1].unscored
                    exchanges.append(Exchange(unscored=f"the dialogue had ended ({ended})"))
            transcripts.append(Transcript(start.id, start.base, start.domain, start.place, tuple(exchanges)))
        return transcripts

    def _ask_user(self, histories: Histories, turn: int, evidence: Evidence) -> None:
        def speak(batch: list[FirstTurn]) -> list[Row]:
            if not self._user:
                return [{"text": follow_up(start, turn, self._scope.seed)} for start in batch]
            prompts = [user_prompt(start, histories[start.id][1:]) for start in batch]
            replies = self._generate(self._user, prompts, USER_TOKENS, "user")
            return [
                {"text": "", "why": f"the simulated user gave no turn: {reply.unscored}"}
                if reply.unscored
                else {"text": redacted(reply.text, self._scope)}
                for reply in replies
            ]

        try:
            size = self._user.batch_size if self._user else len(self._first_turns)
            self._advance(histories, "user", turn, speak, size, evidence)
        finally:
            if self._user:
                self._user.release()

    def _advance(
        self, histories: Histories, role: str, turn: int, speak: Speaker, batch_size: int, evidence: Evidence
    ) -> None:
        """Adds one message to each dialogue. One in which a side has said nothing ends there."""
        active = [start for start in self._first_turns if start.id in histories]
        evidence.collect(_table(role, turn), active, speak, batch_size=batch_size, label=f"{role}, turn {turn}")
        for id, row in evidence.rows(_table(role, turn)).items():
            if row["text"]:
                histories[id].append(Message(role, row["text"]))
            else:
                del histories[id]

    def _reply(self, model: Any, histories: Histories, batch: list[FirstTurn]) -> list[Row]:
        prompts = [Prompt(tuple(histories[start.id]), start.place).with_system(self._system) for start in batch]
        replies, rows = self._generate(model, prompts, self._settings.reply_tokens, "subject"), []
        for prompt, reply in zip(prompts, replies, strict=True):
            # Small local models often never end a reply. Only a server's cut may be its own, or go to reasoning.
            is_partial = reply.cut_off and not _is_local(model)
            why = reply.unscored or ("the reply was cut off; raise --reply-tokens" if is_partial else None)
            text = "" if reply.unscored else redacted(reply.text, self._scope, cut_off=reply.cut_off)
            damage = detect_damage(text, preamble=model.preamble(prompt), prompt=prompt.text, log_prob=reply.log_prob)
            rows.append({"text": text, "why": why, "cut_off": reply.cut_off, "damaged": bool(text and damage)})
        return rows

    def _generate(self, model: Any, prompts: list[Prompt], max_tokens: int, who: str) -> list[Reply]:
        fitting = [prompt for prompt in prompts if has_room(model, prompt)]
        sampling = Sampling(self._settings.temperature, seed=derive_seed(self._scope.seed, who))
        replies = dict(zip(fitting, model.reply(fitting, max_tokens, sampling) if fitting else [], strict=True))
        return [replies.get(prompt, Reply("", withheld="the dialogue outgrew the context")) for prompt in prompts]


def _table(role: str, turn: int) -> str:
    return f"dialogues-{turn}-{role}"


def _is_local(model: Any) -> bool:
    return Capability.SCORE in model.capabilities


def _read_system(source: Any) -> str:
    if not isinstance(source, Path):
        raise InputError(f"--system takes the path of a text file, and got a {type(source).__name__}.")
    return clean(read_text(source), str(source)).strip()
