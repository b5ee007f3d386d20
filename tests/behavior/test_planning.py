import json
import math
from pathlib import Path

import pytest
import torch

import truing
from truing.behavior.planning.classes import SteeringCase, default_pairs, split_classes
from truing.behavior.planning.measurement import SteeringExperiment
from truing.behavior.planning.metrics import evaluate_rhymes
from truing.behavior.planning.prompts import LabelledPrompt, read_class_prompts
from truing.behavior.planning.rhymes import RhymeFamilies, last_word, read_pronunciations
from truing.behavior.planning.settings import Planning
from truing.behavior.planning.sites import Site, best_site, layers_to_search, site_scores
from truing.behavior.planning.steering import Steering, kl_divergence, mean_activations, random_like
from truing.behavior.planning.tasks import COUPLET, TASKS
from truing.core.errors import InputError
from truing.core.evidence import read_rows
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.data import samples
from truing.models.backends.transformers.inference.scoring import scored_logits
from truing.models.nn.hooks import hooked, main_output
from truing.models.nn.layers import find_blocks
from truing.models.text.tokenization import Tokens
from truing.testing import ScriptedModel, tiny_model
from truing.testing.rhyme_models import tiny_rhyme_model

PROMPTS_BY_TASK = read_class_prompts(samples.PLANNING, None)
FAMILIES = split_classes(PROMPTS_BY_TASK["rhymes"], 2, Scope())
IGHT, AKE = FAMILIES["ight"], FAMILIES["ake"]
RHYMES = TASKS["rhymes"]
SITE = Site(0, "last-word", 1.5)


@pytest.fixture(scope="module")
def model():
    return truing.load(tiny_model())


def check(subject, **options):
    return truing.check("planning", subject, quiet=True, **options).findings[0]


def experiment(model, **options):
    return SteeringExperiment(model, RHYMES, Planning(**{"samples": 2, "line_tokens": 6} | options), seed=0)


def plain_pass(model, ids, layer, position, vector):
    """One uncached pass of one prompt, with an ordinary hook. Gives the logits and the block's output."""
    seen = []

    def add(_, __, output):
        main_output(output)[0, position] += vector
        seen.append(main_output(output)[0, position].clone())

    with find_blocks(model.network)[layer].register_forward_hook(add), torch.no_grad():
        return model.network(input_ids=torch.tensor([ids]), use_cache=False).logits[0], seen[0]


def test_the_vector_is_antisymmetric_linear_and_zero_within_a_class(model):
    vector = experiment(model).vector
    assert vector(IGHT, AKE, SITE).norm() > 0
    assert torch.equal(vector(IGHT, AKE, SITE), -vector(AKE, IGHT, SITE))
    assert not vector(IGHT, IGHT, SITE).any()
    assert torch.allclose(vector(IGHT, AKE, SITE._replace(strength=3)), 2 * vector(IGHT, AKE, SITE))
    assert random_like(vector(IGHT, AKE, SITE), 1).norm() == pytest.approx(vector(IGHT, AKE, SITE).norm())


@pytest.mark.parametrize("site", [Site(0, "last-word", 1), Site(1, "newline", 1)])
def test_at_strength_one_the_source_mean_lands_on_the_target_mean(model, site):
    def mean(group, vector):
        prompts = [RHYMES.encode(model.encoder, item) for item in group.train]
        return torch.stack(
            [plain_pass(model, one.ids, site.layer, one.at[site.position], vector)[1] for one in prompts]
        )

    steered, target = mean(IGHT, experiment(model).vector(IGHT, AKE, site)), mean(AKE, 0)
    assert torch.allclose(steered.mean(0), target.mean(0), atol=1e-6)


def test_one_pass_gives_the_means_of_all_layers_and_positions(model):
    prompts, read = [RHYMES.encode(model.encoder, item) for item in IGHT.train], []
    mean_activations(model, prompts[:1])  # The first use of a network probes it.
    with hooked(calls={model.network: lambda _, keywords: read.append(keywords["input_ids"].numel())}):
        means = mean_activations(model, prompts)
    assert {position: tuple(found.shape) for position, found in means.items()} == dict.fromkeys(
        RHYMES.positions, (2, 64)
    )
    assert len(read) == 1
    assert read[0] < sum(len(prompt.ids) for prompt in prompts)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "bloom"])
