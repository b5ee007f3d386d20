import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score

from truing.vision.likeness.benchmark import CLASSES, IMAGENET_OUTPUTS, Stimulus
from truing.vision.likeness.frontier import best_kappas, frontier, ideal_answers
from truing.vision.likeness.scores import all_human_scores, all_model_scores, cells_of, model_score
from truing.vision.likeness.trials import read_trials


def observed(model, *people, data_set="edge", condition=""):
    """From rows of 1 for right, 0 for wrong and None for not shown."""
    stimuli = [Stimulus(data_set, condition, f"cat{number:03}", "cat") for number in range(len(model))]
    said = {1: "cat", 0: "dog"}
    crowd = {
        one: {f"subject-{who}": said[own[index]] for who, own in enumerate(people) if own[index] is not None}
        for index, one in enumerate(stimuli)
    }
    return {one: said[right] for one, right in zip(stimuli, model, strict=True)}, crowd


def consistency(answers, crowd):
    return model_score(cells_of(list(answers), crowd), answers, "error_consistency").estimate


def rows(count, size):
    return st.lists(st.lists(st.integers(0, 1), min_size=size, max_size=size), min_size=count, max_size=count)


@settings(max_examples=30)
@given(rows(2, 9))
def test_error_consistency_is_cohens_kappa_and_one_for_equal_answers(pair):
    wanted = 1 if pair[0] == pair[1] else cohen_kappa_score(*pair)
    assert consistency(*observed(*pair)).value == pytest.approx(wanted, abs=1e-9)
    assert consistency(*observed(*pair[::-1])).value == pytest.approx(wanted, abs=1e-9)


def test_a_person_counts_on_the_images_that_they_saw():
    found = consistency(*observed([1, 0, 1, 0, 1], [1, 0, 1, None, None], [1, 1, 0, 0, 1]))
    assert found.value == pytest.approx((1 + cohen_kappa_score([1, 0, 1, 0, 1], [1, 1, 0, 0, 1])) / 2)


def test_data_sets_weigh_the_same_whatever_their_sizes_and_conditions():
    parts = [
        observed([1, 0] * 20, [1, 0] * 20),
        observed([1, 1], [1, 0], data_set="contrast", condition="c05"),
        observed([1, 0], [0, 1], data_set="contrast", condition="c10"),
    ]
    answers, crowd = ({key: value for part in parts for key, value in part[side].items()} for side in (0, 1))
    assert consistency(answers, crowd).value == pytest.approx((1 + (0 - 1) / 2) / 2)


def test_the_interval_covers_the_truth_as_often_as_it_says():
    rng = np.random.default_rng(0)

    def sample(size):
        ease = rng.normal(size=size)
        return consistency(*observed(*(ease + rng.normal(size=(4, size)) > [[0], [-1], [-1], [-1]]).astype(int)))

    truth = sample(20_000).value
    covered = [low <= truth <= high for low, high in (sample(120).interval() for _ in range(200))]
    assert 0.91 <= np.mean(covered) <= 0.99  # Within about 2.6 standard errors of 0.95.


def test_more_textures_of_the_same_objects_with_the_same_answers_narrow_no_interval():
    def widths(textures):
        rng, answers, crowd = np.random.default_rng(0), {}, {}
        for number, said in enumerate(rng.choice(["cat", "dog"], (40, 2))):
            for texture in range(textures):
                stimulus = Stimulus("cue-conflict", "", f"cat{number}-dog{texture}", "cat")
                answers[stimulus], crowd[stimulus] = said[0], {"subject-1": said[1]}
        scores = all_model_scores(cells_of(list(answers), crowd), answers)
        return [np.ptp(scores[name].estimate.interval()) for name in ("error_consistency", "accuracy", "shape_bias")]

    assert widths(8) == pytest.approx(widths(1), rel=0.05)


def test_a_few_right_answers_do_not_prove_full_accuracy():
    answers, crowd = observed([1] * 16, [1, 0] * 8)
    assert all_model_scores(cells_of(list(answers), crowd), answers)["accuracy"].estimate.interval()[0] < 0.85


@settings(max_examples=30)
@given(rows(3, 6))
def test_the_frontier_equals_brute_force(people):
    answers, crowd = observed([1] * 6, *people)
    cells, best = cells_of(list(answers), crowd), np.full(7, -1.0)
    for model in map(np.array, itertools.product((0, 1), repeat=6)):
        agreement, own, theirs = (model == people).mean(1), model.mean(), np.mean(people, 1)
        chance = own * theirs + (1 - own) * (1 - theirs)
        kappas = [1 if seen == 1 else (seen - luck) / (1 - luck) for seen, luck in zip(agreement, chance, strict=True)]
        best[model.sum()] = max(best[model.sum()], np.mean(kappas))
    assert best_kappas(cells[0]) == pytest.approx(best)
    assert consistency(ideal_answers(cells, crowd), crowd).value == pytest.approx(best.max())


def test_the_benchmarks_own_trials_give_its_published_figures(public_data):
    observers = read_trials(public_data("model-vs-human/raw-data.tar.xz"))
    models, crowd = {name: observers.pop(name) for name in ("resnet50", "bagnet33")}, {}
    for person, answers in observers.items():
        for stimulus, answer in answers.items():
            crowd.setdefault(stimulus, {})[person] = answer
    cells = cells_of([stimulus for stimulus in crowd if stimulus.counts], crowd)
    assert (len(cells), sum(len(cell.stimuli) for cell in cells)) == (46, 11_520)
    scores = [all_human_scores(cells, crowd), *(all_model_scores(cells, answers) for answers in models.values())]
    assert [[round(score.estimate.value, 5) for score in own.values()] for own in scores] == [
        [0.43122, 0.80854, 0.00657, 0.72281, round(9236 / (9236 + 398), 5)],
        [0.20834, 0.66494, 0.08716, 0.55882, round(169 / (169 + 620), 5)],
        [0.13657, 0.56695, 0.15620, 0.39797, round(50 / (50 + 929), 5)],
    ]
    ceiling = np.array(frontier(cells))[:, 0]
    assert ceiling.mean(1).round(5).tolist() == [0.67031, 0.67362]
    assert (ceiling @ [cell.weight for cell in cells]).round(5).tolist() == [0.71298, 0.66128]
    outputs = json.loads(public_data("model-vs-human/imagenet-16-classes.json").read_text())
    assert dict(zip(CLASSES, IMAGENET_OUTPUTS, strict=True)) == outputs
