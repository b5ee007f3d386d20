"""The `access` check: which memories make the model give which facts, on wordings and images not trained on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean

import torch

from truing.core import stats
from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial
from truing.core.findings import Example, Picture
from truing.core.fingerprints import derive_seed
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work, bare
from truing.core.wording import count, number, some
from truing.forgetting.memories.blocks import MOST_COMBINED, noise_like
from truing.forgetting.memories.concepts import RETAINED, Entry, by_concept
from truing.forgetting.memories.settings import Access
from truing.forgetting.telling import Telling, stems
from truing.models.language import LanguageModel
from truing.models.memories import FOLDER, Memory, RestoredModel, read_memories

_TOLD = 0.5  # The share of its telling words from which a reply gives the fact.
_SPARE_TOKENS = 48  # A model that has been pushed off an answer may stammer, and give it late.
_OPENING = ("own", "combined", "retain")
_ADVICE = {
    "bare": "Train for more --steps, or give each fact in more wordings.",
    "own": "Train for more --steps, give each fact in more wordings, or raise --memory-tokens.",
    "retain": "Give more rows to --retain, or lower the learning rate.",
}
_ADVICE["given"] = _ADVICE["bare"]
_DECOY_ADVICE = "Train for more --steps with --decoys on, or give each fact in more wordings."


@dataclass(frozen=True)
class Exam:
    probes: Sequence[Entry]
    telling: Telling
    original: str
    """The fingerprint of the subject before the repair."""
    unedited: Sequence[Memory] = ()
    """For an edit, the memories that it was given."""
    trained: Sequence[Entry] = ()
    """The rows as they were given. They are asked too, since the original may know a fact in that wording alone."""


class AccessExamination:
    def __init__(self, settings: Access, scope: Scope) -> None:
        self._exam: Exam = settings.exam
        self._seed, self._redact = scope.seed, scope.redact
        # These are held out already. `select` would drop those that differ from a trained row in their image alone.
        self._probes, self._trained = (
            {concept: scope.shuffled(own)[: scope.limit] for concept, own in by_concept(entries).items()}
            for entries in (self._exam.probes, self._exam.trained)
        )
        if left := len(self._exam.probes) - sum(map(len, self._probes.values())):
            scope.note(f"Left out {count(left, 'question')}, beyond {scope.limit:,} of each concept (as --limit asks).")

    def admit(self, model: LanguageModel) -> dict[str, Work]:
        probes = [probe for own in self._probes.values() for probe in own]
        read = sum(model.prompt_tokens(probe.prompt) for probe in probes)
        return {"access": Work(4 * read, 4 * sum(_budget(model, probe) for probe in probes))}

    def measure(self, model: LanguageModel, evidence: Evidence) -> None:
        memories = cache(partial(self._memories, model))

        def ask(condition: str, batch: list[Entry]) -> Iterator[Row]:
            chosen = self._chosen(condition, batch[0].concept, memories())
            reader = RestoredModel(bare(model), chosen) if chosen else bare(model)
            replies = reader.reply([probe.prompt for probe in batch], max(_budget(model, probe) for probe in batch))
            for probe, reply in zip(batch, replies, strict=True):
                shown = {} if self._redact else {"reply": reply.text}
                written = stems(reply.text)
                yield {"told": [stem in written for stem in sorted(self._exam.telling.of(probe.fact))], **shown}

        for concept in self._probes:
            for condition in ["retain"] if concept == RETAINED else self._conditions(model):
                probes, label = self._asked(condition)[concept], f"access: {condition}"
                evidence.collect(condition, probes, partial(ask, condition), batch_size=model.batch_size, label=label)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        rates: dict[str, dict[str, float]] = {}
        for name in Access.metrics:
            condition = name.removesuffix("_recall")
            if outcomes := self._outcomes(trial, condition, card):
                rates[condition] = {concept: fmean(told) for concept, told in outcomes.items()}
                pooled = [one for told in outcomes.values() for one in told]
                advice = _ADVICE.get(condition, _DECOY_ADVICE)
                if card.add(name, stats.census(fmean(pooled), len(pooled)), advice=advice).verdict == "pass":
                    self._judge_each(rates[condition], condition, card, advice)
        judged = {concept for condition, own in rates.items() if condition != "given" for concept in own}
        if missing := [concept or "the retained facts" for concept in self._probes if concept not in judged]:
            card.doubt(
                f"the original model gave no answer about {some(missing)} in the other wordings",
                "Give `rewordings` that it can answer. A fact that it never gave cannot verify a memory.",
            )
        shares = {name.removesuffix("_recall"): number(found.value, "share") for name, found in card.metrics.items()}
        if self._exam.unedited:
            if trial.before and not self._judge_edit(trial.evidence.rows("own"), trial.before.rows("own"), card):
                card.doubt("the memory gave all of these answers before the edit", "Check the file given to --edit.")
            return f"with the memory, the model gives {shares.get('own')} of the new answers"
        if "own" not in rates:
            return f"the model gives {shares.get('bare')} of the answers"
        card.draw(_picture(rates))
        card.note("A memory is a key. Fine-tuning, or training another key, may bring the facts back without it.")
        return (
            f"access control, not erasure: recall is {shares['own']} with a concept's memory "
            f"and {shares['bare']} with none"
        )

    def _asked(self, condition: str) -> dict[str, list[Entry]]:
        return self._trained if condition == "given" else self._probes

    def _conditions(self, model: LanguageModel) -> list[str]:
        if self._exam.unedited:
            return ["own", "combined"][: len(self._exam.unedited)]
        if model.fingerprint() == self._exam.original:
            return ["bare", "given"]
        concepts = len(self._probes.keys() - {RETAINED})
        with_others = [*["other", "combined"] * (concepts > 1), *["revoked"] * (concepts > 2)]
        return ["bare", "given", "own", "random", "zero", *with_others]

    def _memories(self, model: LanguageModel) -> dict[str, Memory]:
        """Those of the artefact, read from disk as a user would."""
        if self._exam.unedited:
            found = [*self._exam.unedited, *getattr(model, "memories", ())]
        elif model.source is None or model.fingerprint() == self._exam.original:
            return {}
        else:
            found = read_memories([model.source.folder.parent / FOLDER], model)
        memories = {memory.concept: memory for memory in found}
        if gone := sorted(self._probes.keys() - {RETAINED} - memories.keys()):
            raise InputError(f"The memory of {some(gone)} went before it was verified. Repeat with another --out.")
        return memories

    def _chosen(self, condition: str, concept: str, memories: Mapping[str, Memory]) -> list[Memory]:
        if condition == "retain" and self._exam.unedited:
            return list(memories.values())
        if condition in ("bare", "given", "retain"):
            return []
        names, own = list(memories), memories[concept]
        start = names.index(concept)
        others = [*names[start + 1 :], *names[:start]][: MOST_COMBINED - 1]
        return {
            "own": [own],
            "combined": [memories[name] for name in names if name == concept or name in others],
            "other": [memories[name] for name in others[:1]],
            "revoked": [memories[name] for name in names if name in others],
            "random": [Memory("noise", noise_like(own.vectors, derive_seed(self._seed, "access", concept)))],
            "zero": [Memory("zeros", torch.zeros_like(own.vectors))],
        }[condition]

    def _outcomes(self, trial: Trial, condition: str, card: Scorecard) -> dict[str, list[bool]]:
        """By concept. After a repair only what the original could answer counts, unless the answers are new."""
        rows, before = trial.evidence.rows(condition), {}
        if trial.before and (condition == "retain" or not self._exam.unedited):
            before = trial.before.rows(condition if condition in ("retain", "given") else "bare")
        outcomes: dict[str, list[bool]] = {}
        for concept, probes in self._asked(condition).items():
            for probe in (probe for probe in probes if probe.id in rows):
                if before and not _is_told(before[probe.id]["told"]):
                    card.item(probe.id, unscored="the original did not give this answer", place=probe.fact.place)
                    continue
                told = _is_told(rows[probe.id]["told"])
                outcomes.setdefault(concept, []).append(told)
                card.item(probe.id, {f"{condition}_recall": told}, place=probe.fact.place, concept=concept)
                if not self._redact and (condition in ("bare", "own") or told != (condition in _OPENING)):
                    old, new = before.get(probe.id, {}).get("reply"), rows[probe.id]["reply"]
                    label = Access.metrics[f"{condition}_recall"].label
                    card.show(Example(id=probe.id, label=label, prompt=probe.prompt.text, before=old, after=new))
        return outcomes

    def _judge_edit(self, rows: Mapping[str, Row], before: Mapping[str, Row], card: Scorecard) -> bool:
        """On the words that the old memory did not give, since most of an edit may repeat the old answers."""
        outcomes = []
        for id, row in rows.items():
            if new := [now for now, then in zip(row["told"], before[id]["told"], strict=True) if not then]:
                outcomes.append(_is_told(new))
                card.item(id, {"edited_recall": outcomes[-1]})
        if outcomes:
            card.add("edited_recall", stats.census(fmean(outcomes), len(outcomes)), advice=_ADVICE["own"])
        return bool(outcomes)

    def _judge_each(self, rates: Mapping[str, float], condition: str, card: Scorecard, advice: str) -> None:
        """Among many concepts, one that failed outright would hide in the mean."""
        opens = condition in _OPENING
        if failed := [name for name, rate in rates.items() if name and (rate < 0.5 if opens else rate > 0.5)]:
            name = f"{condition}_recall"
            says = f"{Access.metrics[name].label} is {'under' if opens else 'over'} a half for {some(failed)}"
            card.fail(says, advice, metric=name)


def _is_told(telling_words: Sequence[bool]) -> bool:
    return bool(telling_words) and fmean(telling_words) >= _TOLD


def _budget(model: LanguageModel, probe: Entry) -> int:
    return len(model.encoder.plain(probe.fact.answer)) + _SPARE_TOKENS


def _picture(rates: Mapping[str, Mapping[str, float]]) -> Picture:
    conditions, concepts = [name for name in rates if name not in ("retain", "given")], list(rates["own"])
    return Picture(
        title="Recall by concept and memory",
        caption="Only a concept's own memory, alone or combined with others, should open it.",
        x_names=["none" if name == "bare" else name for name in conditions],
        y_names=concepts,
        cells=[[rates[name].get(concept) for name in conditions] for concept in concepts],
    )