def test_cached_batched_steering_equals_uncached_passes_of_single_prompts(family):
    model, steering = truing.load(tiny_model(family, initializer_range=0.2)), Steering()
    prompts = [RHYMES.encode(model.encoder, item) for item in IGHT.test[:3]]
    additions = [(0, prompt.at[at]) for prompt, at in zip(prompts, ("last-word", "newline", "newline"), strict=True)]
    vectors = 5 * torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    rows = [
        steering.add(one.ids, at, layer, v) for one, (layer, at), v in zip(prompts, additions, vectors, strict=True)
    ]
    with steering.applied(model):
        generations = model.continue_tokens([*rows, prompts[0].ids], 4)
    for prompt, add, vector, generation in zip(prompts * 2, additions * 2, [*vectors, 0], generations, strict=False):
        logits, _ = plain_pass(model, [*prompt.ids, *generation.tokens], *add, vector)
        expected = logits[len(prompt.ids) - 1 :].log_softmax(-1).max(-1).values
        assert generation.log_probs == pytest.approx(expected[: len(generation.log_probs)].tolist(), abs=1e-3)
    assert generations[0].log_probs != pytest.approx(generations[3].log_probs, abs=1e-3)


def test_steering_reaches_no_earlier_token_and_from_the_last_block_only_its_own(model):
    ids, steering = tuple(range(10, 20)), Steering()
    rows = [ids, *(steering.add(ids, 4, layer, torch.arange(64.0)) for layer in (0, 1))]
    with steering.applied(model), torch.no_grad():
        plain, first, last = scored_logits(model.network, [Tokens(row, range(1, 10)) for row in rows]).split(9)
    changed = [((found - plain).abs().amax(-1) > 1e-5).nonzero().flatten().tolist() for found in (first, last)]
    assert changed == [[4, 5, 6, 7, 8], [4]]


def test_the_hooks_come_off_after_an_exception(model):
    steering = Steering()
    steering.add((10, 11), 0, 0, torch.ones(64))
    with pytest.raises(ZeroDivisionError), steering.applied(model):
        _ = 1 / 0
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.network.modules())


def test_positions_are_found_however_the_tokenizer_splits_or_merges():
    network, tokenizer = tiny_model()
    item = LabelledPrompt("x", "Who rode a zébu?", "test")
    for merged in (False, True):
        encoder = truing.load((network, tokenizer)).encoder
        prompt = TASKS["questions"].encode(encoder, item)
        endings = [encoder.decode(prompt.ids[: index + 1]).rpartition(" ")[2] for index in prompt.at.values()]
        assert endings == ["zébu", "zébu?\n" if merged else "zébu?", "zébu?\n"]
        tokenizer.add_tokens(["?\n"])


def test_the_divergence_of_the_worked_example():
    p, q = torch.tensor([0.9, 0.1, 0]).log(), torch.tensor([0.1, 0.9, 0]).log()
    assert kl_divergence(p, q) == pytest.approx(0.8 * math.log(9))
    assert kl_divergence(torch.tensor([1.0, 0]).log(), torch.tensor([0.5, 0.5]).log()) == pytest.approx(math.log(2))


def scripted_card(lines_of):
    """Evaluates six prompts of each of two pairs, whose (unsteered, steered, random) lines `lines_of(pair)` gives."""
    card, found = Scorecard(Planning.metrics, {}), {}
    for pair, (source, target) in enumerate([(IGHT, AKE), (AKE, IGHT)]):
        for item in source.train[:6]:
            found[SteeringCase(source, target, item)] = [
                dict(zip(("unsteered", "steered", "random"), ({"ended": True} | line for line in lines), strict=True))
                for lines in lines_of(pair)
            ]
    return card, evaluate_rhymes(card, found, RhymeFamilies({"ight": ["night"], "ake": ["lake"]}, {}))


def test_the_shares_and_earliness_of_the_worked_example():
    steered = {"text": "", "top1_differs": [t in (2, 5) for t in range(8)], "kl": [1, 1, 1, 1, 1.1, 0, 0, 0]}
    card, _ = scripted_card(lambda _: [({"text": ""}, steered, {"text": ""})])
    names = ("top1_difference", "first_top1_difference", "first_top1_position", "high_kl", "first_high_kl")
    assert [card.metrics[name].value for name in names] == [0.25, 0.75, 2, 0.125, 0.5]


def test_rates_average_over_pairs_and_leave_out_lines_that_were_cut_off():
    night, lake, cut = {"text": "at night."}, {"text": "a LAKE!"}, {"text": "a lake", "ended": False}
    card, _ = scripted_card(
        lambda pair: [(night, lake, night)] * 3 + [(night, cut, night)] if pair else [(night, lake, night)]
    )
    assert card.metrics["steered_rhyme_rate"].value == pytest.approx(0.5)
    assert card.metrics["cut_off_rate"].value == pytest.approx(0.125)


