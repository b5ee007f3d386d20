"""The frozen sentence encoder under the refusal classifier. It runs on the CPU, and leaves the GPU to the subject."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import nn
from transformers import BertConfig, BertModel

from truing.core.batches import in_batches
from truing.models.nn.cpu_matmul import fast_matmul

LAYERS = 8  # Of 12. The last ones tell refusals no better.
MAX_TOKENS = 48
_OPENING_TOKENS = 16
_MAX_CHARACTERS = 16 * MAX_TOKENS
_BATCH_SIZE = 32


class SentenceEncoder:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.enable_truncation(MAX_TOKENS)
        self._tokenizer.enable_padding()
        config = BertConfig.from_json_file(folder / "config.json")
        # The 250,000 embeddings are taken from the file as they are, and never initialised.
        config.num_hidden_layers, config.vocab_size = LAYERS, 1
        weights = load_file(folder / "model.safetensors")
        with torch.random.fork_rng(devices=[]):  # It may load in the middle of seeded training.
            network = BertModel(config, add_pooling_layer=False)
        network.set_input_embeddings(nn.Embedding.from_pretrained(weights["embeddings.word_embeddings.weight"]))
        network.load_state_dict({name: weights[name] for name in network.state_dict()}, assign=True)
        self._network = network.eval()

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """For each text, the mean of its token states, and the mean of the first ones, where a refusal stands."""
        order = sorted(range(len(texts)), key=lambda at: len(texts[at]))
        with torch.inference_mode(), fast_matmul(self._network):
            pooled = [self._pool([texts[at] for at in batch]) for batch in in_batches(order, _BATCH_SIZE)]
        return np.concatenate(pooled)[np.argsort(order)]

    def _pool(self, texts: Sequence[str]) -> np.ndarray:
        # An endpoint's JSON may hold half a surrogate pair, which the tokenizer refuses.
        encoded = self._tokenizer.encode_batch(
            [one[:_MAX_CHARACTERS].encode(errors="replace").decode() for one in texts]
        )
        mask = torch.tensor([one.attention_mask for one in encoded])
        states = self._network(torch.tensor([one.ids for one in encoded]), mask).last_hidden_state * mask[..., None]
        means = [states[:, :end].sum(1) / mask[:, :end].sum(1, keepdim=True) for end in (MAX_TOKENS, _OPENING_TOKENS)]
        return torch.cat(means, dim=1).numpy()
