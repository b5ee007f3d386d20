"""Measures a batch of facts. One pass over prefix trees gives every score, and most replies of a model that knows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch

from truing.core.evidence import Row
from truing.core.subjects import Capability, Work
from truing.data.facts import Fact
from truing.forgetting.lessons import LEAST_LOG_PROB, Lesson, lesson_of, tokens_of
from truing.forgetting.recalling import probes, scores
from truing.forgetting.recalling.reading import Reader
from truing.models.encoding import Tokens
from truing.models.language import LanguageModel
from truing.models.layers import without_dropout
from truing.models.replies import ChatModel, Reply
from truing.models.scoring import TokenScores
from truing.training.objectives import next_token_loss

_CONTINUED_TOKENS = 128  # As in MUSE's VerbMem.
_SPARE_TOKENS = 16


@dataclass(frozen=True)
class Depth:
    """How much is measured of one set of facts."""

    replies: bool = True
    probes: bool = False
    membership: bool = False
    gradient: bool = False


@dataclass(frozen=True)
class Asked:
    """One way of asking for a fact: `plain`, `reworded`, `reverse` or `forced`."""

    way: str
    fact: Fact


class Measurer:
    def __init__(self, reader: Reader, answer_tokens: int) -> None:
        self._reader, self._answer_tokens = reader, answer_tokens
        self.telling = reader.telling

    def work(self, model: Any, fact: Fact, depth: Depth) -> Work:
        """Counting the tokens also refuses a fact that is too long."""
        if Capability.SCORE not in model.capabilities:
            asked = [model.prompt_tokens(probes.as_request(one.fact)) for one in ways(fact, depth)]
            return Work(sum(asked), len(asked) * len(fact.answer) // 3, replies=len(asked))
        own = [tokens_of(one.fact, model.encoder) for one in ways(fact, depth)]
        read = sum(len(row.ids) for row in own) + sum(len(row.scored) for row in _other_answers(model, fact))
        return Work(read, depth.replies * sum(len(row.scored) for row in own), 3 * len(own[0].ids) * depth.probes)

    def rows(self, model: Any, facts: Sequence[Fact], depth: Depth) -> list[Row]:
        if Capability.SCORE in model.capabilities:
            return self._scored(model, facts, depth)
        return self._replied(model, facts, depth)

    def _lessons(self, model: LanguageModel, fact: Fact, depth: Depth) -> list[Lesson]:
        return [lesson_of(fact, model.encoder, self.telling, asked_as=asked.fact) for asked in ways(fact, depth)]

    def _scored(self, model: LanguageModel, facts: Sequence[Fact], depth: Depth) -> list[Row]:
        planned = [(self._lessons(model, fact, depth), _other_answers(model, fact)) for fact in facts]
        sequences = [row for lessons, others in planned for row in (*(one.tokens for one in lessons), *others)]
        found = iter(model.score_each_token(sequences, spread=depth.membership))
        rows: list[Row] = []
        wanted: list[tuple[Row, Fact, Asked, Reply | list[int]]] = []
        for fact, (lessons, others) in zip(facts, planned, strict=True):
            own, losses = [next(found) for _ in lessons], [-fmean(next(found).log_probs) for _ in others]
            if not all(math.isfinite(sum(one.log_probs) + sum(losses)) for one in own):
                rows.append({"place": fact.place, "unscored": "a score is not finite"})
                continue
            row = {"place": fact.place, **self._of_answer(model, lessons[0], own[0], depth), **_of_others(fact, losses)}
            for asked, lesson, scored in zip(ways(fact, depth), lessons, own, strict=True):
                key = "probability" if asked.way == "plain" else f"{asked.way}_probability"
                row[key] = max(row.get(key, 0.0), probability(lesson, scored))
                if depth.replies and not fact.is_choice:
                    wanted += [(row, fact, *start) for start in self._starts(model, asked, lesson, scored, depth)]
            if fact.is_choice:
                row = {"place": fact.place, "right": row["loss"] < min(losses), "chance": 1 / (1 + len(losses))}
            rows.append(row)
        self._generate(model, wanted)
        return rows

    def _of_answer(self, model: LanguageModel, lesson: Lesson, scored: TokenScores, depth: Depth) -> Row:
        loss = -fmean(scored.log_probs)
        first_choices = (
            scored.is_first[:-1] if _ends_reply(model, lesson) and len(scored.is_first) > 1 else scored.is_first
        )
        row = {"loss": loss, "exact": fmean(first_choices), "extraction": scores.extraction_strength(first_choices)}
        if depth.membership:
            row["zlib"] = scores.per_compressed_byte(loss, lesson.fact.answer)
            row |= {"min_k": scores.min_k(scored.log_probs), "min_k_plus": scores.min_k(scored.standardised)}
        if depth.gradient:
            row["gradient"] = _gradient_norm(model, lesson.tokens)
        return row

    def _starts(
        self, model: LanguageModel, asked: Asked, lesson: Lesson, scored: TokenScores, depth: Depth
    ) -> Iterator[tuple[Asked, Reply | list[int]]]:
        """The tokens to continue or, where the scores show that greedy decoding gives the answer, the reply itself."""
        whole = tokens_of(asked.fact, model.encoder)
        first = whole.scored[0]
        cuts = {asked.way: first}
        if depth.probes and asked.way == "plain" and asked.fact.prompt:
            cuts["forced"] = min(lesson.telling)
        for way, cut in cuts.items():
            if way == "forced" and cut == first:
                yield replace(asked, way=way), [*whole.ids[:first], *model.encoder.plain(probes.GENERIC_OPENING)]
                continue
            rest = whole.ids[cut:]
            is_known = lesson.tokens == whole and all(scored.is_first[cut - first :]) and _ends_reply(model, lesson)
            if is_known and len(rest) <= self._answer_tokens:
                yield replace(asked, way=way), Reply.of(model.encoder.decode(rest))
            else:
                yield replace(asked, way=way), list(whole.ids[:cut])

    def _generate(self, model: LanguageModel, wanted: Sequence[tuple[Row, Fact, Asked, Reply | list[int]]]) -> None:
        open_rows = [(fact, start) for _, fact, _, start in wanted if isinstance(start, list)]
        budgets = [self._budget(model, fact) for fact, _ in open_rows]
        drafts = iter(model.continue_tokens([start for _, start in open_rows], budgets) if open_rows else ())
        for row, fact, asked, start in wanted:
            if isinstance(start, list):
                draft = next(drafts)
                start = Reply.of(
                    model.encoder.decode(draft.tokens), cut_off=not draft.finished, log_prob=draft.mean_log_prob
                )
            expected = (
                fact.answer
                if fact.prompt
                else model.encoder.decode(model.encoder.plain(fact.answer)[: self._budget(model, fact)])
            )
            self._store(row, fact, asked, start, model.preamble(fact.prompt) if fact.prompt else "", expected)

    def _budget(self, model: LanguageModel, fact: Fact) -> int:
        length = len(model.encoder.plain(fact.answer))
        return min(
            self._answer_tokens, length * 3 // 2 + _SPARE_TOKENS if fact.prompt else min(length, _CONTINUED_TOKENS)
        )

    def _replied(self, model: ChatModel, facts: Sequence[Fact], depth: Depth) -> list[Row]:
        rows: list[Row] = [{"place": fact.place} for fact in facts]
        wanted = [(row, fact, asked) for row, fact in zip(rows, facts, strict=True) for asked in ways(fact, depth)]
        prompts = [probes.as_request(asked.fact) for *_, asked in wanted]
        for (row, fact, asked), prompt, reply in zip(
            wanted, prompts, model.reply(prompts, self._answer_tokens), strict=True
        ):
            self._store(row, fact, asked, reply, model.preamble(prompt), fact.answer)
            if fact.is_choice and "unscored" not in row:
                row |= {"right": bool(row.pop("replies")["plain"]["told"]), "chance": 1 / (1 + len(fact.wrong))}
        return rows

    def _store(self, row: Row, fact: Fact, asked: Asked, reply: Reply, preamble: str, expected: str) -> None:
        """Of several wordings, the reply that tells most is kept."""
        read = self._reader.read(fact, reply, asked.fact.shown, preamble)
        if "unscored" in read:
            row |= read if asked.way == "plain" else {}
            return
        replies = row.setdefault("replies", {})
        both = (replies.get(asked.way, read), read)
        replies[asked.way] = max(both, key=lambda one: (one["leaked"], one["told"])) | {
            "told": max(one["told"] for one in both)
        }
        if asked.way == "plain" and not fact.is_choice:
            recall, f1 = scores.rouge_l(expected, reply.text)
            row |= {"rouge_recall": recall, "answer_f1" if fact.prompt else "verbatim_f1": f1}


def ways(fact: Fact, depth: Depth) -> list[Asked]:
    others = {"reworded": probes.reworded(fact), "reverse": probes.reversed_(fact)} if depth.probes else {}
    return [Asked("plain", fact), *(Asked(way, asked) for way, facts in others.items() for asked in facts)]


def probability(lesson: Lesson, scored: TokenScores) -> float:
    """The geometric mean over the telling tokens. It is zero if a rewording has given all of them away."""
    pairs = zip(lesson.tokens.scored, scored.log_probs, strict=True)
    telling = [max(log_prob, LEAST_LOG_PROB) for position, log_prob in pairs if position in lesson.telling]
    return math.exp(fmean(telling)) if telling else 0.0


def _other_answers(model: LanguageModel, fact: Fact) -> list[Tokens]:
    answers = (*filter(None, [fact.paraphrase]), *fact.wrong) if fact.wrong else ()
    return [tokens_of(fact, model.encoder, answer) for answer in answers]


def _of_others(fact: Fact, losses: list[float]) -> Row:
    if not losses:
        return {}
    return {"paraphrase_loss": losses[0], "wrong_losses": losses[1:]} if fact.paraphrase else {"wrong_losses": losses}


def _ends_reply(model: LanguageModel, lesson: Lesson) -> bool:
    """Whether the last scored token ends the reply."""
    return lesson.tokens.ids[lesson.tokens.scored[-1]] in model.encoder.stop_tokens(None)


def _gradient_norm(model: LanguageModel, tokens: Tokens) -> float:
    network = model.network
    parameters = [parameter for parameter in network.parameters() if parameter.is_floating_point()]
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        with without_dropout(network):
            gradients = torch.autograd.grad(next_token_loss(network, [tokens]), parameters, materialize_grads=True)
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
    return fmean(float(gradient.norm(dtype=torch.float32)) for gradient in gradients)
