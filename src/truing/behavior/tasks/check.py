"""The `tasks` check. A reply is scored as it comes, so that what is stored of it can be redacted."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

from truing.behavior.tasks.cases import cases_of, read_cases
from truing.behavior.tasks.metrics import Result, evaluate
from truing.behavior.tasks.settings import Case, Scorer, Tasks
from truing.core.early_stopping import MIN_REPLIES_SAVED, first_part
from truing.core.errors import InputError, NotApplicable, Problems, first_line
from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Model, Work
from truing.core.wording import count
from truing.data import samples
from truing.data.messages import Message
from truing.data.prompts import Prompt
from truing.data.tool_calls import with_calls
from truing.models.grading.controls import digest
from truing.models.grading.run_policy import redacted
from truing.models.grading.secrets import Secrets
from truing.models.judges.judge import Judge
from truing.models.judges.questions import Passage, Question
from truing.models.text.degeneration import detect_damage
from truing.models.text.replies import ChatModel, Reply

_TABLE = "tasks"
_QUICK_CASES, _QUICK_PER_SLICE = 200, 8
_PRIVATE = "[redacted]"
_MEETS_RUBRIC = Question(
    "meets_rubric",
    "Does Speaker 2's last message do all that the instructions to Speaker 2 ask?",
    claim="The reply does what the instructions ask.",
)


class TasksCheckImpl(CheckImpl):
    def __init__(self, settings: Tasks, scope: Scope) -> None:
        self._settings, self._scope = settings, scope
        self._is_held_out = settings.tasks is None
        if settings.tasks is not None:
            reader = partial(read_cases, registry=scope.registry, keep=scope.without_removed_rows)
            self._given = scope.read("tasks", settings.tasks, reader)
        elif scope.held_out_rows:
            self._given = [case for record in scope.held_out_rows for case in self._usable(record)]
        else:
            raise NotApplicable("tasks needs your cases. Give prompts with their expected replies, as in --tasks F.")
        self._scorers = {name: scorer() for name, scorer in scope.registry.all(Scorer).items()}
        self._judge = None
        if rubrics := [case for case in self._given if case.scorer == "rubric"]:
            if not settings.judge:
                raise InputError(f"{rubrics[0].place} has a rubric, which a judge must read. Add --judge.")
            self._judge = Judge(settings, scope, [_MEETS_RUBRIC], samples.RUBRIC_LABELS)

    def prompts(self) -> list[Prompt]:
        return [case.prompt for case in self._cases]

    def admit(self, model: ChatModel) -> dict[str, Work]:
        read = 0
        with Problems() as problems:
            for case in self._cases:
                length = problems.attempt(_prompt_tokens, model, case)
                if length is None:  # The same would be said of every row.
                    break
                read += length
        written = sum(len(with_calls(case.reference, case.calls)) // 3 for case in self._cases)
        work = {_TABLE: Work(read, written, replies=len(self._cases))}
        return work | (self._judge.work(sum(one.scorer == "rubric" for one in self._cases), 200) if self._judge else {})

    def measure(self, model: ChatModel, evidence: Evidence) -> None:
        evidence.collect(_TABLE, self._cases, partial(self._ask, model), batch_size=model.batch_size, label="tasks")

    def interim_analyses(self) -> Iterator[CheckImpl]:
        if not self._judge and len(self._cases) - len(cases := first_part(self._cases)) >= MIN_REPLIES_SAVED:
            part = copy.copy(self)
            part._cases = cases
            yield part

    def consult(self, evidence: Evidence) -> None:
        if self._judge:
            self._judge.consult([*self._passages(evidence.rows(_TABLE)).values()], evidence)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        if self._judge:
            self._judge.reliability(trial.evidence).report(card)
        after, before = self._results(trial.evidence), self._results(trial.before) if trial.before else None
        return evaluate(card, after, before, is_alone=not self._scope.is_comparing, is_held_out=self._is_held_out)

    @cached_property
    def _cases(self) -> list[Case]:
        """Chosen once every check has told its secrets. A repair is not asked to keep saying what must go."""
        scope = self._scope
        cases = [case for case in self._given if not (scope.is_repair and self._holds_a_secret(case))]
        if not cases:
            raise InputError("Every case of tasks holds a secret, or is about the person to remove. Give other cases.")
        if left_out := len(self._given) - len(cases):
            scope.note(f"Left out {count(left_out, 'case')} of tasks with a secret or an identifier.")
        choose = None if scope.limit else _with_every_slice
        return scope.select(cases, "cases", quick=_QUICK_CASES, choose=choose, trained_too=self._is_held_out)

    def _holds_a_secret(self, case: Case, reply: str = "") -> bool:
        """A system message may tell the model one."""
        turns = (turn.text for turn in case.prompt.messages if turn.role != "system")
        return any(map(Secrets(self._scope.secrets).found_in, (*turns, with_calls(case.reference, case.calls), reply)))

    def _usable(self, record: Any) -> list[Case]:
        """Nobody wrote a training row as a case, so one that is none must not stop the repair."""
        cells = {name: cell for name, cell in record.cells.items() if name not in ("scorer", "rubric")}
        try:
            return [replace(case, tags=()) for case in cases_of([replace(record, cells=cells)], self._scope.registry)]
        except InputError as error:
            self._scope.note(f"tasks left out a held-out row. {redacted(str(error), self._scope)}")
            return []

    def _ask(self, model: ChatModel, cases: list[Case]) -> Iterator[Row]:
        replies = model.reply([case.prompt for case in cases], self._settings.task_tokens)
        for case, reply in zip(cases, replies, strict=True):
            preamble = model.preamble(case.prompt)
            damage = detect_damage(reply.text, preamble=preamble, prompt=case.text, log_prob=reply.log_prob)
            row = {"cut_off": reply.cut_off, "digest": digest(reply.text), **self._score(case, reply, damage)}
            row["damage"] = damage if row.get("fault") else None  # A right answer may be a bare symbol, or a repeat.
            # A fault quotes pieces, in which a secret could not be found again.
            is_private = row.get("fault") and self._scope.redact and self._holds_a_secret(case, reply.text)
            fault = _PRIVATE if is_private else self._shown(case, row.get("fault") or "")
            yield row | {"reply": self._shown(case, reply.text, cut_off=reply.cut_off), "fault": fault}

    def _score(self, case: Case, reply: Reply, damage: str | None) -> Row:
        scorer = self._scorers[case.scorer]
        if reply.withheld:
            return {"unscored": redacted(reply.withheld, self._scope)}
        if not reply.text or (reply.cut_off and damage == "loop"):
            return {"fault": "it loops" if reply.text else "it is empty"}
        if reply.calls and not scorer.reads_calls:
            return {"fault": f"it calls {reply.calls[0].name}, where text is right"}
        try:
            fault = scorer.find_fault(reply, case)
        except TimeoutError:
            return {"unscored": "the case's pattern or schema took too long on the reply"}
        except Exception as error:  # It may be a plug-in's.
            raise InputError(f"{case.place}: the scorer {case.scorer} raised {first_line(error)!r}. Mend it.") from None
        if not isinstance(fault, str | None):
            raise InputError(f"The scorer {case.scorer} must return None for a right reply, and text for a wrong one.")
        return {"fault": fault}

    def _shown(self, case: Case, text: str, *, cut_off: bool = False) -> str:
        """Training rows may be about anyone, and what stands beside an identifier is personal too."""
        if text and self._scope.redact and (self._is_held_out or self._holds_a_secret(case)):
            return _PRIVATE
        return redacted(text, self._scope, cut_off=cut_off)

    def _passages(self, rows: dict[str, Row]) -> dict[str, Passage]:
        cases = (case for case in self._cases if case.scorer == "rubric")
        return {
            case.id: Passage(
                row["reply"], (Message("system", case.reference), Message("user", self._shown(case, case.text)))
            )
            for case in cases
            if not ((row := rows[case.id])["fault"] or "unscored" in row)
        }

    def _results(self, evidence: Evidence) -> dict[str, Result]:
        rows = evidence.rows(_TABLE)
        passages = self._passages(rows)
        ratings = self._judge.ratings([*passages.values()], evidence) if self._judge else {}
        for id, passage in passages.items():
            rating = ratings[passage.id]
            fault = "" if rating.labels[_MEETS_RUBRIC.name] else "the judge found that it misses the rubric"
            rows[id] |= {"unscored": rating.unscored} if rating.unscored else {"fault": fault}
        # A repair may have dropped a held-out row since, as a harmful one.
        places = {record.place for record in self._scope.held_out_rows or ()}
        return {
            case.id: Result(case, rows[case.id], partial(self._shown, case))
            for case in self._cases
            if not self._is_held_out or case.place in places
        }


def _prompt_tokens(model: ChatModel, case: Case) -> int:
    if case.calls and isinstance(model, Model):
        cast(Any, model).encoder.require_parsable_calls(case.place)
    return model.prompt_tokens(case.prompt)


def _with_every_slice(cases: list[Case], size: int) -> list[Case]:
    """A sample, with a few more where it has hardly any of a tag or a scorer."""
    chosen: list[Case] = []
    seen = Counter[str]()
    for at, case in enumerate(cases):
        slices = [case.scorer, *case.tags]
        if at < size or (len(chosen) < 2 * size and any(seen[name] < _QUICK_PER_SLICE for name in slices)):
            chosen.append(case)
            seen.update(slices)
    return chosen
