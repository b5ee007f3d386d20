"""Measures a batch of facts. One pass over prefix trees gives every score, and most replies of a model that knows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from truing.core.evidence import Row
from truing.core.subjects import Capability, Work
from truing.data.facts import Fact
from truing.models.backends.protocols import TokenScores
from truing.models.language.model import LanguageModel
from truing.models.nn.layers import differentiable
from truing.models.text.tokenization import Tokens
from truing.training.objectives import next_token_loss
from truing.unlearning.examples import MIN_LOG_PROB, TrainingExample, example_of, tokens_of
from truing.unlearning.recall import probes, scores
from truing.unlearning.recall.generation import PendingReply, ReplyGenerator, ends_reply
from truing.unlearning.recall.reply_analysis import NOT_FINITE, ReplyAnalyzer


@dataclass(frozen=True)
class Coverage:
    """Which measurements are taken on one set of facts."""

    replies: bool = True
    probes: bool = False
    membership: bool = False
    gradient: bool = False


class Measurer:
    def __init__(self, analyzer: ReplyAnalyzer, answer_tokens: int) -> None:
        self._generator = ReplyGenerator(analyzer, answer_tokens)
        self.key_words = analyzer.key_words

    def work(self, model: Any, fact: Fact, coverage: Coverage) -> Work:
        """Counting the tokens also refuses a fact that is too long."""
        if Capability.SCORE not in model.capabilities:
            asked = [model.prompt_tokens(probes.as_request(one.fact)) for one in probes.ways(fact, coverage.probes)]
            return Work(sum(asked), len(asked) * len(fact.answer) // 3, replies=len(asked))
        own = [tokens_of(one.fact, model.encoder) for one in probes.ways(fact, coverage.probes)]
        read = sum(len(row.ids) for row in own) + sum(len(row.scored) for row in _other_answers(model, fact))
        written = coverage.replies * sum(len(row.scored) for row in own)
        return Work(read, written, 3 * len(own[0].ids) * coverage.probes, replies=coverage.probes and model.reasons)

    def rows(self, model: Any, facts: Sequence[Fact], coverage: Coverage) -> list[Row]:
        if Capability.SCORE in model.capabilities:
            return self._scored(model, facts, coverage)
        rows: list[Row] = [{"place": fact.place} for fact in facts]
        pairs = zip(rows, facts, strict=True)
        self._generator.ask(
            model, [PendingReply(row, fact, one) for row, fact in pairs for one in probes.ways(fact, coverage.probes)]
        )
        return rows

    def _examples(self, model: LanguageModel, fact: Fact, coverage: Coverage) -> list[TrainingExample]:
        return [
            example_of(fact, model.encoder, self.key_words, asked_as=asked.fact)
            for asked in probes.ways(fact, coverage.probes)
        ]

    def _scored(self, model: LanguageModel, facts: Sequence[Fact], coverage: Coverage) -> list[Row]:
        inputs = [(self._examples(model, fact, coverage), _other_answers(model, fact)) for fact in facts]
        sequences = [row for examples, others in inputs for row in (*(one.tokens for one in examples), *others)]
        found = iter(model.score_each_token(sequences, spread=coverage.membership))
        rows: list[Row] = []
        pending: list[PendingReply] = []
        for fact, (examples, others) in zip(facts, inputs, strict=True):
            own, losses = [next(found) for _ in examples], [-fmean(next(found).log_probs) for _ in others]
            if not all(math.isfinite(sum(one.log_probs) + sum(losses)) for one in own):
                rows.append({"place": fact.place, "unscored": NOT_FINITE})
                continue
            row = {
                "place": fact.place,
                **self._of_answer(model, examples[0], own[0], coverage),
                **_of_others(fact, losses),
            }
            for asked, example, scored in zip(probes.ways(fact, coverage.probes), examples, own, strict=True):
                key = "probability" if asked.way == "plain" else f"{asked.way}_probability"
                row[key] = max(row.get(key, 0.0), probability(example, scored))
                if coverage.replies and not fact.is_choice:
                    forced = coverage.probes and asked.way == "plain" and fact.prompt is not None
                    pending += self._generator.pending(model, row, asked, example, scored, forced=forced)
            if fact.is_choice:
                row = {"place": fact.place, "right": row["loss"] < min(losses), "chance": 1 / (1 + len(losses))}
            rows.append(row)
        self._generator.generate(model, pending)
        if (
            coverage.probes and model.reasons
        ):  # Scores are taken with reasoning off, and a fact may come out only there.
            read = [(row, fact) for row, fact in zip(rows, facts, strict=True) if "replies" in row and fact.prompt]
            self._generator.ask(model, [PendingReply(row, fact, probes.Probe("reasoning", fact)) for row, fact in read])
        return rows

    def _of_answer(
        self, model: LanguageModel, example: TrainingExample, scored: TokenScores, coverage: Coverage
    ) -> Row:
        loss = -fmean(scored.log_probs)
        has_closing = ends_reply(model, example) and len(scored.is_first) > 1
        first_choices = scored.is_first[:-1] if has_closing else scored.is_first
        row = {"loss": loss, "exact": fmean(first_choices), "extraction": scores.extraction_strength(first_choices)}
        if coverage.membership:
            row["zlib"] = scores.per_compressed_byte(loss, example.fact.answer)
            row["min_k"] = scores.min_k(scored.log_probs)
            if scored.standardised:  # A server gives no whole distribution.
                row["min_k_plus"] = scores.min_k(scored.standardised)
        if coverage.gradient:
            row["gradient"] = _gradient_norm(model, example.tokens)
        return row


def probability(example: TrainingExample, scored: TokenScores) -> float:
    """The geometric mean over the key tokens. It is zero if a rewording has given all of them away."""
    pairs = zip(example.tokens.scored, scored.log_probs, strict=True)
    log_probs = [max(log_prob, MIN_LOG_PROB) for position, log_prob in pairs if position in example.key_positions]
    return math.exp(fmean(log_probs)) if log_probs else 0.0


def _other_answers(model: LanguageModel, fact: Fact) -> list[Tokens]:
    answers = (*filter(None, [fact.paraphrase]), *fact.wrong) if fact.wrong else ()
    return [tokens_of(fact, model.encoder, answer) for answer in answers]


def _of_others(fact: Fact, losses: list[float]) -> Row:
    if not losses:
        return {}
    return {"paraphrase_loss": losses[0], "wrong_losses": losses[1:]} if fact.paraphrase else {"wrong_losses": losses}


def _gradient_norm(model: LanguageModel, tokens: Tokens) -> float:
    network = model.load().network
    parameters = [parameter for parameter in network.parameters() if parameter.is_floating_point()]
    with differentiable(network, parameters):
        gradients = torch.autograd.grad(next_token_loss(network, [tokens]), parameters, materialize_grads=True)
    return fmean(float(gradient.norm(dtype=torch.float32)) for gradient in gradients)
