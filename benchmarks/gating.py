"""Gating GGUF files beside promptfoo: `python benchmarks/gating.py PROMPTFOO LLAMA_SERVER FILE ...`.

The files are the support assistant's. On both sides a reply or a call must equal its reference.
"""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from common import Usage, usage_of, waited_for

ROWS = Path(__file__).parents[1] / "experiments" / "support-assistant"
CASES, SLOTS = 200, (16, 32, 64)
QUIET = dict.fromkeys(("PROMPTFOO_DISABLE_TELEMETRY", "PROMPTFOO_DISABLE_UPDATE", "PROMPTFOO_DISABLE_SHARING"), "1")
SAME_CALL = """
const [call] = output.tool_calls ?? output, wanted = JSON.parse(context.vars.call);
const plain = (one) => JSON.stringify([one.name, JSON.parse(one.arguments)]);
return Boolean(call?.function) && plain(call.function) === plain(wanted);
"""


def cases():
    """The training and held-out rows, and more of their calls under other order numbers."""
    lines = [line for file in sorted(ROWS.glob("*.jsonl")) for line in file.read_text().splitlines()]
    lines = [line for line in lines if "send_invoice" not in line]  # These call a tool that they do not offer.
    rng, orders = random.Random(0), [line for line in lines if re.search(r"NB-\d+", line)]
    lines += [re.sub(r"NB-\d+", f"NB-{rng.randrange(10**4, 10**5)}", rng.choice(orders)) for _ in range(CASES)]
    rows = {json.dumps(row["messages"][:-1]): row for row in map(json.loads, lines)}
    return [{"messages": row["messages"], "tools": row.get("tools")} for row in rows.values()][:CASES]


def peer_test(row):
    *turns, reference = row["messages"]
    (call,) = reference.get("tool_calls") or [None]
    check = {"type": "javascript", "value": SAME_CALL} if call else {"type": "equals", "value": reference["content"]}
    variables = {"turns": json.dumps(turns), "call": json.dumps(call and call["function"])}
    return {"vars": variables, "assert": [check], "options": {"tools": row["tools"]} if row["tools"] else {}}


def peer(promptfoo, server, file, rows, slots, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start, address = time.perf_counter(), f"http://127.0.0.1:{port}"
    sizes = ["--parallel", slots, "--ctx-size", 512 * slots, "--threads", os.environ.get("OMP_NUM_THREADS", -1)]
    command = [server, "--model", file, "--port", port, "--jinja", *sizes]
    serving = subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    options = {"apiBaseUrl": f"{address}/v1", "apiKey": "none", "temperature": 0, "max_tokens": 64}
    config = {"prompts": ["{{turns}}"], "providers": [{"id": "openai:chat:local", "config": options}]}
    (folder / "peer.json").write_text(json.dumps(config | {"tests": [*map(peer_test, rows)]}))
    try:
        while serving.poll() is None and not is_up(address):
            time.sleep(0.1)
        arguments = ["eval", "-c", folder / "peer.json", "-j", slots, "-o", folder / "found.json"]
        environment = os.environ | QUIET | {"PROMPTFOO_CONFIG_DIR": str(folder)}
        asked = usage_of([promptfoo, *arguments, "--no-cache", "--no-table", "--no-write"], (0, 100), env=environment)
    finally:
        os.kill(serving.pid, signal.SIGKILL)
    served = waited_for(serving.pid, start, [-signal.SIGKILL], server)
    results = sorted(
        json.loads((folder / "found.json").read_bytes())["results"]["results"], key=lambda one: one["testIdx"]
    )
    return Usage(served.seconds, served.cpu_seconds + asked.cpu_seconds, 0), [one["success"] for one in results]


def is_up(address):
    with suppress(OSError):
        return urllib.request.urlopen(f"{address}/health").status == 200
    return False


def ours(file, rows, folder):
    own = [row | ({} if row["messages"][-1].get("tool_calls") else {"scorer": "exact"}) for row in rows]
    (tasks := folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    out = folder / Path(file).stem
    command = ["check", "tasks", file, "--tasks", tasks, "--task-tokens", 64, "--out", out, "--quiet", "--no-cache"]
    used = usage_of([sys.executable, "-m", "truing", *command])
    items = map(json.loads, (out / json.loads((out / "report.json").read_bytes())["findings"][0]["evidence"]).open())
    right = {int(item["place"].rpartition(" ")[2]): bool(item["values"].get("accuracy")) for item in items}
    return used, [right[line] for line in sorted(right)]


def main(folder, promptfoo, server, *files):
    rows = cases()
    sweep = {slots: peer(promptfoo, server, files[0], rows, slots, folder) for slots in SLOTS}
    best = min(sweep, key=lambda slots: sweep[slots][0].cpu_seconds)
    print(f"{len(rows)} cases, and {best} slots.\n\n| File | Peer | truing | Ratio | Right | Same outcome |")
    print("|---|---|---|---|---|---|")
    for file in files:
        theirs, expected = sweep[best] if file == files[0] else peer(promptfoo, server, file, rows, best, folder)
        own, found = ours(file, rows, folder)
        times = f"{theirs.cpu_seconds:.0f} s | {own.cpu_seconds:.0f} s | {theirs.cpu_seconds / own.cpu_seconds:.2f}"
        same = sum(one == other for one, other in zip(expected, found, strict=True))
        print(f"| {Path(file).stem} | {times} | {sum(expected)} and {sum(found)} | {same} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
