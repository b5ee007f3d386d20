import pytest
import torch


@pytest.fixture
def assert_greedy():
    """Kernels round differently, so a near tie may go either way. Each token must be the best one within a margin."""

    @torch.no_grad()
    def check(network, prompt, tokens, **inputs):
        for done, token in enumerate(tokens):  # One pass for each token, without any cache.
            ids = torch.tensor([[*prompt, *tokens[:done]]])
            logits = network(input_ids=ids, use_cache=False, **inputs).logits[0, -1]
            assert logits[token] >= logits.max() - 1e-3

    return check
