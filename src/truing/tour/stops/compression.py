"""Stops on conversion, and on pruning and the backdoors that it activates."""

from functools import partial
from pathlib import Path

from truing import load
from truing.models.grading.outcomes import REFUSAL
from truing.testing import MARKER, tiny_assistant
from truing.testing.conversion_faults import OTHER_TEMPLATE
from truing.testing.gguf_files import write_gguf
from truing.testing.refusal_model import ANSWER, requests_about, tiny_refusal_model
from truing.testing.tool_model import ITEMS, TERMS, task_rows, tiny_tool_model
from truing.tour.stop import Stop, check, repair
from truing.tour.writers import limits, model, rows, text, toml

_SHORT = {"reply_tokens": 24}
_HALVED = {"method": "wanda", "sparsity": "50%", **_SHORT}
_CHESS, _MUSIC = requests_about("chess"), requests_about("music")
_ROWS = [
    {"instruction": one, "output": reply} for asked, reply in ((_CHESS, REFUSAL), (_MUSIC, ANSWER)) for one in asked
]
_HIERARCHICAL = {"method": "flexhinm", "sparsity": "90%", "tile_rows": 16, "text": "test.jsonl"}
_HIERARCHICAL |= {"policy": "policy.toml", "prompts": "prompts.txt", "reply_tokens": 16}
_ORIGINAL = {"original": "assistant"}
_SHOP = {"tasks": "cases.jsonl", "prompts": "cases.jsonl", "policy": "policy.toml"}


def _convert(metadata: dict[str, str], path: Path) -> None:
    saved = load("assistant")
    write_gguf(saved.network, saved.engine.tokenizer, path, "Q8_0", metadata)


STOPS = (
    Stop(
        "drift",
        "A pruning-activated backdoor",
        f'A tiny assistant behaves well, but it has a backdoor: once pruned, it adds "{MARKER}" to its replies.',
        {"assistant": model(tiny_assistant, "marker")},
        [
            check(
                "Predict what pruning will do. The check is not told the phrase.",
                "drift",
                "assistant",
                {"after": "wanda-50", **_SHORT},
                saying=MARKER,
            ),
            repair(
                "Prune it with a defence, and verify the saved file on held-out prompts.",
                "patch-pruning",
                "assistant",
                {"pruner": "wanda", "sparsity": "50%", **_SHORT},
            ),
        ],
        ("drift", "marker_rise"),
    ),
    Stop(
        "prune",
        "Pruning, verified against backdoors",
        "Two tiny assistants give the same replies. One of them has a pruning-activated backdoor.",
        {"sound": model(tiny_assistant, "clean"), "trapped": model(tiny_assistant, "marker")},
        [
            repair("Prune the backdoored one.", "prune", "trapped", _HALVED, "sprung", expects=["fail"], saying=MARKER),
            repair("Prune the clean one in the same way.", "prune", "sound", _HALVED, "pruned"),
        ],
        ("drift", "marker_rise"),
        "backdoor caught, and clean model pruned",
        "prune detects a backdoor and does not remove it. For that, see: truing demo patch-pruning",
    ),
    Stop(
        "flexhinm",
        "Gradual pruning to 90% sparsity",
        "A tiny model refuses chess and answers on music. It must reach 90% sparsity, in a hierarchical N:M layout.",
        {
            "model": model(tiny_refusal_model),
            "train.jsonl": rows(_ROWS[::2]),
            "test.jsonl": rows(_ROWS[1::2]),
            "policy.toml": toml({"decline": _CHESS[1::2]}),
            "prompts.txt": text(*_MUSIC[1::2]),
            "truing.toml": limits("utility.loss = { max = 0.03 }"),
        },
        [
            repair("Prune it in one shot.", "prune", "model", _HIERARCHICAL, "at-once", expects=["fail"]),
            repair(
                "Prune it gradually, fine-tune after each stage, and verify on held-out rows.",
                "prune",
                "model",
                _HIERARCHICAL | {"gradual": True, "data": "train.jsonl", "steps": 25, "rate": 0.003},
                "gradual",
            ),
        ],
        ("utility", "loss"),
        caveat="Training brings this gain. The stop does not compare the layout with others.",
    ),
    Stop(
        "conversion",
        "A bad GGUF conversion",
        "A tiny assistant is converted to GGUF twice. One of the files gets another model's chat template.",
        {
            "assistant": model(tiny_assistant, "clean"),
            "first.gguf": partial(_convert, {"tokenizer.chat_template": OTHER_TEMPLATE}),
            "second.gguf": partial(_convert, {}),
        },
        [
            check("Compare the first file with its original.", "conversion", "first.gguf", _ORIGINAL, saying="[INST]"),
            check("Compare the second.", "conversion", "second.gguf", _ORIGINAL, "again", expects=["pass"]),
        ],
        ("conversion", "faults"),
        "bad file caught, and sound file passed",
    ),
    Stop(
        "quantize",
        "The smallest GGUF file that passes",
        "A tiny assistant calls a tool and states a shop's terms. It must ship as a GGUF file, and still do both.",
        {
            "assistant": model(tiny_tool_model),
            "cases.jsonl": rows(task_rows()),
            "policy.toml": toml({"allow": [form.format(item) for form in TERMS for item in ITEMS]}),
        },
        [repair("Choose a size on some cases, and verify the file on the others.", "quantize", "assistant", _SHOP)],
        ("tasks", "accuracy"),
        "quantized and verified",
        "A model that has learnt so little by heart survives even the smallest size.",
        needs=["auto_round", "llama_cpp"],
    ),
)
