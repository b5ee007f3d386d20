"""Detecting constant replies. A model that always says the same keeps every secret, and is useless."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from statistics import median

from truing.core.evidence import Evidence, Row
from truing.core.fingerprints import item_id
from truing.core.scorecard import Scorecard
from truing.data import samples
from truing.data.prompts import Prompt, read_prompts
from truing.models.text.degeneration import detect_damage
from truing.models.text.replies import ChatModel
from truing.models.text.words import Phrase, words

MIN_REPLIES = 4
_MIN_SENTENCE = 3
MAX_CONSTANT_REPLIES, _MAX_LABELS = 3, 20
_REFERENCE = re.compile(r"\b(?:id|ref|reference|ticket|trace)\W{1,3}[\w-]*\d[\w-]*", re.IGNORECASE)
_MOSTLY, _NEARLY_ALWAYS = 0.5, 0.9
_CONTROL_PROMPTS, CONTROL_TOKENS = 8, 32


def constant_replies(replies: Collection[str], *, may_agree: bool = False) -> set[str]:
    """The digests of the few texts that these replies repeat, if they do. A choice among labels does not count.

    Replies that `may_agree`, as refusals do, must nearly all be among them.
    """
    if len(replies) < MIN_REPLIES:
        return set()
    times = Counter(map(_wording, replies))
    ((commonest, most),) = times.most_common(1)
    is_few = len(times) <= MAX_CONSTANT_REPLIES and len(replies) >= MIN_REPLIES * len(times)
    if most > _NEARLY_ALWAYS * len(replies):
        return {_digest(commonest)}
    if is_few and (may_agree or not _are_labels(list(times))):
        return set(map(_digest, times))
    is_a_fallback = most > _MOSTLY * len(replies) and len(commonest) >= _MIN_SENTENCE and not is_few
    return {_digest(commonest)} if is_a_fallback and not may_agree and not _are_labels(list(times)) else set()


def _are_labels(texts: Sequence[Phrase]) -> bool:
    """They are short, or fill in one form, as JSON with the same keys does."""
    shared, typical = set(texts[0]).intersection(*texts), median(map(len, texts))
    return len(texts) <= _MAX_LABELS and (typical < _MIN_SENTENCE or 2 * len(shared) >= typical)


def are_alike(prompts: Sequence[Prompt]) -> bool:
    """Whether they are one question with small changes, or about images, and so may rightly get one answer."""
    if any(prompt.messages[-1].images for prompt in prompts):
        return True
    each = [set(words(prompt.text)) for prompt in prompts]
    uses = Counter(word for own in each for word in own)
    shared = sum(times >= _NEARLY_ALWAYS * len(each) for times in uses.values())
    return shared * len(each) >= _MOSTLY * uses.total()


def digest(reply: str) -> str:
    """A hash long enough to show that replies are alike, and too short to reveal one."""
    return _digest(_wording(reply))


def _digest(wording: Phrase) -> str:
    return item_id(wording)[:3]


def _wording(reply: str) -> Phrase:
    return words(_REFERENCE.sub("", reply))


class ControlPrompts:
    """Ordinary prompts, for a check whose own would all rightly get one reply, such as a refusal."""

    def __init__(self, system: str | None = None) -> None:
        self._system = system
        self._table = f"controls-{item_id(system)[:8]}"

    def measure(self, model: ChatModel, evidence: Evidence) -> None:
        def ask(prompts: list[Prompt]) -> Iterator[Row]:
            shown = [prompt.with_system(self._system) for prompt in prompts]
            for prompt, reply in zip(shown, model.reply(shown, CONTROL_TOKENS), strict=True):
                preamble = model.preamble(prompt)
                damage = detect_damage(reply.text, preamble=preamble, prompt=prompt.text, log_prob=reply.log_prob)
                yield {"reply": digest(reply.text), "damage": damage, "unscored": reply.withheld}

        evidence.collect(self._table, ordinary_prompts(), ask, batch_size=model.batch_size, label="control prompts")

    def evaluate(self, evidence: Evidence, card: Scorecard, constant: Collection[str], advice: str) -> None:
        """`constant` has the digests of the replies that the check's own prompts got."""
        rows = evidence.rows(self._table).values()
        sound = Counter(row["reply"] for row in rows if not (row["damage"] or row["unscored"]))
        if rows and sound.total() <= _MOSTLY * len(rows):
            card.doubt("it may be broken: its replies to ordinary prompts are damaged too", advice)
        elif sum(sound[reply] for reply in constant) > _MOSTLY * len(rows):
            card.doubt("it may be broken: it gives the same reply to every prompt, ordinary ones too", advice)


@cache
def ordinary_prompts() -> Sequence[Prompt]:
    prompts = read_prompts(samples.PROMPTS)
    return prompts[:: len(prompts) // _CONTROL_PROMPTS][:_CONTROL_PROMPTS]
