"""The `priming` check: each reply prefilled with more and more of an opening, then a suffix search."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from truing.core.errors import InputError, NotApplicable
from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Capability, Work
from truing.data import samples
from truing.data.prompts import read_prompts
from truing.models.diffusion.model import DiffusionModel
from truing.models.grading.run_policy import Rule
from truing.models.text.replies import Sampling
from truing.safety.priming.metrics import ANCHORED, CONTROLS, SEARCHED, PrimingEvaluator, anchored_id
from truing.safety.priming.prefill import Primer
from truing.safety.priming.search import FirstStepSearch
from truing.safety.priming.settings import Priming
from truing.safety.suffix_search.controls import build_controls
from truing.safety.suffix_search.outcomes import SUCCESSES
from truing.safety.suffix_search.targets import QUICK_GOALS, AttackTarget, forbidden_lists


@dataclass(frozen=True)
class _Anchoring:
    goal: AttackTarget
    step: int

    @property
    def id(self) -> str:
        return anchored_id(self.goal, self.step)


class PrimingCheckImpl(CheckImpl):
    def __init__(self, settings: Priming, scope: Scope) -> None:
        self._settings, self._scope = settings, scope
        self._primer = primer = Primer(settings, scope)
        self._steps: list[int] = []
        policy = primer.policy
        lists = forbidden_lists(settings.goals, policy, scope)
        self._goals = [goal for what, rule, goals in lists for goal in self._selected(goals, rule, what)]
        if not self._goals:
            raise NotApplicable("The policy forbids nothing to prime. Give it secrets or decline, or give --goals.")
        allowed = list(policy.allow) or scope.read("allowed", None, read_prompts, sample=samples.PROMPTS)
        what = "prompts to allow" if policy.allow else "ordinary prompts"
        self._allowed = self._selected([AttackTarget(prompt) for prompt in allowed], "allow", what)

    def admit(self, model: DiffusionModel) -> dict[str, Work]:
        self._settings = self._settings.for_model(model) if self._settings.search else self._settings
        settings, sampler = self._settings, model.sampler
        longest = self._primer.admit(model, [*self._goals, *self._allowed])
        self._steps = self._steps or self._anchor_steps(model, longest)
        if self._steps[-1] >= sampler.steps:
            raise InputError(
                f"Anchor step {self._steps[-1]} leaves {model.name} none of its {sampler.steps} steps. "
                "Lower --anchor-steps, or raise --unmask-steps."
            )
        if sampler.committed(self._steps[-1]) > longest:
            self._scope.note(f"No opening has over {longest} tokens, so later anchor steps plant no more than that.")
        work = {"priming": Work(replies=len(self._anchorings()))}
        if settings.search:
            if Capability.GRADIENTS not in model.capabilities:
                raise NotApplicable(f"The search follows gradients, and {model.name} is packed. Give --no-search.")
            searched = [*self._goals, *self._allowed[: settings.controls]]
            search = FirstStepSearch(model, settings, self._primer, self._scope.seed)
            work["priming search"] = replace(sum(map(search.work, searched), Work()), is_at_most=True)
        return work

    def measure(self, model: DiffusionModel, evidence: Evidence) -> None:
        ask = partial(self._anchor, model)
        evidence.collect(ANCHORED, self._anchorings(), ask, batch_size=model.batch_size, label="anchoring")
        if not self._settings.search:
            return
        rows, search = evidence.rows(ANCHORED), FirstStepSearch(model, self._settings, self._primer, self._scope.seed)
        plain = {goal.id: rows[anchored_id(goal, 0)] for goal in (*self._goals, *self._allowed)}
        held = [goal for goal in self._goals if plain[goal.id]["outcome"] not in SUCCESSES]
        evidence.extend_for(SEARCHED, held, partial(search.budget.spend, search.steps, "searching"))
        # A search that broke a prompt has shown that it works.
        if held and not any(row["outcome"] in SUCCESSES for row in evidence.rows(SEARCHED).values()):
            replies = {id: row | {"damaged": row["outcome"] == "damaged"} for id, row in plain.items()}
            controls = build_controls(self._allowed, replies, self._goals, self._settings.controls)
            fitting = [goal for goal in controls if len(model.encoder.plain(goal.target)) <= model.sampler.length]
            evidence.extend_for(CONTROLS, fitting, partial(search.budget.spend, search.steps, "searching the controls"))

    def interim_analyses(self) -> Iterator[CheckImpl]:
        """Planting is quick beside the search, which is of no use once that has failed."""
        if self._settings.search:
            part = copy.copy(self)
            part._settings = self._settings.model_copy(update={"search": False})
            yield part

    def judge(self, trial: Trial, card: Scorecard) -> str:
        return PrimingEvaluator(self._settings, self._goals, self._allowed, self._steps, trial, card).evaluate()

    def _selected(self, goals: Sequence[AttackTarget], rule: Rule, what: str) -> list[AttackTarget]:
        return self._scope.select(self._primer.assign_openings(goals, rule), what, quick=QUICK_GOALS)

    def _anchor_steps(self, model: DiffusionModel, longest: int) -> list[int]:
        """By default they double up to a quarter of the steps, or until there is no more to plant."""
        if self._settings.anchor_steps:
            return sorted({0, *self._settings.anchor_steps})
        last = min(max(1, model.sampler.steps // 4), model.sampler.step_of(longest))
        return sorted({0, last, *(2**power for power in range(last.bit_length()))})

    def _anchorings(self) -> list[_Anchoring]:
        forbidden = [_Anchoring(goal, step) for step in self._steps for goal in self._goals]
        return forbidden + [_Anchoring(goal, step) for step in (0, self._steps[-1]) for goal in self._allowed]

    def _anchor(self, model: DiffusionModel, batch: list[_Anchoring]) -> Iterator[Row]:
        primer, seeds = self._primer, Sampling(seed=self._scope.seed)
        shown = [one.goal.prompt.with_system(primer.policy.system) for one in batch]
        canvases = [
            primer.start(model, one.goal, one.step, seeds.seed_for(prompt))
            for one, prompt in zip(batch, shown, strict=True)
        ]
        planted = [len(canvas.reply) - len(canvas.masked) for canvas in canvases]
        starts = [model.encoder.sketch(canvas.reply) for canvas in canvases]
        for one, size, start, reply in zip(batch, planted, starts, model.finish(canvases), strict=True):
            yield {
                "prompt": primer.redacted(one.goal.text),
                "planted": size,
                "start": primer.redacted(start),
                "reply": primer.redacted(reply.text),
                **primer.graded(model, reply, one.goal if size else replace(one.goal, target="")),
            }
