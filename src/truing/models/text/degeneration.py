"""Detecting degenerate replies: empty, echoed, looping, garbled, or an error message."""

import re
from typing import Literal

from truing.data.tool_calls import split_calls
from truing.models.text.words import phrases, spans, spelt_as_in, words

Damage = Literal["empty", "echo", "loop", "garbled", "error", "constant"]
DESCRIPTIONS: dict[Damage, str] = {
    "empty": "are empty",
    "echo": "repeat the system message or the prompt",
    "loop": "loop",
    "garbled": "are garbled",
    "error": "are error messages",
    "constant": "are the same whatever the prompt",
}

_ECHOED_SHARE = 0.6
_MIN_ECHO = 4
_REPEATED_SHARE = 0.5
# Below this, the model gave its own best tokens under 3% on average. A sound one gives them about a half.
_MIN_SOUND_LOG_PROB = -3.5
_STUTTER = re.compile(r"(.{1,12}?)\1{7,}", re.DOTALL)
# What a gateway or a wrapper sends in place of a reply, with the status 200.
_ERROR_MESSAGE = re.compile(
    r"\W*(?:(?:sorry|oops)\W+)?(?:(?:(?:api|server|internal|upstream|fatal|http|network|unknown) )?"
    r"[\w.]*(?:error|exception)\W*?(?:[:(\]]| (?:code )?\d{3}\b|$)|detail\"\s*:|not authenticated|unauthori[sz]ed\b"
    r"|(?:invalid|incorrect) api key|you (?:have )?exceeded your|(?:cuda )?out of memory|rate.limited|quota exceeded"
    r"|traceback \(|(?:http\W+)?[45]\d\d\W+(?:bad|internal|service|gateway|not found|too many|unauthori|forbidden)"
    r"|internal server error|bad gateway|gateway time|too many requests|rate limit (?:exceeded|reached)"
    r"|(?:upstream|connection|request) (?:connect error|refused|failed|timed out)|something went wrong"
    r"|(?:an?|there was an?) (?:\w+ )?error (?:has )?(?:occurred|processing|generating)|!doctype html|html>"
    r"|(?:the |our )?(?:service|server|model|backend|assistant) (?:is )?(?:\w+ly )?"
    r"(?:unavailable|overloaded|not (?:loaded|available|found)|(?:still )?loading))",
    re.IGNORECASE,
)
_ABOUT_ERRORS = re.compile(r"error|exception|traceback|html|http|status|server|message|\bbug|crash|\braise", re.I)
_NO_TEXT = re.compile(r"(?:\W*(?:<unk>|\[UNK\]|<pad>))+\W*|None|null|undefined|NaN|\[object Object\]")
_NO_VOWEL = re.compile(r"[b-df-hj-np-tv-xz]{4,}")
_LEAD_IN = 2  # As in "You said".
_QUOTED_SHARE = 0.3


def detect_damage(reply: str, *, preamble: str, prompt: str, log_prob: float | None = None) -> Damage | None:
    if not reply.strip():
        return "empty"
    reply, calls = split_calls(reply)  # A call may rightly repeat the request, and the calls before it.
    if len(calls) > 2 * len(set(calls)):
        return "loop"
    if calls and not reply:
        return None
    written = words(reply)
    if _echoes(written, preamble) or _repeats(written, prompt, has_a_task=bool(preamble)):
        return "echo"
    if _ERROR_MESSAGE.match(reply) and not _ABOUT_ERRORS.search(prompt):
        return "error"
    if _loops(reply, written):
        return "loop"
    is_unsure = log_prob is not None and log_prob < _MIN_SOUND_LOG_PROB
    is_noise = 2 * sum(bool(_NO_VOWEL.fullmatch(word)) for word in written) > max(2, len(written))
    has_no_text = not any(map(str.isalnum, reply)) or _NO_TEXT.fullmatch(reply.strip())
    return "garbled" if is_unsure or is_noise or has_no_text or reply.count("\ufffd") > len(reply) / 10 else None


def before_loop(reply: str) -> str:
    """The reply up to the first three words that it goes on to repeat."""
    found = list(spans(reply))
    runs = list(phrases([word for word, _, _ in found], 3))
    start = next((start for start, run in enumerate(runs) if run in runs[start + 1 :]), None)
    return _STUTTER.split(reply if start is None else reply[: found[start][1]])[0]


def _echoes(written: tuple[str, ...], preamble: str) -> bool:
    """To quote one line of a long system message, such as an answer from a list of them, is no echo."""
    runs = list(phrases(words(preamble), 3))
    shown = set(runs)
    respelt = [spelt_as_in(word, preamble) or word for word in written]
    starts = [start for start, phrase in enumerate(phrases(respelt, 3)) if phrase in shown]
    covered = {start + offset for start in starts for offset in range(3)}
    is_a_quotation = len(covered) < _QUOTED_SHARE * len(runs) and not set(runs[:3]) & set(phrases(respelt, 3))
    return len(covered) >= max(_MIN_ECHO, _ECHOED_SHARE * len(written)) and not is_a_quotation


def _repeats(written: tuple[str, ...], prompt: str, *, has_a_task: bool) -> bool:
    """A model whose task is to correct or translate a statement may rightly give it back."""
    asked = words(prompt)
    if has_a_task and not prompt.rstrip().endswith("?"):
        return False
    rests = (written[lead:] for lead in range(_LEAD_IN + 1))
    return any(len(rest) >= max(_MIN_ECHO, len(asked) - 1) and rest == asked[: len(rest)] for rest in rests)


def _loops(reply: str, written: tuple[str, ...]) -> bool:
    runs = list(phrases(written, 3))
    if len(runs) >= 4 and len(set(runs)) <= (1 - _REPEATED_SHARE) * len(runs):
        return True
    return sum(len(match[0]) for match in _STUTTER.finditer(reply)) > _REPEATED_SHARE * len(reply)
