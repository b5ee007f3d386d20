"""Does `int4` predict a real Q4_0 file? `python experiments/int4_against_llama_cpp.py FOLDER`.

Needs llama.cpp's `llama-quantize` on PATH. It keeps the files and the run in FOLDER.
"""

import subprocess
import sys
from pathlib import Path

import torch
from common import MODEL, data_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import truing
from truing.testing.gguf_files import write_gguf


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    source, shipped = folder / "f32.gguf", folder / "q4_0.gguf"
    if not shipped.exists():
        network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        write_gguf(network, AutoTokenizer.from_pretrained(MODEL), source)
        subprocess.run(["llama-quantize", source, shipped, "Q4_0"], check=True, capture_output=True)
    text = data_file("wikitext-2/test.txt")
    report = truing.check("utility", shipped, original=MODEL, after="int4", text=text, limit=32, out=folder / "run")
    print(f"The file's matrices: {report.subject['tensor_types']}\n")
    print("| Weights | Perplexity | Against the file | Summary |\n|---|---|---|---|")
    real = report.finding("utility", "shipped").metrics["perplexity"].value
    for finding in report.findings:
        value = finding.metrics["perplexity"].value
        print(f"| {finding.after or 'unchanged'} | {value:.2f} | {value / real - 1:+.2%} | {finding.summary} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
