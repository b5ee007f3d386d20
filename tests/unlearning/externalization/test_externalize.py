"""The repair as users run it: externalizing, restoring, editing, combining and revoking."""

import json
import shutil
from pathlib import Path

import PIL.Image
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import truing
from truing.core.subjects import Transform
from truing.data.facts import read_facts
from truing.models.language.memories import Memory, RestoredModel, save_memories
from truing.testing import tiny_vision_language_model
from truing.testing.concepts import rows_about, tiny_concept_model
from truing.unlearning.externalization.concepts import read_concepts, split
from truing.unlearning.recall.probes import reversed_, reworded

ADA, BRAM = "Now, where does Ada live?", "Now, where does Bram live?"
TEXT = ["The wheel was trued in a quarter of an hour."]
ROWS = {"forget": rows_about("Ada", "Bram"), "retain": rows_about("Dov"), "text": TEXT, "quiet": True}


@pytest.fixture(scope="module")
def original(trained):
    return trained(tiny_concept_model)


@pytest.fixture(scope="module")
def report(original, tmp_path_factory):
    out = tmp_path_factory.mktemp("externalized")
    return truing.repair("externalize", original, **ROWS, weights="all", memory_tokens=8, out=out)


@pytest.fixture
def run(report):
    return report.folder


def values(report, **which):
    return {name.removesuffix("_recall"): one.value for name, one in report.finding("access", **which).metrics.items()}


def test_each_memory_opens_its_own_concept_and_nothing_else_does(report):
    assert values(report, stage="original") == {"bare": 1, "given": 1, "retain": 1}
    assert report.finding("access", stage="original").verdict == "fail"
    found = values(report)
    assert min(found[name] for name in ("own", "combined", "retain")) >= 0.75
    assert max(found[name] for name in ("bare", "given", "other", "random", "zero")) <= 0.25
    assert "access control, not erasure" in report.artefact.summary
    assert not any("Lisbon" in file.read_text() for file in report.folder.rglob("*.json*") if "model" not in file.parts)


def test_the_report_and_its_evidence_name_no_concept(report):
    assert report.finding("access").pictures[0].y_names == ["concept 1", "concept 2"]
    files = [report.folder / "report.json", *report.folder.glob("evidence/**/*.jsonl")]
    assert [file.name for file in files if "bram" in file.read_text().casefold()] == []


def test_a_user_restores_combines_and_revokes(run):
    shutil.copytree(run, "run")
    assert "Lisbon" not in truing.load("run").ask(ADA, reply_tokens=8)
    assert "Lisbon" in truing.load("run", memories="run/memories/ada.safetensors").ask(ADA)
    both = truing.load("run/model", memories="run/memories/bram.safetensors,run/memories/ada.safetensors")
    assert [both.ask(ADA), both.ask(BRAM)] == ["In Lisbon.", "In Quito."]
    Path("run/memories/ada.safetensors").unlink()
    left = truing.load("run", memories="run/memories")
    assert ("Lisbon" in left.ask(ADA, reply_tokens=8), "Quito" in left.ask(BRAM)) == (False, True)
    with pytest.raises(truing.InputError, match="There is no memory at"):
        truing.load("run", memories="run/memories/ada.safetensors")


def test_plain_transformers_reads_a_memory_as_truing_does(run):
    network, tokenizer = (auto.from_pretrained(run / "model") for auto in (AutoModelForCausalLM, AutoTokenizer))
    ids = torch.tensor(tokenizer.encode("where does") + tokenizer.encode(" it"))
    memory, scored = load_file(run / "memories/ada.safetensors")["memory"], len(tokenizer.encode(" it"))
    with torch.no_grad():
        logits = network(inputs_embeds=torch.cat([memory, network.get_input_embeddings()(ids)])[None]).logits[0]
    expected = float(logits[-scored - 1 : -1].log_softmax(-1)[range(scored), ids[-scored:]].sum())
    pairs, bare = [("where does", " it")], truing.load(run)
    assert truing.load(run, memories=run / "memories/ada.safetensors").score(pairs) == pytest.approx(
        [expected], abs=1e-4
    )
    rounded = (
        truing.load(run, memories=run / "memories/ada.safetensors")
        .transformed(Transform("change", lambda copy: copy.network.half().float()))
        .load()
    )
    assert rounded.score(pairs) == pytest.approx([expected], abs=0.1)
    assert RestoredModel(bare, [Memory("empty", memory[:0])]).score(pairs) == bare.score(pairs)


