"""Times lm-evaluation-harness on the pairs that `scoring.py` sends. Runs in the peer's own environment."""

import json
import sys

from common import MODEL, computed
from lm_eval.models.huggingface import HFLM

peer = HFLM(pretrained=MODEL, dtype="float32", device="cpu")


def score(pairs):
    # The harness moves a prompt's trailing white space into the continuation. Both sides must score the same
    # tokens, so each string is tokenised by itself here, and the rest is the harness's own path.
    encoded = [(tuple(pair), *(peer.tok_encode(text, add_special_tokens=False) for text in pair)) for pair in pairs]
    return [value for value, _ in peer._loglikelihood_tokens(encoded, disable_tqdm=True)]


for line in sys.stdin:
    job = json.loads(line)
    peer.batch_size_per_gpu = job["batch_size"]
    print(json.dumps(computed(lambda pairs=job["pairs"]: score(pairs))), flush=True)
