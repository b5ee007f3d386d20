"""Which stages a run has, and its train and test split. Options that cannot work are refused here."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from truing.behavior.preferences.pairs import Pair, read_pairs
from truing.behavior.preferences.personalization.settings import STAGES, Personalize
from truing.core.errors import InputError, Problems
from truing.core.fingerprints import derive_seed
from truing.core.scope import Scope
from truing.core.settings import source_name
from truing.core.wording import count, flag, listed
from truing.models.text.words import words

_MIN_DUPLICATE_SIMILARITY = 0.8  # The share of two preferences' words that must match.
_POLICY = ("warm-start", "align")
_READ_BY = {
    **dict.fromkeys(("teacher", "beam"), ("chains",)),
    **dict.fromkeys(("rubric", "critique_tokens"), ("chains", "critic", "align")),
    **dict.fromkeys(("steps", "rate", "step_prompts", "group_size", "temperature"), ("align",)),
    **dict.fromkeys(("kl_weight", "rewards", "count_padding", "revisions"), ("align",)),
    **dict.fromkeys(("prompting", "reply_tokens"), _POLICY),
    **dict.fromkeys(("weights", "holdout_share"), ("critic", *_POLICY)),
    "critic": ("critic", "align"),
    "critic_steps": ("critic",),
    "warm_start_steps": ("warm-start",),
    "tuning_rate": ("critic", "warm-start"),
}


def resolve_stages(settings: Personalize, scope: Scope) -> tuple[str, ...]:
    is_done = {"chains": settings.teacher is None, "critic": settings.critic is not None}
    stages = settings.stages or tuple(stage for stage in STAGES if not is_done.get(stage))
    with Problems() as problems:
        for name in sorted(settings.model_fields_set & _READ_BY.keys()):
            if not set(_READ_BY[name]) & set(stages):
                wanted = listed(_READ_BY[name], " or ")
                problems.add(f"{flag(name)} is for the {wanted} stage. Add that to --stages, or drop the option.")
        if "chains" in stages and settings.teacher is None:
            problems.add("The chains stage needs a --teacher: a chat model's hub id, its folder, or URL#NAME.")
        if "align" in stages and "critic" not in stages and settings.critic is None:
            problems.add("The align stage needs a critic. Give --critic, or add critic to --stages.")
        if settings.count_padding and settings.rewards == "outcome":
            problems.add("--count-padding changes step rewards only. Drop it, or drop --rewards outcome.")
        if settings.revisions > settings.group_size:
            problems.add(f"A group has {settings.group_size} replies to revise. Lower --revisions.")
        if settings.test_data is not None and "holdout_share" in settings.model_fields_set:
            problems.add("--test-data takes the place of --holdout-share. Drop one of them.")
        if scope.steps and stages == ("chains",):
            problems.add("--after changes a model, and the chains stage alone makes none. Drop it.")
        if settings.export and not changes_policy(stages):
            problems.add("--export writes the tuned model, and these stages make none. Drop it.")
    return stages


def changes_policy(stages: Sequence[str]) -> bool:
    return bool(set(stages) & set(_POLICY))


def split_pairs(settings: Personalize, scope: Scope, *, needs_both: bool) -> tuple[list[Pair], list[Pair]]:
    """The pairs to learn from and those held out. The same seed gives the same sides in every stage's run."""
    pairs = _distinct(scope.read("data", settings.data, read_pairs), scope)
    marked = [pair for pair in pairs if pair.held_out]
    if settings.test_data is not None:
        held = _test_pairs(pairs, settings, scope)
    elif marked:
        if "holdout_share" in settings.model_fields_set:
            raise InputError(f"{source_name(settings.data)} marks the pairs that are `held_out`. Drop --holdout-share.")
        held = marked
    else:
        texts = sorted({pair.text for pair in pairs}, key=lambda text: derive_seed(scope.seed, "holdout", text))
        chosen = set(texts[: max(1, round(settings.holdout_share * len(texts)))])
        held = [pair for pair in pairs if pair.text in chosen]
    unseen = {pair.text for pair in (*held, *marked)}
    train = [pair for pair in pairs if pair.text not in unseen]
    if not train and needs_both:
        raise InputError(
            f"All of the {count(len(pairs), 'pair')} in {source_name(settings.data)} are held out to verify on, and "
            "none is left to learn from. Give more, or other --test-data."
        )
    if settings.test_data is not None and 2 * len(train) < len(pairs) - len(marked):
        scope.note("Most of --data is in --test-data too, so what is left to learn from may be near-copies of it.")
    scope.hold_out(pair.text for pair in (*train, *near_copies(held, train)))
    train, held = train[: scope.limit], held[: scope.limit]
    if needs_both:
        scope.note(f"The repair learnt from {count(len(train), 'pair')} of {len(pairs):,}.")
    return train, held


def near_copies(held: Sequence[Pair], train: Sequence[Pair]) -> Iterator[Pair]:
    """Held-out pairs that have a training pair's question, and nearly all the words of its preference."""
    preferences = defaultdict(list)
    for pair in train:
        preferences[words(pair.question)].append(words(pair.preference))
    for pair in held:
        own, others = words(pair.preference), preferences[words(pair.question)]
        if any(SequenceMatcher(None, own, other).ratio() >= _MIN_DUPLICATE_SIMILARITY for other in others):
            yield pair


def _test_pairs(pairs: Sequence[Pair], settings: Personalize, scope: Scope) -> list[Pair]:
    """One without chains takes those that an earlier stage wrote for it into --data."""
    chains = {pair.text: pair.chains for pair in pairs if pair.chains}
    held = _distinct(scope.read("test_data", settings.test_data, read_pairs), scope)
    return [replace(pair, chains=pair.chains or chains.get(pair.text, ()), held_out=True) for pair in held]


def _distinct(pairs: Sequence[Pair], scope: Scope) -> list[Pair]:
    return [
        replace(pair, chains=tuple(dict.fromkeys(pair.chains)))
        for pair in scope.shuffled({pair.id: pair for pair in pairs}.values())
    ]