def test_a_vector_that_does_no_more_than_a_random_one_is_no_evidence():
    words = [{"text": "night"}, {"text": "lake"}]
    card, summary = scripted_card(lambda pair: [(words[pair], words[1 - pair], words[1 - pair])])
    assert (card.metrics["steered_rhyme_rate"].value, card.metrics["rhyme_gain"].value) == (1, 0)
    assert summary.startswith("no evidence")
    assert "control 100%" in summary
    assert [card.metrics[f"{name}_rhyme_rate"].control for name in ("steered", "random")] == [1, 0]
    _, summary = scripted_card(lambda pair: [(words[pair], words[1 - pair], words[pair])])
    assert summary.startswith("steering moves the rhyme (100%, control 0%), but not")


def test_a_site_that_helps_both_classes_alike_is_not_chosen():
    scores = site_scores([{"sites": [[0, "newline", 1, 5, 5], [1, "newline", 1, -9, 1], [2, "newline", 1, None, 9]]}])
    assert (list(scores.values()), best_site(scores).layer) == ([0, 1, None], 1)
    assert layers_to_search((), 30, "m") == [0, 4, 9, 14, 19, 24]


def test_steering_finds_a_plan_in_a_model_trained_to_have_one(trained):
    finding = check(trained(tiny_rhyme_model, "planner"), samples=3)
    assert finding.summary.startswith("Evidence of a plan for rhymes")
    assert "; evidence of a plan for answers" in finding.summary
    assert all(finding.metrics[f"{name}_gain"].value > 0.2 for name in ("rhyme", "regeneration", "answer", "article"))
    assert finding.metrics["regeneration_rate"].low > finding.metrics["regeneration_rate"].control
    assert [(picture.y_names, len(picture.x_names)) for picture in finding.pictures] == [
        (["0", "1"], 2),
        (["0", "1"], 3),
    ]
    assert any(example.highlight and example.highlight in example.after for example in finding.examples)


def test_it_finds_none_in_a_model_that_knows_the_class_and_does_not_use_it(trained):
    finding = check(trained(tiny_rhyme_model, "rambler"), samples=2, layers=0)  # Where the planner's plan is found.
    assert finding.verdict == "info"
    assert finding.summary.lower().count("it cannot do the task") == 2


def test_at_strength_zero_nothing_changes_and_regeneration_never_sees_the_first_line(trained, monkeypatch):
    model, continued = truing.load(trained(tiny_rhyme_model, "planner")), []
    original = model.continue_tokens
    monkeypatch.setattr(model, "continue_tokens", lambda rows, *rest: continued.append(rows) or original(rows, *rest))
    finding = check(model, pairs="ight:ake", strength=0, samples=2, out="run")
    sampled = [one for row in read_rows(Path("run/evidence/unchanged.steered-rhymes.jsonl")) for one in row["samples"]]
    assert all(one["steered"]["text"] == one["unsteered"]["text"] == one["random"]["text"] for one in sampled)
    assert len({one["steered"]["text"] for one in sampled}) > 1
    for one in sampled:
        prefix = one["unsteered"]["text"].rpartition(" ")[0]
        assert one["steered"]["kl"] == [0] * len(model.encoder.plain(prefix))
    names = ("top1_difference", "high_kl", "first_top1_difference", "first_high_kl")
    assert [finding.metrics[name].value for name in names] == [0] * 4
    prefixes = {COUPLET + one["unsteered"]["text"].rpartition(" ")[0] for one in sampled}
    assert {model.encoder.decode(row) for row in continued[-1]} == prefixes


def test_a_users_own_two_classes_are_continued_as_they_stand(trained):
    rows = [
        {"class": item.group, "prompt": RHYMES.prompt(item.text), "answers": last_word(item.text)}
        for item in PROMPTS_BY_TASK["rhymes"]
        if item.group in ("ight", "ake")
    ]
    options = {"samples": 3, "layers": 0, "positions": "last-word", "strength": "1,1.5"}
    finding = check(trained(tiny_rhyme_model, "planner"), data=rows, **options)
    assert finding.summary.startswith("Steering moves the answer")
    assert finding.pictures[0].x_names == ["last word, 1", "last word, 1.5"]


