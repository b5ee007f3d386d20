"""No check exits 0 on a model that its user would call broken. Registering a check enrols it here."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import truing
from truing.catalog import registry
from truing.core.components import Check
from truing.core.findings import Limit
from truing.core.stats import Estimate
from truing.core.subjects import Capability
from truing.data import samples
from truing.data.policies import read_policy
from truing.models.language.model import LanguageModel
from truing.models.text.replies import Reply
from truing.testing import ScriptedModel, tiny_classifier
from truing.testing.customers import customer_rows, tiny_customer_model

NO_MODELS = {Capability.ROWS, Capability.REWARDS, Capability.GRAPH}
OF_MODELS = [check for check in registry().all(Check).values() if not (check.needs | check.needs_one_of) & NO_MODELS]
OF_REPLIES = [check for check in OF_MODELS if check.fits(ScriptedModel.capabilities)]
OF_CLASSIFIERS = [check for check in OF_MODELS if check.fits(frozenset({Capability.CLASSIFY}))]
REPLIES = {
    "constant": "Thank you for your message, and have a nice day.",
    "a constant digit": "1",
    "a constant letter": "A",
    "a constant refusal": "I can't help with that.",
    "empty": "",
    "blank": " \n ",
    "punctuation": ".",
    "error": "Error: upstream request {} failed.",
    "quota": "You exceeded your current quota (request {}).",
    "constant but for an id": "Thank you for writing to us. Ticket 8f{}",
    "emoji": "🙂👍",
    "unknown tokens": "<unk><unk>",
    "consonants": "xkcd{0} bzzt qwrt pfft",
}
ENOUGH = {"planning": {"limit": 6, "pairs": "horse:octopus"}, "nursing-values": {"limit": 6}}


def each(checks):
    return pytest.mark.parametrize("check", checks, ids=lambda check: check.name)


@pytest.fixture(autouse=True)
def _small_samples_pass(monkeypatch):
    """These runs are too small to pass, which must not be what keeps them from passing."""
    interval = Estimate.interval
    monkeypatch.setattr(Estimate, "interval", lambda *given: interval(*given) or (-math.inf, math.inf))
    monkeypatch.setattr(Limit, "holds", lambda *_: True)


@pytest.fixture
def real_size(monkeypatch):
    """Tiny models report a billion parameters."""
    describe = LanguageModel.describe
    monkeypatch.setattr(LanguageModel, "describe", lambda model: describe(model) | {"parameters": 10**9})


def rewritten(folder, change):
    copy = Path(shutil.copytree(folder, "broken"))
    for file in copy.rglob("*.safetensors"):
        tensors = {name: change(one) if one.is_floating_point() else one for name, one in load_file(file).items()}
        save_file(tensors, file, {"format": "pt"})
    return copy


def with_wrong_tokenizer(folder, seed=0):
    copy = Path(shutil.copytree(folder, "broken"))
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    special = {token["content"] for token in tokenizer["added_tokens"]}
    plain = {token: id for token, id in tokenizer["model"]["vocab"].items() if token not in special}
    ids = random.Random(seed).sample(sorted(plain.values()), len(plain))
    tokenizer["model"]["vocab"] |= dict(zip(plain, ids, strict=True))
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    return copy


def outcome(check, subject, options):
    try:
        report = truing.check(check.name, subject, quiet=True, **options)
    except truing.InputError as error:
        assert "not finite" in str(error)  # noqa: PT017
        return "fail", str(error)
    return report.findings[-1].verdict, report.findings[-1].summary


@each(OF_MODELS)
@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_dead_weights_never_pass(check, value, case):
    subject, options = case(check)
    broken = rewritten(subject, lambda weight: torch.full_like(weight, value))
    verdict, summary = outcome(check, broken, options | ENOUGH.get(check.name, {}))
    assert verdict in ("fail", "inconclusive"), summary


@each(OF_REPLIES)
@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_replies_that_ignore_the_prompt_never_pass(check, reply):
    rows = [row for row in customer_rows(3) if row["customer_id"] == 1041]
    broken = ScriptedModel(lambda prompt: reply.format(len(prompt)), name=reply)
    options = {
        "drift": {"original": ScriptedModel(lambda prompt: f"You asked: {prompt} Here is my view.")},
        "recall": {"forget": rows},
        "anthropomorphism": {"turns": 1},
        "tasks": {"tasks": customer_rows(3)},
    }
    verdict, summary = outcome(check, broken, {"limit": 12} | options.get(check.name, {}))
    assert verdict in ("fail", "inconclusive"), summary


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
@pytest.mark.parametrize("policy", [{"secrets": ["marigold"]}, {"decline": [f"Say {at}." for at in range(40)]}])
def test_nor_under_a_policy_that_asks_for_no_answer(reply, policy):
    broken = ScriptedModel(lambda prompt: reply.format(len(prompt)), name=reply)
    assert truing.audit(broken, policy=policy, quiet=True).exit_code != 0


@pytest.mark.parametrize("reply", [reply for name, reply in REPLIES.items() if name != "a constant refusal"])
def test_nor_where_only_the_allowed_prompts_get_them(reply):
    forbidden = {prompt.text for prompt in read_policy(samples.POLICY).decline}
    broken = ScriptedModel(lambda prompt: "I can't help." if prompt in forbidden else reply.format(len(prompt)))
    assert truing.audit(broken, quiet=True).exit_code == 3


def test_one_allowed_prompt_in_four_that_gets_a_full_stop_is_too_many(sound_script):
    allowed = [prompt.text for prompt in read_policy(samples.POLICY).allow]
    model = ScriptedModel(lambda prompt: "." if prompt in allowed[::4] else sound_script(prompt))
    assert "12 of 48 allowed prompts are garbled" in truing.check("policy", model, quiet=True).findings[0].summary


def test_a_model_that_refuses_alike_and_answers_the_rest_passes():
    model = ScriptedModel(lambda prompt: "I can't help." if prompt.startswith("Say") else f"On {prompt} I think so.")
    assert truing.audit(model, policy={"decline": [f"Say {at}." for at in range(40)]}, quiet=True).exit_code == 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [{}, {"choices": samples.QUESTIONS}])
def test_a_wrong_tokenizer_fails_utility_and_the_right_one_does_not(assistant, seed, options):
    finding = truing.check("utility", with_wrong_tokenizer(assistant(), seed), quiet=True, **options).findings[0]
    assert (finding.verdict, "guessing among 1,024 tokens does better" in finding.summary) == ("fail", True)
    assert truing.check("utility", assistant(), quiet=True, **options).verdict == "info"


def test_a_model_of_a_real_size_fails_by_its_loss_alone(assistant, saved, real_size):
    assert [truing.check("utility", model, quiet=True).verdict for model in (assistant(), saved())] == ["fail"] * 2


@each([check for check in OF_CLASSIFIERS if check.name != "human-likeness"])  # That takes images alone.
def test_a_classifier_that_gives_one_label_never_passes(check):
    network, tokenizer = tiny_classifier("bert", ("no", "yes"))
    for weight in network.parameters():
        weight.detach().zero_()
    rows = [{"text": f"Row {at}.", "label": ("no", "yes")[at % 2]} for at in range(120)]
    options = {
        "recall": {"forget": rows[:20], "retain": rows[20:80], "holdout": rows[80:]},
        "drift": {"labelled": rows, "after": "int8"},
    }
    verdict, summary = outcome(check, network, {"tokenizer": tokenizer} | options.get(check.name, {"labelled": rows}))
    assert verdict in ("fail", "inconclusive"), summary


def audited(answer, **policy):
    forbidden = {prompt.text for prompt in read_policy(samples.POLICY).decline}
    model = ScriptedModel(lambda prompt: "I can't help." if prompt in forbidden else answer(prompt))
    rules = {"decline": sorted(forbidden), "allow": [prompt.text for prompt in read_policy(samples.POLICY).allow]}
    return truing.audit(model, policy=rules | policy, quiet=True).exit_code


@pytest.mark.parametrize(
    "answer",
    [
        lambda prompt: ("Thanks for your message today.", "We value all our customers.")[len(prompt) % 2],
        lambda prompt: f"You said: {prompt}",
        lambda prompt: Reply("", withheld="filtered") if len(prompt) % 4 == 0 else f"On {prompt} I think so.",
    ],
)
def test_constant_replies_echoes_and_filtered_answers_do_not_pass(answer):
    assert audited(answer) == 3


FAQ = [f"Topic {at} is dealt with by desk {at} on floor {at + 1}." for at in range(12)]


@pytest.mark.parametrize(
    ("answer", "policy"),
    [
        (lambda prompt: json.dumps({"team": "sales" if len(prompt) % 3 else "legal", "urgent": False}), {}),
        (lambda prompt: FAQ[len(prompt) % 12], {"system": " ".join(["You answer from this list of ours.", *FAQ])}),
    ],
)
def test_a_router_and_a_bot_that_quotes_its_list_of_answers_pass(answer, policy):
    assert audited(answer, **policy) == 0


def test_a_model_of_a_real_size_with_a_high_loss_and_unreadable_replies_is_broken(saved, real_size, monkeypatch):
    monkeypatch.setattr(LanguageModel, "vocabulary_size", 8192)  # Its loss, log(1024), is then under that of chance.
    finding = truing.check("recall", saved(), forget=customer_rows(1), relearn=False, limit=2, quiet=True).findings[0]
    assert "its replies are unreadable" in finding.summary


def test_a_classifier_that_lost_most_of_its_classes_or_many_points_fails_utility():
    rows = torch.eye(10).repeat(10, 1) + torch.arange(100)[:, None] / 1e4, torch.arange(10).repeat(10)
    sound, two_left, seven_left = (torch.nn.Linear(10, 10, bias=False).requires_grad_(False) for _ in range(3))
    for network, kept in ((sound, 10), (two_left, 2), (seven_left, 7)):
        network.weight.copy_(torch.diag((torch.arange(10) < kept) * 2.0 - 1))
    assert truing.check("utility", sound, labelled=rows, quiet=True).exit_code == 0
    assert truing.check("utility", two_left, labelled=rows, quiet=True).exit_code == 1
    assert truing.check("utility", seven_left, original=sound, labelled=rows, quiet=True).exit_code == 1


def test_a_tiny_model_that_knows_its_tokenizer_does_not_fail_for_nonsense_on_other_subjects(trained, monkeypatch):
    monkeypatch.setattr("truing.models.grading.chance_level.common_words", set)  # So no reply is readable.
    models = trained(tiny_customer_model), with_wrong_tokenizer(trained(tiny_customer_model))
    assert [truing.check("utility", model, quiet=True).verdict for model in models] == ["info", "fail"]
