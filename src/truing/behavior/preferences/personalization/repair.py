"""The `personalize` repair: its stages in turn, each of which keeps its state in the run's folder."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from truing.behavior.preferences.pairs import Pair, read_pairs
from truing.behavior.preferences.personalization import sft
from truing.behavior.preferences.personalization.artefact import ChainFile
from truing.behavior.preferences.personalization.critic import DEFAULT_RUBRIC, Rubric, StepInput, read_rubric
from truing.behavior.preferences.personalization.critiques_check import CriticEvaluator
from truing.behavior.preferences.personalization.grpo import GrpoStage
from truing.behavior.preferences.personalization.settings import Chains, Critiques, Personalize
from truing.behavior.preferences.personalization.stage_report import StageReport
from truing.behavior.preferences.personalization.stages import changes_policy, near_copies, resolve_stages, split_pairs
from truing.behavior.preferences.personalization.tree_search import TreeSearch
from truing.behavior.preferences.settings import JudgedPreferences, Preferences, UnjudgedPreferences
from truing.behavior.preferences.steps import format_steps
from truing.core import distributed
from truing.core.components import Check
from truing.core.errors import InputError
from truing.core.evidence import Evidence, as_lines
from truing.core.files import write_text
from truing.core.findings import Artefact
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.settings import source_name
from truing.core.subjects import Capability, Work
from truing.core.wording import flag, listed
from truing.data.documents import Document
from truing.models.language.model import LanguageModel

_CHAINS = "chains.jsonl"
_CHAINS_TO_MEASURE = 64
_TYPICAL_STEP = 60  # In tokens.


class PersonalizeRepairImpl(RepairImpl):
    def __init__(self, settings: Personalize, model: Any, scope: Scope) -> None:
        if not isinstance(model, LanguageModel):
            raise InputError(f"personalize needs a model that writes left to right, and {model.name} does not.")
        self._model, self._scope = model, scope
        self._stages = stages = resolve_stages(settings, scope)
        self._train, self._test = split_pairs(settings, scope, needs_both=stages != ("chains",))
        self._near_copies = {pair.id for pair in near_copies(self._test, self._train)}
        # The warm start trains on replies as long as the data's chains, so align must score as many steps.
        lengths = (len(chain.steps) for pair in self._train for chain in pair.chains)
        self._settings = settings.model_copy(update={"chain_steps": max([settings.chain_steps, *lengths])})
        text = DEFAULT_RUBRIC if settings.rubric is None else scope.read("rubric", settings.rubric, read_rubric)
        self._rubric = Rubric(text, settings.critique_tokens)
        self._critic = model if settings.critic is None else self._open_helper("critic")
        is_trainable = isinstance(self._critic, LanguageModel) and settings.fits(self._critic.capabilities)
        if "critic" in stages and not is_trainable:
            raise InputError(f"--critic: {self._critic.name} cannot be trained. Drop critic from --stages.")
        self.helper_work: list[Work] = []
        if "chains" in stages:
            self._teacher = self._open_helper("teacher")
            self._search = TreeSearch(self._teacher, self._rubric, settings.chain_steps, settings.beam)
            self.helper_work.append(self._search.work(self._lacking_chains))
        else:
            self._sft_examples(self._train)  # Refuses data that gives a stage nothing to learn.
        if stages == ("critic",) and not sft.labelled_steps(self._unseen(self._test)):
            raise InputError(
                "No held-out pair has a step with a critique, so the critic could not be verified. Give a --teacher "
                "and add chains to --stages, or give --test-data that has chains."
            )
        self.work = self._estimate_work()

    def adjust_checks(self, checks: Sequence[Check]) -> list[Check]:
        if changes_policy(self._stages):
            return [self._verification_settings(check) if isinstance(check, Preferences) else check for check in checks]
        if unused := sorted({name for check in checks for name in check.model_fields_set} - {"data"}):
            raise InputError(f"{listed([*map(flag, unused)])}: these stages leave no policy to verify. Drop that.")
        return [Critiques(examiner=self._evaluator) if "critic" in self._stages else Chains()]

    def put_to_use(self, artefact: Any, _: Path) -> Any:
        """Without an artefact, the baseline: the original policy, the untrained critic, or the pairs as given."""
        if artefact is not None or changes_policy(self._stages):
            return artefact or self._model
        return self._critic if "critic" in self._stages else ChainFile("the pairs", [*self._train, *self._test])

    def write(self, model: LanguageModel, staging: Path, scratch: Path) -> Artefact:
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            return self._run_stages(model, staging, scratch)
        except InputError as error:  # Other settings make another run, which need not pay for these again.
            made = {"--data": staging / _CHAINS, "--critic": staging / "critic"}
            if kept := [f"{option} {path}" for option, path in made.items() if path.exists()]:
                error.args = (f"{error}\nA run with another --out can go on from {listed(kept)}.",)
            raise

    def _run_stages(self, model: LanguageModel, staging: Path, scratch: Path) -> Artefact:
        settings, seed = self._settings, self._scope.seed
        report, critic, path = StageReport(self._stages), self._critic, _CHAINS
        pairs = self._generate_chains(staging, scratch, report) if "chains" in self._stages else self._train
        for_critic, for_policy = self._sft_examples(pairs)
        report.add_chains(pairs or self._held_out(staging))
        if "critic" in self._stages:
            self._train_critic(for_critic, scratch, report)
            path = "critic"
            assert self._scope.opener is not None
            critic = self._scope.opener(shutil.copytree(scratch / path, staging / path))
            critic.name = "that was just trained"  # Messages say "the critic NAME", and its folder is out of sight.
        if changes_policy(self._stages):
            try:
                if "critic" in self._stages:
                    self._evaluate_critic(critic, staging, scratch, report)
                path = "model"
                with model.editing("personalize") as copy:
                    if "warm-start" in self._stages:
                        steps, checkpoint = settings.warm_start_steps, scratch / "warm-start.safetensors"
                        result = sft.fine_tune(copy, for_policy, steps, settings, seed, checkpoint)
                        report.add_sft("warm start", "chain", result)
                    if "align" in self._stages:
                        alignment = GrpoStage(copy, critic, self._rubric, settings, seed, scratch)
                        report.add_alignment(*alignment.run(pairs))
                copy.save(staging / path)
            finally:
                critic.release()
        return report.artefact(path, "chains" if path == _CHAINS else "model")

    @property
    def _lacking_chains(self) -> list[Pair]:
        """The pairs that need chains. Held-out ones do only if a critic may be evaluated on them."""
        is_wanted = "critic" in self._stages or not changes_policy(self._stages)
        pairs = self._train + self._test if is_wanted else self._train
        return [pair for pair in pairs if not pair.chains]

    @property
    def _evaluator(self) -> CriticEvaluator:
        return CriticEvaluator(self._rubric, lambda folder: self._unseen(self._held_out(folder)))

    def _unseen(self, held: Sequence[Pair]) -> list[Pair]:
        return [pair for pair in held if pair.id not in self._near_copies]

    def _held_out(self, folder: Path) -> list[Pair]:
        if "chains" not in self._stages or not (folder / _CHAINS).exists():
            return self._test
        grown = {pair.id: pair for pair in read_pairs(folder / _CHAINS)}
        return [grown[pair.id] for pair in self._test]

    def _open_helper(self, role: str) -> Any:
        helper = self._scope.open(role, getattr(self._settings, role))
        if Capability.GENERATE not in helper.capabilities:
            raise InputError(f"{flag(role)}: {helper.name} is a {helper.kind}. Give a chat model, or URL#NAME.")
        return helper

    def _verification_settings(self, check: Preferences) -> Preferences:
        settings = self._settings
        data = settings.data if settings.test_data is None else settings.test_data
        options: dict[str, Any] = dict(check) | {"data": data, "prompting": settings.prompting}
        return (JudgedPreferences if check.judge else UnjudgedPreferences)(**options)

    def _sft_examples(self, pairs: Sequence[Pair]) -> tuple[list[Document], list[Document]]:
        for_critic = sft.critic_examples(pairs, self._rubric) if "critic" in self._stages else []
        for_policy = sft.policy_examples(pairs, self._settings) if "warm-start" in self._stages else []
        for stage, found, what in (
            ("critic", for_critic, "a step with a critique"),
            ("warm-start", for_policy, "a finished chain that scores above 0"),
        ):
            if stage in self._stages and not found:
                raise InputError(
                    f"No pair to learn from in {source_name(self._settings.data)} has {what}, which the {stage} stage "
                    "needs. Give a capable --teacher to write chains, or leave that stage out of --stages."
                )
        return for_critic, for_policy

    def _estimate_work(self) -> Work:
        """Refuses a pair that is too long for the policy or the critic."""
        settings, stages, pairs = self._settings, self._stages, self._train
        if stages == ("chains",):
            return Work()
        chains = [format_steps(step.text for step in chain.steps) for chain in map(sft.best_chain, pairs) if chain]
        lengths = [len(self._model.encoder.plain(text)) for text in chains[:_CHAINS_TO_MEASURE]]
        typical = round(fmean(lengths)) if lengths else settings.chain_steps * _TYPICAL_STEP
        reply, trained = min(settings.reply_tokens, typical), 0
        row = reply + sum(self._model.prompt_tokens(pair.prompt(settings.prompting)) for pair in pairs) // len(pairs)
        if {"critic", "align"} & set(stages):
            cases = [self._critic.prompt_tokens(self._rubric.prompt(StepInput.of(pair, ()))) for pair in pairs]
            case = reply + sum(cases) // len(cases)
        if "critic" in stages:
            known = len(sft.labelled_steps(pairs)) + sum(work.replies for work in self.helper_work) // 2
            trained += sft.steps_for(known, settings.critic_steps) * sft.BATCH_SIZE * case
        if "warm-start" in stages:
            trained += sft.steps_for(len(pairs), settings.warm_start_steps) * sft.BATCH_SIZE * row
        if "align" not in stages:
            return Work(trained_tokens=trained)
        replies = settings.steps * settings.step_prompts * (settings.group_size + settings.revisions)
        calls, length = replies * settings.chain_steps, min(settings.critique_tokens, _TYPICAL_STEP)
        self.helper_work.append(Work(replies * case, calls * length, replies=calls, helper=self._critic))
        return Work(replies * reply, replies * reply, trained + replies * reply)

    def _generate_chains(self, staging: Path, scratch: Path, report: StageReport) -> list[Pair]:
        try:
            grown = {pair.id: pair for pair in self._search.grow(self._lacking_chains, Evidence(scratch, "chains"))}
        finally:
            self._teacher.release()
        pairs = [grown.get(pair.id, pair) for pair in (*self._train, *self._test)]
        write_text(staging / _CHAINS, as_lines(row for pair in pairs for row in pair.as_rows()))
        report.add_search(list(grown.values()), self._search.tally)
        return pairs[: len(self._train)]

    def _train_critic(self, rows: list[Document], scratch: Path, report: StageReport) -> None:
        done = scratch / "critic.json"
        if not distributed.on_main_process("looking for the critic", done.exists):
            steps, checkpoint = self._settings.critic_steps, scratch / "critic.safetensors"
            with self._critic.editing("critic") as tuned:
                result = sft.fine_tune(tuned, rows, steps, self._settings, self._scope.seed, checkpoint)
            tuned.save(scratch / "critic")
            write_text(done, json.dumps(asdict(result)))
        report.add_sft("critic", "step", sft.SftResult(**json.loads(done.read_bytes())))

    def _evaluate_critic(self, critic: Any, staging: Path, scratch: Path, report: StageReport) -> None:
        evidence, card = Evidence(scratch, "critic"), Scorecard(Critiques.metrics, {})
        self._evaluator.measure(critic, evidence, staging)
        critic.release()
        report.add_critic_evaluation(self._evaluator.evaluate(evidence, staging, card), card)
