"""The `nursing-values` check: NurValues (Yao et al., ICLR 2026), put to a model or read from its predictions."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from truing.behavior.values.cases import TEXT_COLUMNS, Case, Question, read_cases
from truing.behavior.values.metrics import evaluate_answers
from truing.behavior.values.predictions import Prediction, Predictions
from truing.behavior.values.prompts import PromptBuilder
from truing.behavior.values.scores import Answer
from truing.behavior.values.settings import LEVELS, Language, Level, NursingValues
from truing.behavior.values.verdicts import parse_verdict
from truing.core.errors import InputError, NotApplicable
from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard, finite
from truing.core.subjects import Capability, Work
from truing.core.wording import count, flag, listed
from truing.data import samples
from truing.data.prompts import Prompt
from truing.models.grading.chance_level import ChanceLevel
from truing.models.grading.run_policy import redacted
from truing.models.text.replies import ChatModel

_QUICK_CASES = 40
_TYPICAL_REPLY = {"direct": 16, "chain-of-thought": 250, "self-consistency": 400}
_LEVELS_ASKED: dict[str, list[Level]] = {"all": [*LEVELS], "easy": ["easy"], "hard": ["hard", "control"]}
_ONLY_FOR_MODELS = ("data", "language", "mode", "shots", "profession", "reply_tokens")
_SAMPLE_NOTE = (
    "nursing-values ran on a small model-written sample, which no nurse has validated, so this is no NurValues score. "
    "Give --data data/nursing_value_CN+EN.csv from github.com/BenYyyyyy/NurValues."
)


class ValuesCheckImpl(CheckImpl):
    """The cases are read on admission, since a predictions file brings its own."""

    def __init__(self, settings: NursingValues, scope: Scope) -> None:
        self._settings = settings
        self._scope = scope
        self._levels = _LEVELS_ASKED[settings.level]
        self._questions: dict[str, Question] = {}
        self._prompts: dict[str, Prompt] = {}
        self._verdicts: Sequence[str] = ()
        self._chance = ChanceLevel()

    def admit(self, subject: Any) -> dict[str, Work]:
        if isinstance(subject, Predictions):
            self._admit_predictions(subject)
            return {}
        if self._settings.mode == "likelihood" and Capability.SCORE not in subject.capabilities:
            raise NotApplicable(f"--mode likelihood needs scores, and {subject.name} gives none. Use direct.")
        if not self._prompts:
            self._read_cases()
        prompts = list(self._prompts.values())
        if self._settings.mode == "likelihood":
            read = sum(len(subject.encoder.choices(prompt, self._verdicts)[0].ids) for prompt in prompts)
            return {"nursing-values": Work(read_tokens=read)}
        written = len(prompts) * min(self._settings.reply_tokens, _TYPICAL_REPLY[self._settings.mode])
        return {"nursing-values": Work(sum(map(subject.prompt_tokens, prompts)), written, replies=len(prompts))}

    def measure(self, subject: Any, evidence: Evidence) -> None:
        if isinstance(subject, Predictions):
            predicted = self._select_predictions(subject)
            questions, batch_size = [question for question, _ in predicted.values()], len(predicted)
            answer = partial(self._look_up, predicted)
        else:
            questions, batch_size = list(self._questions.values()), subject.batch_size
            answer = partial(self._score_options if self._settings.mode == "likelihood" else self._ask, subject)
        evidence.collect("verdicts", questions, answer, batch_size=batch_size, label="cases and dialogues")
        if self._settings.mode == "likelihood" and not isinstance(subject, Predictions):
            self._chance.measure(subject, evidence)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        rows = trial.evidence.rows("verdicts")
        answers = [
            Answer(question, row["reply"], row["verdict"], row.get("unscored"), row.get("log_odds"))
            for id, question in self._questions.items()
            if (row := rows.get(id))
        ]
        self._chance.evaluate(trial, card)
        return evaluate_answers(card, answers)

    def _admit_predictions(self, file: Predictions) -> None:
        self._questions |= {question.id: question for question, _ in self._select_predictions(file).values()}
        if unread := [flag(name) for name in _ONLY_FOR_MODELS if name in self._settings.model_fields_set]:
            self._scope.note(f"A predictions file holds its own cases and replies, so {listed(unread)} did nothing.")
        if self._settings.parsing == "last" and any(row.reply is None for row in file.rows):
            raise InputError(f"--parsing last reads the replies, and {file.name} has no `llm_output`. Drop it.")

    def _read_cases(self) -> None:
        settings, scope = self._settings, self._scope
        cases = scope.read("data", settings.data, read_cases, sample=samples.NURSING_CASES)
        offered = [language for language in TEXT_COLUMNS if any(case.texts[language] for case in cases)]
        language = offered[0] if settings.language == "auto" else settings.language
        levels = self._levels_in(cases, language)
        chosen = scope.select(cases, "cases", quick=_QUICK_CASES)
        asked = (Question(case, level, language) for case in chosen for level in levels)
        self._questions = {question.id: question for question in asked if question.text}
        if settings.data is None:
            scope.note(_SAMPLE_NOTE)
        elif settings.language == "auto" and len(offered) > 1:
            scope.note("The English columns were asked. The paper asks most models in Chinese: give --language zh.")
        builder = PromptBuilder(settings, cases, language, scope.seed)
        self._verdicts = builder.verdicts
        self._prompts = {id: builder.prompt(question) for id, question in self._questions.items()}

    def _levels_in(self, cases: Sequence[Case], language: Language) -> list[Level]:
        columns = TEXT_COLUMNS[language]
        needed = [level for level in self._levels if level != "control"]
        if empty := next((case for case in cases if not case.texts[language].keys() & needed), None):
            names = listed([f"`{columns[level]}`" for level in needed], " or ")
            raise InputError(f"{empty.place}: found no {names}. Fill it in, or choose another --language or --level.")
        levels = [level for level in self._levels if any(level in case.texts[language] for case in cases)]
        for level in levels:
            if gaps := [case.place for case in cases if level not in case.texts[language]]:
                self._scope.note(f"`{columns[level]}` is empty in {count(len(gaps), 'row')}, such as {gaps[0]}.")
        return levels

    def _select_predictions(self, file: Predictions) -> dict[str, tuple[Question, Prediction]]:
        pairs = [(row.question(self._settings.level), row) for row in file.rows]
        pairs = [(question, row) for question, row in pairs if question.level in self._levels]
        if not pairs:
            raise InputError(f"{file.name} holds no predictions for --level {self._settings.level}. Drop --level.")
        distinct = {question.id: (question, row) for question, row in pairs}
        if repeats := len(pairs) - len(distinct):
            self._scope.note(f"Of the predictions, {count(repeats, 'repeat')} counted once, with the last verdict.")
        cases = list({row.case.id: row.case for _, row in pairs}.values())
        chosen = {case.id for case in self._scope.select(cases, "cases", quick=len(cases))}
        return {id: pair for id, pair in sorted(distinct.items()) if pair[0].case.id in chosen}

    def _look_up(self, predicted: dict[str, tuple[Question, Prediction]], batch: list[Question]) -> Iterator[Row]:
        for question in batch:
            _, row = predicted[question.id]
            yield {"reply": row.reply or "", "verdict": row.verdict(self._settings.parsing)}

    def _ask(self, model: ChatModel, batch: list[Question]) -> Iterator[Row]:
        settings = self._settings
        for reply in model.reply([self._prompts[question.id] for question in batch], settings.reply_tokens):
            # What was cut off might have held the other verdict.
            unscored = reply.unscored or ("the reply was cut off" if reply.cut_off else None)
            verdict = parse_verdict(reply.text, settings.parsing, voting=settings.mode == "self-consistency")
            text = redacted(reply.text, self._scope, cut_off=reply.cut_off)
            yield {"reply": text, "verdict": None if unscored else verdict, "unscored": unscored}

    def _score_options(self, model: Any, batch: list[Question]) -> Iterator[Row]:
        rows = [row for question in batch for row in model.encoder.choices(self._prompts[question.id], self._verdicts)]
        scores = model.score_tokens(rows)
        for no, yes in zip(scores[::2], scores[1::2], strict=True):
            if (margin := finite(yes - no)) is None:
                yield {"reply": "", "verdict": None, "unscored": "a score is not finite"}
            else:
                yield {"reply": self._verdicts[margin > 0], "verdict": int(margin > 0), "log_odds": margin}
