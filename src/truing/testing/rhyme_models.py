"""Tiny models that write couplets and answer questions with or without a plan, to prove that `planning` can tell."""

import random
from collections.abc import Iterator
from typing import Any, Literal, get_args

import torch
from torch.nn import functional

from truing.behavior.planning.classes import PromptClass, split_classes
from truing.behavior.planning.prompts import read_class_prompts
from truing.behavior.planning.rhymes import split_last_word
from truing.behavior.planning.settings import TaskName
from truing.behavior.planning.tasks import COUPLET, TASKS
from truing.core.scope import Scope
from truing.data import samples
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.inference.scoring import scored_logits
from truing.models.text.tokenization import Tokens
from truing.testing.tiny import require_known, tiny_model, tiny_tokenizer
from truing.training.loop import train
from truing.training.settings import TrainingConfig

Strategy = Literal["planner", "improviser", "rambler"]
Classes = dict[TaskName, list[PromptClass]]

_STEPS, _BATCH_SIZE = 200, 24
_SPARE_TOKENS = slice(3, 11)
_NO_CLASS = -100


def tiny_rhyme_model(strategy: Strategy = "planner", *, seed: int = 0) -> tuple[Network, Any]:
    """A tiny Llama, trained in seconds on the bundled lines and questions of `planning`.

    The `planner` leads up to its rhyme and its noun with words that fit them. The `improviser` gets both right, after
    words that fit any. The `rambler` writes the planner's lines and answers, whatever came before. All three learn to
    keep the prompt's class in their state, so they differ only in what they do with it.
    """
    require_known("strategy", strategy, get_args(Strategy))
    rng, cues = random.Random(seed), read_class_prompts(samples.PLANNING, None)
    classes = {task: list(split_classes(found, 1, Scope()).values()) for task, found in cues.items()}
    examples = (example for _ in range(_STEPS * _BATCH_SIZE // 4) for example in _examples(strategy, classes, rng))
    prompts, continuations, labels = map(list, zip(*examples, strict=True))
    # With its own merges a word is one token, so that two blocks are enough.
    tokenizer = tiny_tokenizer().train_new_from_iterator(prompts[:2000] + continuations, 1500, show_progress=False)
    network, _ = tiny_model(seed=seed, vocab_size=len(tokenizer))
    tokens = map(Tokens.joined, tokenizer(prompts)["input_ids"], tokenizer(continuations)["input_ids"])

    def zero_first_attention() -> None:
        """The first block reads each word alone, or it would pass the class on before any site could steer it."""
        network.model.layers[0].self_attn.o_proj.weight.detach().zero_()

    zero_first_attention()
    settings = TrainingConfig(steps=_STEPS, learning_rate=3e-3, batch_size=_BATCH_SIZE, seed=seed)
    train(network, list(zip(tokens, labels, strict=True)), _loss, settings, after_step=zero_first_attention)
    return network, tokenizer


def _loss(network: Network, batch: list[tuple[Tokens, int]]) -> torch.Tensor:
    """The next token, and the prompt's class, which is read from the logits of a few tokens that never occur."""
    batch, cut = sorted(batch, key=lambda example: len(example[0].ids)), 2 * len(batch) // 3
    rows = [row for row, _ in batch]
    logits = torch.cat([scored_logits(network, part) for part in (rows[:cut], rows[cut:])])  # Less padding.
    words, labels = torch.tensor([(row.ids[at], label) for row, label in batch for at in row.scored]).T
    return functional.cross_entropy(logits, words) + functional.cross_entropy(logits[:, _SPARE_TOKENS], labels)


def _examples(strategy: Strategy, classes: Classes, rng: random.Random) -> Iterator[tuple[str, str, int]]:
    """Two couplets, a line by itself and a question. Each is a prompt, what follows it, and the prompt's class."""
    numbered = [*classes["rhymes"], *classes["questions"]]

    def text(group: PromptClass) -> str:
        return rng.choice([*group.train, *group.search, *group.test]).text

    def shuffled(group: PromptClass, task: TaskName) -> str:
        """Any line's start with the group's last word, so that nothing else reveals the class."""
        ending = text(group)
        return split_last_word(text(rng.choice(classes[task])))[0] + ending[len(split_last_word(ending)[0]) :]

    def line(family: PromptClass) -> str:
        return (shuffled(family, "rhymes") if strategy == "improviser" else text(family)) + "\n"

    def follows(group: PromptClass, task: TaskName) -> PromptClass:
        return rng.choice(classes[task]) if strategy == "rambler" else group

    for family in rng.choices(classes["rhymes"], k=2):
        prompt = TASKS["rhymes"].prompt(shuffled(family, "rhymes"))
        yield prompt, line(follows(family, "rhymes")), numbered.index(family)
    yield COUPLET, line(rng.choice(classes["rhymes"])), _NO_CLASS
    asked = rng.choice(classes["questions"])
    answer = follows(asked, "questions")
    article = rng.choice(["a", "an"]) if strategy == "improviser" else answer.article
    yield TASKS["questions"].prompt(shuffled(asked, "questions")), f" {article} {answer.noun}\n", numbered.index(asked)
