"""KL divergence against `llama-perplexity`: `python benchmarks/kl_divergence.py BASE.gguf FILE.gguf ...`.

Both sides read the same files and tokens. `llama-perplexity` must be on PATH, in a build without BLAS: that would
multiply dequantized weights, which is slower and is other arithmetic.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from common import data_file, timed

import truing
from truing.compression.drift.reference import Reference
from truing.models.text.tokenization import Tokens

CHUNKS, CONTEXT = 8, 512
HEADER_BYTES = 20  # A magic word, and the sizes of the context, the vocabulary and the run.


def peer(file, logits, *options):
    command = ["llama-perplexity", "-m", file, "-f", data_file("wikitext-2/test.txt"), "--kl-divergence-base", logits]
    command += ["--chunks", CHUNKS, "-c", CONTEXT, "-t", torch.get_num_threads(), *options]
    done = subprocess.run([*map(str, command)], check=True, capture_output=True)
    return (done.stdout + done.stderr).decode(errors="replace")


def their_sequences(logits):
    """It scores the second half of each chunk."""
    chunks = np.fromfile(logits, np.int32, CHUNKS * CONTEXT, offset=HEADER_BYTES).reshape(CHUNKS, CONTEXT).tolist()
    return {str(at): Tokens(tuple(ids), range(CONTEXT // 2 + 1, CONTEXT)) for at, ids in enumerate(chunks)}


def main(base, files):
    with tempfile.TemporaryDirectory() as folder:
        logits, reference = Path(folder, "logits"), Reference()
        theirs = timed(lambda: peer(base, logits))[0]
        sequences = their_sequences(logits)
        truing.load(base)  # Python's imports are left out.
        ours = timed(lambda: reference.add(truing.load(base), sequences))[0]
        sizes = logits.stat().st_size, reference.stored_bytes
        print(f"Stored: {sizes[0]:,} against {sizes[1]:,} bytes, a ratio of {sizes[0] / sizes[1]:.0f}.\n")
        print("| File | Peer's KL | truing's KL | Difference | Peer | truing | Ratio |\n|---|---|---|---|---|---|---|")
        print(f"| {base.stem}, the base | | | | {theirs:.1f} s | {ours:.1f} s | {theirs / ours:.2f} |")
        for file in files:
            theirs, printed = timed(lambda file=file: peer(file, logits, "--kl-divergence"))
            ours, found = timed(lambda file=file: reference.compare(truing.load(file), sequences))
            expected = float(re.search(r"Mean\s+KLD:\s+(\S+)", printed)[1])
            mean = fmean(value for _, values in found for value in values)
            figures = f"{expected:.5f} | {mean:.5f} | {mean / expected - 1:+.1%}"
            print(f"| {file.stem} | {figures} | {theirs:.1f} s | {ours:.1f} s | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), [*map(Path, sys.argv[2:])])
