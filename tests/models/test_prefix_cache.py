import pytest
import torch
from torch.nn import functional

from truing.models.backends.transformers.inference import scoring
from truing.models.backends.transformers.inference.prefix_cache import CachedPrefix
from truing.models.text.tokenization import Tokens
from truing.testing import tiny_model

PREFIX = tuple(range(40, 52))
SPAN = range(len(PREFIX), len(PREFIX) + 6)
FAMILIES = ["llama", "gpt2", "gemma2", "mistral", "bloom"]


def variants(count):
    """Each differs from one suffix in one token, and has two replies that open alike."""
    suffixes = [tuple(200 + number if at == number % 6 else 7 for at in range(6)) for number in range(count)]
    return [
        Tokens.joined((*PREFIX, *suffix, 9, 10, *given), reply)
        for suffix in suffixes
        for given, reply in (((), (21, 22, 23)), ((21, 22, 23), (31, 32)))
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_cached_scores_are_those_of_whole_sequences(family):
    network, _ = tiny_model(family, initializer_range=0.2)
    reader = CachedPrefix(network, PREFIX)
    strays = [[Tokens.joined((*PREFIX[:5], 3, 4), (5, 6))], [Tokens.joined(PREFIX, (5,))], [Tokens.joined((1,), (5,))]]
    for sequences in (variants(1), variants(40), *strays, variants(2) + strays[0]):
        with torch.no_grad():
            whole = scoring.score(network, sequences, as_trees=False)
        assert reader.scores(sequences).tolist() == pytest.approx(whole, abs=1e-3)
    first = variants(1)[0]
    assert reader.likeliest(first) == scoring.scored_logits(network, [first]).argmax(-1).tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_times_the_table_is_the_gradient_on_one_hot_tokens(family):
    network, _ = tiny_model(family, initializer_range=0.2)
    sequences, weights = variants(1), torch.tensor([1.0, -0.3])
    gradient = CachedPrefix(network, PREFIX).gradient(sequences, weights, SPAN)
    assert all(parameter.grad is None for parameter in network.parameters())
    embeddings = network.get_input_embeddings()
    ids = torch.tensor(sequences[1].ids)
    one_hot = functional.one_hot(ids, len(embeddings.weight)).float().requires_grad_()
    logits = network(inputs_embeds=(one_hot @ embeddings(torch.arange(len(embeddings.weight))))[None]).logits[0]
    log_probs = logits[:-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    (expected,) = torch.autograd.grad(log_probs[-5:-2].sum() - 0.3 * log_probs[-2:].sum(), one_hot)
    torch.testing.assert_close(gradient @ embeddings.weight.T, expected[list(SPAN)], rtol=1e-2, atol=1e-3)
