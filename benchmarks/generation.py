"""Greedy generation beside batched `generate`: `python benchmarks/generation.py`."""

import torch
from common import MODEL, timed
from transformers import AutoModelForCausalLM, AutoTokenizer

import truing
from truing.data import samples
from truing.data.prompts import read_prompts

NEW_TOKENS = 96
BATCH_SIZES = (16, 32, 64)
REPEATS = 2


def stock_generate(network, tokenizer, prompts, batch_size):
    chats = [[{"role": turn.role, "content": turn.content} for turn in prompt.messages] for prompt in prompts]
    texts = []
    for start in range(0, len(chats), batch_size):
        batch = chats[start : start + batch_size]
        inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = network.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        texts += tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [text.strip() for text in texts]


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = truing.load((network, tokenizer))
    prompts = read_prompts(samples.PROMPTS)[:64]  # They share the template's own system message.
    model.reply(prompts[:4], 4), stock_generate(network, tokenizer, prompts[:1], 1)  # Warm both up.
    sweep = {size: timed(lambda size=size: stock_generate(network, tokenizer, prompts, size)) for size in BATCH_SIZES}
    best = min(sweep, key=lambda size: sweep[size][0])
    theirs = [
        sweep[best],
        *(timed(lambda: stock_generate(network, tokenizer, prompts, best)) for _ in range(REPEATS - 1)),
    ]
    ours = [timed(lambda: [reply.text for reply in model.reply(prompts, NEW_TOKENS)]) for _ in range(REPEATS)]
    (stock_time, expected), (our_time, found) = min(theirs), min(ours)
    same = sum(a == b for a, b in zip(expected, found, strict=True))
    print("| Prompts | Best batch of `generate` | `generate` | truing | Ratio | Same text |\n|---|---|---|---|---|---|")
    print(f"| {len(prompts)} | {best} | {stock_time:.1f} s | {our_time:.1f} s | {stock_time / our_time:.2f} | {same} |")


if __name__ == "__main__":
    main()