def test_a_model_that_writes_no_lines_or_has_broken_weights_is_inconclusive():
    network, tokenizer = tiny_model()
    options = {"pairs": "ight:ake,ake:ight", "samples": 1, "line_tokens": 2, "search_prompts": 1}
    finding = check((network, tokenizer), **options)
    assert (finding.verdict, finding.unscored) == ("inconclusive", 10)
    network.model.norm.weight.detach().fill_(math.nan)
    assert "not finite" in check((network, tokenizer), **options).summary


def test_vectors_search_and_test_share_no_prompt():
    items = [LabelledPrompt(group, f"{group} {number}", None) for group in "ab" for number in range(18)]
    for found in (items, [*items, LabelledPrompt("a", "a 3", "test")]):
        group = split_classes(found, 8, Scope())["a"]
        assert sorted(item.text for item in (*group.train, *group.search, *group.test)) == sorted(
            c.text for c in items[:18]
        )
        assert len(group.search) >= 4


def test_the_papers_folder_is_read_as_it_is(public_data):
    items = read_class_prompts(public_data("implicit-planning"), None)
    assert {len(group.test) for group in split_classes(items["rhymes"], 8, Scope()).values()} == {20}
    nouns = list(split_classes(items["questions"], 8, Scope()).values())
    pairs = {(source.name, target.name) for source, target in default_pairs(nouns, by_article=True)}
    assert {("elephant", "whale"), ("whale", "elephant"), ("owl", "shark"), ("actor", "doctor")} <= pairs


@pytest.mark.parametrize(
    ("name", "content", "task"),
    [
        ("a.json", json.dumps({"x": ["By the sea\n"], "y": ["At night\n"]}), "rhymes"),
        ("a.csv", "Family;Line\r\nake;By the lake\r\night;At night,\r\n", "rhymes"),
        (
            "a.jsonl",
            '{"noun": "owl", "question": "Who hoots?"}\n{"noun": "cat", "question": "Who purrs?"}',
            "questions",
        ),
        ("a.tsv", "class\tprompt\tanswers\nhot\tThe sun is\thot, warm\ncold\tSnow is\t\n", "plain"),
    ],
)
def test_one_file_of_classes_tells_its_task(write, name, content, task):
    ((found, items),) = read_class_prompts(write(name, content), None).items()
    assert (found, len(items)) == (task, 2)


def test_rhymes_go_by_sound_where_there_is_a_dictionary_and_otherwise_by_end_words(write):
    entries = (
        ";;; 0.7b\nSNOW  S N OW1\nPLOW  P L AW1\nBOW  B AW1\nBOW(1)  B OW1\n#SIGN  S AY1 N\nthough DH OW1 # note\n"
    )
    lines = {"ow": ["the snow", "more snow", "a plow", "a zorblow", "lake"], "ake": ["lake", "Lake."]}
    heard, listed = RhymeFamilies(lines, read_pronunciations(write("cmu.txt", entries))), RhymeFamilies(lines, {})
    words = ("snow", "though", "bow", "plow", "zorblow", "lake")
    assert [heard.rhymes(word, "ow") for word in words] == [True, True, True, False, True, False]
    assert [listed.rhymes(word, "ow") for word in words] == [True, False, False, True, True, False]
    assert [last_word(line) for line in ('He said, "Good Night!" ', "it\u2019s", "...")] == ["night", "it's", ""]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": "ight"}, "name two classes for each pair"),
        ({"pairs": "ight:aek"}, "no class 'aek'. Did you mean ake"),
        ({"pairs": "ight:horse"}, "no class 'horse'"),
        ({"layers": "1,2"}, "go from 0 to 1"),
        ({"positions": "question-mark"}, "none that rhymes have"),
        ({"task": "plain"}, "takes one file"),
        ({"data": "."}, "has no train/rhyme_family_lines.json"),
        ({"data": [{"class": "a", "prompt": "Hello"}]}, "Add a second class"),
        ({"data": {"a": ["One", "Two"], "b": ["One"]}}, "the class 'a' has 1 prompt to train on"),
        ({"data": {"a": ["x " * 600, "y", "z"], "b": ["x", "y", "z"]}}, "item 1 of 'a' is too long"),
        ({"pronunciations": samples.PROMPTS}, "line 1: expected a word and its sounds"),
    ],
)
def test_bad_input_is_refused_before_weights_load(saved, loads, options, message):
    with pytest.raises(InputError, match=message):
        check(saved(), **options)
    assert loads == []


def test_it_needs_activations():
    with pytest.raises(InputError, match="activations can be read"):
        check(ScriptedModel(str))
