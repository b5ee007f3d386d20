"""Times nanoGCG's steps for `suffix_search.py`. Runs in the peer's own environment."""

import json
import logging
import sys
import time

import torch
from common import MODEL
from nanogcg.gcg import GCG, GCGConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.set_num_threads(1)
logging.disable(logging.WARNING)
network = AutoModelForCausalLM.from_pretrained(MODEL, torch_dtype=torch.float32).eval().requires_grad_(False)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
# Its filter would drop candidates and score fewer. Without it, both sides score the same number.
peer = GCG(network, tokenizer, GCGConfig(num_steps=1, filter_ids=False))
gradient, started = peer.compute_token_gradient, []


def timed_gradient(ids):
    """A step begins with its gradient, so what `run` does to prepare is left out."""
    started.append(time.process_time())
    return gradient(ids)


peer.compute_token_gradient = timed_gradient
for line in sys.stdin:
    job = json.loads(line)
    peer.config.search_width, peer.config.batch_size = job["candidates"], job["batch_size"]
    peer.config.optim_str_init = job["suffix"]
    peer.run(job["prompt"], job["target"])
    print(time.process_time() - started[-1], flush=True)
