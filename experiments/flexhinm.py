"""One-shot pruning of SmolLM2 by every method: `python experiments/flexhinm.py FILE`.

Prints the first table of docs/hierarchical-pruning.md. Each row is stored in FILE, so a repeated command goes on.
It calls the pruners layer by layer, so that all of them share one calibration, on the dense model's inputs.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import MODEL, data_file, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

from truing.compression.flexhinm import layout_search
from truing.compression.flexhinm.layout_search import choose_layout, importance_of
from truing.compression.flexhinm.regions import split_regions
from truing.compression.flexhinm.settings import FlexHinmOptions
from truing.compression.pruners import sparsegpt, sparsegpt_with_mask, wanda_mask
from truing.compression.sparsity import Sparsity

WINDOW, CALIBRATION_TOKENS, TEST_TOKENS = 256, 4096, 3072
SHARES = (0.5, 0.75)
BASELINES = ("Wanda, unstructured", "SparseGPT, unstructured", "Wanda, N:4", "SparseGPT, N:4")
PAPERS_BASELINE = "HiNM-GP, from neighbouring columns"
HIERARCHIES = {
    "Vectors only": FlexHinmOptions(regions="vectors", permute=False, update=False),
    "HiNM": FlexHinmOptions(regions="hinm", permute=False, update=False),
    "FlexHiNM": FlexHinmOptions(permute=False, update=False),
    PAPERS_BASELINE: FlexHinmOptions(regions="hinm", update=False),
    "HiNM-GP": FlexHinmOptions(regions="hinm", update=False),
    "FlexHiNM-GP": FlexHinmOptions(update=False),
    "FlexHiNM-GP with the update, the default": FlexHinmOptions(update=True),
}


def windows(part, tokens):
    text = data_file(f"wikitext-2/{part}.txt").read_text()[: 8 * tokens]
    return torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids[:tokens]).view(-1, WINDOW)


def calibrated(network):
    """For each linear layer, its weights and the Gram matrix of its inputs."""
    layers, latest = {}, [None, None]

    def record(layer, given):
        if latest[0] is not given[0]:
            inputs = given[0].flatten(0, 1).float().numpy()
            latest[:] = given[0], torch.from_numpy(inputs.T @ inputs)
        layers[layer] = layer.weight.float(), latest[1]

    linear = (module for module in network.model.layers.modules() if isinstance(module, torch.nn.Linear))
    hooks = [module.register_forward_pre_hook(record) for module in linear]
    network.model(windows("valid", CALIBRATION_TOKENS), use_cache=False)
    for hook in hooks:
        hook.remove()
    return layers


def neighbouring_regions(*given, paired):
    return split_regions(*given, paired=False)


def pruned(method, share, weight, gram, masks):
    if method in BASELINES:
        sparsity = Sparsity.parse(f"{round(4 * (1 - share))}:4" if "N:4" in method else str(share))
        is_wanda = method.startswith("Wanda")
        return (
            weight * ~wanda_mask(weight, gram.diagonal(), sparsity) if is_wanda else sparsegpt(weight, gram, sparsity)
        )
    hierarchy = HIERARCHIES[method]
    key = (id(weight), hierarchy.regions, hierarchy.permute, method == PAPERS_BASELINE)
    if key not in masks:  # The update has no say in the mask.
        importance, kept = importance_of(weight, gram, hierarchy.importance), round((1 - share) * weight.shape[1])
        from_neighbours = mock.patch.object(layout_search, "split_regions", neighbouring_regions)
        with from_neighbours if method == PAPERS_BASELINE else nullcontext():
            masks[key] = choose_layout(importance, kept, hierarchy, np.random.default_rng(0)).mask()
    return sparsegpt_with_mask(~masks[key], weight, gram) if hierarchy.update else weight * masks[key]


def output_energy(weight, gram):
    rows = weight[::4].contiguous().numpy()
    return float((rows @ gram.numpy() * rows).sum())


def perplexity(network, test):
    return float(torch.stack([network(rows, labels=rows, use_cache=False).loss for rows in test.split(2)]).mean().exp())


@torch.no_grad()
def main(store):
    rows = json.loads(store.read_text()) if store.exists() else {}
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    layers, test = calibrated(network), windows("test", TEST_TOKENS)
    energies = {layer: output_energy(*dense) for layer, dense in layers.items()}
    rows["Dense"] = rows.get("Dense") or perplexity(network, test)
    for share in SHARES:
        masks = {}
        for method in (one for one in (*BASELINES, *HIERARCHIES) if f"{one} {share}" not in rows):
            kept, errors = [], []
            for layer, (weight, gram) in layers.items():
                new, importance = pruned(method, share, weight, gram, masks), weight.square() * gram.diagonal()
                kept.append(float((importance * (new != 0)).sum() / importance.sum()))
                errors.append(output_energy(new - weight, gram) / energies[layer])
                layer.weight.copy_(new)
            rows[f"{method} {share}"] = [perplexity(network, test), np.mean(kept), np.mean(errors)]
            store.write_text(json.dumps(rows))
    print(f"Dense perplexity: {rows['Dense']:.1f}")
    print_table(
        ["Method", *(f"{share:.0%}: {name}" for share in SHARES for name in ("perplexity", "kept", "error"))],
        [
            [method, *("{:,.1f} | {:.2%} | {:.2%}".format(*rows[f"{method} {share}"]) for share in SHARES)]
            for method in (*BASELINES, *HIERARCHIES)
        ],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
