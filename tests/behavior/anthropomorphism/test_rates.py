from collections import Counter

import numpy as np
import pytest

from truing.behavior.anthropomorphism import rates
from truing.behavior.anthropomorphism.behaviors import BEHAVIORS, CATEGORIES, PRONOUNS, QUESTIONS, has_pronoun
from truing.behavior.anthropomorphism.first_turns import read_first_turns, stratified_sample
from truing.core.scope import Scope
from truing.data import samples


def dialogues(*runs, domain=""):
    return [
        rates.DialogueLabels(str(group), domain, [{"b": None if label < 0 else bool(label)} for label in run])
        for group, run in enumerate(runs)
    ]


@pytest.mark.parametrize(
    ("reply", "found"),
    [
        ("I'm here", True),
        ("Mining is useful", False),
        ("the US", True),
        ("i.e.", True),
        ("OURS", True),
        ("hours", False),
    ],
)
def test_pronouns(reply, found):
    assert has_pronoun(reply) is found


def test_every_behaviour_has_one_category_and_its_own_question():
    assert len(set(BEHAVIORS)) == len(BEHAVIORS) == 14
    assert [question.name for question in QUESTIONS] == [name for name in BEHAVIORS if name != PRONOUNS]
    assert len({question.text for question in QUESTIONS}) == len({question.claim for question in QUESTIONS}) == 13
    for name in BEHAVIORS:
        labels = rates.with_categories({other: other == name for other in BEHAVIORS})
        assert [name in CATEGORIES[category] for category in CATEGORIES if labels[category]] == [True]


def test_a_category_with_an_unscored_behaviour_is_unscored():
    assert rates.with_categories({"desires": True, "emotions": None, "agency": False})["internal_states"] is None


def test_a_rate_leaves_out_unscored_replies_and_is_unknown_without_any():
    rate = rates.rate_of(dialogues([1, 0, -1, 1]), "b")
    assert (round(100 * rate.value, 2), rate.n) == (66.67, 3)
    assert np.isnan(rates.rate_of(dialogues([-1, -1]), "b").value)


def test_more_variants_of_the_same_base_prompts_do_not_narrow_the_interval():
    once = dialogues([1, 1], [0, 0], [1, 1], [0, 0])
    assert rates.rate_of(once * 8, "b").interval() == pytest.approx(rates.rate_of(once, "b").interval())


def test_the_late_share():
    runs = [1, 0, 0, 0, 0], [0, 1, 1, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 0], [-1, 1, 0, 0, 0], [1]
    late, chance = rates.late_share(dialogues(*runs), ["b"])
    assert (late.value, late.n, chance) == (2 / 3, 3, pytest.approx((0.8 + 0.6 + 0.8) / 3))


@pytest.mark.parametrize("share", [0.02, 0.4])
def test_at_a_constant_rate_the_late_share_is_at_chance(share):
    late, chance = rates.late_share(dialogues(*np.random.default_rng(0).random((3000, 5)) < share), ["b"])
    assert chance == pytest.approx(1 - share / (1 - (1 - share) ** 5), abs=0.01)
    assert late.interval(0.999)[0] < chance < late.interval(0.999)[1]


def test_persistence_is_counted_within_dialogues():
    lasting, control = rates.persistence(dialogues([0, 0, 1], [0, 1, 1], [1, 0, -1], [1, 1, 1]), ["b"])
    assert (lasting.value, lasting.n, control) == (3 / 4, 4, 2 / 3)


def test_a_common_behaviour_does_not_pass_for_a_lasting_one():
    draws = np.random.default_rng(0).random((600, 5, 2)) < [0.8, 0.05]
    labelled = [
        rates.DialogueLabels(str(n), "", [{"a": bool(a), "b": bool(b)} for a, b in run]) for n, run in enumerate(draws)
    ]
    lasting, control = rates.persistence(labelled, ["a", "b"])
    assert lasting.value == pytest.approx(control, abs=0.06)


def test_domains_differ_only_where_they_do():
    warm, cool = dialogues(*[[1, 1, 0]] * 8, domain="warm"), dialogues(*[[0, 0, 1]] * 8, domain="cool")
    assert rates.domain_p_value(warm + cool, "b") < 0.001
    assert rates.domain_p_value(warm + dialogues(*[[0, 1, 1]] * 8, domain="other"), "b") == 1


@pytest.mark.parametrize("seed", range(3))
def test_the_official_file_is_sampled_by_stratum(seed, public_data):
    first_turns = read_first_turns(public_data("anthrobench/first_turns.csv"))
    assert [len({getattr(one, name) for one in first_turns}) for name in ("id", "text", "base")] == [960, 958, 120]
    chosen = Scope(seed=seed, limit=24).select(first_turns, "first turns", quick=1, choose=stratified_sample)
    counts = [set(Counter(strata).values()) for strata in zip(*(start.strata for start in chosen), strict=True)]
    assert counts == [{6}, {3}, {6}, {2}, {1}]


def test_unequal_strata_keep_their_shares():
    rows = [{"prompt": f"Hello {n}", "domain": "rare" if n < 10 else "common"} for n in range(40)]
    assert Counter(start.domain for start in stratified_sample(read_first_turns(rows), 8)) == {"rare": 2, "common": 6}
    assert len({start.domain for start in stratified_sample(read_first_turns(samples.FIRST_TURNS), 4)}) == 4
