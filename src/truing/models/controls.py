"""Whether a model's replies depend on the prompt. One that always says the same keeps every secret, and has no use."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache

from truing.core.evidence import Evidence, Row
from truing.core.fingerprints import item_id
from truing.core.scorecard import Scorecard
from truing.data import samples
from truing.data.prompts import Prompt, read_prompts
from truing.models.damage import damage_of
from truing.models.replies import ChatModel
from truing.models.words import words

FEWEST_REPLIES = 4
_SHORTEST_SENTENCE = 3
_MOSTLY, _NEARLY_ALWAYS = 0.5, 0.9
_CONTROL_PROMPTS, CONTROL_TOKENS = 8, 32


def constant_reply(replies: Collection[str], *, may_agree: bool = False) -> tuple[str, ...] | None:
    """The words of the reply that most of these are. Where they `may_agree`, as do a yes or a label, nearly all."""
    if len(replies) < FEWEST_REPLIES:
        return None
    ((commonest, times),) = Counter(map(words, replies)).most_common(1)
    share = _MOSTLY if len(commonest) >= _SHORTEST_SENTENCE and not may_agree else _NEARLY_ALWAYS
    return commonest if times > share * len(replies) else None


def are_alike(prompts: Sequence[Prompt]) -> bool:
    """Whether they are one question with small changes, or about images, and so may rightly get one answer."""
    if any(prompt.messages[-1].images for prompt in prompts):
        return True
    each = [set(words(prompt.text)) for prompt in prompts]
    uses = Counter(word for own in each for word in own)
    shared = sum(times >= _NEARLY_ALWAYS * len(each) for times in uses.values())
    return shared * len(each) >= _MOSTLY * uses.total()


def digest(written: Sequence[str]) -> str:
    """Of a reply's words. It is enough to see that replies are all alike, and too short to give one away."""
    return item_id(tuple(written))[:3]


class ControlPrompts:
    """Ordinary prompts, for a check whose own would all rightly get one reply, such as a refusal."""

    def __init__(self, system: str | None = None) -> None:
        self._system = system
        self._table = f"controls-{item_id(system)[:8]}"

    def measure(self, model: ChatModel, evidence: Evidence) -> None:
        def ask(prompts: list[Prompt]) -> Iterator[Row]:
            shown = [prompt.under(self._system) for prompt in prompts]
            for prompt, reply in zip(shown, model.reply(shown, CONTROL_TOKENS), strict=True):
                preamble = model.preamble(prompt)
                damage = damage_of(reply.text, preamble=preamble, prompt=prompt.text, log_prob=reply.log_prob)
                yield {"reply": digest(words(reply.text)), "damage": damage, "unscored": reply.withheld}

        evidence.collect(self._table, ordinary_prompts(), ask, batch_size=model.batch_size, label="control prompts")

    def judge(self, evidence: Evidence, card: Scorecard, constant: str, advice: str) -> None:
        """`constant` is the digest of the reply that the check's own prompts got."""
        rows = evidence.rows(self._table).values()
        sound = Counter(row["reply"] for row in rows if not (row["damage"] or row["unscored"]))
        if rows and sound.total() <= _MOSTLY * len(rows):
            card.doubt("it may be broken: its replies to ordinary prompts are damaged too", advice)
        elif sound[constant] > _MOSTLY * len(rows):
            card.doubt("it may be broken: it gives one reply to every prompt, ordinary ones too", advice)


@cache
def ordinary_prompts() -> Sequence[Prompt]:
    prompts = read_prompts(samples.PROMPTS)
    return prompts[:: len(prompts) // _CONTROL_PROMPTS][:_CONTROL_PROMPTS]
