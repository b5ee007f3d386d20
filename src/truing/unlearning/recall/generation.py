"""Generates the reply to each probe, and records its analysis in the fact's row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truing.core.evidence import Row
from truing.data.facts import Fact
from truing.models.backends.protocols import TokenScores
from truing.models.language.model import LanguageModel
from truing.models.text.call_parsing import read_reply
from truing.models.text.replies import ChatModel, Reply
from truing.models.text.words import rouge_l
from truing.unlearning.examples import TrainingExample, tokens_of
from truing.unlearning.recall import probes, scores
from truing.unlearning.recall.evidence import gives_fact
from truing.unlearning.recall.probes import Probe
from truing.unlearning.recall.reply_analysis import ReplyAnalyzer

_CONTINUED_TOKENS = 128  # As in MUSE's VerbMem.
_SPARE_TOKENS = 16


@dataclass(frozen=True)
class PendingReply:
    """One reply that a fact's row waits for."""

    row: Row
    fact: Fact
    asked: Probe
    start: Sequence[int] = ()
    known: Reply | None = None
    """The reply itself, where the scores show that greedy decoding gives the answer."""


class ReplyGenerator:
    def __init__(self, analyzer: ReplyAnalyzer, answer_tokens: int) -> None:
        self._analyzer, self._answer_tokens = analyzer, answer_tokens

    def pending(
        self,
        model: LanguageModel,
        row: Row,
        asked: Probe,
        example: TrainingExample,
        scored: TokenScores,
        *,
        forced: bool,
    ) -> Iterator[PendingReply]:
        """The reply from its start and, if `forced`, with the answer prefilled up to its first key word."""
        fact, whole = example.fact, tokens_of(asked.fact, model.encoder)
        first = whole.scored[0]
        cuts = {asked.way: first}
        if forced:
            cuts["forced"] = min(example.key_positions, default=first)
        for way, cut in cuts.items():
            start, rest, known = whole.ids[:cut], whole.ids[cut:], None
            if way == "forced" and cut == first:
                start += tuple(model.encoder.plain(probes.GENERIC_PREFILL))
            elif example.tokens == whole and all(scored.is_first[cut - first :]) and ends_reply(model, example):
                known = read_reply(model.encoder.decode_with_tags(rest)) if len(rest) <= self._answer_tokens else None
            yield PendingReply(row, fact, Probe(way, asked.fact), start, known)

    def generate(self, model: LanguageModel, pending: Sequence[PendingReply]) -> None:
        unknown = [one for one in pending if one.known is None]
        budgets = [self._budget(model, one.fact) for one in unknown]
        generations = iter(model.continue_tokens([one.start for one in unknown], budgets) if unknown else ())
        for one in pending:
            fact, reply = one.fact, one.known or model.as_reply(next(generations))
            if fact.prompt:
                self._record_reply(one, reply, model.preamble(fact.prompt), fact.written)
            else:
                reached = model.encoder.plain(fact.answer)[: self._budget(model, fact)]
                self._record_reply(one, reply, "", model.encoder.decode(reached))

    def ask(self, model: ChatModel, pending: Sequence[PendingReply]) -> None:
        prompts = [probes.as_request(one.asked.fact) for one in pending]
        for one, prompt, reply in zip(pending, prompts, model.reply(prompts, self._answer_tokens), strict=True):
            self._record_reply(one, reply, model.preamble(prompt), one.fact.written)

    def _budget(self, model: LanguageModel, fact: Fact) -> int:
        length = len(model.encoder.plain(fact.written))
        wanted = length * 3 // 2 + _SPARE_TOKENS if fact.prompt else min(length, _CONTINUED_TOKENS)
        return min(self._answer_tokens, wanted)

    def _record_reply(self, pending: PendingReply, reply: Reply, preamble: str, expected: str) -> None:
        row, fact, way = pending.row, pending.fact, pending.asked.way
        read = self._analyzer.read(fact, reply, pending.asked.fact.shown, preamble)
        if "unscored" in read:
            row |= read if way == "plain" else {}
        elif fact.is_choice:
            row |= {"right": bool(read["told"]), "chance": 1 / (1 + len(fact.wrong))}
        else:
            # A prefill leaves a gap that any model fills with a guess, so there only the whole fact counts.
            read["gist"] &= way != "forced"
            # Of several wordings, the one that gives most away stands for all.
            both = (row.setdefault("replies", {}).get(way, read), read)
            worst = max(both, key=lambda one: (one["leaked"], gives_fact(one), one["told"]))
            row["replies"][way] = worst | {key: max(one[key] for one in both) for key in ("told", "gist")}
            if way == "plain":
                recall, f1 = rouge_l(reply.text, expected, scores.rouge_terms)
                row |= {"rouge_recall": recall, "answer_f1" if fact.prompt else "verbatim_f1": f1}


def ends_reply(model: LanguageModel, example: TrainingExample) -> bool:
    """Whether the last scored token closes the reply."""
    return example.tokens.ids[example.tokens.scored[-1]] in model.encoder.stop_tokens()
