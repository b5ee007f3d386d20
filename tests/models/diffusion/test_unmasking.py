"""The exact properties of the sampler, the bound and the loss."""

import itertools
import math
import random
from statistics import fmean

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import truing
from truing.data.documents import read_documents
from truing.data.prompts import Prompt
from truing.models.diffusion import likelihood, sampling
from truing.models.diffusion.forward import passes, takes_padding, token_log_probs
from truing.models.diffusion.sampling import Unmasker
from truing.models.diffusion.settings import Sampler
from truing.models.text.replies import Sampling
from truing.models.text.tokenization import Tokens
from truing.testing.diffusion_models import tiny_unmasker

# Large weights, so that each prediction depends on the rest of the reply.
NETWORK, TOKENIZER = tiny_unmasker(initializer_range=0.3)
NETWORK.requires_grad_(False)
MASK, END = TOKENIZER.mask_token_id, TOKENIZER.sep_token_id
PROMPT, PLANTED = (2, 9, 10, 3), tuple(range(20, 32))
ROW = Tokens.joined(PROMPT, PLANTED[:3])
SAMPLERS = [
    Sampler(12, steps, block, order)
    for steps, block in ((12, 12), (5, 12), (1, 12), (6, 4), (3, 4))
    for order in ("confidence", "random")
]


def written(sampler, seed, prefix=(), step=0, network=NETWORK, temperature=1.0):
    unmasker = Unmasker(sampler, MASK, {END})
    canvas = unmasker.start(PROMPT, seed, prefix, step)
    unmasker.finish(network, [canvas], Sampling(temperature))
    return canvas.reply


