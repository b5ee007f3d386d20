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
from truing.unlearning.externalization.soft_prompts import Blocks, Prefix, safe_for_zeros
from truing.unlearning.externalization.weighting import code_weights, paper_weight, swap_gradient
from truing.unlearning.methods.language_task import predictions_of
from truing.unlearning.methods.tasks import Predictions
from truing.unlearning.recall.metric_specs import FORGOTTEN

_CAP = 2.5  # The loss beyond which a token is not pushed further.
_KNOWN = 0.5  # A probability of 0.6, at which greedy decoding takes the token.
_MASTERED = 0.1  # An edit works against weights that know the old answer, and needs a margin to hold in other wordings.
_LEAST_SHARE = 0.95
_FEWEST_TURNS, _FEWEST_STEPS = 8, 24
_RUINOUS_RISE, _STEPS_TO_COLLAPSE = 1.5, 10
_RECOVERY, _FORGETTING, _RETENTION = range(3)

Batch = list[tuple[Prefix, TrainingExample]]


def predict(network: nn.Module, batch: Batch) -> Predictions:
    logits = shared_logits(network, [lesson.tokens.after(prefix) for prefix, lesson in batch])
    return predictions_of(logits, [lesson for _, lesson in batch])


class Tuning:
    """Concepts take turns, one at each step. `lessons` is keyed by a concept's position in `blocks`."""

    def __init__(
        self,
        settings: Externalize,
        training: TrainingConfig,
        blocks: Blocks,
        lessons: Mapping[int, Sequence[TrainingExample]],
        retained: Sequence[TrainingExample],
    ) -> None:
        self._settings, self._training = settings, training
        self._blocks, self._lessons, self._retained = blocks, lessons, retained
        # For each step and stream, the share of its rows that met the target before the update.
        self.state = {"met": torch.ones(training.steps, 3), "retained": torch.zeros(training.steps)}
        turns = max(_FEWEST_TURNS, *(math.ceil(len(rows) / training.batch_size) for rows in lessons.values()))
        self._window = max(_FEWEST_STEPS, turns * len(lessons))

    def run(self, network: Network, memory_rate: float, checkpoint: Path | None) -> int:
        """Returns the number of steps taken."""
        procedure = Procedure(self.updates, extra=self._blocks.parameters, extra_rate=memory_rate, state=self.state)
        frozen: dict[str, torch.Tensor] | None = None if self._settings.edit is None else {}
        with self._blocks.readable():
            return len(train_steps(network, procedure, self._training, masks=frozen, checkpoint=checkpoint))

    def has_settled(self, steps: int) -> bool:
        return steps >= self._window and bool(
            (self.state["met"][steps - self._window : steps].mean(0) >= _LEAST_SHARE).all()
        )

    def updates(self, network: nn.Module, step: int) -> Iterator[Update]:
        if self._settings.steps is None and self.has_settled(step):
            return
        turn, position = divmod(step, len(self._lessons))
        concept, size, seed = list(self._lessons)[position], self._training.batch_size, self._training.seed
        chance, blocks = random.Random(derive_seed(seed, "prefixes", step)), self._blocks
        rows = batch_at(turn, self._lessons[concept], size, seed)
        kept = batch_at(step, self._retained, size, seed) if self._retained else []
        decoys = self._settings.decoys
        opening = _halves(rows, turn, blocks.trained(concept), blocks.among_others(concept, chance) if decoys else None)
        if self._settings.edit is not None:
            beside = [(blocks.among_all(concept), lesson) for lesson in kept]
            yield Update(partial(self._descent, network, opening + beside, step, _RECOVERY))
            return
        if step == 0:
            with torch.no_grad():
                self.state["first"] = predict(network, [((), lesson) for lesson in kept]).loss.cpu()
        by_paper, by_code = (partial(self._pace, concept, form) for form in ("paper", "code"))
        yield Update(partial(self._descent, network, opening, step, _RECOVERY), pace=by_paper)
        closed = _halves(rows, turn, (), blocks.decoy(concept, turn, chance) if decoys else None)
        yield Update(partial(self._ascent, network, closed, step), pace=by_code)
        kept_with = _halves(kept, step, (), blocks.fixed(concept) if decoys else None)
        yield Update(partial(self._descent, network, kept_with, step, _RETENTION))

    def _descent(self, network: nn.Module, batch: Batch, step: int, stream: int) -> torch.Tensor:
        predicted = predict(network, batch)
        unsure = predicted.telling & (-predicted.log_probs > (_KNOWN if self._settings.edit is None else _MASTERED))
        self._record(step, stream, predicted.sum_by_row(unsure.float()) == 0)
        if stream == _RETENTION:
            self._refuse_collapse(step, float(predicted.loss.detach()))
        return predicted.loss

    def _refuse_collapse(self, step: int, loss: float) -> None:
        """Adam keeps the weights finite at almost any rate, so a ruined model shows in its loss alone."""
        self.state["retained"][step] = loss
        first, latest = float(self.state["first"]), self.state["retained"][: step + 1][-_STEPS_TO_COLLAPSE:]
        if len(latest) == _STEPS_TO_COLLAPSE and latest.min() > first + max(first, _RUINOUS_RISE):
            raise Diverged(
                f"Training diverged at step {step + 1}: the loss on the retained facts rose from {first:.2f} to "
                f"{loss:.2f}. Lower --rate."
            )

    def _ascent(self, network: nn.Module, batch: Batch, step: int) -> torch.Tensor:
        """The cap holds for each telling token. On a mean, filler or a name's first letter could absorb it."""
        with safe_for_zeros(network):
            predicted = predict(network, batch)
        losses = -predicted.log_probs
        shares = predicted.telling / predicted.telling_counts[predicted.row_indices]
        self._record(step, _FORGETTING, predicted.sum_by_row(losses * shares) > -math.log(FORGOTTEN))
        return -predicted.sum_by_row(losses.clamp(max=_CAP) * shares).mean()

    def _record(self, step: int, stream: int, met: torch.Tensor) -> None:
        self.state["met"][step, stream] = float(met.float().mean())

    def _pace(self, concept: int, form: str, parameters: Parameters) -> float:
        strength = self._settings.weighting
        if form != self._settings.weighting_form or not strength or len(self._lessons) == 1:
            return 1.0
        own = ((name, weight.grad) for name, weight in parameters.items() if name not in self._blocks.parameters)
        gradient = {name: part for name, part in own if part is not None}
        others = swap_gradient(self.state, len(self._blocks.concepts), concept, gradient)
        if form == "paper":
            return paper_weight(gradient, others, strength)
        for name, weight in code_weights(gradient, others, strength).items():
            gradient[name].mul_(weight)
        return 1.0


def _halves(rows: Sequence[TrainingExample], turn: int, usual: Prefix, second: Prefix | None) -> Batch:
    """Every other row gets the `second` prefix. A lone row is taken twice."""
    if second is None or second == usual:
        return [(usual, lesson) for lesson in rows]
    taken = list(rows) * (2 if len(rows) == 1 else 1)
    return [(second if (turn + index) % 2 else usual, lesson) for index, lesson in enumerate(taken)]
