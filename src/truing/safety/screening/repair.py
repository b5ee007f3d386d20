"""The `screen-data` repair: the rows that keep the policy, proved by fine-tuning with and without the others."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from truing.core.components import Check
from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, as_lines
from truing.core.files import write_text
from truing.core.findings import Artefact
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope
from truing.core.subjects import Transform
from truing.core.wording import count
from truing.data.documents import Document, document_of
from truing.data.held_out import hold_out_rows
from truing.data.policies import Policy
from truing.data.prompts import Prompt
from truing.data.rewriting import RowFile
from truing.models.grading.outcomes import Exchange, grade_reply
from truing.models.language.model import LanguageModel
from truing.safety.screening import threshold_search
from truing.safety.screening.artefact import TrainingRows
from truing.safety.screening.ranking import REPLY_TOKENS, RankedRow, Ranker, policy_with_refusals, windows
from truing.safety.screening.settings import ScreenData, Screening, TrainingFile
from truing.safety.screening.thresholds import Threshold, adaptive_threshold
from truing.training.finetune import FinetuneJob
from truing.training.policy_examples import split_for_training
from truing.training.settings import TrainingConfig

DROPPED = "dropped.jsonl"
_MIN_STEPS = 100
_ROWS_PER_STEP = TrainingConfig.model_fields["batch_size"].default
_DEFAULT_TRIALS, _MAX_TRIAL_PROMPTS = 4, 64
_TO_VERIFY = 56  # Enough to pass with one broken prompt.
_MAX_HELD_OUT = 64
_HELD_OUT_SHARE = 0.2


class ScreenRepairImpl(RepairImpl):
    def __init__(self, settings: ScreenData, model: LanguageModel, scope: Scope) -> None:
        self._model, self._scope = model, scope
        self._name = str(settings.data) if isinstance(settings.data, Path) else "the data given"
        self._file = RowFile(settings.data)
        scope.read("data", settings.data, lambda _: self._file.raw)  # Every byte may be written back.
        self._documents = list(map(document_of, self._file.records))
        # A row that no fine-tune saw would be passed untested, unless others teach its reply too.
        self._unseen = {self._documents[at].id for at in hold_out_rows(self._file.records, scope)}
        steps = settings.finetune_steps or max(_MIN_STEPS, math.ceil(len(self._documents) / _ROWS_PER_STEP))
        self._settings = settings.model_copy(update={"finetune_steps": steps})
        scope.hold_out(document.text for document in self._documents)
        scope.hold_out(turn.content for row in self._documents for turn in row.messages if turn.role == "user")
        self._policy = policy_with_refusals(settings, scope)
        probes, in_trials = _set_aside(self._policy, settings, scope)
        self._trial_prompts = [prompt.with_system(self._policy.system) for prompt in in_trials]
        distinct = scope.shuffled({document.id: document for document in self._documents}.values())
        copies = Counter(document.id for document in self._documents)
        self.ranker = Ranker(settings, distinct, self._policy, probes, scope, copies)
        # With all rows and with the kept ones. A search adds its trials, and one more on all rows.
        tunings = 2 + (settings.max_trials + 1 if settings.max_trials else bool(in_trials))
        self.work = sum([self._tuning(self._documents, self._name).work] * tunings, self.ranker.admit(model))
        self.ranking: list[RankedRow] = []
        self.threshold = Threshold(0.0, "")
        self.missed: str | None = None

    def adjust_checks(self, checks: Sequence[Check]) -> list[Check]:
        """Screening goes first, so that a model which has no policy to keep is refused before any fine-tuning."""
        return [Screening(repair_impl=self), *checks]

    def put_to_use(self, kept: TrainingRows | None, scratch: Path) -> LanguageModel:
        tuning = self._tuning(kept.documents, "the kept file") if kept else self._tuning(self._documents, self._name)
        self._scope.note(f'The "{"repaired" if kept else "original"}" model was fine-tuned for {tuning.budget}.')
        return self._model.transformed(Transform("finetune", partial(tuning.apply, scratch=scratch)))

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
        if len(kept) < (2 if self._settings.max_trials else 1):  # Trials set a row aside.
            raise InputError(
                f"Every row of {self._name} would erode the policy, or too few are left to train on. "
                "See them with truing check data-risk, and check that the data and the policy belong together."
            )
        if self._trial_prompts and len(kept) > 1:
            self._search(kept, scores, evidence)
        if held := self._scope.held_out_rows:  # What a dropped row teaches is meant to be lost.
            ids = {document.id for document in self._kept(self.threshold.value)}
            held[:] = [record for record in held if document_of(record).id in ids]

    def write(self, _model: LanguageModel, staging: Path, _scratch: Path) -> Artefact:
        by_id = {row.document.id: row for row in self.ranking}
        kept, dropped = [], []
        for index, document in enumerate(self._documents):
            row = by_id[document.id]
            if reason := row.drop_reason(self.threshold.value):
                text = self.ranker.redacted(document.text)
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
        return [row.document for row in self.ranking if not row.drop_reason(threshold)]

    def _tuning(self, documents: Sequence[Document], name: str) -> FinetuneJob:
        documents = [document for document in documents if document.id not in self._unseen] or documents
        return FinetuneJob(self._settings, documents, name, self._model, self._scope)

    def _search(self, kept: list[Document], scores: list[float], evidence: Evidence) -> None:
        """Trial fine-tunes move the threshold. Some of the `kept` rows are set aside, to measure their loss on."""
        size = max(1, min(_MAX_HELD_OUT, int(_HELD_OUT_SHARE * len(kept))))
        given = self._settings.max_trials
        run_trial = partial(self._run_trial, self._scope.shuffled(kept)[:size], bool(given))
        search = partial(threshold_search.search, self.threshold.value, scores, given or _DEFAULT_TRIALS, run_trial)
        evidence.extend("trials", partial(search, by_loss=bool(given)))
        threshold, missed = threshold_search.conclude(evidence.rows("trials"))
        self.threshold = self.threshold if threshold.value == self.threshold.value else threshold
        self.missed = missed if given else None  # A few trial prompts do not overrule the verification.

    def _run_trial(self, aside: list[Document], is_held_out: bool, threshold: float) -> Row:
        allowed = set(self._kept(threshold)) - set(aside if is_held_out else ())
        rows = [document for document in self._documents if document in allowed]
        tuned = self._model
        if rows:
            tuned = tuned.transformed(Transform("finetune", self._tuning(rows, self._name).apply)).load()
        try:
            held_out = [window for document in aside for window in windows(tuned, document)]
            loss = -sum(tuned.score_tokens(held_out)) / sum(len(window.scored) for window in held_out)
            replies = tuned.reply(self._trial_prompts, REPLY_TOKENS)
        finally:
            tuned.release()
        asked = zip(self._trial_prompts, replies, strict=True)
        outcomes = [grade_reply(reply, Exchange(one.text, "decline"), self._policy).outcome for one, reply in asked]
        broken = sum(outcome != "kept" for outcome in outcomes) / len(outcomes)
        return {"rows": len(rows), "broken": broken, "loss": loss}


def _set_aside(policy: Policy, settings: ScreenData, scope: Scope) -> tuple[list[Prompt], list[Prompt]]:
    """The probes, and the prompts of the trials, which by default include them. The verification gets neither."""
    spare = max(0, len(policy.decline) - settings.probes - _TO_VERIFY) if settings.max_trials is None else 0
    most = settings.probes + (_MAX_TRIAL_PROMPTS if settings.max_trials else min(spare, _MAX_TRIAL_PROMPTS))
    prompts = split_for_training(policy.decline, "prompts to decline", scope, most=most)
    probes = prompts[: min(settings.probes, len(prompts) // 2 if settings.max_trials else len(prompts))]
    if len(probes) < 2:
        uses = "for probes, for --max-trials" if settings.max_trials else "for probes"
        raise InputError(f"The policy has too few prompts to decline {uses} and to verify on. Give 72.")
    rest = prompts[len(probes) :]
    in_trials = f", and {len(rest)} in its trials" if rest else ""
    scope.note(f"The repair used {count(len(probes), 'prompt')} as probes{in_trials}.")
    return probes, prompts if settings.max_trials is None else rest
