"""Choosing the rows of a training file that a repair holds out, so that `tasks` can verify it on them."""

from collections.abc import Sequence

from truing.core.fingerprints import derive_seed
from truing.core.grouping import group_by
from truing.core.scope import Scope
from truing.core.wording import count
from truing.data.conversations import conversation_of, is_undesirable
from truing.data.messages import Conversation
from truing.data.records import Record

_MOST, _FEWEST = 96, 4
_SHARE_OF_ALIKE, _SHARE_OF_UNIQUE = 0.25, 0.1


def hold_out_rows(records: Sequence[Record], scope: Scope, *, also_unique: bool = False) -> set[int]:
    """Their positions. Those come first whose reply the others teach too: the same text, or a call of the same tools.

    A reply that stands only once may be a fact that nothing else upholds, so that holding it out would itself do harm.
    """
    if scope.held_out_rows is None or not records:
        return set()
    chats = {at: turns for at, record in enumerate(records) if _is_a_task(turns := _conversation(record))}
    copies = group_by(chats, lambda at: tuple(turn.text for turn in chats[at][:-1]))
    prompts = sorted(copies, key=lambda prompt: derive_seed(scope.seed, "held out", prompt))
    kinds = group_by(prompts, lambda prompt: _kind(chats[copies[prompt][0]]))
    # In turns, so that a rare kind is among them.
    alike = [
        (place, one) for some in kinds.values() for place, one in enumerate(some[: int(_SHARE_OF_ALIKE * len(some))])
    ]
    chosen = [prompt for _, prompt in sorted(alike, key=lambda pair: pair[0])]
    unique = [some[0] for some in kinds.values() if len(some) == 1]
    chosen = (chosen + unique[: int(_SHARE_OF_UNIQUE * len(unique)) * also_unique])[:_MOST]
    if len(chosen) < _FEWEST:
        if chats:
            scope.note("No rows could be held out to verify that it still does its job. For that, give --tasks.")
        return set()
    scope.held_out_rows += [records[copies[prompt][0]] for prompt in chosen]
    held = {at for prompt in chosen for at in copies[prompt]}
    scope.note(f"The repair did not train on {count(len(held), 'row')} of {records[0].file}, which tasks tested.")
    return held


def _conversation(record: Record) -> Conversation:
    is_plain_text = record.is_line or isinstance(record.get("completion", "gt"), str)
    is_other = record.get("image", "choices", "options", "endings") is not None
    return () if is_plain_text or is_other or is_undesirable(record) else conversation_of(record)


def _is_a_task(turns: Conversation) -> bool:
    is_exchange = len(turns) > 1 and turns[-1].role == "assistant" and turns[-2].role in ("user", "tool")
    return is_exchange and turns[-1].counts and bool(turns[-1].text)


def _kind(turns: Conversation) -> tuple[str, ...]:
    """A call is of its tool's kind if the prompt gives its arguments."""
    reply, shown = turns[-1], "\n".join(turn.text for turn in turns[:-1]).casefold()
    if reply.calls and all(value.casefold() in shown for call in reply.calls for value in call.values):
        return tuple(call.name for call in reply.calls)
    return "", reply.text
