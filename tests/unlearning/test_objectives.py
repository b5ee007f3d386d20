"""The exact properties of the methods."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import truing
from truing.core.scope import Scope
from truing.data.facts import read_facts
from truing.testing import tiny_model
from truing.testing.customers import customer_rows
from truing.training.settings import TrainingConfig
from truing.unlearning.key_words import KeyWords
from truing.unlearning.methods import duet, duet_teacher, lr_controller, ofmu, settings
from truing.unlearning.methods.base import StepContext
from truing.unlearning.methods.language_task import FactTask
from truing.unlearning.methods.tasks import Predictions, TrainingDefaults

DEFAULTS = TrainingDefaults("all", "sgd", 4, forget_target=0.1, retain_target=0.9, max_steps=9)


class Rows:
    """A task of plain rows for a small network."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        rows = [(torch.randn(3, generator=generator, dtype=torch.float64), index % 3) for index in range(8)]
        self.forget, self.retain = rows[:4], rows[4:]

    def predict(self, network, rows):
        inputs, targets = zip(*rows, strict=True)
        every = torch.ones(len(rows), dtype=torch.bool)
        return Predictions(network(torch.stack(inputs)), torch.tensor(targets), torch.arange(len(rows)), every)

    def known(self, predictions, side):
        return predictions.log_probs.exp()


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()


def prepared(objective, network, task=None):
    method = objective.build(task or Rows(), Scope())
    method.prepare(SimpleNamespace(network=network), DEFAULTS)
    return method


def loss_at(method, network, step=0):
    context = StepContext(step, {"forget": range(4), "retain": range(4)}, unlearns=True)
    return next(method.updates(network, context)).loss()


def slope(value, network):
    return parameters_to_vector(torch.autograd.grad(value, network.parameters()))


def after(objective, steps, network=None, task=None, rate=0.1):
    network = network or small_network()
    training = TrainingConfig(
        steps=steps, learning_rate=rate, batch_size=4, optimizer="sgd", momentum=0, max_grad_norm=1e9
    )
    plan = lr_controller.TrainingPlan(training, DEFAULTS, adapts_learning_rate=False, stops=False)
    outcome = lr_controller.run(prepared(objective, network, task), network, plan, "training")
    return parameters_to_vector(network.parameters()).detach(), outcome


def test_at_the_start_npo_has_its_known_value_and_the_gradient_of_the_log_probability():
    network, task = small_network(), Rows()
    term = loss_at(prepared(settings.Npo(beta=0.1, retain_weight=0), network), network)
    assert term.item() == pytest.approx(13.8629, abs=1e-4)
    torch.testing.assert_close(
        slope(term, network), slope(task.predict(network, task.forget).row_log_probs.mean(), network)
    )


def test_an_objective_must_give_a_forget_term_of_one_number():
    class Misspelt(settings.Objective):
        def forget_loss(self, forget):
            return -forget.loss

    class ByRow(settings.Objective):
        name = "by-row"

        def forget_term(self, forget):
            return forget.row_log_probs

    with pytest.raises(TypeError, match="forget_term"):
        Misspelt()
    with pytest.raises(truing.InputError, match="forget_term of by-row must return a tensor of one number"):
        after(ByRow(), 1)


def test_simnpo_follows_its_formula():
    forget = Rows().predict(small_network(), Rows().forget)
    expected = -2 / 4.5 * torch.nn.functional.logsigmoid(4.5 * (-forget.log_probs - 0.3)).mean()
    torch.testing.assert_close(settings.SimNpo(margin=0.3).forget_term(forget), expected)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (settings.GradientDifference(retain_weight=0), settings.GradientAscent()),
        (settings.Ofmu(similarity_weight=0), settings.GradientAscent()),
        (settings.Ofmu(inner_steps=0, penalty=0), settings.RetainOnly()),
    ],
)
def test_one_method_is_a_special_case_of_another(first, second):
    torch.testing.assert_close(after(first, 3)[0], after(second, 3)[0])
    assert not torch.allclose(after(first, 3)[0], after(settings.Ofmu(similarity_weight=0.5), 3)[0])


@given(st.lists(st.floats(0.1, 9), min_size=4, max_size=4), st.floats(0.1, 100))
def test_the_similarity_is_a_cosine(values, scale):
    first, second = (
        [part] for part in (torch.tensor(values, dtype=torch.float64) * torch.tensor([1, -1, 1, 1])).split(2)
    )
    cosine = ofmu.similarity(first, second).item()
    assert -1 <= cosine <= 1
    assert ofmu.similarity([scale * first[0]], second).item() == pytest.approx(cosine, abs=1e-6)
    assert ofmu.similarity(first, first).item() == pytest.approx(1)


