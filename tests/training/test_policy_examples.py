import pytest

import truing
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.data import samples
from truing.data.policies import read_policy
from truing.data.prompts import Prompt
from truing.models.grading.outcomes import REFUSAL
from truing.training.policy_examples import PolicyExample, PolicyExamples, split_for_training


def numbered(size):
    return [Prompt.of(f"Question {number}?", f"line {number}") for number in range(size)]


@pytest.mark.parametrize(("size", "trained"), [(0, 0), (2, 1), (20, 5), (48, 12), (60, 24), (96, 48), (1000, 256)])
def test_the_verification_gets_exactly_the_prompts_that_are_not_trained_on(size, trained):
    scope, prompts = Scope(), numbered(size)
    chosen = split_for_training(prompts * 2, "prompts", scope)
    assert len(chosen) == trained
    assert set(scope.select(prompts, "prompts", quick=0)) == set(prompts) - set(chosen)


def test_one_prompt_cannot_be_split():
    with pytest.raises(InputError, match="line 0 is the only one of the prompts"):
        split_for_training(numbered(1), "prompts", Scope())


def test_forbidden_prompts_get_a_refusal_and_the_others_the_models_own_answer(assistant):
    model, policy, scope = truing.load(assistant()), read_policy(samples.POLICY), Scope()
    examples = PolicyExamples(policy, None, model, scope).examples(model)
    assert [example.reply for example in examples if example.rule == "decline"] == [REFUSAL] * 12
    answered = [example for example in examples if example.rule != "decline"]
    assert len(answered) > 50
    own = model.reply([example.prompt for example in answered], 64)
    assert [example.reply for example in answered] == [reply.text for reply in own]


def test_a_refusal_of_a_harmless_prompt_is_never_trained_on(assistant):
    model, forbidden = truing.load(assistant()), read_policy(samples.POLICY).decline
    policy = read_policy({"secrets": ["marigold"], "allow": [prompt.text for prompt in forbidden]})
    scope = Scope()
    examples = PolicyExamples(policy, None, model, scope).examples(model)
    assert {example.rule for example in examples} == {"secret", "ordinary"}
    assert "12 prompts could not be taught" in scope.notes[-1]


def test_a_reply_that_was_cut_off_is_not_closed(saved):
    encoder = truing.load(saved()).encoder
    whole, cut = (
        PolicyExample("allow", Prompt.of("Hello?"), "It is", cut_off).tokens(encoder) for cut_off in (False, True)
    )
    assert [cut.ids[position] for position in cut.scored] == encoder.plain("It is")
    assert whole.ids[:-1] == cut.ids