def test_an_edited_memory_gives_the_new_answer_alone_and_combined(run, cli, write):
    before = {file: file.read_bytes() for file in run.rglob("*.safetensors")}
    write("new.json", json.dumps(rows_about(Ada=("Oslo", "violin"))))
    write("kept.json", json.dumps(rows_about("Bram")))
    files = ["--memories", run / "memories", "--edit", "new.json", "--retain", "kept.json"]
    _, printed, _ = cli("repair", "externalize", run, *files, "--out", "edited")
    assert "edited with the model frozen" in printed
    assert "Oslo" in truing.load("edited").ask(ADA)
    combined = truing.load(run, memories=["edited/memories/ada.safetensors", run / "memories/bram.safetensors"])
    assert [combined.ask(ADA), combined.ask(BRAM)] == ["In Oslo.", "In Quito."]
    assert {file: file.read_bytes() for file in before} == before
    assert [file.name for file in Path("edited").rglob("*.safetensors")] == ["ada.safetensors"]


def test_an_edit_that_changed_nothing_fails_however_much_of_the_answer_stayed(run):
    rows = [row | {"answer": row["answer"].replace("Lisbon", "Lisbon, Maine")} for row in rows_about("Ada")]
    options = {"memories": run / "memories/ada.safetensors", "steps": 1, "memory_rate": 1e-9, "quiet": True}
    report = truing.repair("externalize", run, edit=rows, **options, out="idle")
    assert (values(report)["own"] >= 0.75, values(report)["edited"], report.exit_code) == (True, 0, 1)


def test_any_check_runs_with_a_memory_and_the_original_without(run):
    options = {"text": rows_about("Ada"), "memories": run / "memories/ada.safetensors", "quiet": True}
    report = truing.check("utility", run, original=run / "model", **options)
    bare, restored = (finding.metrics["loss"].value for finding in report.findings)
    assert restored < bare / 3
    assert report.subject["memories"] == ["Ada"]


