"""The two supervised stages: the critic learns each step's critique and score, and the policy the best chains."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from truing.behavior.preferences.chains import Chain
from truing.behavior.preferences.critiques import Critique
from truing.behavior.preferences.pairs import Pair
from truing.behavior.preferences.personalization.critic import Case, Rubric
from truing.behavior.preferences.personalization.settings import Personalize
from truing.behavior.preferences.steps import written
from truing.core import progress
from truing.core.errors import InputError
from truing.data.conversations import Message
from truing.data.documents import Document
from truing.data.prompts import Prompt
from truing.models.language.model import LanguageModel
from truing.training.loop import train
from truing.training.objectives import next_token_loss
from truing.training.settings import TrainingConfig, usual_rate

ROWS_PER_STEP = 8
_PASSES = 3
_CLEAR_GAP = 0.1  # A teacher's scores that are closer than this hold no ranking.


@dataclass(frozen=True)
class Taught:
    losses: list[float]
    rows: int
    too_long: int


def labelled_steps(pairs: Iterable[Pair]) -> dict[Case, Critique]:
    """A step that several chains share counts once."""
    return {
        Case.of(pair, (earlier.text for earlier in chain.steps[: index + 1])): Critique(step.critique, step.score)
        for pair in pairs
        for chain in pair.chains
        for index, step in enumerate(chain.steps)
        if step.critique is not None
    }


def rivals(labels: Mapping[Case, Critique]) -> Iterator[tuple[Case, Case]]:
    """Two steps that follow the same ones, the clearly better first."""
    siblings = defaultdict(list)
    for case, critique in labels.items():
        siblings[case.preference, case.question, case.steps[:-1]].append((critique.score or 0.0, case))
    for scored in siblings.values():
        for (high, better), (low, worse) in combinations(sorted(scored, key=lambda one: -one[0]), 2):
            if round(high - low, 6) >= _CLEAR_GAP:
                yield better, worse


def best_chain(pair: Pair) -> Chain | None:
    """None unless one reaches an answer, and both it and its answer score above zero."""
    good = (chain for chain in pair.chains if not chain.pruned and min(chain.score, chain.steps[-1].score) > 0)
    return max(good, key=lambda chain: chain.score, default=None)


def critic_lessons(pairs: Iterable[Pair], rubric: Rubric) -> list[Document]:
    return [_lesson(rubric.prompt(case), critique.written) for case, critique in labelled_steps(pairs).items()]


def policy_lessons(pairs: Iterable[Pair], settings: Personalize) -> list[Document]:
    return [
        _lesson(pair.prompt(settings.prompting), written(step.text for step in chain.steps))
        for pair in pairs
        if (chain := best_chain(pair))
    ]


def steps_for(rows: int, given: int | None) -> int:
    return given or math.ceil(_PASSES * rows / ROWS_PER_STEP)


def teach(
    model: LanguageModel, lessons: Sequence[Document], steps: int | None, settings: Personalize, seed: int, state: Path
) -> Taught:
    """The loss covers the reply alone. `state` is the checkpoint, and its name labels the progress."""
    rows, refusals = [], []
    for lesson in progress.track(lessons, f"{state.stem}: tokenising"):
        try:
            rows += model.encoder.document(lesson, model.encoder.context)
        except InputError as refusal:  # A teacher's chains are made during the run, too late to refuse one.
            refusals.append(refusal)
    if not rows:
        raise refusals[0]
    training = TrainingConfig(
        steps=steps_for(len(rows), steps),
        rate=settings.tuning_rate or usual_rate(settings.weights),
        batch_size=ROWS_PER_STEP,
        weights=settings.weights,
        seed=seed,
    )
    losses = train(model.network, rows, next_token_loss, training, checkpoint=state, label=state.stem)
    return Taught(losses, len(rows), len(refusals))


def _lesson(prompt: Prompt, reply: str) -> Document:
    context = (Message(turn.role, turn.content, counts=False) for turn in prompt.messages)
    return Document((*context, Message("assistant", reply)), place=prompt.place)
