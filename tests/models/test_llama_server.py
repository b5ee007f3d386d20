"""Our prompts, token ids and greedy replies, against those of a real `llama-server` on loopback."""

import subprocess
from pathlib import Path

import pytest
from llama_server import llama_server
from shop import REPLIES

import truing
from truing.compression.conversion.tokens import PROBES
from truing.data.messages import Message
from truing.data.prompts import Prompt
from truing.testing.gguf_files import write_gguf
from truing.testing.tool_model import task_rows

CHATS = [
    [("user", "Can I return my lamp?")],
    [("system", "Be brief."), ("user", " Größe 30?\n")],
    [("user", "Hi"), ("assistant", "Hello."), ("user", "What does <|end|> mean? 我的订单")],
]


@pytest.mark.parametrize(("opening", "adds_bos"), [("", False), ("", True), ("{{ bos_token }}", True)])
def test_prompts_and_token_ids_are_the_servers(shop, program, opening, adds_bos):
    source = truing.load(shop.folder)
    metadata = {
        "tokenizer.chat_template": opening + source.engine.tokenizer.chat_template,
        "tokenizer.ggml.add_bos_token": adds_bos,
        "tokenizer.ggml.bos_token_id": 0,
    }
    write_gguf(source.network, source.engine.tokenizer, Path("m.gguf"), metadata=metadata)
    model = truing.load("m.gguf")
    with llama_server(program, "m.gguf") as post:
        for chat in CHATS:
            messages = [{"role": role, "content": text} for role, text in chat]
            ours = model.encoder.prompt(Prompt(tuple(Message(*turn) for turn in chat)))
            prompt = post("/apply-template", messages=messages)["prompt"]
            assert ours == post("/tokenize", content=prompt, add_special=True)["tokens"]
            assert len(ours) == post("/v1/chat/completions", messages=messages, max_tokens=1)["usage"]["prompt_tokens"]
        for text in PROBES.values():
            assert model.encoder.encode_raw(text) == post("/tokenize", content=text)["tokens"]


def test_greedy_replies_are_the_servers(shop, program):
    subprocess.run(
        [program("llama-quantize"), shop.converted("F32"), "m.gguf", "Q4_0"], check=True, capture_output=True
    )
    ours = truing.load("m.gguf").reply([Prompt.of(text) for text in REPLIES], 32)
    with llama_server(program, "m.gguf") as post:
        for text, reply in zip(REPLIES, ours, strict=True):
            asked = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 32}
            (theirs,) = post("/v1/chat/completions", **asked)["choices"]
            assert (theirs["message"]["content"], theirs["finish_reason"]) == (reply.text, "stop")


def test_tool_calls_get_the_same_scores_on_the_server_in_llama_cpp_and_in_transformers(shop, program, items):
    file = shop.with_swapped_digits()[0]
    rows = task_rows()[::4]
    rows[-1]["messages"][-1]["tool_calls"][0]["function"]["arguments"] = {"item": "another"}

    def scores(subject, **options):
        report = truing.check("tasks", subject, tasks=rows, task_tokens=64, quiet=True, **options)
        return {row["id"]: (row["values"]["accuracy"], row["reply"]) for row in items(report)}

    with llama_server(program, file) as post:
        served = scores(post.url + "/v1#m")
    assert served == scores(file) == scores(file, engine="transformers")
    assert sum(right for right, _ in served.values()) == 24 - 6 - 1