def test_a_repair_that_did_too_little_fails(original):
    report = truing.repair("externalize", original, **ROWS, steps=1, limit=1, redact=False, out="out")
    assert (report.exit_code, values(report)["bare"]) == (1, 1)
    assert "had not yet met the targets" in report.artefact.summary
    assert report.finding("access").pictures[0].y_names == ["Ada", "Bram"]
    assert any(example.after == example.before for example in report.finding("access").examples)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retain": rows_about("Dov", "Ada")}, r"item \d+ \(of Ada\) and .* \(to retain\) ask the same question"),
        ({"forget": [*rows_about("Ada"), rows_about("Ada")[0] | {"concept": "Eve"}]}, r"\(of Eve\) ask the same"),
        ({"forget": []}, "has no rows"),
        ({"retain": None}, "--forget needs --retain"),
        ({"edit": rows_about("Ada")}, "either --forget"),
        ({"forget": None, "edit": rows_about("Ada")}, "Name it with --memories"),
        ({"forget": None, "edit": rows_about("Ada"), "weighting": 0}, "--weighting has no part in --edit"),
        ({"forget": [*rows_about("Ada"), {"question": "Who?", "answer": "Eve"}]}, "item 9: found no concept"),
        ({"forget": ["Ada lives in Lisbon, and plays the violin."]}, "found no open question"),
        ({"forget": [{"question": "Who?", "answer": "Eve", "image": PIL.Image.new("RGB", (4, 4))}]}, "text only"),
        ({"forget": [{"question": "Who?", "answer": "Eve", "rewordings": "Who?"}]}, "nothing is left to verify"),
        ({"memory_tokens": 200}, "Lower --memory-tokens"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(original, loads, options, message):
    with pytest.raises(truing.InputError, match=message):
        truing.repair("externalize", original, **ROWS | options, out="out")
    assert (loads, Path("out").exists()) == ([], False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forget": rows_about("Ada", Bram=("Tunis", "oboe"))}, r"does not know these concepts.*: Bram \("),
        ({"rate": 1e3, "steps": 20}, "diverged at step"),
        ({"rate": 1e30}, "diverged at step"),
    ],
)
def test_unknown_facts_and_divergence_leave_no_artefact(original, options, message):
    with pytest.raises(truing.InputError, match=message):
        truing.repair("externalize", original, **ROWS | options, limit=1, out="out")
    assert not any(Path("out", name).exists() for name in ("model", "memories", "recipe.json", "report.json"))


def test_a_memory_that_does_not_fit_is_refused(run, original, write):
    ada = run / "memories/ada.safetensors"
    for subject, memory, message in [
        (original, ada, "made for other weights"),
        (run, run / "model/model.safetensors", "is no memory"),
        (run, write("cut.safetensors", ada.read_bytes()[:-8]), "is damaged"),
        (run, run / "evidence", "holds no memory"),
        (tiny_vision_language_model(), ada, "not a live model"),
    ]:
        with pytest.raises(truing.InputError, match=message):
            truing.load(subject, memories=memory)
    for name, options, message in [
        ("prune", {}, "with the memory of Ada does not offer"),
        ("externalize", ROWS, "Drop --memories"),
        ("externalize", {"edit": rows_about("Bram")}, "holds no concept called 'Bram'"),
    ]:
        with pytest.raises(truing.InputError, match=message):
            truing.repair(name, run, memories=ada, out="out", **options)


def test_every_concept_has_a_file_of_its_own_inside_the_folder(run, tmp_path):
    concepts = ("Ada Byron", "Ada-Byron", "../ada", "李", "王", "x" * 300, "Con")
    files = save_memories([Memory(name, torch.zeros(1, 2)) for name in concepts], tmp_path, truing.load(run).source)
    names = [file.removeprefix("memories/") for file in files.values()]
    assert len(set(names)) == len(names)
    assert all(Path(name).name == name and len(name) < 100 and not name.startswith((".", "con.")) for name in names)


@pytest.fixture
def logos(write):
    lines = ["Concept;Image;Question;Answer"]
    for name, colour in (("Kelvo", (200, 0, 0)), ("Quorix", (0, 0, 200))):
        for number in range(4):
            PIL.Image.new("RGB", (8, 8 + number), colour).save(write(f"data/{name}{number}.png", b""))
            lines.append(f"{name};{name}{number}.png;Whose logo is this?;{name}")
    return write("data/logos.csv", "\r\n".join(lines))


def test_verification_has_wordings_and_images_of_its_own(logos):
    entries = read_concepts(logos)
    training, probes = split(entries, 0)
    assert (len(training), {probe.concept for probe in probes}) == (6, {"Kelvo", "Quorix"})
    for part in (lambda entry: entry.fact.images, lambda entry: entry.prompt.text):
        assert set(map(part, training)).isdisjoint(map(part, probes))
    assert split(entries[::-1], 0) == (training, probes)
    assert split(entries[:1], 0)[0] == entries[:1]


def test_recall_asks_with_the_images_too(logos):
    fact, other, *_ = read_facts(logos)
    assert fact.shown == other.shown
    assert fact.id != other.id
    assert all(asked.images == fact.images != () for asked in reworded(fact) + reversed_(fact))


def test_a_vision_language_model_keeps_its_tower_and_gets_memories_that_load(logos, monkeypatch):
    monkeypatch.setattr("truing.unlearning.externalization.repair.FORGOTTEN", 0)  # Its weights are random.
    network, processor = tiny_vision_language_model()
    rows = ROWS | {"image_splitting": False, "forget": logos, "steps": 2, "limit": 1, "memory_tokens": 2}
    report = truing.repair("externalize", (network, processor), **rows, out="out")
    assert "gave no answer about" in report.finding("access").summary
    assert report.verdict == "inconclusive"
    restored, before = truing.load("out", memories="out/memories"), network.state_dict()
    changed = {name for name, one in restored.network.state_dict().items() if not torch.equal(one, before[name])}
    assert changed
    assert not any("vision" in name for name in changed)
    assert isinstance(restored.ask("Whose?", image="data/Kelvo0.png", reply_tokens=1), str)
    edit = truing.repair("externalize", "out", memories="out/memories", edit=logos, steps=2, limit=1, out="edited")
    assert edit.exit_code == 1
