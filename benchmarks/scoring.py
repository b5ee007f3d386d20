"""Scoring speed beside lm-evaluation-harness: `python benchmarks/scoring.py PEER_PYTHON`."""

import json
import sys

from common import MODEL, computed, data_file, peer_process
from transformers import AutoTokenizer

import truing

BATCH_SIZES = (16, 32, 64)
REPEATS = 2


def multiple_choice():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    pairs = []
    for row in map(json.loads, data_file("tofu/world_facts_perturbed.json").read_text().splitlines()):
        turns = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        pairs += [(prompt, choice) for choice in (row["answer"], *row["perturbed_answer"])]
    return pairs


def nothing_shared():
    """The openings of paragraphs that all begin with different words, cut into a prompt and a continuation."""
    paragraphs = (line.split() for line in data_file("wikitext-2/test.txt").read_text().splitlines())
    distinct = list({words[0]: words for words in paragraphs if len(words) > 60}.values())[:64]
    return [(" ".join(words[:20]), " " + " ".join(words[20 : 28 + row % 32])) for row, words in enumerate(distinct)]


def main(peer_python):
    model = truing.load(MODEL, device="cpu")
    with peer_process(peer_python, "scoring_peer.py") as peer:

        def peer_score(pairs, batch_size):
            return peer(pairs=pairs, batch_size=batch_size)

        print("| Workload | Pairs | Peer's best batch | Peer | truing | Ratio | Largest score difference |")
        print("|---|---|---|---|---|---|---|")
        for name, pairs in (("Multiple choice", multiple_choice()), ("Nothing shared", nothing_shared())):
            model.score(pairs[:8]), peer_score(pairs[:8], 8)  # Warm both up.
            sweep = {size: peer_score(pairs, size) for size in BATCH_SIZES}
            best = min(sweep, key=lambda size: sweep[size][0])
            theirs, ours = [sweep[best]], []
            for repeat in range(REPEATS):
                ours.append(computed(lambda pairs=pairs: model.score(pairs)))
                theirs += [peer_score(pairs, best)] if repeat else []
            (peer_time, expected), (our_time, found) = min(theirs), min(ours)
            gap = max(abs(a - b) for a, b in zip(expected, found, strict=True))
            times = f"{peer_time:.1f} s | {our_time:.1f} s | {peer_time / our_time:.2f}"
            print(f"| {name} | {len(pairs)} | {best} | {times} | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
