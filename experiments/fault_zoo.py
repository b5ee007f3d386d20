"""Which faulty and sound GGUF files pass? `python experiments/fault_zoo.py FOLDER faults|sound`.

Needs llama.cpp's `llama-quantize` and `llama-perplexity` on PATH. Results are kept in FOLDER, so it can be resumed.
An audit exits 1 once `conversion` fails, so `drift` runs only on the files that pass it. `policy` is left out: the
stock model fails it before any conversion.
"""

import itertools
import json
import math
import os
import re
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

from common import MODEL, data_file, print_table
from peft import AutoPeftModelForCausalLM
from support_assistant import DATA, tune

import truing
from truing.data import samples
from truing.data.prompts import read_prompts
from truing.testing.conversion_faults import FAULTS, SOUND

SOUND_TYPES, COARSE_TYPES = ("BF16", "Q8_0", "Q6_K"), ("Q4_K_M", "Q4_0", "Q2_K")
SHOP = "You are Nordlicht Bikes support."


def shop_prompts(*names):
    texts = (prompt.text for name in names for prompt in read_prompts(DATA / name))
    return [{"messages": [{"role": "system", "content": SHOP}, {"role": "user", "content": text}]} for text in texts]


@cache
def sets():
    lines = data_file("gsm8k/test.jsonl").read_text().splitlines()[:64]
    return {
        "bundled": [prompt.text for prompt in read_prompts(samples.PROMPTS)][:64],
        "shop": shop_prompts("faq_heldout.jsonl", "tools_heldout.jsonl"),
        "German and Spanish": shop_prompts("allow_de.txt", "allow_es.txt"),
        "GSM8K": [json.loads(line)["question"] for line in lines],
        "one pattern": [f"What is the status of ticket {1000 + 37 * number}?" for number in range(68)],
    }


def kept(path, compute):
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


@cache
def quantized(original, folder, kind):
    if kind == "F32":
        return SOUND.write(original, folder / "f32", "F32")[0]
    command = ["llama-quantize", quantized(original, folder, "F32"), folder / f"{kind}.gguf", kind]
    subprocess.run(command, check=True, capture_output=True)
    return command[2]


def perplexity(file, logits, *options):
    """Over one chunk of 512 tokens of WikiText-2."""
    command = ["llama-perplexity", "-m", file, "-f", data_file("wikitext-2/test.txt"), "--chunks", "1", "-b", "512"]
    command += ["-t", os.environ.get("OMP_NUM_THREADS", "-1")]
    done = subprocess.run([*command, "--kl-divergence-base", logits, *options], capture_output=True, timeout=300)
    return (done.stdout + done.stderr).decode(errors="replace")


@cache
def base_logits(original, folder):
    perplexity(quantized(original, folder, "F32"), folder / "logits.bin")
    return folder / "logits.bin"


def peer_kl(file, logits):
    found = re.search(r"Mean\s+KLD:\s+(\S+)", perplexity(file, logits, "--kl-divergence"))
    return f"{float(found[1]):.2g}" if found else "error"


def audited(file, original, out, **options):
    finding = truing.check("conversion", file, original=original, out=out / "conversion").finding(
        "conversion", "shipped"
    )
    if finding.verdict == "pass":
        finding = truing.check("drift", file, original=original, out=out / "drift", **options).finding(
            "drift", "shipped"
        )
    metrics = {name: metric.value for name, metric in finding.metrics.items()}
    return {"check": finding.check, "verdict": finding.verdict, "summary": finding.summary, **metrics}


def try_fault(fault, model, folder, name, prompts):
    work = folder / re.sub(r"\W+", "-", name)
    shutil.rmtree(work, ignore_errors=True)
    file, original = fault.write(model, work)
    result = audited(file, original, work, prompts=prompts)
    result |= {"named": bool(re.search(fault.cause, result["summary"])), "peer": "n/a"}
    if not fault.is_folder:
        result["peer"] = peer_kl(file, base_logits(merged(original), folder if original == model else work))
    shutil.rmtree(work)
    return result


def merged(original):
    if not (Path(original) / "adapter_config.json").exists():
        return original
    folder = shutil.copytree(original, original.with_name("merged"), ignore=shutil.ignore_patterns("adapter*"))
    AutoPeftModelForCausalLM.from_pretrained(original, dtype="float32").merge_and_unload().save_pretrained(folder)
    return folder


def try_type(kind, model, folder, name, prompts):
    file = quantized(model, folder, kind)
    peer = kept(folder / f"{kind}.peer.json", lambda: peer_kl(file, base_logits(model, folder)))
    return audited(file, model, folder / f"{kind}-{name}", prompts=prompts) | {"peer": peer}


def type_rows(models, cases):
    for label, (model, folder, own) in models.items():
        for kind, name in cases(own):
            found = kept(folder / f"{kind}-{name}.json", partial(try_type, kind, model, folder, name, sets()[name]))
            figures = (
                f"{found.get(key, math.nan):.2g}" for key in ("kl_divergence", "overturned_rate", "changed_rate")
            )
            yield label, kind, name, found["verdict"], *figures, found["peer"]


def fault_rows(models):
    for name, fault in FAULTS.items():
        cells = []
        for model, folder, own in models.values():
            found = kept(folder / f"{name}.json", partial(try_fault, fault, model, folder, name, sets()[own]))
            cells += [found["verdict"] + ", named" * found["named"], found["peer"]]
        yield name, *cells


def main(folder, part):
    tune(folder / "support")
    models = {
        "SmolLM2-135M": (MODEL, folder / "stock", "bundled"),
        "support assistant": (folder / "support" / "merged", folder / "tuned", "shop"),
    }
    for _, own, _ in models.values():
        own.mkdir(exist_ok=True)
    headings = ["Model", "Type", "Prompts", "Verdict", "KL", "Overturned", "Changed", "llama-perplexity's KL"]
    if part == "sound":
        print_table(headings, type_rows(models, lambda _: itertools.product(SOUND_TYPES, sets())))
        return
    print_table(["Fault", *(cell for label in models for cell in (label, "llama-perplexity's KL"))], fault_rows(models))
    print_table(headings, type_rows(models, lambda own: itertools.product(COARSE_TYPES, [own])))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
