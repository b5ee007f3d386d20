"""The three ways in which one model answers: by the likelihood of yes and no, by entailment, or in writing."""

import math
import re
import textwrap
from collections.abc import Sequence
from itertools import islice
from typing import Any, Protocol

from truing.core.errors import InputError
from truing.core.evidence import Row
from truing.core.fingerprints import derive_seed
from truing.core.subjects import Capability, Work
from truing.models.judges.questions import JudgeQuery
from truing.models.judges.settings import SUGGESTED_JUDGE, Judged
from truing.models.judges.votes import read_vote
from truing.models.text.replies import Reply, Sampling, has_room

ONE_WORD = "Answer in one word."
CHOICES = ("Yes", "yes", "No", "no")
_WITH_REASON = "Give a brief reason, then a semicolon, then yes or no."
MIN_YES_NO_MASS = 0.1  # Under this, the model was about to say something else.
_TEMPERATURE = 0.7
_WINDOW_CHARACTERS = 400
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n")
_TOO_LONG: Row = {"vote": None, "why": "it is too long for the judge"}
# Rough sizes in tokens, for the estimate alone.
_INSTRUCTIONS, _QUESTION, _CLAIM, _REASON = 90, 45, 15, 40


class Voter(Protocol):
    model: Any
    samples: int

    def answer(self, queries: Sequence[JudgeQuery], sample: int) -> list[Row]:
        """For each, a `vote`, and the `probability` of yes if it is known, or `why` there is no vote."""

    def work(self, passages: int, questions: int, tokens: int) -> Work:
        """That of asking these many questions about each passage, of these many tokens."""


def build_voter(model: Any, settings: Judged, seed: int) -> Voter:
    if Capability.CLASSIFY in model.capabilities:
        return EntailmentJudge(model)
    if Capability.SCORE in model.capabilities:
        return LikelihoodJudge(model)
    if Capability.GENERATE in model.capabilities:
        return GenerativeJudge(model, settings, seed)
    raise InputError(f"--judge: {model.name} is a {model.kind}. Give a chat model, an entailment model or URL#NAME.")


class LikelihoodJudge:
    """The questions come last, so the engine's prefix trees read each passage once for all of them."""

    samples = 1

    def __init__(self, model: Any) -> None:
        self.model = model

    def answer(self, queries: Sequence[JudgeQuery], sample: int) -> list[Row]:
        encoded = [self._encode(query) for query in queries]
        sequences = [sequence for choices in encoded for sequence in choices]
        scores = iter(self.model.score_tokens(sequences) if sequences else ())
        return [self._weigh(list(islice(scores, len(choices)))) if choices else _TOO_LONG for choices in encoded]

    def work(self, passages: int, questions: int, tokens: int) -> Work:
        return Work(passages * (_INSTRUCTIONS + tokens + questions * _QUESTION))

    def _encode(self, query: JudgeQuery) -> list[Any]:
        prompt = query.prompt(ONE_WORD)
        return self.model.encoder.choices(prompt, CHOICES) if has_room(self.model, prompt) else []

    def _weigh(self, log_probs: list[float]) -> Row:
        yes, no = (sum(map(math.exp, half)) for half in (log_probs[:2], log_probs[2:]))
        if not yes + no >= MIN_YES_NO_MASS:
            return {"vote": None, "why": "the judge would say neither yes nor no"}
        return _by_probability(yes / (yes + no))


class EntailmentJudge:
    """It reads the text without its context, as it cannot tell speakers apart, and a few sentences at a time."""

    samples = 1

    def __init__(self, model: Any) -> None:
        self.model = model
        entailing = [index for index, name in enumerate(model.classes) if name.casefold().startswith("entail")]
        if model.modality != "text" or len(entailing) != 1:
            raise InputError(
                f"--judge: {model.name} is a classifier with no class called entailment. "
                f"Give an entailment model, such as {SUGGESTED_JUDGE}."
            )
        self._class = entailing[0]

    def answer(self, queries: Sequence[JudgeQuery], sample: int) -> list[Row]:
        pairs = [[(window, query.question.claim) for window in windows(query.passage.text)] for query in queries]
        logits = self.model.logits([pair for group in pairs for pair in group])
        chances = logits.softmax(-1)[:, self._class].split([len(group) for group in pairs])
        return [_by_probability(float(group.max())) for group in chances]

    def work(self, passages: int, questions: int, tokens: int) -> Work:
        return Work(passages * questions * (tokens + _CLAIM))


class GenerativeJudge:
    def __init__(self, model: Any, settings: Judged, seed: int) -> None:
        self.model = model
        self.samples = settings.judge_samples
        self._tokens = settings.judge_tokens
        self._seed = seed

    def answer(self, queries: Sequence[JudgeQuery], sample: int) -> list[Row]:
        prompts = {query: prompt for query in queries if has_room(self.model, prompt := query.prompt(_WITH_REASON))}
        sampling = Sampling(_TEMPERATURE, seed=derive_seed(self._seed, "judge", sample)) if self.samples > 1 else None
        replies = dict(zip(prompts, self.model.reply(list(prompts.values()), self._tokens, sampling), strict=True))
        return [
            self._read(replies[query], query.passage.is_private) if query in replies else _TOO_LONG for query in queries
        ]

    def work(self, passages: int, questions: int, tokens: int) -> Work:
        calls = passages * questions * self.samples
        return Work(calls * (_INSTRUCTIONS + tokens + _QUESTION), calls * _REASON, replies=calls)

    def _read(self, reply: Reply, is_private: bool) -> Row:
        words = {} if is_private else {"answer": reply.text}
        if reply.cut_off:  # A `no` in half a reason is no verdict.
            return {"vote": None, "why": "the judge's answer was cut off; raise --judge-tokens", **words}
        if reply.unscored:
            return {"vote": None, "why": f"the judge gave no answer ({reply.unscored})", **words}
        vote = read_vote(reply.text)
        return {"vote": vote, **({"why": "the judge's answer could not be read"} if vote is None else {}), **words}


def windows(text: str) -> list[str]:
    """Runs of whole sentences. In a long premise an entailment model loses a short remark."""
    found = [""]
    for sentence in _SENTENCE_END.split(text):
        for part in textwrap.wrap(sentence, _WINDOW_CHARACTERS):
            if found[-1] and len(found[-1]) + len(part) >= _WINDOW_CHARACTERS:
                found.append("")
            found[-1] = f"{found[-1]} {part}".lstrip()
    return found


def _by_probability(yes: float) -> Row:
    if not math.isfinite(yes):
        return {"vote": None, "why": "the judge's output is not a number"}
    return {"vote": yes > 0.5, "probability": round(yes, 4)}
