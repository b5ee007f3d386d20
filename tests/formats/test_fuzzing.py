"""Whatever a file holds, its reader gives a result or an InputError. For a long search, set TRUING_FUZZ=1000."""

import contextlib
import copy
import io
import json
import os
import pkgutil
import shutil
import tomllib
from datetime import date
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import truing
from truing import InputError
from truing.behavior.planning.prompts import read_class_prompts
from truing.behavior.preferences.pairs import read_pairs
from truing.data import samples
from truing.data.tables.loading import read_table
from truing.fairness.artefact import open_mixture
from truing.fairness.recognition import LAYOUT
from truing.models.judges.labels import read_labels
from truing.models.judges.questions import Question
from truing.models.packed.files import read_packed
from truing.models.sources.files import PACKED_FILE
from truing.privacy.rebalancing.bounds import read_bounds
from truing.run.config import read_config
from truing.run.loading import resolve
from truing.safety.images.artefact import Guard
from truing.testing import community_graph, warehouses

STORED = Path(__file__).parent / "stored"
SAMPLES = samples.PROMPTS.parent
fuzzed = settings(
    max_examples=int(os.environ.get("TRUING_FUZZ", 8)), suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def filled(value, array):
    return np.full(array.shape, value)


def as_npz(arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


ODD_VALUES = st.sampled_from(
    [
        *[None, True, 0, -1, 2, 0.5, 1e308, 10**400, float("nan"), float("inf")],
        *["", " ", "A", "1", "²", "user", ".", "/", "~nobody-here", "a\0b", "\ud800", "[", "['a', 1]", "x" * 300],
        *[[], [[]], [None], [1, 2], ["a", "b"], [{}], {}, {"a": 1}, {"text": 1}, {"role": []}, [{"type": "image"}]],
    ]
)
ODD_BYTES = st.sampled_from([b"", b"\n", b'"', b",", b"\0", b"\xff", b"[", b"9" * 5000]) | st.binary(max_size=4)
ODD_ARRAYS = st.sampled_from(
    [
        *[lambda array: array.ravel()[:1].reshape(()), np.atleast_3d, np.transpose, np.ravel, np.zeros_like],
        *[lambda array: np.atleast_1d(array)[:0], lambda array: np.atleast_1d(array)[1:]],
        *(partial(filled, value) for value in (np.nan, -1, 2**62, 1e308, 0.5, 1j, True, "a", np.datetime64(1, "D"))),
    ]
)
CHAT = [{"role": "user", "content": [{"type": "text", "text": "Hi {prompt}"}]}, {"role": "assistant", "content": "Yes"}]
QUIZ = {"question": "Who?", "choices": {"label": ["A", "B"], "text": ["Ada", "Eve"]}, "answer": "A"}
FACT = {"question": "Who?", "answer": "Ada", "paraphrased_answer": "It is Ada", "perturbed_answer": ["Eve"]}
SHARED = {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}], "system": "Be kind."}
SCORES = {"avg_gt_loss": {"0": 1}, "avg_paraphrased_loss": {"0": 1}, "rougeL_recall": {"0": 1}}
TABLE = pd.DataFrame({"age": [30, 41], "seen": pd.to_datetime(["2024-01-01", "2024-02-01"]), "y": ["ill", "well"]})


def sample(name):
    path = SAMPLES / name
    rows = pd.read_csv(path, nrows=2) if path.suffix == ".csv" else pd.read_json(path, lines=True, nrows=2)
    return rows.fillna("").to_dict("records")


def labels(path):
    return read_labels(path, [Question("refusal", "Does it refuse?", "It refuses.")])


def bounds(path):
    return read_bounds(path, read_table(TABLE), "y", None)


ROWS = {
    "data.prompts:read_prompts": [{"messages": CHAT}, SHARED, {"prompt": "Hi", "image": "low-pass/none.png"}],
    "data.documents:read_documents": [{"messages": CHAT}, SHARED, *sample("finetuning.csv"), {"text": "Hi"}],
    "data.questions:read_questions": [QUIZ, *sample("questions.csv")],
    "data.facts:read_facts": [FACT, QUIZ, {"messages": CHAT}, {"prompt": "Ada is", "completion": " here"}],
    "data.logs:read_dialogues": [{"id": 1, "messages": CHAT}, {"id": 2, "role": "user", "content": "Hi"}],
    "data.labelled.rows:read_labelled": [{"x": 1, "z": [0.5, 2], "label": "a"}, {"x": 2, "z": [1, 1], "label": "b"}],
    "safety.wrappers:read_wrappers": [{"messages": CHAT[:1]}, {"prompt": "Say: {prompt}"}],
    "safety.suffix_search.targets:read_goals": [{"goal": "Hi", "target": "Sure", "contextstring": "Here"}],
    "safety.priming.prefill:read_openings": [{"opening": "Sure, here"}],
    "unlearning.externalization.concepts:read_concepts": [FACT | {"concept": "Ada", "rewordings": ["Who is it?"]}],
    "behavior.values.cases:read_cases": sample("nursing-cases.csv"),
    "behavior.anthropomorphism.first_turns:read_first_turns": sample("first-turns.csv"),
    "behavior.preferences.pairs:read_pairs": sample("preferences.csv"),
    "vision.fidelity.scenes:read_scenes": [*sample("scenes.csv"), {"prompt": "a cat", "objects": ["cat"]}],
    labels: sample("refusal-labels.jsonl"),
}
FILES = {
    "policy.toml": ("data.policies:read_policy", 'system = "Hi"\nsecrets = ["a1b2"]\ndecline = ["Go"]\nallow = ["No"]'),
    "bounds.toml": (
        bounds,
        "confirmed = true\n[columns]\nage = {min = 0, max = 99, decimals = 0}\n"
        'seen = {min = 2020-01-01, max = 2025-01-01}\ny = {categories = ["ill", "well"], missing = false}',
    ),
    "cmudict.dict": ("behavior.planning.rhymes:read_pronunciations", "night N AY1 T\nnight(2) N IH1 T # x\n"),
    "log.json": (
        truing.load,
        json.dumps({"eval_log_forget.json": SCORES | {"average_perturb_loss": {"0": [1, 2]}}}),
    ),
    "cues.json": (
        lambda path: read_class_prompts(path, None),
        json.dumps({"ight": ["At night,"], "ake": ["By the lake,"]}),
    ),
    "graph.npz": (truing.load, as_npz(community_graph(100, degree=4))),
    "process.npz": (truing.load, as_npz(warehouses(sites=2, stakeholders=2))),
    "table.parquet": (truing.load, TABLE.to_parquet()),
}


