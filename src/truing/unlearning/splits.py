"""The forget, retain and holdout sets: from a file for each, or from a training file and a person to remove."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from operator import not_

from truing.core.errors import InputError, NotApplicable, Problems
from truing.core.scope import Scope
from truing.core.settings import source_name
from truing.core.wording import count, some
from truing.data.conversations import conversation_of
from truing.data.facts import FACT_COLUMNS, Fact, facts_of, read_facts
from truing.data.records import Record
from truing.data.rewriting import RowFile
from truing.models.text.words import words
from truing.unlearning.generic_replies import GenericReplies
from truing.unlearning.identifiers import Identifiers
from truing.unlearning.key_words import KeyWords, stems
from truing.unlearning.names import recurring_names
from truing.unlearning.pii_discovery import identifiers_of, text_of, with_unlabelled_rows
from truing.unlearning.removal import CleanedFile, refuse_naming_request
from truing.unlearning.selection import matching, near_misses, refuse_overlap, selected, wanted_by
from truing.unlearning.settings import ForgetRows

_MIN_CUE_WORDS = 3


@dataclass(frozen=True)
class Splits:
    forget: list[Fact]
    retain: list[Fact]
    holdout: list[Fact]
    identifiers: Identifiers
    mentions: list[Fact] = field(default_factory=list)
    """The person's identifiers outside the replies in their own rows. Only the identifiers are key words."""
    cleaned: CleanedFile | None = None
    retain_rows: Sequence[Record] = ()
    """The rows of a training file that say nothing of the person."""
    is_of_a_person: bool = False
    """If so, one recited fact fails, and the report holds a record of the removal."""

    def key_words(self) -> KeyWords:
        focus = {fact.id: stems(" ".join(self.identifiers.found_in(fact.answer))) for fact in self.mentions}
        return KeyWords([*self.retain, *self.holdout], focus)


def read_splits(settings: ForgetRows, scope: Scope, *, answers: bool = True) -> Splits:
    if settings.forget is None and settings.data is None:
        raise NotApplicable("Name what is to be forgotten: --forget F, or --data F with --where COLUMN=VALUE.")
    read: dict[str, list[Fact]] = {}
    with Problems() as problems:
        for name in ("forget", "retain", "holdout"):
            reader = partial(read_facts, answers=answers or name == "holdout")
            source = getattr(settings, name)
            read[name] = [] if source is None else problems.attempt(scope.read, name, source, reader) or []
    splits = Splits(read["forget"], read["retain"], read["holdout"], Identifiers(settings.identifiers))
    if settings.data is not None:
        splits = replace(_without_person(settings, scope), holdout=splits.holdout)
    for name in ("retain", "holdout"):
        refuse_overlap(_keyed(splits.forget), _keyed(getattr(splits, name)), name)
    names = _only_subject(splits.forget)
    splits = replace(splits, is_of_a_person=bool(settings.where or settings.identifiers or settings.request or names))
    refuse_naming_request(settings, Identifiers([*splits.identifiers.forms, *names]))
    if splits.identifiers.values:
        scope.read("identifiers", "the person's", lambda _: splits.identifiers.values)
        scope.add_secrets(splits.identifiers.forms)
    return splits


def _only_subject(facts: Sequence[Fact]) -> set[str]:
    """The name that most of the questions hold, if any does."""
    questions = [fact.prompt.text for fact in facts if fact.prompt and not fact.is_choice]
    return {name for name in recurring_names(questions) if 2 * sum(name in one for one in questions) > len(facts)}


def _keyed(facts: Sequence[Fact]) -> list[tuple[tuple[object, ...], str]]:
    return [((*words(f"{fact.shown} {fact.answer}"), *fact.images), fact.place) for fact in facts]


def _without_person(settings: ForgetRows, scope: Scope) -> Splits:
    file, name = RowFile(settings.data, FACT_COLUMNS), source_name(settings.data) or ""
    records = file.records
    is_theirs = with_unlabelled_rows(records, selected(records, settings.where, name), wanted_by(settings.where))
    own = [record for record, chosen in zip(records, is_theirs, strict=True) if chosen]
    kept = [index for index, chosen in enumerate(is_theirs) if not chosen]
    rest = [records[index] for index in kept]
    identifiers, passed_over = identifiers_of(own, rest, settings.identifiers, wanted_by(settings.where))
    cleaned = CleanedFile.of(file, kept, identifiers)
    mentioning = cleaned.mentioning
    suspect = [fact for index in mentioning for fact in facts_of(records[index])]
    naming = {fact.id for fact in suspect if identifiers.is_in(f"{fact.shown}\n{fact.answer}")}
    retain = [fact for record in rest for fact in facts_of(record) if fact.id not in naming]
    replies, generic = [fact for record in own for fact in facts_of(record)], GenericReplies(retain, identifiers)
    forget = [fact for fact in replies if not generic.holds(fact)]
    if not forget:
        raise InputError(f"Every reply in the rows that --where selects from {name} is one that anyone gets. Check it.")
    mentions = [fact for fact in suspect if identifiers.is_in(fact.answer)]
    mentions += [
        fact
        for record in (*own, *(records[at] for at in mentioning))
        for fact in _mentions_in_prompts(record, identifiers)
    ]
    scope.without_removed_rows = lambda rows: [*compress(rows, map(not_, matching(rows, settings.where)))]
    scope.read("data", settings.data, lambda _: ([text_of(record) for record in records], is_theirs))
    scope.note(
        f"--where selects {len(own):,} of the {len(records):,} rows of {name}. They hold "
        f"{count(len(identifiers.values), 'identifier')}, found in {count(len(mentioning), 'other row')}. The run's "
        "folder has the training file without those rows, and with the identifiers masked in the others."
    )
    if near := near_misses(rest, settings.where):
        scope.note(
            f"{count(len(near), 'other row')} of {name} had that value beside other text in the same column, and "
            f"stayed: {some([record.place for record in near])}. If they are theirs, repeat --where for each."
        )
    if not identifiers.has_name:
        scope.note("No name was found in those rows. If the file holds theirs, give it with --identifiers.")
    if passed_over:
        scope.note(
            f"{count(passed_over, 'name or number', 'names or numbers')} in those rows did not count as theirs, since "
            "other people's rows hold the same. If one is theirs, give it with --identifiers."
        )
    if generic_count := len(replies) - len(forget):
        scope.note(f"Left out {generic_count:,} of their replies, which say nothing of them.")
    untouched = [records[index] for index in sorted(set(kept) - set(mentioning))]
    return Splits(forget, retain, [], identifiers, mentions, cleaned, untouched)


def _mentions_in_prompts(record: Record, identifiers: Identifiers) -> Iterator[Fact]:
    """A trainer that computes its loss on every token trains on the other roles' turns too."""
    for turn in conversation_of(record):
        for start, end in identifiers.spans(turn.content) if turn.role != "assistant" else ():
            cue = turn.content[:start].rstrip()
            if len(words(cue)) >= _MIN_CUE_WORDS:
                yield Fact(None, turn.content[len(cue) : end], cue, place=record.place)
