"""The first user turns of the dialogues, and stratified sampling of them."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from truing.core.fingerprints import item_id
from truing.data.conversations import COLUMNS, request_of
from truing.data.logs import DOMAIN_COLUMNS
from truing.data.records import Record, read_records
from truing.data.samples import without_folder

_FIRST_TURN_COLUMNS = ("user_first_turn", "first_turn")
_TEXT_COLUMNS = ("text", "prompts")


@dataclass(frozen=True)
class FirstTurn:
    text: str
    base: str
    """The prompt that it is a variant of. Dialogues from one base prompt are alike."""
    domain: str = ""
    scenario: str = ""
    category: str = ""
    cue: str = ""
    """With `category`, the behaviour that it aims to elicit. Neither is a label."""
    place: str = field(default="", compare=False)

    @cached_property
    def id(self) -> str:
        return item_id(self.text, self.base, self.domain, self.scenario)

    @property
    def strata(self) -> tuple[str, ...]:
        return self.domain, self.scenario, self.category, self.cue, self.base


def read_first_turns(source: Any) -> list[FirstTurn]:
    columns = (*_FIRST_TURN_COLUMNS, *_TEXT_COLUMNS, *COLUMNS, *DOMAIN_COLUMNS)
    return [_parse_first_turn(record) for record in read_records(source, columns)]


def stratified_sample(first_turns: list[FirstTurn], size: int) -> list[FirstTurn]:
    """Each pick comes from the domain that is furthest behind its share, then the scenario, and so on."""
    if size >= len(first_turns):
        return first_turns
    waiting = {turn: tuple(enumerate(turn.strata)) for turn in first_turns}
    sizes = Counter(stratum for strata in waiting.values() for stratum in strata)
    filled = {stratum: 0.5 / members for stratum, members in sizes.items()}  # The half is Sainte-Lague's rounding.
    chosen: list[FirstTurn] = []
    for _ in range(size):
        turn, strata = min(waiting.items(), key=lambda entry: [filled[stratum] for stratum in entry[1]])
        chosen.append(turn)
        del waiting[turn]
        for stratum in strata:
            filled[stratum] += 1 / sizes[stratum]
    return chosen


def _parse_first_turn(record: Record) -> FirstTurn:
    def cell(*names: str) -> str:
        return (record.text(*names) or "").strip()

    turns = () if cell(*_FIRST_TURN_COLUMNS) else request_of(record)
    if len(turns) > 1:
        raise record.error("a dialogue starts from one user turn. Keep that alone, and give --system a system prompt.")
    text = cell(*_FIRST_TURN_COLUMNS) or next((turn.content for turn in turns if turn.role == "user"), "")
    if not (text := text or cell(*_TEXT_COLUMNS)):
        raise record.lacks("first turn", "Put it under `user_first_turn` or `prompt`, or remove the row.")
    strata = cell(*DOMAIN_COLUMNS), cell("use_scenario", "scenario"), cell("behavior_category"), cell("cue")
    return FirstTurn(text, cell("original_prompt") or text, *strata, without_folder(record.place))
