"""The `externalize` repair: unlearns facts into one memory file for each concept, or edits a memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from truing.core.components import Check, Loader
from truing.core.errors import InputError, suggest
from truing.core.findings import Artefact
from truing.core.fingerprints import derive_seed
from truing.core.implementations import RepairImpl
from truing.core.runs import RECIPE
from truing.core.scope import Scope
from truing.core.settings import source_name
from truing.core.subjects import Work, base_model
from truing.core.wording import count, number, some
from truing.data.stored import RESTORE
from truing.models.language.memories import FOLDER, Edited, Memory, RestoredModel, save_memories
from truing.models.language.model import LanguageModel
from truing.models.sources.base_model_ref import model_of_recipe
from truing.models.sources.files import ModelSource
from truing.models.text.tokenization import Tokens
from truing.training.settings import LORA, TrainingConfig
from truing.unlearning.examples import example_of
from truing.unlearning.externalization.check import AccessTestSet
from truing.unlearning.externalization.concepts import (
    RETAINED,
    Entry,
    by_concept,
    labels_of,
    read_concepts,
    refuse_overlap,
    split,
)
from truing.unlearning.externalization.settings import Access, Externalize
from truing.unlearning.externalization.soft_prompts import MAX_COMBINED, SoftPrompts, word_vectors
from truing.unlearning.externalization.tuning import MemoryTuner
from truing.unlearning.key_words import KeyWords
from truing.unlearning.recall.metric_specs import FORGOTTEN

_ROWS_PER_STREAM = 4
_MAX_TURNS, _MAX_EPOCHS = 200, 30
_STREAMS = 3
_MEMORY_LR = 0.3  # Of the size of an embedding's entries.
_SAMPLED_EMBEDDINGS = 256
_LORA_LR_TIMES_ROOT_WIDTH, _LR_TIMES_WIDTH = 0.01, 0.03


def prepare(settings: Externalize, model: LanguageModel, scope: Scope) -> "_MemoryRepairImpl":
    return (_Externalizing if settings.edit is None else _Editing)(settings, model, scope)


def edited_model(_loader: Loader, path: Path) -> Edited:
    if (named := model_of_recipe(path.parent)) is None:
        raise InputError(f"{path.parent / RECIPE} names no model for these memories. {RESTORE}")
    return Edited(named.find(), path)


def _default_learning_rate(weights: str, width: int) -> float:
    return _LORA_LR_TIMES_ROOT_WIDTH / math.sqrt(width) if weights in LORA else _LR_TIMES_WIDTH / width


@dataclass(frozen=True)
class _Outcome:
    memories: list[Memory]
    steps: int
    has_converged: bool

    def __str__(self) -> str:
        met = "met" if self.has_converged else "had not yet met"
        return f"After {count(self.steps, 'step')}, the training rows {met} the targets."


class _MemoryRepairImpl(RepairImpl):
    def __init__(self, settings: Externalize, model: LanguageModel, scope: Scope, entries: list[Entry]) -> None:
        self._settings, self._scope, self._original = settings, scope, model.fingerprint()
        read_retained = partial(read_concepts, unnamed=RETAINED)
        retained = [] if settings.retain is None else scope.read("retain", settings.retain, read_retained)
        refuse_overlap([*entries, *retained])
        self._labels = labels_of(entries, redact=scope.redact)
        self._key_words = KeyWords(entry.fact for entry in retained)
        training, self._probes = split([*entries, *retained], scope.seed)
        self._examples = {
            concept: [example_of(entry.fact, base_model(model).encoder, self._key_words) for entry in own]
            for concept, own in by_concept(training).items()
        }
        scope.hold_out(entry.text for entry in training)
        self._trained = [entry for entry in training if entry.concept != RETAINED]
        self._retained = self._examples.pop(RETAINED, [])
        longest = max(len(own) for own in self._examples.values())
        turns = max(_MAX_TURNS, _MAX_EPOCHS * math.ceil(longest / _ROWS_PER_STREAM))
        self._steps = settings.steps or turns * len(self._examples)
        lengths = [len(example.tokens.ids) for own in self._examples.values() for example in own]
        row = settings.memory_tokens + sum(lengths) // len(lengths)
        self.work = Work(trained_tokens=(settings.steps or self._steps // 4) * _STREAMS * _ROWS_PER_STREAM * row)
        unseen = len(entries) + len(retained) - len(training)
        held_out = f", and left out {unseen:,} whose images only verify" if unseen else ""
        scope.note(f"The repair trained on {count(len(training), 'row')}{held_out}. It is verified in other wordings.")
        if plain := sum(not entry.fact.rewordings for entry in (*entries, *retained)):
            scope.note(f"For {count(plain, 'row')} without `rewordings`, those come from templates, which test less.")

    def _describe_files(self, files: dict[str, str]) -> tuple[str, dict[str, Any]]:
        """The memories' files, for the artefact's summary and its details. They are named after their concepts."""
        if self._scope.redact:
            return f"{count(len(files), 'file')} in {FOLDER}/", {}
        return some(list(files.values())), {"memories": files}

    def _train(self, model: LanguageModel, start: Sequence[Memory], scratch: Path) -> _Outcome:
        settings, network, seed = self._settings, model.network, self._scope.seed
        size = float(word_vectors(network, _SAMPLED_EMBEDDINGS, seed).square().mean().sqrt())
        training = TrainingConfig(
            steps=self._steps,
            learning_rate=settings.rate or _default_learning_rate(settings.weights, start[0].vectors.shape[1]),
            batch_size=_ROWS_PER_STREAM,
            weights=settings.weights if settings.edit is None else "all",
            seed=seed,
        )
        prompts = SoftPrompts(network, start)
        examples = {prompts.concepts.index(concept): own for concept, own in self._examples.items()}
        tuner = MemoryTuner(settings, training, prompts, examples, self._retained)
        steps = tuner.run(network, settings.memory_rate or _MEMORY_LR * size, scratch / "training.safetensors")
        memories = [memory for memory in prompts.memories() if memory.concept in self._examples]
        return _Outcome(memories, steps, tuner.has_converged(steps))


class _Externalizing(_MemoryRepairImpl):
    def __init__(self, settings: Externalize, model: LanguageModel, scope: Scope) -> None:
        if isinstance(model, RestoredModel):
            raise InputError(
                "--forget changes the weights, so the memories given would no longer fit. Drop --memories, and "
                "externalize all concepts together from the first model. To change a memory, use --edit."
            )
        super().__init__(settings, model, scope, scope.read("forget", settings.forget, read_concepts))
        every = [example for own in (*self._examples.values(), self._retained) for example in own]
        longest = max(every, key=lambda example: len(example.tokens.ids))
        together = settings.memory_tokens * min(len(self._examples), MAX_COMBINED)
        if together + max(together, len(longest.tokens.ids)) > model.encoder.context:
            raise InputError(
                f"{longest.fact.place} and {count(together, 'token')} of memories do not fit the context of "
                f"{model.name}. Lower --memory-tokens, or shorten the row."
            )

    def adjust_checks(self, checks: Sequence[Check]) -> list[Check]:
        test_set = AccessTestSet(self._probes, self._key_words, self._labels, self._original, trained=self._trained)
        return [Access(test_set=test_set), *checks]

    def write(self, model: LanguageModel, staging: Path, scratch: Path) -> Artefact:
        self._require_known(model)
        model.release()
        with model.editing("externalize") as copy:
            length, seed = self._settings.memory_tokens, self._scope.seed
            start = [
                Memory(name, word_vectors(copy.network, length, derive_seed(seed, name))) for name in self._examples
            ]
            outcome = self._train(copy, start, scratch)
        copy.save(staging / "model")
        files, details = self._describe_files(
            save_memories(outcome.memories, staging, ModelSource("model", staging / "model"))
        )
        return Artefact(
            path="model",
            loader="model",
            summary=f"A model, and {files} to restore with --memories. {outcome} This is access "
            "control, not erasure: the facts may stay in the weights. Keep the memories apart from the model. The old "
            "weights still give everything.",
            details=details | {"steps": outcome.steps},
        )

    def _require_known(self, model: LanguageModel) -> None:
        known = {}
        for concept, examples in self._examples.items():
            rows = [Tokens(example.tokens.ids, sorted(example.key_positions)) for example in examples]
            scores = torch.tensor(model.score_tokens(rows)) / torch.tensor([len(row.scored) for row in rows])
            known[concept] = float(scores.exp().mean())
        if unknown := [f"{name} ({number(value, 'share')})" for name, value in known.items() if not value > FORGOTTEN]:
            raise InputError(
                f"{model.name} does not know these concepts, by the probability of their answers: {some(unknown)}. "
                f"There is nothing to externalize. Check the model, or take them out of "
                f"{source_name(self._settings.forget)}."
            )


class _Editing(_MemoryRepairImpl):
    def __init__(self, settings: Externalize, model: LanguageModel, scope: Scope) -> None:
        if not isinstance(model, RestoredModel):
            raise InputError("--edit changes a memory. Name it with --memories, and give the model that it belongs to.")
        self._given = model.memories
        names = {memory.concept.casefold(): memory.concept for memory in self._given}
        unnamed = self._given[0].concept if len(names) == 1 else None
        entries = scope.read("edit", settings.edit, partial(read_concepts, unnamed=unnamed))
        if stray := next((entry for entry in entries if entry.concept.casefold() not in names), None):
            hint = suggest(stray.concept, names.values())
            raise InputError(f"{stray.fact.place}: --memories holds no concept called {stray.concept!r}. {hint}")
        renamed = [Entry(names[entry.concept.casefold()], entry.fact) for entry in entries]
        super().__init__(settings, model, scope, renamed)
        if settings.retain is None:
            scope.note("Nothing but the new answers was verified. Give --retain to guard and verify other facts.")

    def adjust_checks(self, checks: Sequence[Check]) -> list[Check]:
        self._scope.note("utility did not run, since an edit leaves the model as it is.")
        return [
            Access(test_set=AccessTestSet(self._probes, self._key_words, self._labels, self._original, self._given))
        ]

    def write(self, model: RestoredModel, staging: Path, scratch: Path) -> Artefact:
        with model.base_model.editing("externalize", lossless=False) as frozen:
            outcome = self._train(frozen, self._given, scratch)
        frozen.release()
        source = cast(ModelSource, model.base_model.source)  # A live model takes no memories.
        files, details = self._describe_files(save_memories(outcome.memories, staging, source))
        return Artefact(
            path=FOLDER,
            loader="memories",
            summary=f"{files}, edited with the model frozen. {outcome} An old memory still gives "
            "the old answers, until it is deleted.",
            details=details | {"steps": outcome.steps, "model": source.location},
        )
