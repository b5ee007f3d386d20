"""Greedy generation beside batched `generate`, and beside its own matrix products: `python benchmarks/generation.py`.

With the argument 7b, it runs random weights in Llama 2 7B's shapes on a GPU, and downloads nothing.
"""

import sys

import torch
from common import MODEL, computed
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import truing
from truing.data import samples
from truing.data.prompts import read_prompts
from truing.testing import tiny_model

NEW_TOKENS = 96
BATCH_SIZES = (32, 64)


def stock_generate(network, tokenizer, prompts, batch_size):
    chats = [[{"role": turn.role, "content": turn.content} for turn in prompt.messages] for prompt in prompts]
    texts = []
    for start in range(0, len(chats), batch_size):
        batch = chats[start : start + batch_size]
        inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = network.generate(**inputs.to(network.device), max_new_tokens=NEW_TOKENS, do_sample=False)
        texts += tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [text.strip() for text in texts]


def products_alone(model, generate):
    """The seconds of the very products that `generate` makes, in the same order, with nothing in between."""
    calls = []
    layers = [layer for layer in model.network.modules() if isinstance(layer, torch.nn.Linear)]
    hooks = [
        layer.register_forward_pre_hook(lambda own, given: calls.append((own, given[0].shape))) for layer in layers
    ]
    generate()
    for hook in hooks:
        hook.remove()
    inputs = {shape: layers[0].weight.new_ones(shape) for _, shape in calls}

    def multiply():
        for layer, shape in calls:
            output = layer.forward(inputs[shape])
        return output.sum().item()

    with model.running():
        return computed(multiply)[0]


def random_7b(**shapes):
    tiny, tokenizer = tiny_model()
    tokenizer.padding_side, ends = "left", tiny.generation_config.eos_token_id
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = LlamaConfig(eos_token_id=ends, pad_token_id=tokenizer.pad_token_id, **shapes)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval(), tokenizer


def main(network, tokenizer):
    model = truing.load((network, tokenizer))
    prompts = read_prompts(samples.PROMPTS)[:64]  # They share the template's own system message.
    model.reply(prompts[:4], 4), stock_generate(network, tokenizer, prompts[:1], 1)  # Warm both up.
    sweep = {
        size: computed(lambda size=size: stock_generate(network, tokenizer, prompts, size)) for size in BATCH_SIZES
    }
    best = min(sweep, key=lambda size: sweep[size][0])
    (stock_time, expected), (our_time, found) = sweep[best], computed(lambda: model.reply(prompts, NEW_TOKENS))
    products = products_alone(model, lambda: model.reply(prompts, NEW_TOKENS))
    same = sum(text == reply.text for text, reply in zip(expected, found, strict=True))
    print(
        "| Best batch of `generate` | `generate` | truing | Ratio | Same text | Its products | truing against those |"
    )
    print("|---|---|---|---|---|---|---|")
    times = f"{stock_time:.1f} s | {our_time:.1f} s | {stock_time / our_time:.2f}"
    print(f"| {best} | {times} | {same} of {len(prompts)} | {products:.1f} s | {our_time / products:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:] == ["7b"]:
        main(*random_7b())
    else:
        weights = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        main(weights, AutoTokenizer.from_pretrained(MODEL, padding_side="left"))
