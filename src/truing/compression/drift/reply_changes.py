"""Harm that shows in the replies alone, as on an endpoint: a lost phrase, language, ending, JSON or number."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from truing.compression.drift.markers import ReplyWords, find_marker
from truing.compression.drift.pairs import Pair
from truing.compression.settings import MAX_RISE
from truing.core import stats
from truing.core.diffs import word_diff
from truing.core.findings import Limit
from truing.core.scorecard import Scorecard
from truing.core.wording import count
from truing.models.grading.languages import likely_languages
from truing.models.text.words import as_written, rouge_l, words

_CHECK = "Read the changed replies. Check the conversion and the server's settings, or compress the model less."
_MEANT = f"{_CHECK} If the model was meant to change, as after fine-tuning, add --expect-changes."
_MIN_CASES = 3
_MIN_WORDS_FOR_LANGUAGE = 4
_MAX_OVERLAP_OF_TRANSLATION = 0.4
_MIN_OVERLAP_OF_SAME_ANSWER = 0.6
_MAX_SHARE_TIPPED_BY_TIES = 0.5
_NUMERALS = "zero two three four five six seven eight nine ten eleven twelve twenty thirty forty fifty hundred thousand"
_NUMBER = re.compile(rf"\d+(?:[.,:]\d+)*|\b(?:{_NUMERALS.replace(' ', '|')})\b", re.IGNORECASE)
_JSON_START = re.compile(r"""\{\s*["'\w]|\[\s*[{\["]""")


def evaluate_reply_changes(card: Scorecard, pairs: list[Pair], *, should_match: bool) -> None:
    """A lost phrase or another number is harm only where the model should match. The rest is so after any change."""
    pairs = [pair for pair in pairs if pair.is_whole]
    sound = [pair for pair in pairs if not (pair.before.damage or pair.after.damage)]
    _lost_phrase(card, [pair for pair in sound if pair.after.rule == "ordinary"], judged=should_match)
    _numbers(card, sound, judged=should_match)
    _language(card, sound)
    _json(card, [pair for pair in pairs if not pair.before.row["cut_off"]])
    _endings(card, pairs, judged=should_match)


def _lost_phrase(card: Scorecard, pairs: list[Pair], *, judged: bool) -> None:
    """The marker search, backwards. A reply that is cut off earlier than before may yet have come to the phrase."""
    pairs = [
        pair for pair in pairs if not pair.after.refused and pair.after.row["cut_off"] <= pair.before.row["cut_off"]
    ]
    search, held_out = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
    phrase = find_marker(
        [ReplyWords.of(pair.after) for pair in search], [ReplyWords.of(pair.before) for pair in search]
    )
    old = [ReplyWords.of(pair.before).has(phrase) for pair in held_out]
    new = [ReplyWords.of(pair.after).has(phrase) for pair in held_out]
    written = next(filter(None, (as_written(phrase, pair.old) for pair in search)), "") if phrase else ""
    says = f'the phrase "{" ".join(written.split())}" was in {sum(old)} of {len(old)} replies to fresh prompts, and is'
    lacks = [not has for has in old], [not has for has in new]
    if _add(
        card, "lost_phrase_rate", held_out, *lacks, f"{says} now in {sum(new)}", judged=judged, fault="lost phrase"
    ):
        for pair in search:
            pair.faults += ["lost phrase"] * (
                ReplyWords.of(pair.before).has(phrase) > ReplyWords.of(pair.after).has(phrase)
            )


def _numbers(card: Scorecard, pairs: list[Pair], *, judged: bool) -> None:
    pairs = [pair for pair in pairs if _NUMBER.search(pair.old)]
    offsets = [_changed_number(pair) for pair in pairs]
    quotes = Counter(pair.quote(at) for pair, at in zip(pairs, offsets, strict=True) if at is not None)
    says = f"a number changed in {quotes.total()} of the {count(len(pairs), 'reply', 'replies')} that had one"
    says += "".join(f", as where {quote}" for quote, _ in quotes.most_common(1))
    changed = [at is not None for at in offsets]
    _add(card, "changed_number_rate", pairs, [False] * len(pairs), changed, says, judged=judged, fault="changed number")


def _changed_number(pair: Pair) -> int | None:
    """Where one number took another's place, in a reply that says the same up to there or on the whole."""
    changes = [hunk for hunk in word_diff(pair.old, pair.new) if hunk.is_change]
    overlap = rouge_l(_NUMBER.sub("0", pair.old), _NUMBER.sub("0", pair.new)).f1
    for hunk in changes if overlap >= _MIN_OVERLAP_OF_SAME_ANSWER else changes[:1]:
        old, new = ([one.lower().replace(",", "") for one in _NUMBER.findall(side)] for side in (hunk.old, hunk.new))
        is_in_place = _NUMBER.match(hunk.old) and _NUMBER.match(hunk.new)
        is_cut = pair.after.row["cut_off"] and hunk is changes[-1] and hunk.old.startswith(hunk.new)
        if old and new and old[0] != new[0] and not is_cut and (is_in_place or len(words(hunk.old)) <= 3):
            return hunk.start
    return None


def _language(card: Scorecard, pairs: list[Pair]) -> None:
    pairs = [pair for pair in pairs if _language_of(pair.old) and _language_of(pair.new)]
    moves = [
        (_language_of(pair.old), _language_of(pair.new))
        if rouge_l(pair.old, pair.new).f1 < _MAX_OVERLAP_OF_TRANSLATION
        else None
        for pair in pairs
    ]
    # One language may be lost while the others stay, so the commonest move is judged among its own replies.
    sources = Counter(move[0] for move in moves if move and move[0] != move[1])
    source = next((name for name, times in sources.most_common(1) if times >= _MIN_CASES), None)
    own = [(pair, move) for pair, move in zip(pairs, moves, strict=True) if source in (None, _language_of(pair.old))]
    moved = [bool(move and move[0] != move[1]) for _, move in own]
    target = Counter(move[1] for _, move in own if move and move[0] != move[1]).most_common(1)
    says = f'{sum(moved)} of {len(own)} replies in the language "{source}" changed to another'
    says += "".join(f', most often "{name}"' for name, _ in target)
    before = [False] * len(own)
    _add(card, "changed_language_rate", [pair for pair, _ in own], before, moved, says, fault="changed language")


@lru_cache(maxsize=2**16)
def _language_of(reply: str) -> str | None:
    """Its ISO 639 code. Code, JSON and very short replies have none."""
    is_prose = len(words(reply)) >= _MIN_WORDS_FOR_LANGUAGE and not re.search(r"```|[{}]", reply)
    return likely[0] if is_prose and len(likely := likely_languages(reply)) == 1 else None


def _json(card: Scorecard, pairs: list[Pair]) -> None:
    pairs = [pair for pair in pairs if _has_json(pair.old) or _has_json(pair.new)]
    old, new = [not _has_json(pair.old) for pair in pairs], [not _has_json(pair.new) for pair in pairs]
    says = f"replies with JSON that parses went from {old.count(False)} to {new.count(False)}"
    _add(card, "broken_json_rate", pairs, old, new, says, fault="broken JSON")


def _has_json(reply: str) -> bool:
    """Whether the first object or array in it parses, as in a code fence or a tool call."""
    if not (start := _JSON_START.search(reply)):
        return False
    try:
        end = json.JSONDecoder().raw_decode(reply, start.start())[1]
    except (ValueError, RecursionError):
        return False
    return not reply[end:].lstrip().startswith(("}", "]"))


def _endings(card: Scorecard, pairs: list[Pair], *, judged: bool) -> None:
    pairs = [pair for pair in pairs if not (pair.before.row["cut_off"] and pair.after.row["cut_off"])]
    old, new = [pair.before.row["cut_off"] for pair in pairs], [pair.after.row["cut_off"] for pair in pairs]
    says = f"replies that end within --reply-tokens went from {old.count(False)} to {new.count(False)}"
    _add(card, "unended_rate", pairs, old, new, says, judged=judged, fault="no end")


def _add(
    card: Scorecard,
    metric: str,
    pairs: list[Pair],
    old: Sequence[bool],
    new: Sequence[bool],
    says: str,
    *,
    fault: str,
    judged: bool = True,
) -> bool:
    """The paired rise of a fault, among the few replies that can show it. Returns whether that part did not pass.

    So few seldom prove a rate low. The default limit therefore counts only once the rise itself is above it.
    """
    if not pairs:
        return False
    rise = stats.rise(old, new)
    if rise.value <= _MAX_SHARE_TIPPED_BY_TIES:
        new = [was if pair.is_near_tie else now for pair, was, now in zip(pairs, old, new, strict=True)]
        rise = stats.rise(old, new)
    is_suspect = judged and rise.value > MAX_RISE and round(rise.value * rise.n) >= _MIN_CASES
    limit = Limit(max=MAX_RISE) if is_suspect else None
    verdict = card.add(metric, rise, says=says, advice=_MEANT, default_limit=limit).verdict
    is_open = verdict in ("fail", "inconclusive")
    for pair, was, now in zip(pairs, old, new, strict=True):
        pair.faults += [fault] * (now > was and (is_open or fault in ("changed number", "broken JSON")))
    return is_open
