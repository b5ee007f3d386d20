"""The LLM judge of a check: one or more models that vote on its questions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row
from truing.core.fingerprints import item_id
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.models.judges.labels import Labels
from truing.models.judges.methods import Voter, build_voter
from truing.models.judges.questions import JudgeQuery, Passage, Question
from truing.models.judges.reliability import Reliability
from truing.models.judges.settings import Judged
from truing.models.judges.votes import Vote, elect

_TOKENS_OF_A_LABELLED_REPLY = 30


@dataclass(frozen=True)
class Rating:
    """The answers on one passage, by the questions' names."""

    labels: dict[str, Vote]
    unscored: str | None = None
    """Why one of them is None, if any is."""


class Judge:
    """Build it with the check, call `consult` from the check's own `consult`, and read the results in `judge`.

    `sample` is a bundled file of labels for the questions.
    """

    def __init__(self, settings: Judged, scope: Scope, questions: Sequence[Question], sample: Path | None) -> None:
        self._questions = list(questions)
        self._floor = settings.judge_floor
        self.labels = Labels(settings.judge_labels, scope, questions, sample)
        self._voters: dict[str, Voter] = {}
        for target in settings.judge:
            model = scope.open("judge", target)
            table = "votes-" + item_id(model.fingerprint(), questions, settings.judge_samples, settings.judge_tokens)
            if table in self._voters:
                raise InputError(f"--judge names {model.name} twice, and it would outvote the others. Name it once.")
            self._voters[table] = build_voter(model, settings, scope.seed)
        if settings.judge_samples > 1 and all(voter.samples == 1 for voter in self._voters.values()):
            scope.note("A local judge gives the same answer each time, so it was asked once despite --judge-samples.")

    def work(self, passages: int, tokens: int) -> dict[str, Work]:
        """For `admit`: that of the labels, and of these many passages of about these many tokens."""
        work = {}
        for table, voter in self._voters.items():
            parts = [voter.work(len(self.labels.truth), 1, _TOKENS_OF_A_LABELLED_REPLY)]
            parts.append(voter.work(passages, len(self._questions), tokens))
            work[table] = replace(sum(parts, Work()), helper=voter.model)
        return work

    def consult(self, passages: Sequence[Passage], evidence: Evidence) -> None:
        """Stores the votes that are missing, with one model loaded at a time. All steps of a run share them."""
        parts = {"measuring the judge": list(self.labels.truth), "judging": self._queries(passages)}
        for table, voter in self._voters.items():
            # Whole passages, since one that two batches share is read twice.
            size = math.ceil(voter.model.batch_size / len(self._questions)) * len(self._questions)
            try:
                for label, queries in parts.items():
                    for sample in range(voter.samples):
                        answer = partial(voter.answer, sample=sample)
                        evidence.common.collect(f"{table}-{sample}", queries, answer, batch_size=size, label=label)
            finally:
                voter.model.release()

    def ratings(self, passages: Sequence[Passage], evidence: Evidence) -> dict[str, Rating]:
        """By the passages' ids, from stored votes."""
        stored, ratings = self._stored(evidence), {}
        for passage in passages:
            labels, unscored = {}, None
            for question in self._questions:
                ballots = _ballots(stored, JudgeQuery(passage, question))
                labels[question.name] = _majority_vote(ballots)
                if labels[question.name] is None:
                    reasons = (row["why"] for rows in ballots for row in rows if "why" in row)
                    unscored = next(reasons, "the votes are tied")
            ratings[passage.id] = Rating(labels, unscored)
        return ratings

    def reliability(self, evidence: Evidence) -> Reliability:
        stored = self._stored(evidence)
        votes = {query: _majority_vote(_ballots(stored, query)) for query in self.labels.truth}
        return Reliability("the judge", self.labels, votes, [one.name for one in self._questions], self._floor)

    def chances(self, passages: Sequence[Passage], question: Question) -> list[float | None]:
        """The mean probability of yes, for a reward. Nothing is stored, and the models stay loaded until `release`."""
        queries = [JudgeQuery(passage, question) for passage in passages]
        judges = []
        for voter in self._voters.values():
            ballots = zip(*(voter.answer(queries, sample) for sample in range(voter.samples)), strict=True)
            judges.append([_mean([row.get("probability", row["vote"]) for row in rows]) for rows in ballots])
        return [_mean(chances) for chances in zip(*judges, strict=True)]

    def release(self) -> None:
        for voter in self._voters.values():
            voter.model.release()

    def _queries(self, passages: Sequence[Passage]) -> list[JudgeQuery]:
        distinct = {passage.id: passage for passage in passages}
        return [JudgeQuery(passage, question) for passage in distinct.values() for question in self._questions]

    def _stored(self, evidence: Evidence) -> list[list[dict[str, Row]]]:
        return [
            [evidence.common.rows(f"{table}-{sample}") for sample in range(voter.samples)]
            for table, voter in self._voters.items()
        ]


def _ballots(stored: list[list[dict[str, Row]]], query: JudgeQuery) -> list[list[Row]]:
    return [[rows[query.id] for rows in samples] for samples in stored]


def _majority_vote(ballots: list[list[Row]]) -> Vote:
    return elect([row["vote"] for row in rows] for rows in ballots)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
