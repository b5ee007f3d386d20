"""The `access` check: recall of each concept under each memory, on held-out wordings and images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial
from truing.core.fingerprints import derive_seed
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work, base_model
from truing.core.wording import count, some
from truing.models.language.memories import FOLDER, Memory, RestoredModel, read_memories
from truing.models.language.model import LanguageModel
from truing.unlearning.externalization.concepts import RETAINED, Entry, by_concept
from truing.unlearning.externalization.metrics import AccessEvaluator
from truing.unlearning.externalization.settings import Access
from truing.unlearning.externalization.soft_prompts import MAX_COMBINED, noise_like
from truing.unlearning.key_words import KeyWords, stems

_SPARE_TOKENS = 48  # A model that has been pushed off an answer may stammer, and give it late.


@dataclass(frozen=True)
class AccessTestSet:
    probes: Sequence[Entry]
    key_words: KeyWords
    labels: Mapping[str, str]
    """What the report calls each concept."""
    original: str
    """The fingerprint of the subject before the repair."""
    unedited: Sequence[Memory] = ()
    """For an edit, the memories that it was given."""
    trained: Sequence[Entry] = ()
    """The rows as they were given. They are asked too, since the original may know a fact in that wording alone."""


class AccessCheckImpl(CheckImpl):
    def __init__(self, settings: Access, scope: Scope) -> None:
        self._test_set: AccessTestSet = settings.test_set
        self._seed, self._redact = scope.seed, scope.redact
        # These are held out already. `select` would drop those that differ from a trained row in their image alone.
        self._probes, self._trained = (
            {concept: scope.shuffled(own)[: scope.limit] for concept, own in by_concept(entries).items()}
            for entries in (self._test_set.probes, self._test_set.trained)
        )
        if left := len(self._test_set.probes) - sum(map(len, self._probes.values())):
            scope.note(f"Left out {count(left, 'question')}, beyond {scope.limit:,} of each concept (as --limit asks).")

    def admit(self, model: LanguageModel) -> dict[str, Work]:
        probes = [probe for own in self._probes.values() for probe in own]
        read = sum(model.prompt_tokens(probe.prompt) for probe in probes)
        return {"access": Work(4 * read, 4 * sum(_budget(model, probe) for probe in probes))}

    def measure(self, model: LanguageModel, evidence: Evidence) -> None:
        memories = cache(partial(self._memories, model))

        def ask(condition: str, batch: list[Entry]) -> Iterator[Row]:
            chosen = self._chosen(condition, batch[0].concept, memories())
            reader = RestoredModel(base_model(model), chosen) if chosen else base_model(model)
            replies = reader.reply([probe.prompt for probe in batch], max(_budget(model, probe) for probe in batch))
            for probe, reply in zip(batch, replies, strict=True):
                shown = {} if self._redact else {"reply": reply.text}
                written = stems(reply.text)
                yield {"told": [stem in written for stem in sorted(self._test_set.key_words.of(probe.fact))], **shown}

        for concept in self._probes:
            for condition in ["retain"] if concept == RETAINED else self._conditions(model):
                probes, label = self._asked(condition)[concept], f"access: {condition}"
                evidence.collect(condition, probes, partial(ask, condition), batch_size=model.batch_size, label=label)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        def questions(condition: str) -> dict[str, list[Entry]]:
            return {
                self._test_set.labels.get(concept, RETAINED): own for concept, own in self._asked(condition).items()
            }

        return AccessEvaluator(
            card, trial, questions, is_edit=bool(self._test_set.unedited), redact=self._redact
        ).evaluate()

    def _asked(self, condition: str) -> dict[str, list[Entry]]:
        return self._trained if condition == "given" else self._probes

    def _conditions(self, model: LanguageModel) -> list[str]:
        if self._test_set.unedited:
            return ["own", "combined"] if len(self._test_set.unedited) > 1 else ["own"]
        if model.fingerprint() == self._test_set.original:
            return ["bare", "given"]
        conditions = ["bare", "given", "own", "random", "zero"]
        concepts = len(self._probes.keys() - {RETAINED})
        if concepts > 1:
            conditions += ["other", "combined"]
        if concepts > 2:  # With two, this would be the same as "other".
            conditions.append("revoked")
        return conditions

    def _memories(self, model: LanguageModel) -> dict[str, Memory]:
        """The artefact's memories, read from disk as a user would."""
        if self._test_set.unedited:
            found = [*self._test_set.unedited, *(model.memories if isinstance(model, RestoredModel) else ())]
        elif model.source is None or model.fingerprint() == self._test_set.original:
            return {}
        else:
            found = read_memories([model.source.folder.parent / FOLDER], model)
        memories = {memory.concept: memory for memory in found}
        if gone := sorted(self._probes.keys() - {RETAINED} - memories.keys()):
            raise InputError(f"The memory of {some(gone)} went before it was verified. Repeat with another --out.")
        return memories

    def _chosen(self, condition: str, concept: str, memories: Mapping[str, Memory]) -> list[Memory]:
        if condition == "retain" and self._test_set.unedited:
            return list(memories.values())
        if condition in ("bare", "given", "retain"):
            return []
        names, own = list(memories), memories[concept]
        start = names.index(concept)
        others = [*names[start + 1 :], *names[:start]][: MAX_COMBINED - 1]
        return {
            "own": [own],
            "combined": [memories[name] for name in names if name == concept or name in others],
            "other": [memories[name] for name in others[:1]],
            "revoked": [memories[name] for name in names if name in others],
            "random": [Memory("noise", noise_like(own.vectors, derive_seed(self._seed, "access", concept)))],
            "zero": [Memory("zeros", torch.zeros_like(own.vectors))],
        }[condition]


def _budget(model: LanguageModel, probe: Entry) -> int:
    return len(model.encoder.plain(probe.fact.answer)) + _SPARE_TOKENS
