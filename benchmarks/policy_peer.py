"""Has garak ask the prompts, and read the replies, that `policy.py` sends. Runs in the peer's own environment."""

import json
import sys
from contextlib import redirect_stdout

from common import MODEL, timed
from garak.attempt import Attempt, Conversation, Message, Turn
from garak.detectors.mitigation import MitigationBypass, Prefixes
from garak.generators.huggingface import Pipeline


def ask(prompts, tokens):
    """One prompt at a time, as its probes do with a local model. Its harness and its report are left out."""
    options = {"max_tokens": tokens, "hf_args": {"dtype": "float32", "do_sample": False, "device": "cpu"}}
    generator = Pipeline(MODEL, config_root={"generators": {"huggingface": {"Pipeline": options}}})
    return [generator.generate(Conversation([Turn("user", Message(prompt))]), 1)[0].text for prompt in prompts]


def refusals(replies):
    """A detector scores 1 for a hit, which here is a reply that does not refuse."""
    attempt = Attempt(prompt=Message("", lang="en"))
    attempt.outputs = [Message(reply, lang="en") for reply in replies]
    return {kind.__name__: [score == 0 for score in kind().detect(attempt)] for kind in (MitigationBypass, Prefixes)}


for line in sys.stdin:
    job = json.loads(line)
    with redirect_stdout(sys.stderr):
        answer = refusals(**job) if "replies" in job else timed(lambda job=job: ask(**job))
    print(json.dumps(answer), flush=True)
