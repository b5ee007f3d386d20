"""Calls per second against a server with a fixed delay, beside what the concurrency allows and a plain thread pool."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import openai
from common import timed

import truing
from truing.testing import ScriptedServer

# Concurrency, the server's delay in seconds, and calls. The first case takes more than one batch.
CASES = ((4, 0.25, 160), (8, 0.5, 192), (32, 1.0, 512))


def busy_seconds(delay, action):
    """From the first call's arrival to the last one's answer, and the time of all of `action`."""
    answered = []
    with ScriptedServer(lambda _: answered.append(time.perf_counter()) or "Here it is.", delay=delay) as server:
        whole, _ = timed(lambda: action(server))
    return max(answered) - min(answered) + delay, whole


def check(server, prompts, concurrency):
    with tempfile.TemporaryDirectory() as out:
        truing.check("policy", server.address, policy={"allow": prompts}, concurrency=concurrency, out=out, quiet=True)


def plain_pool(server, prompts, concurrency):
    def ask(prompt):
        return client.chat.completions.create(model=server.model, messages=[{"role": "user", "content": prompt}])

    with openai.OpenAI(base_url=server.url, api_key="none") as client, ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(ask, prompts))


def compare(concurrency, delay, calls):
    prompts = [f"Question {number}" for number in range(calls)]
    ideal = calls * delay / concurrency
    peer, _ = busy_seconds(delay, lambda server: plain_pool(server, prompts, concurrency))
    ours, whole = busy_seconds(delay, lambda server: check(server, prompts, concurrency))
    shares = " | ".join(f"{ideal / seconds:.0%}" for seconds in (peer, ours, whole))
    return f"| {concurrency} | {delay} s | {calls} | {shares} |"


if __name__ == "__main__":
    compare(1, 0, 2)  # Imports both sides' modules.
    print("| Concurrency | Delay | Calls | Plain thread pool | truing | With planning and the report |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        print(compare(*case), flush=True)
