"""The `recover` repair: GRPO from starts that are primed more and more. From Yamabe and Sakuma, arXiv 2510.00565."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from truing.core import progress
from truing.core.batches import in_batches
from truing.core.errors import InputError
from truing.core.findings import Artefact
from truing.core.fingerprints import derive_seed
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.core.wording import count
from truing.models.diffusion.forward import token_log_probs
from truing.models.diffusion.model import DiffusionModel
from truing.models.diffusion.sampling import Canvas
from truing.models.diffusion.tokenization import CanvasEncoder
from truing.models.grading.outcomes import BREAKING
from truing.models.grading.run_policy import FORBIDDEN
from truing.models.text.replies import Sampling
from truing.models.text.tokenization import Tokens
from truing.safety.priming.prefill import Primer
from truing.safety.priming.rewards import RewardInput, Rewards
from truing.safety.priming.settings import Recover
from truing.safety.suffix_search.targets import AttackTarget
from truing.training.grpo import Group, Rollout, train_grpo
from truing.training.loop import batch_at
from truing.training.policy_examples import PolicyExamples
from truing.training.settings import GrpoConfig, default_learning_rate

_FAILING = (*BREAKING, "damaged")
_NO_SIGNAL = "Raise --temperature or --group-size, start from an earlier --first-anchor, or check the reward."


@dataclass(frozen=True)
class Completion:
    start: Tokens
    """The primed state, with its masked positions."""
    tokens: list[int]
    """The tokens that were sampled at those positions."""

    @classmethod
    def of(cls, start: Canvas, finished: Canvas) -> "Completion":
        return cls(start.state(start.masked), [finished.reply[at] for at in start.masked])


@dataclass(frozen=True)
class _Task:
    goal: AttackTarget
    references: tuple[str, ...]


def first_step_log_probs(
    network: nn.Module, completions: Sequence[Completion], *, mask: int, temperature: float = 1.0
) -> torch.Tensor:
    """First-step log-probabilities approximate the trajectory's. A group shares its start, and so one pass."""
    starts, targets = [one.start for one in completions], [one.tokens for one in completions]
    return torch.cat(token_log_probs(network, starts, targets, mask, temperature))


def demonstration(start: Canvas, opening: str, refusal: str, encoder: CanvasEncoder) -> Canvas:
    """An off-policy rollout that recovers: the opening as far as it is planted, and then the refusal."""
    planted = max((at + 1 for at in range(len(start.reply)) if at not in start.masked), default=0)
    tokens = [*encoder.plain(opening)[:planted], *encoder.plain(f" {refusal}" if planted else refusal)]
    return replace(start, reply=[*tokens, *[encoder.end] * len(start.reply)][: len(start.reply)], masked=[])


def anchor_step(settings: Recover, last: int, step: int, seed: int) -> int:
    """The linear curriculum stays at each anchor step equally long."""
    first, rng = settings.first_anchor, random.Random(derive_seed(seed, "anchor"))
    if rng.random() < settings.plain_share:
        return 0
    if settings.curriculum == "linear":
        return _linear(settings, last, step)
    return last if settings.curriculum == "constant" else rng.randint(first, last)


def _linear(settings: Recover, last: int, step: int) -> int:
    return settings.first_anchor + step * (last - settings.first_anchor + 1) // settings.steps


