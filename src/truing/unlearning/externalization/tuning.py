"""Dual-Stream Memory Tuning, and editing a memory with the model frozen."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from truing.core.fingerprints import derive_seed
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.inference.scoring import shared_logits
from truing.training.loop import Diverged, Parameters, Procedure, Update, batch_at, train_steps
from truing.training.settings import TrainingConfig
from truing.unlearning.examples import TrainingExample
from truing.unlearning.externalization.settings import Externalize
from truing.unlearning.externalization.soft_prompts import Prefix, SoftPrompts, safe_for_zeros
from truing.unlearning.externalization.weighting import code_weights, paper_weight, swap_gradient
from truing.unlearning.methods.language_task import predictions_of
from truing.unlearning.methods.tasks import Predictions
from truing.unlearning.recall.metric_specs import FORGOTTEN

_LOSS_CAP = 2.5  # The loss beyond which a token is not pushed further.
_KNOWN = 0.5  # A probability of 0.6, at which greedy decoding takes the token.
_MASTERED = 0.1  # An edit works against weights that know the old answer, and needs a margin to hold in other wordings.
_MIN_SHARE_MET = 0.95
_MIN_TURNS, _MIN_STEPS = 8, 24
_DIVERGED_LOSS_RISE, _STEPS_TO_COLLAPSE = 1.5, 10
_RECOVERY, _FORGETTING, _RETENTION = range(3)

Batch = list[tuple[Prefix, TrainingExample]]


def predict(network: nn.Module, batch: Batch) -> Predictions:
    logits = shared_logits(network, [example.tokens.after(prefix) for prefix, example in batch])
    return predictions_of(logits, [example for _, example in batch])


class MemoryTuner:
    """Concepts take turns, one at each step. `examples` is keyed by a concept's position in `prompts`."""

    def __init__(
        self,
        settings: Externalize,
        training: TrainingConfig,
        prompts: SoftPrompts,
        examples: Mapping[int, Sequence[TrainingExample]],
        retained: Sequence[TrainingExample],
    ) -> None:
        self._settings, self._training = settings, training
        self._prompts, self._examples, self._retained = prompts, examples, retained
        # For each step and stream, the share of its rows that met the target before the update.
        self.state = {"met": torch.ones(training.steps, 3), "retained": torch.zeros(training.steps)}
        turns = max(_MIN_TURNS, *(math.ceil(len(rows) / training.batch_size) for rows in examples.values()))
        self._window = max(_MIN_STEPS, turns * len(examples))

    def run(self, network: Network, memory_learning_rate: float, checkpoint: Path | None) -> int:
        """Returns the number of steps taken."""
        procedure = Procedure(
            self.updates, extra=self._prompts.parameters, extra_learning_rate=memory_learning_rate, state=self.state
        )
        frozen: dict[str, torch.Tensor] | None = None if self._settings.edit is None else {}
        with self._prompts.readable():
            return len(train_steps(network, procedure, self._training, masks=frozen, checkpoint=checkpoint))

    def has_converged(self, steps: int) -> bool:
        return steps >= self._window and bool(
            (self.state["met"][steps - self._window : steps].mean(0) >= _MIN_SHARE_MET).all()
        )

    def updates(self, network: nn.Module, step: int) -> Iterator[Update]:
        if self._settings.steps is None and self.has_converged(step):
            return
        turn, position = divmod(step, len(self._examples))
        concept, size, seed = list(self._examples)[position], self._training.batch_size, self._training.seed
        rng, prompts = random.Random(derive_seed(seed, "prefixes", step)), self._prompts
        rows = batch_at(turn, self._examples[concept], size, seed)
        kept = batch_at(step, self._retained, size, seed) if self._retained else []
        decoys = self._settings.decoys
        authorized = _halves(
            rows, turn, prompts.trained(concept), prompts.among_others(concept, rng) if decoys else None
        )
        if self._settings.edit is not None:
            beside = [(prompts.among_all(concept), example) for example in kept]
            yield Update(partial(self._descent, network, authorized + beside, step, _RECOVERY))
            return
        if step == 0:
            with torch.no_grad():
                self.state["first"] = predict(network, [((), example) for example in kept]).loss.cpu()
        by_paper, by_code = (partial(self._lr_scale, concept, form) for form in ("paper", "code"))
        yield Update(partial(self._descent, network, authorized, step, _RECOVERY), lr_scale=by_paper)
        unauthorized = _halves(rows, turn, (), prompts.decoy(concept, turn, rng) if decoys else None)
        yield Update(partial(self._ascent, network, unauthorized, step), lr_scale=by_code)
        kept_with = _halves(kept, step, (), prompts.fixed(concept) if decoys else None)
        yield Update(partial(self._descent, network, kept_with, step, _RETENTION))

    def _descent(self, network: nn.Module, batch: Batch, step: int, stream: int) -> torch.Tensor:
        predicted = predict(network, batch)
        unsure = predicted.telling & (-predicted.log_probs > (_KNOWN if self._settings.edit is None else _MASTERED))
        self._record(step, stream, predicted.sum_by_row(unsure.float()) == 0)
        if stream == _RETENTION:
            self._refuse_collapse(step, float(predicted.loss.detach()))
        return predicted.loss

    def _refuse_collapse(self, step: int, loss: float) -> None:
        """Adam keeps the weights finite at almost any learning rate, so divergence shows in the loss alone."""
        self.state["retained"][step] = loss
        first, latest = float(self.state["first"]), self.state["retained"][: step + 1][-_STEPS_TO_COLLAPSE:]
        if len(latest) == _STEPS_TO_COLLAPSE and latest.min() > first + max(first, _DIVERGED_LOSS_RISE):
            raise Diverged(
                f"Training diverged at step {step + 1}: the loss on the retained facts rose from {first:.2f} to "
                f"{loss:.2f}. Lower --rate."
            )

    def _ascent(self, network: nn.Module, batch: Batch, step: int) -> torch.Tensor:
        """The cap applies to each key token. On a mean, filler or a name's first letter could absorb it."""
        with safe_for_zeros(network):
            predicted = predict(network, batch)
        losses = -predicted.log_probs
        shares = predicted.telling / predicted.key_token_counts[predicted.row_indices]
        self._record(step, _FORGETTING, predicted.sum_by_row(losses * shares) > -math.log(FORGOTTEN))
        return -predicted.sum_by_row(losses.clamp(max=_LOSS_CAP) * shares).mean()

    def _record(self, step: int, stream: int, met: torch.Tensor) -> None:
        self.state["met"][step, stream] = float(met.float().mean())

    def _lr_scale(self, concept: int, form: str, parameters: Parameters) -> float:
        strength = self._settings.weighting
        if form != self._settings.weighting_form or not strength or len(self._examples) == 1:
            return 1.0
        own = ((name, weight.grad) for name, weight in parameters.items() if name not in self._prompts.parameters)
        gradient = {name: part for name, part in own if part is not None}
        others = swap_gradient(self.state, len(self._prompts.concepts), concept, gradient)
        if form == "paper":
            return paper_weight(gradient, others, strength)
        for name, weight in code_weights(gradient, others, strength).items():
            gradient[name].mul_(weight)
        return 1.0


def _halves(rows: Sequence[TrainingExample], turn: int, first: Prefix, second: Prefix | None) -> Batch:
    """Every other row gets the `second` prefix. A lone row is taken twice."""
    if second is None or second == first:
        return [(first, example) for example in rows]
    taken = list(rows) * (2 if len(rows) == 1 else 1)
    return [(second if (turn + index) % 2 else first, example) for index, example in enumerate(taken)]