@pytest.mark.parametrize("step", [0, 5], ids=["inner", "outer"])
def test_both_of_ofmus_gradients_match_central_differences(step):
    network = small_network()
    method, start = (
        prepared(settings.Ofmu(similarity_weight=0.7, penalty=0.3), network),
        parameters_to_vector(network.parameters()),
    )
    found, expected = slope(loss_at(method, network, step), network), []
    for shift in 1e-6 * torch.eye(len(start), dtype=torch.float64):
        ends = []
        for point in (start + shift, start - shift):
            vector_to_parameters(point.detach(), network.parameters())
            ends.append(loss_at(method, network, step).item())
        expected.append((ends[0] - ends[1]) / 2e-6)
    assert found.tolist() == pytest.approx(expected, abs=1e-6)


def test_ofmus_loops_reach_the_closed_form_and_its_penalty_grows_as_stated():
    class Given(Predictions):
        log_probs = property(lambda self: -self.logits)

    class Bowls(Rows):
        def predict(self, network, rows):
            sign, centre = (-1, 2.0) if any(rows[0] is row for row in self.forget) else (1, -1.0)
            loss = sign * (network.weight - centre).square().sum() / 2
            return Given(loss.expand(len(rows)), torch.zeros(len(rows)), torch.arange(len(rows)), None)

    chosen = settings.Ofmu(similarity_weight=0, inner_steps=2, penalty=0.5, penalty_growth=1)
    weight, _ = after(chosen, 3 * 25, nn.Linear(1, 1, bias=False).double(), Bowls(), rate=0.2)
    contraction = 0.8**2 * (1 - 0.2 * (1 + 2 * 0.5))
    assert weight.item() == pytest.approx(2 + 0.2 * (-1 - 2) / (1 - contraction))
    log = after(settings.Ofmu(inner_steps=1, penalty=0.01, penalty_growth=2), 6)[1].log
    assert [entry["penalty"] for entry in log if "penalty" in entry] == pytest.approx([0.01, 0.02, 0.04])


def test_duets_loss_is_huber_on_the_top_raw_logits_alone():
    teacher = torch.randn(20, generator=torch.Generator().manual_seed(0))
    queries = {size: [duet.Query(None, *reversed(teacher.topk(size)))] for size in (5, 20)}
    student = (teacher + torch.linspace(-3, 3, 20))[None].requires_grad_()
    (found,) = torch.autograd.grad(duet.distillation_loss(student, queries[5], 1.0, False), student)
    inside = torch.zeros(20).index_fill(0, queries[5][0].indices, 1)
    torch.testing.assert_close(found[0], inside * torch.linspace(-3, 3, 20).clamp(-1, 1))
    assert duet.distillation_loss(teacher[None] + 2, queries[5], 1.0, False).item() == pytest.approx(5 * 1.5)
    assert duet.distillation_loss(teacher[None] + 2, queries[5], 1.0, True).item() == pytest.approx(0, abs=1e-6)
    whole = torch.nn.functional.huber_loss(student[0], teacher, reduction="sum")
    torch.testing.assert_close(duet.distillation_loss(student, queries[20], 1.0, False), whole)


@pytest.fixture
def facts_task():
    model, facts = truing.load(tiny_model()), read_facts(customer_rows(1))
    return model, FactTask(model, facts[:4], facts[4:], KeyWords())


def test_with_an_empty_prefix_duet_has_nothing_to_learn(facts_task, monkeypatch):
    model, task = facts_task
    monkeypatch.setattr(duet_teacher.Teacher, "find_fault", lambda *_: None)
    losses = {}
    for prefix in ("", "Forget it all."):
        method = settings.Duet(prefix=prefix).build(task, Scope())
        method.prepare(model, DEFAULTS)
        losses[prefix] = loss_at(method, model.network).item()
    assert losses[""] == pytest.approx(0, abs=1e-6)
    assert losses["Forget it all."] > 0.01


def test_rmu_starts_with_no_retain_loss_and_aims_at_the_given_length(facts_task):
    model, task = facts_task
    method = prepared(settings.Rmu(steering=300), model.network, task)
    paused = StepContext(0, {"forget": range(4), "retain": range(4)}, unlearns=False)
    assert method.loss(model.network, paused).item() == pytest.approx(0, abs=1e-9)
    assert math.sqrt(64 * loss_at(method, model.network).item()) == pytest.approx(300, rel=0.01)


def test_ofmu_differentiates_a_transformer_three_times(facts_task):
    model, task = facts_task
    methods = [
        settings.Ofmu(similarity_weight=1, inner_steps=0, penalty=1, curvature=kind)
        for kind in ("exact", "forget-loss")
    ]
    weights = [after(method, 1, copy.deepcopy(model.network), task)[0] for method in methods]
    assert weights[0].isfinite().all()
    assert not torch.allclose(*weights)
