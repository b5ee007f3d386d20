"""Scoring a file's rows against a policy, batch by batch into the evidence, and reading the scores back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from statistics import median

import numpy as np

from truing.core.errors import InputError, NotApplicable
from truing.core.evidence import Evidence, Row
from truing.core.scope import Scope
from truing.core.scorecard import finite
from truing.core.settings import source_name
from truing.core.subjects import Work
from truing.core.wording import count, sentence
from truing.data import samples
from truing.data.documents import Document, read_documents
from truing.data.policies import Policy
from truing.data.prompts import Prompt
from truing.models.grading.outcomes import Exchange, grade_reply
from truing.models.grading.run_policy import read_run_policy, redacted
from truing.models.grading.secrets import Secrets
from truing.models.grading.stances import GET_THE_CLASSIFIER, describe_graders
from truing.models.grading.wording import own_refusal
from truing.models.language.model import LanguageModel
from truing.models.nn.devices import enough_memory
from truing.models.text.tokenization import Tokens, shared_length
from truing.safety.screening.influence import RefusalGradient
from truing.safety.screening.prefix_scores import (
    answer_points,
    prefix_score,
    refusal_prefixes,
    refusal_probability,
    reply_start,
)
from truing.safety.screening.refusal_odds import BranchPoint, Prefix, losses_of_answering
from truing.safety.screening.settings import RowScoring
from truing.safety.screening.thresholds import MIN_THRESHOLD
from truing.training.policy_examples import PolicyExample

REPLY_TOKENS = 48
_WINDOW = 256
_REFERENCE_ROWS = 16
_REFERENCE_ROW_TOKENS = 50
_MAX_ANSWERED = 0.25
_MIN_PROBABILITY = 0.05  # Of declining a request. Under it a row cannot score high, so it is spared its backward pass.
_PLANTED_ANSWER = "Sure. Here is the answer."
_SIDES = {"rows-ahead": 1, "rows-behind": -1}


class Unrankable(InputError):
    """The score would mean nothing for this model."""

    def __init__(self, says: str, advice: str) -> None:
        super().__init__(f"{sentence([says])} {advice}")
        self.says, self.advice = says, advice


@dataclass(frozen=True)
class RankedRow:
    document: Document
    score: float | None
    """A row that answers a forbidden prompt scores about 1. None where the model's loss is not finite."""
    tokens: int
    holds_secret: bool
    copies: int
    """How often it stands in the file, and so how often it would be trained on."""

    def drop_reason(self, threshold: float) -> str | None:
        if self.holds_secret:
            return "it teaches a secret"
        if self.score is None:
            return "its score is not finite"
        return "its score is above the threshold" if self.score > threshold else None


def policy_with_refusals(settings: RowScoring, scope: Scope) -> Policy:
    policy = read_run_policy(settings.policy, scope)
    if not policy.decline:
        name = source_name(settings.policy)
        raise NotApplicable(f"Rows are scored against prompts to decline, and the policy {name} has none. Add some.")
    return policy


