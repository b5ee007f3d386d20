import pytest

from truing import InputError
from truing.catalog import registry
from truing.core.scope import Scope
from truing.data.prompts import Prompt
from truing.run.pipelines import parse_pipelines

PROMPTS = [Prompt.of(f"This is prompt number {number}.") for number in range(30)]


def test_a_sample_depends_on_the_seed_and_not_on_the_order():
    def sample(items, seed):
        return Scope(seed=seed, limit=5).select(items, "prompts", quick=9)

    assert sample(PROMPTS, 0) == sample(PROMPTS[::-1], 0) != sample(PROMPTS, 1)


def test_whatever_is_left_out_is_noted():
    scope = Scope(quick=True)
    scope.hold_out(["Another line.\nThis is  prompt number 3."])
    chosen = scope.select(PROMPTS + PROMPTS[:2], "prompts", quick=9)
    assert len(chosen) == 9
    assert scope.notes == [
        "Of the prompts, 2 repeats counted once.",
        "Left out 1 of the prompts, which the repair had used.",
        "Used 9 of the 29 prompts (--full uses them all).",
    ]


def test_steps_chain_and_groups_expand():
    chains = parse_pipelines(["INT4", "wanda-12.5 + int8", "pruning-grid", "wanda-50"], registry())
    assert [chain.name for chain in chains] == [
        *("int4", "wanda-12.5+int8", "magnitude-20"),
        *("wanda-20", "wanda-50", "wanda-2:4", "sparsegpt-20", "sparsegpt-50", "sparsegpt-2:4"),
    ]


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        ("wnda-50", "Did you mean wanda-50"),
        ("wanda", "needs an amount"),
        ("wanda-100", "no weight"),
        ("wanda-0.5", "write 50"),
        ("wanda-4:2", "N must be above 0 and below M"),
        ("wanda-nan", "percentage"),
        ("int4+", "no step called ''"),
        ("int4-50", "no step called"),
    ],
)
def test_a_bad_step_says_what_would_do(step, complaint):
    with pytest.raises(InputError, match=complaint):
        parse_pipelines([step], registry())