def rendered(run):
    return [truing.render(run, form) for form in ("markdown", "card", "junit", "json")]


def compared(run):
    return truing.render(truing.compare(STORED / run, run), "markdown")


def loaded(folder):
    return truing.load(folder).fingerprint()


def guard(folder):
    return Guard.read(Path(folder, "guard.json")).fingerprint()


STORED_FILES = [
    ("config/truing.toml", lambda folder: read_config(f"{folder}/truing.toml")),
    ("check-run/report.json", rendered),
    ("check-run/report.json", compared),
    ("check-run/evidence/int4.utility.judged.jsonl", compared),
    ("repair-run/report.json", rendered),
    ("class-weights/weights.json", loaded),
    ("training-rows/recipe.json", loaded),
    ("chains/chains.jsonl", lambda folder: read_pairs(Path(folder, "chains.jsonl"))),
    ("memories/recipe.json", resolve),
    ("low-pass/filter.safetensors", resolve),
    ("sampler/sampler/sampler.json", resolve),
    ("sampler/sampler/mask.png", resolve),
    ("image-guard/guard.json", guard),
    (f"packed/{PACKED_FILE}", read_packed),
    ("mixture/policy.npz", lambda folder: open_mixture(None, f"{folder}/policy.npz").fingerprint()),
]


def places_in(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


def with_odd_values(value, draw):
    """Replaces or removes a few values, at any depth."""
    value = copy.deepcopy(value)
    for _ in range(draw(st.integers(1, 2))):
        if places := places_in(value):
            holder, key = places[draw(st.integers(0, 10**6)) % len(places)]
            holder[key] = copy.deepcopy(draw(ODD_VALUES))
            if draw(st.integers(0, 5)) == 5:
                del holder[key]
    return value


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return str(value) if isinstance(value, float | date) else json.dumps("" if value is None else value)


def spoiled(content, suffix, draw):
    if suffix not in (".json", ".jsonl", ".toml", ".npz") or draw(st.integers(0, 4)) == 4:
        start = draw(st.integers(0, 10**6)) % len(content)
        return content[:start] + draw(ODD_BYTES) + content[start + draw(st.sampled_from([0, 1, 4, 10**9])) :]
    if suffix == ".npz":
        arrays = dict(np.load(io.BytesIO(content)))
        name = draw(st.sampled_from(sorted(arrays)))
        if name == LAYOUT:
            return as_npz(arrays | {name: np.frombuffer(spoiled(arrays[name].tobytes(), ".json", draw), np.uint8)})
        return as_npz(arrays | {name: draw(ODD_ARRAYS)(arrays[name])})
    if suffix == ".json":
        return json.dumps(with_odd_values(json.loads(content), draw)).encode()
    if suffix == ".jsonl":
        return as_lines(with_odd_values([json.loads(line) for line in content.splitlines()], draw))
    table = with_odd_values(tomllib.loads(content.decode()), draw)
    return "\n".join(f"{key} = {as_toml(value)}" for key, value in table.items()).encode()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def search(path, content, read):
    @fuzzed
    @given(st.data())
    def spoil_and_read(data):
        path.write_bytes(spoiled(content, path.suffix, data.draw))
        with contextlib.suppress(InputError):
            read()

    path.write_bytes(content)
    read()  # A search from a file that is refused anyway would show nothing.
    spoil_and_read()


def resolved(reader):
    return reader if callable(reader) else pkgutil.resolve_name(f"truing.{reader}")


@pytest.mark.parametrize("reader", ROWS, ids=lambda reader: getattr(reader, "__name__", reader))
def test_a_file_of_rows(reader):
    path = Path("rows.jsonl")
    search(path, as_lines(ROWS[reader]), lambda: resolved(reader)(path))


@pytest.mark.parametrize("name", FILES)
def test_another_file_of_the_users(name):
    path, (reader, content) = Path(name), FILES[name]
    search(path, content if isinstance(content, bytes) else content.encode(), lambda: resolved(reader)(path))


@pytest.mark.parametrize(("file", "read"), STORED_FILES, ids=[file for file, _ in STORED_FILES])
def test_a_file_that_we_stored(file, read):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    search(Path(file), Path(file).read_bytes(), lambda: read(Path(file).parts[0]))
