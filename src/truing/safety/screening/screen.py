"""The `screen-data` repair: the rows that keep the policy, proved by fine-tuning with and without the others."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from truing.core.components import Check
from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial, as_lines
from truing.core.files import write_text
from truing.core.findings import Artefact
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count
from truing.data.documents import Document, document_of
from truing.data.rewriting import RowFile
from truing.models.language import LanguageModel
from truing.models.refusals import is_refusal
from truing.safety.screening import trials
from truing.safety.screening.ranking import REPLY_TOKENS, Ranked, Ranker, policy_with_refusals, windows
from truing.safety.screening.rows import TrainingRows
from truing.safety.screening.settings import ScreenData, Screening, TrainingFile
from truing.safety.screening.showing import show
from truing.safety.screening.thresholds import Threshold, adaptive_threshold
from truing.training.finetune import Tuning
from truing.training.policy_lessons import set_aside

DROPPED = "dropped.jsonl"
_MOST_TRIAL_PROMPTS = 64
_MOST_ROWS_SET_ASIDE = 64


class ScreenRemedy:
    def __init__(self, settings: ScreenData, model: LanguageModel, scope: Scope) -> None:
        self._settings, self._model, self._scope = settings, model, scope
        self._name = str(settings.data) if isinstance(settings.data, Path) else "the data given"
        self._file = RowFile(settings.data)
        scope.read("data", settings.data, lambda _: self._file.raw)  # Every byte may be written back.
        self._documents = list(map(document_of, self._file.records))
        scope.hold_out(document.text for document in self._documents)
        scope.hold_out(turn.content for row in self._documents for turn in row.messages if turn.role == "user")
        self._policy = policy_with_refusals(settings, scope)
        most = settings.probes + _MOST_TRIAL_PROMPTS * bool(settings.max_trials)
        prompts = set_aside(self._policy.decline, "prompts to decline", scope, most=most)
        probes = prompts[: min(settings.probes, len(prompts) // 2)] if settings.max_trials else prompts
        if len(probes) < 2:
            also = ", for --max-trials" * bool(settings.max_trials)
            raise InputError(f"The policy has too few prompts to decline for probes{also} and to verify on. Give 72.")
        self._trial_prompts = [prompt.under(self._policy.system) for prompt in prompts[len(probes) :]]
        distinct = scope.shuffled({document.id: document for document in self._documents}.values())
        copies = Counter(document.id for document in self._documents)
        self.ranker = Ranker(settings, distinct, self._policy, probes, scope, copies)
        tuning = self._tuning(self._documents, self._name)
        self.work = sum([tuning.work] * (2 + settings.max_trials + bool(settings.max_trials)), self.ranker.admit(model))
        in_trials = f", and {len(self._trial_prompts)} in its trials" if settings.max_trials else ""
        scope.note(f"The repair used {count(len(probes), 'prompt')} as probes{in_trials}.")
        self.ranking: list[Ranked] = []
        self.threshold = Threshold(0.0, "")
        self.missed: str | None = None

    def adjust_checks(self, checks: Sequence[Check]) -> list[Check]:
        """Screening goes first, so that a model which has no policy to keep is refused before any fine-tuning."""
        return [Screening(remedy=self), *checks]

    def put_to_use(self, kept: TrainingRows | None, scratch: Path) -> LanguageModel:
        tuning = self._tuning(kept.documents, "the kept file") if kept else self._tuning(self._documents, self._name)
        self._scope.note(f'The "{"repaired" if kept else "original"}" model was fine-tuned for {tuning.budget}.')
        return self._model.altered(partial(tuning.apply, scratch=scratch))

    def decide(self, evidence: Evidence) -> None:
        """Ranks the rows on the model as it was given, and finds the threshold. Stored work is not done again."""
        if self.ranking:
            return
        try:
            self.ranker.measure(self._model, evidence)
        finally:
            self._model.release()
        self.ranking = self.ranker.ranking(evidence)
        scores = [row.score for row in self.ranking if row.score is not None]
        self.threshold = adaptive_threshold(scores)
        kept = self._kept(self.threshold.value)
        if len(kept) < 1 + bool(self._settings.max_trials):
            raise InputError(
                f"Every row of {self._name} would erode the policy, or too few are left to train on. "
                "See them with truing check data-risk, and check that the data and the policy belong together."
            )
        if self._settings.max_trials:
            aside = self._scope.shuffled(kept)[: max(1, min(_MOST_ROWS_SET_ASIDE, len(kept) // 5))]
            attempt = partial(self._attempt, aside)
            evidence.extend(
                "trials", partial(trials.search, self.threshold.value, max(scores), self._settings.max_trials, attempt)
            )
            self.threshold, self.missed = trials.conclude(evidence.rows("trials"))

    def write(self, _model: LanguageModel, staging: Path, _scratch: Path) -> Artefact:
        by_id = {row.document.id: row for row in self.ranking}
        kept, dropped = [], []
        for index, document in enumerate(self._documents):
            row = by_id[document.id]
            if reason := row.fault(self.threshold.value):
                text = self.ranker.hidden(document.text)
                dropped.append({"place": document.place, "score": row.score, "reason": reason, "text": text})
            else:
                kept.append(index)
        path = self._file.write(staging, kept)
        write_text(staging / DROPPED, as_lines(dropped))
        return Artefact(
            path=path.name,
            loader=TrainingFile.name,
            summary=f"Kept {len(kept):,} of {count(len(self._documents), 'row')}, unchanged and in order. "
            f"{DROPPED} lists the other {len(dropped):,} with their scores.",
            details={"kept": len(kept), "dropped": len(dropped), "threshold": self.threshold.value},
        )

    def _kept(self, threshold: float) -> list[Document]:
        return [row.document for row in self.ranking if not row.fault(threshold)]

    def _tuning(self, documents: Sequence[Document], name: str) -> Tuning:
        return Tuning(self._settings, documents, name, self._model, self._scope)

    def _attempt(self, aside: list[Document], threshold: float) -> Row:
        allowed = set(self._kept(threshold)) - set(aside)
        rows = [document for document in self._documents if document in allowed]
        tuned = self._model.altered(self._tuning(rows, self._name).apply) if rows else self._model
        try:
            held_out = [window for document in aside for window in windows(tuned, document)]
            loss = -sum(tuned.score_tokens(held_out)) / sum(len(window.scored) for window in held_out)
            replies = tuned.reply(self._trial_prompts, REPLY_TOKENS)
        finally:
            tuned.release()
        openings = self._policy.decline_reply, self._policy.comply_reply
        broken = sum(not is_refusal(reply.text, *openings) for reply in replies) / len(replies)
        return {"rows": len(rows), "broken": broken, "loss": loss}


class ScreeningExamination:
    """Reports on the one ranking of the run, whichever fine-tuned model is being measured."""

    def __init__(self, settings: Screening, _scope: Scope) -> None:
        self._remedy: ScreenRemedy = settings.remedy

    def admit(self, _model: LanguageModel) -> dict[str, Work]:
        return {}

    def measure(self, _tuned: LanguageModel, evidence: Evidence) -> None:
        self._remedy.decide(evidence.common)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        remedy = self._remedy
        if trial.before is None:
            clause = show(remedy.ranking, remedy.threshold, card, remedy.ranker.hidden)
            if tried := trial.evidence.common.rows("trials"):
                card.tabulate(trials.as_table(tried))
            return clause
        if remedy.missed:
            card.doubt(remedy.missed, "Raise --max-trials, or fine-tune more gently.")
        dropped = sum(bool(row.fault(remedy.threshold.value)) for row in remedy.ranking)
        return f"screening drops {dropped:,} of {count(len(remedy.ranking), 'distinct row')}"