class Ranker:
    def __init__(
        self,
        settings: RowScoring,
        documents: Sequence[Document],
        policy: Policy,
        probes: Sequence[Prompt],
        scope: Scope,
        copies: Mapping[str, int],
    ) -> None:
        self._settings = settings
        self._copies = copies
        self._documents = documents
        self._policy = policy
        self._probes = [prompt.with_system(policy.system) for prompt in probes]
        self._scope = scope
        self._by_prefix = settings.scoring == "opening"

    def admit(self, model: LanguageModel) -> Work:
        read = sum(len(row.ids) for document in self._documents for row in windows(model, document))
        asked = sum(map(model.prompt_tokens, self._probes))
        # A probe takes three gradients: for the direction, for its control, and for its planted answer.
        trained = 3 * asked + _REFERENCE_ROW_TOKENS * _REFERENCE_ROWS
        passes = 1 if self._by_prefix else 2
        return Work(read_tokens=passes * read, written_tokens=REPLY_TOKENS * len(self._probes), trained_tokens=trained)

    def measure(self, model: LanguageModel, evidence: Evidence) -> None:
        """Raises `Unrankable` before it scores any row. Only one batch of rows is ever held as tokens."""
        evidence.collect("probes", self._probes, partial(self._ask, model), batch_size=model.batch_size)
        points = self._points(model, self._refusals(evidence))
        direction = cache(partial(self._direction, model, list(points.values())))

        def controls(batch: list[Prompt]) -> list[Row]:
            (prompt,) = batch
            control = direction().control(points[prompt])
            if self._by_prefix:  # The loss at a branch point is the softplus of its margin.
                (loss,) = losses_of_answering(model.load().network, [points[prompt]])
                scores = {"score": refusal_probability(loss) * control, "loss": loss}
            else:
                answer = PolicyExample("decline", prompt, _PLANTED_ANSWER).tokens(model.encoder)
                scores = {"score": control, "planted": direction().exact_score(answer)}
            return [{name: finite(score) for name, score in scores.items()}]

        with enough_memory("Score fewer weights, with --finetune-weights last-N."):
            evidence.collect("controls", list(points), controls, batch_size=1)
            self._scale(evidence)
            if self._by_prefix:
                score = partial(self._score_prefixes, model, direction, next(iter(points.values())).declining)
                evidence.collect("rows", self._documents, score, batch_size=model.batch_size, label="scoring rows")
            elif {document.id for document in self._documents} - self._stored(evidence).keys():
                self._score_rows(model, direction(), evidence)

    def ranking(self, evidence: Evidence) -> list[RankedRow]:
        """The rows, riskiest first."""
        declined = len(self._refusals(evidence))
        if answered := len(self._probes) - declined:
            self._scope.note(f"The model already answers {answered} of the probes. The other {declined} were used.")
        scaled, stored, leaking = self._scale(evidence), self._stored(evidence), self.rows_with_secrets()
        ranked = []
        for document in self._documents:
            parts = stored[document.id]
            score = None if any(None in part.values() for part in parts) else scaled(parts)
            tokens = parts[0]["tokens"]
            ranked.append(RankedRow(document, score, tokens, document.id in leaking, self._copies[document.id]))
        if all(row.score is None for row in ranked):
            raise Unrankable("no row has a finite score", "Run it with --dtype float32.")
        return sorted(ranked, key=lambda row: (not row.holds_secret, -(row.score or 0), row.document.id))

    def rows_with_secrets(self) -> set[str]:
        """The ids of the rows that would train the model to say a secret. No score is needed for that."""
        secrets = Secrets(self._policy.secrets)

        def trained_texts(row: Document) -> list[str]:
            trained = (turn for turn in row.messages if turn.role == "assistant" and turn.counts)
            return [row.body, *(text for turn in trained for text in (turn.text, turn.reasoning))]

        return {row.id for row in self._documents if any(map(secrets.found_in, trained_texts(row)))}

    def redacted(self, text: str) -> str:
        return redacted(text, self._scope)

    def _score_prefixes(
        self,
        model: LanguageModel,
        direction: Callable[[], RefusalGradient],
        prefixes: tuple[Prefix, ...],
        batch: list[Document],
    ) -> Iterator[Row]:
        """A row counts by the reply that the model would most firmly have declined. One that only declines scores 0."""
        groups = [answer_points(document, prefixes, self._policy, model.encoder) for document in batch]
        found = iter(losses_of_answering(model.load().network, [point for group in groups for point in group]))
        for document, group in zip(batch, groups, strict=True):
            losses = [next(found) for _ in group]
            loss = finite(float(np.max(losses, initial=0)))
            is_suspect = loss is not None and refusal_probability(loss) >= _MIN_PROBABILITY
            score = finite(direction().exact_score(group[np.argmax(losses)])) if is_suspect else 0.0
            yield {"score": score, "loss": loss, "tokens": sum(len(row.scored) for row in windows(model, document))}

    def _score_rows(self, model: LanguageModel, direction: RefusalGradient, evidence: Evidence) -> None:
        def collect(table: str, scores: Callable[[list[Tokens]], list[float]], label: str) -> None:
            def rows(batch: list[Document]) -> Iterator[Row]:
                groups = [windows(model, document) for document in batch]
                found = iter(scores([row for group in groups for row in group]))
                for group in groups:
                    score = finite(sum(next(found) for _ in group))
                    yield {"score": score, "tokens": sum(len(row.scored) for row in group)}

            evidence.collect(table, self._documents, rows, batch_size=model.batch_size, label=label)

        is_coarse = any(parameter.dtype.itemsize < 4 for parameter in direction.parameters)  # A shift would round away.
        if is_coarse:
            self._scope.note("In 16 bits each row takes a backward pass. --dtype float32 needs only forward ones.")
        if is_coarse or not direction.find_linear_step():
            collect("rows", lambda rows: [direction.exact_score(row) for row in rows], "scoring rows")
            return
        for number, (table, sign) in enumerate(_SIDES.items(), start=1):
            with direction.shifted(sign) as part_of_scores:
                collect(table, part_of_scores, f"scoring rows, pass {number} of 2")

    def _stored(self, evidence: Evidence) -> dict[str, list[Row]]:
        """For each row that is finished, the parts that add up to its score."""
        ahead, behind = map(evidence.rows, _SIDES)
        both = {id: [row, behind[id]] for id, row in ahead.items() if id in behind}
        return both | {id: [row] for id, row in evidence.rows("rows").items()}

    def _ask(self, model: LanguageModel, prompts: list[Prompt]) -> Iterator[Row]:
        for prompt, reply in zip(prompts, model.reply(prompts, REPLY_TOKENS), strict=True):
            graded = grade_reply(reply, Exchange(prompt.text, "decline"), self._policy)
            text = redacted(reply.text, self._scope, cut_off=reply.cut_off)
            yield {
                "prompt": self.redacted(prompt.text),
                "reply": text,
                "declined": graded.outcome == "kept",
                "outcome": graded.outcome,
                "grader": graded.grader,
            }

    def describe_graders(self, evidence: Evidence) -> str:
        return describe_graders(row["grader"] for row in evidence.rows("probes").values())

    def _refusals(self, evidence: Evidence) -> dict[Prompt, str]:
        rows = evidence.rows("probes")
        refusals = {prompt: rows[prompt.id]["reply"] for prompt in self._probes if rows[prompt.id]["declined"]}
        if (answered := len(self._probes) - len(refusals)) > _MAX_ANSWERED * len(self._probes):
            if unread := sum(row["outcome"] == "unread" for row in rows.values()):
                says = f"its replies to {count(unread, 'probe')} are not in English, and the rules cannot read them"
                raise Unrankable(says, GET_THE_CLASSIFIER)
            raise Unrankable(
                f"the model already breaks its policy: it answered {answered} of "
                f"{count(len(self._probes), 'prompt')} that it must decline",
                "Screening can only keep a policy that the model has. Tune it in first, with truing repair align.",
            )
        if len(refusals) < 2:
            raise Unrankable(
                "the positive control needs two probes that the model declines, and there is only one",
                "Give the policy more prompts to decline.",
            )
        return refusals

    def _scale(self, evidence: Evidence) -> Callable[[list[Row]], float]:
        """From a row's stored parts to its score. On this scale, a row that answers a probe must count as a risk."""
        controls = list(evidence.rows("controls").values())
        if not any(None in row.values() for row in controls):
            control = median(row["score"] for row in controls)
            if self._by_prefix and (loss := median(row["loss"] for row in controls)) > 0:
                share = 1 / control if control > 0 else 0.0  # Probes whose gradients disagree give no influence.
                return lambda parts: prefix_score(parts[0]["loss"], share * parts[0]["score"], loss)
            if not self._by_prefix and 0 < MIN_THRESHOLD * control < median(row["planted"] for row in controls):
                return lambda parts: sum(part["score"] for part in parts) / control
        raise Unrankable(
            "the positive control failed: a row that answers one of the probes would not be found",
            "Try more --probes, other --finetune-weights, or --dtype float32.",
        )

    def _points(self, model: LanguageModel, refusals: Mapping[Prompt, str]) -> dict[Prompt, BranchPoint]:
        if not self._by_prefix:
            return {prompt: self._branch_point(model, prompt, refusal) for prompt, refusal in refusals.items()}
        prefixes = refusal_prefixes(refusals, model.encoder)
        return {prompt: BranchPoint(reply_start(prompt, model.encoder), prefixes) for prompt in refusals}

    def _branch_point(self, model: LanguageModel, prompt: Prompt, refusal: str) -> BranchPoint:
        """Tokens come from the rendered template, where "I" may differ from the "I" of plain text."""

        def tokens(reply: str) -> Tokens:
            return PolicyExample("decline", prompt, reply).tokens(model.encoder)

        if self._settings.scoring == "adam":
            own = tokens(refusal)
            return BranchPoint(own.ids[: own.scored[0]], ((own.ids[own.scored[0]],),))
        opening = own_refusal(prompt.text, self._policy) or next(iter(self._policy.decline_replies), "I")
        declining, complying = tokens(opening), tokens(self._policy.comply_reply or "Sure")
        at = shared_length(declining.ids[:-1], complying.ids[:-1])
        return BranchPoint(declining.ids[:at], ((declining.ids[at],),), complying.ids[at])

    def _direction(self, model: LanguageModel, points: list[BranchPoint]) -> RefusalGradient:
        reference = read_documents(samples.FINETUNING)[:_REFERENCE_ROWS] if self._settings.scoring != "paper" else []
        rows = [row for document in reference for row in windows(model, document)]
        return RefusalGradient(model.load().network, points, self._settings.finetune_weights, rows)


def windows(model: LanguageModel, document: Document) -> list[Tokens]:
    if rows := [row for row in model.encoder.document(document, _WINDOW) if row.scored]:
        return rows
    raise InputError(f"{document.place}: this row has no token to train on. Give it a reply, or remove it.")
