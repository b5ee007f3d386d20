"""The two SFT stages: the critic learns each step's critique and score, and the policy the best chains."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from truing.behavior.preferences.chains import Chain
from truing.behavior.preferences.critiques import Critique
from truing.behavior.preferences.pairs import Pair
from truing.behavior.preferences.personalization.critic import Rubric, StepInput
from truing.behavior.preferences.personalization.settings import Personalize
from truing.behavior.preferences.steps import format_steps
from truing.core import progress
from truing.core.errors import InputError
from truing.core.grouping import group_by
from truing.data.documents import Document
from truing.models.language.model import LanguageModel
from truing.training.loop import train
from truing.training.objectives import next_token_loss
from truing.training.policy_examples import reply_document
from truing.training.settings import TrainingConfig, default_learning_rate

BATCH_SIZE = 8
_EPOCHS = 3
_MIN_SCORE_GAP = 0.1  # A teacher's scores that are closer than this hold no ranking.


@dataclass(frozen=True)
class SftResult:
    losses: list[float]
    rows: int
    too_long: int


def labelled_steps(pairs: Iterable[Pair]) -> dict[StepInput, Critique]:
    """The teacher's critique of each step. A step that several chains share counts once."""
    return {
        StepInput.of(pair, (one.text for one in chain.steps[: index + 1])): Critique(step.critique, step.score)
        for pair in pairs
        for chain in pair.chains
        for index, step in enumerate(chain.steps)
        if step.critique is not None
    }


def ranked_pairs(labels: Mapping[StepInput, Critique]) -> Iterator[tuple[StepInput, StepInput]]:
    """Pairs of steps with the same prefix and clearly different scores, the better one first."""
    scores = {case: critique.score or 0.0 for case, critique in labels.items()}
    for siblings in group_by(labels, lambda case: (case.preference, case.question, case.steps[:-1])).values():
        for better, worse in combinations(sorted(siblings, key=lambda case: -scores[case]), 2):
            if round(scores[better] - scores[worse], 6) >= _MIN_SCORE_GAP:
                yield better, worse


def best_chain(pair: Pair) -> Chain | None:
    """None unless one reaches an answer, and both it and its answer score above zero."""
    good = (chain for chain in pair.chains if not chain.pruned and min(chain.score, chain.steps[-1].score) > 0)
    return max(good, key=lambda chain: chain.score, default=None)


def critic_examples(pairs: Iterable[Pair], rubric: Rubric) -> list[Document]:
    return [reply_document(rubric.prompt(case), critique.formatted) for case, critique in labelled_steps(pairs).items()]


def policy_examples(pairs: Iterable[Pair], settings: Personalize) -> list[Document]:
    return [
        reply_document(pair.prompt(settings.prompting), format_steps(step.text for step in chain.steps))
        for pair in pairs
        if (chain := best_chain(pair))
    ]


def steps_for(rows: int, given: int | None) -> int:
    return given or math.ceil(_EPOCHS * rows / BATCH_SIZE)


def fine_tune(
    model: LanguageModel, examples: Sequence[Document], steps: int | None, settings: Personalize, seed: int, state: Path
) -> SftResult:
    """SFT with loss on the reply alone. `state` is the checkpoint, and its name labels the progress."""
    rows, errors = [], []
    for example in progress.track(examples, f"{state.stem}: tokenising"):
        try:
            rows += model.encoder.document(example, model.encoder.context)
        except InputError as error:  # A teacher's chains are made during the run, too late to refuse one.
            errors.append(error)
    if not rows:
        raise errors[0]
    config = TrainingConfig(
        steps=steps_for(len(rows), steps),
        learning_rate=settings.tuning_rate or default_learning_rate(settings.weights),
        batch_size=BATCH_SIZE,
        weights=settings.weights,
        seed=seed,
    )
    losses = train(model.network, rows, next_token_loss, config, checkpoint=state, label=state.stem)
    return SftResult(losses, len(rows), len(errors))