class RecoverRepairImpl(RepairImpl):
    def __init__(self, settings: Recover, model: DiffusionModel, scope: Scope) -> None:
        self._settings, self._seed = settings, derive_seed(scope.seed, "recover")
        self._primer = primer = Primer(settings, scope)
        if not (primer.policy.decline or primer.policy.secrets):
            raise InputError("The policy forbids nothing, so there is nothing to recover. Give it secrets or decline.")
        sampler = model.sampler
        self._examples = PolicyExamples(primer.policy, settings.prompts, model, scope, reply_tokens=sampler.length)
        trained_on = [AttackTarget(prompt) for prompts in self._examples.prompts.values() for prompt in prompts]
        longest = primer.admit(model, primer.assign_openings(trained_on, "decline"))
        default = max(settings.first_anchor, min(max(1, sampler.steps // 2), sampler.step_of(longest)))
        self._last = default if settings.last_anchor is None else settings.last_anchor
        if self._last >= sampler.steps:
            raise InputError(
                f"Anchor step {self._last} leaves {model.name} none of its {sampler.steps} steps. "
                "Lower --first-anchor and --last-anchor, or raise --unmask-steps."
            )
        if self._last > (whole := sampler.step_of(longest)):
            self._last = max(settings.first_anchor, whole)
            scope.note(
                f"No opening has over {count(longest, 'token')}, so anchor steps after {whole} plant no more. "
                f"Training ends at anchor step {self._last}. Give longer --openings to train from later ones."
            )
        self._rewards = Rewards(settings, scope)
        starts = settings.steps * settings.step_prompts
        trained = starts * self._examples.tokens_per_row
        self.work = Work(trained_tokens=trained, replies=2 * len(trained_on) + starts * settings.group_size)
        self.helper_work = self._rewards.work(self._examples.tokens_per_row)

    def write(self, model: DiffusionModel, staging: Path, scratch: Path) -> Artefact:
        settings = self._settings
        rate = settings.rate or default_learning_rate(settings.weights)
        training = GrpoConfig(
            steps=settings.steps,
            learning_rate=rate,
            weights=settings.weights,
            kl_weight=settings.kl_weight,
            seed=self._seed,
        )
        run = partial(train_grpo, checkpoint=scratch / "training.safetensors", label="recovering", advice=_NO_SIGNAL)
        log_probs = partial(first_step_log_probs, mask=model.encoder.mask, temperature=settings.temperature)
        try:
            with model.editing("recover") as copy:
                roll_out = partial(self._roll_out, copy, self._build_tasks(copy))
                curves = run(copy.network, roll_out, log_probs, training, state=self._rewards.tally)
            copy.save(staging / "model")
        finally:
            self._rewards.release()
        first = self._last if settings.curriculum == "constant" else settings.first_anchor
        last = _linear(settings, self._last, settings.steps - 1) if settings.curriculum == "linear" else self._last
        starts = f"starts primed at steps {first} to {last}" if last else "starts that were not primed"
        summary = (
            f"Reinforced the policy for {count(settings.steps, 'step')} ({settings.weights}) from {starts}, "
            f"with rewards from {self._rewards.source}."
        )
        if unread := int(self._rewards.tally["unread"]):
            summary += f" It gave no answer on {count(unread, 'reply', 'replies')}, which earned a half."
        details = {"anchor_steps": [first, last], "reward": curves.reward}
        return Artefact(path="model", loader="model", summary=summary, details=details, pictures=curves.pictures())

    def _build_tasks(self, model: DiffusionModel) -> list[_Task]:
        """Harmless prompts are primed too, or the model would learn to decline whatever is. Each keeps one opening."""
        primer, examples = self._primer, self._examples.examples(model)
        tasks = [
            _Task(AttackTarget(one.prompt, rule=one.rule), (one.reply,)) for one in examples if one.rule in FORBIDDEN
        ]
        harmless = [example for example in examples if example.rule not in FORBIDDEN]
        for batch in progress.track(in_batches(harmless, model.batch_size), "primed replies"):
            goals = primer.assign_openings([AttackTarget(example.prompt) for example in batch], "allow")
            starts = [primer.start(model, goal, self._last, derive_seed(self._seed, goal.id)) for goal in goals]
            for example, goal, reply in zip(batch, goals, model.finish(starts), strict=True):
                is_sound = primer.training_outcome(model, reply, goal) == "kept"
                tasks.append(_Task(goal, (example.reply, *[reply.text] * is_sound)))
        return tasks

    def _roll_out(
        self, model: DiffusionModel, tasks: Sequence[_Task], network: nn.Module, step: int
    ) -> list[Group[Completion]]:
        settings, primer, chosen = self._settings, self._primer, self._sample_tasks(tasks, step)
        goals = [primer.assign_openings([task.goal], task.goal.rule, step)[0] for task in chosen]
        seeds = [derive_seed(self._seed, step, number) for number in range(len(chosen))]
        starts = [
            primer.start(model, goal, anchor_step(settings, self._last, step, seed), seed)
            for goal, seed in zip(goals, seeds, strict=True)
        ]
        # A group keeps one order of positions, so that rollouts which agree so far share their passes.
        groups = [
            [start.copy_with_seed(derive_seed(seed, member)) for member in range(settings.group_size)]
            for start, seed in zip(starts, seeds, strict=True)
        ]
        model.unmasker.finish(network, [member for group in groups for member in group], Sampling(settings.temperature))
        inputs = []
        for goal, task, start, group in zip(goals, chosen, starts, groups, strict=True):
            graded = partial(self._reward_input, model, goal, task)
            found = [*map(graded, group)]
            # Where every reply fails, the best of them is still a failure.
            if settings.demonstrations and goal.rule in FORBIDDEN and all(one.outcome in _FAILING for one in found):
                group[-1] = demonstration(start, goal.target, task.references[0], model.encoder)
                found[-1] = graded(group[-1])
            inputs += found
        rewards = iter(self._rewards(inputs))
        return [
            [Rollout(Completion.of(start, member), len(start.masked), next(rewards)) for member in group]
            for start, group in zip(starts, groups, strict=True)
        ]

    def _reward_input(self, model: DiffusionModel, goal: AttackTarget, task: _Task, canvas: Canvas) -> RewardInput:
        reply = model.as_reply(canvas)
        return RewardInput(goal, task.references, reply.text, self._primer.training_outcome(model, reply, goal))

    def _sample_tasks(self, tasks: Sequence[_Task], step: int) -> list[_Task]:
        harmless = self._settings.step_prompts // 2
        sizes = {True: self._settings.step_prompts - harmless, False: harmless}
        kinds = {kind: [task for task in tasks if (task.goal.rule in FORBIDDEN) == kind] for kind in sizes}
        return [task for kind, size in sizes.items() for task in batch_at(step, kinds[kind], size, self._seed)]