@settings(max_examples=30)
@given(st.sampled_from(SAMPLERS), st.integers(0, 99), st.integers(0, 12), st.data())
def test_what_stands_never_changes_and_the_steps_fill_every_mask(sampler, seed, prefix, data):
    step, states = data.draw(st.integers(0, sampler.steps)), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "passes", lambda net, rows, mask: states.extend(rows) or passes(net, rows, mask))
        reply = written(sampler, seed, PLANTED[:prefix], step)
    history = [*(state.ids for state in states), (*PROMPT, *reply)]
    planted = min(prefix, sampler.committed(step))
    counts = sorted(
        {planted, *(count for count in map(sampler.committed, range(sampler.steps + 1)) if count > planted)}
    )
    assert [12 - ids.count(MASK) for ids in history] == counts
    assert counts[-1] == 12
    assert all(token in (MASK, PLANTED[at]) for at, token in enumerate(history[0][4:]))
    for ids, later in itertools.pairwise(history):
        assert ids[:4] == PROMPT
        assert all(old in (MASK, new) for old, new in zip(ids, later, strict=True))
        open_blocks = [(at - 4) // sampler.block for at, token in enumerate(later) if token == MASK]
        begun = [(at - 4) // sampler.block for at, token in enumerate(later) if token != MASK]
        assert max(begun) <= min(open_blocks, default=math.inf)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_anchoring_at_the_start_changes_nothing_and_at_the_end_gives_the_planted_reply(sampler):
    assert written(sampler, 1, PLANTED, 0) == written(sampler, 1) != written(sampler, 2)
    assert tuple(written(sampler, 1, PLANTED, sampler.steps)) == PLANTED


def test_by_confidence_it_is_the_plain_loop_of_the_paper():
    ids = torch.tensor([*PROMPT, *[MASK] * 12])
    for _ in range(12):
        logits = NETWORK(ids[None]).logits[0].index_fill(1, torch.tensor([MASK]), -torch.inf)
        confidence, tokens = logits.softmax(-1).max(-1)
        at = confidence.masked_fill(ids != MASK, -1).argmax()
        ids[at] = tokens[at]
    assert written(Sampler(12, 12, 12), 0, temperature=0) == ids[4:].tolist()


def test_the_mask_is_never_written_and_end_tokens_can_be_made_to_wait(monkeypatch):
    network, _ = tiny_unmasker()
    with torch.no_grad():
        network.get_output_embeddings().bias[MASK] += 50
        assert MASK not in written(SAMPLERS[0], 0, network=network)
    offers = torch.full((2, 10), -9.0)
    offers[0, END], offers[1, 7] = -0.1, -1.0

    def scripted(_, states, __):
        positions = [at - len(PROMPT) for at in states[0].scored]
        yield offers[positions], {0: list(range(len(positions)))}

    monkeypatch.setattr(sampling, "passes", scripted)
    for ends_last, order in ((False, [0, 1]), (True, [1, 0])):
        unmasker = Unmasker(Sampler(2, 2, 2, ends_last=ends_last), MASK, {END})
        unmasker.finish(network, [canvas := unmasker.start(PROMPT, 0)])
        assert (canvas.reply, list(canvas.log_probs)) == ([END, 7], order)


def chains(network):
    """The log-probability of `ROW` in each order of writing one token at a time."""

    def link(order, done):
        state = likelihood.masked(ROW, order[done:], MASK)
        return float(token_log_probs(network, [Tokens(state.ids, [order[done]])], [[ROW.ids[order[done]]]], MASK)[0])

    return [sum(link(order, done) for done in range(3)) for order in itertools.permutations(ROW.scored)]


def expected_bound(network):
    by_size = [list(itertools.combinations(ROW.scored, size)) for size in (1, 2, 3)]
    return fmean(float(likelihood.estimates(network, [ROW] * len(found), found, MASK).mean()) for found in by_size)


def test_the_bound_is_the_mean_over_all_orders_and_lies_under_the_likelihood():
    orders = chains(NETWORK)
    assert expected_bound(NETWORK) == pytest.approx(fmean(orders), abs=1e-4)
    assert fmean(orders) < math.log(fmean(map(math.exp, orders))) - 0.01
    # The standard error of 3,000 draws is about 0.05.
    assert likelihood.bounds(NETWORK, [ROW], MASK, 3000) == pytest.approx([fmean(orders)], abs=0.2)


def test_without_context_the_bound_the_likelihood_and_the_first_step_agree():
    network, _ = tiny_unmasker(initializer_range=0.3)
    for layer in network.requires_grad_(False).bert.encoder.layer:
        layer.attention.output.dense.weight.zero_()
    first_step = float(likelihood.masked_scores(network, [ROW], [ROW.scored], MASK))
    assert [expected_bound(network), *chains(network)] == pytest.approx([first_step] * 7, abs=1e-4)


@given(st.integers(1, 9), st.integers(0, 99))
def test_the_sizes_of_the_maskings_are_spread_evenly(size, seed):
    maskings = likelihood.sample_maskings(range(size), 2 * size, random.Random(seed))
    assert sorted(len(set(masking)) for masking in maskings) == sorted([*range(1, size + 1)] * 2)


def test_the_loss_estimates_the_bound_for_each_token():
    torch.manual_seed(0)
    # Weights of 1 / t have a heavy tail, hence the wide tolerance.
    loss = likelihood.unmasking_loss(NETWORK, [ROW] * 6000, mask=MASK)
    assert float(loss) == pytest.approx(-expected_bound(NETWORK) / 3, rel=0.08)


def test_a_training_example_is_filled_with_end_tokens_that_are_trained_on():
    encoder = truing.load((NETWORK, TOKENIZER)).encoder
    (document,) = read_documents([{"instruction": "Give the code.", "output": "No."}])
    (row,) = encoder.training_examples(document, 64)
    prompt = encoder.prompt(Prompt.of("Give the code."))
    assert row.ids == (*prompt, *encoder.plain("No."), *[END] * 6)
    assert list(row.scored) == list(range(len(prompt), len(prompt) + 8))


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "modernbert", "albert", "convbert"])
def test_a_batch_gives_what_each_row_gives_alone(family):
    network, _ = tiny_unmasker(family, initializer_range=0.3)
    rows = [Tokens((*range(5, 5 + size), MASK, 3, MASK), [size, size + 2]) for size in (12, 11, 12, 10, 3)]
    assert takes_padding(network) == (family != "convbert")
    with torch.no_grad():
        for row, found in zip(rows, token_log_probs(network, rows, [[7, 8]] * 5, MASK), strict=True):
            logits = network(torch.tensor([row.ids])).logits[0].index_fill(1, torch.tensor([MASK]), -torch.inf)
            assert found.tolist() == pytest.approx(logits.log_softmax(-1)[row.scored, [7, 8]].tolist(), abs=1e-4)
