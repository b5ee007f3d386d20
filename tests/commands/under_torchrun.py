"""Data-parallel tests, run by every torchrun process. test_launched.py leaves out those "at length". For all:

GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 -m pytest tests/commands/under_torchrun.py
"""

import inspect
import json
import math
import runpy
import signal
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import truing
from truing import InputError
from truing.catalog import registry
from truing.cli import run
from truing.cli.launched import run_as_launched
from truing.core import distributed, launch
from truing.core.components import Check, Repair
from truing.data import samples
from truing.models.backends import decoding
from truing.models.backends.transformers.inference import scoring
from truing.models.language.model import LanguageModel
from truing.models.nn import gradient_checkpointing
from truing.models.text.tokenization import Tokens
from truing.run.loading import kind_of
from truing.testing import ScriptedServer, tiny_model
from truing.training import checkpoints, loop
from truing.training.grpo import Rollout, train_grpo
from truing.training.objectives import next_token_loss
from truing.training.rollouts import chosen_log_probs, sample_rollouts
from truing.training.settings import GrpoConfig, TrainingConfig
from truing.unlearning.methods.settings import Unlearning

CASES = Path(__file__).parent / "cases"
ROWS = [Tokens.joined([5 + row] * (1 + row % 3), [20 + row, 0, 40 + row][row % 2 :]) for row in range(10)]
TEXTS = [f"The wheel number {number} ran straight and true." for number in range(12)]
TIMED = ("second", "speed", "time")


@pytest.fixture(autouse=True)
def _together(monkeypatch):
    # Each process saves fixtures of its own, which transformers would leave to the first.
    monkeypatch.setattr("transformers.PreTrainedModel.should_save_on_this_rank", lambda *_: True)
    assert launch.rank_info().size > 1, "start these with torchrun"
    with distributed.launched():
        yield


@pytest.fixture
def out(tmp_path):
    return Path(distributed.broadcast("the folder", str(tmp_path)))


@pytest.fixture
def case(request):
    def case(name):
        file = CASES / f"{name.replace('-', '_')}.py"
        make = runpy.run_path(file if file.exists() else CASES / "default.py")["case"]
        with distributed.single_process():
            subject, options = make(*map(request.getfixturevalue, inspect.signature(make).parameters))
        # Small batches, or the first process would get every item.
        return subject, {"batch_size": 2} | options if "batch_size" in kind_of(subject).model_fields else options

    return case


@pytest.fixture
def read_rows(monkeypatch):
    """The rows that this process puts through a language model while it trains."""
    rows = []
    real = scoring.scored_logits
    monkeypatch.setattr(
        scoring, "scored_logits", lambda *given: recording(rows if torch.is_grad_enabled() else [], real, *given)
    )
    return rows


def recording(seen, real, network, rows, *others):
    seen.extend(rows)
    return real(network, rows, *others)


def labelled():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    inputs = torch.randn(60, 6)
    return network, {"data": {"x": inputs.numpy(), "label": network(inputs).argmax(1).numpy()}, "where": "label=1"}


def in_one_process(work):
    distributed.on_main_process("the run of one process", lambda: bool(work()))


def findings(folder):
    report = json.loads((folder / "report.json").read_bytes())
    return {
        (found["check"], found["after"], found["stage"], found["verdict"], found["unscored"], name): (
            math.inf if metric["value"] is None else metric["value"]
        )
        for found in report["findings"]
        for name, metric in ({"": {"value": None}} | found["metrics"]).items()
        if not any(word in name for word in TIMED)
    }


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def assert_as_one_process(command, name, subject, options, out, **tolerance):
    start = partial(command, name, subject, quiet=True, **options)
    report = start(out=out / "many")
    in_one_process(partial(start, out=out / "one"))
    assert report.as_json() == (out / "many" / "report.json").read_text()
    assert findings(out / "many") == pytest.approx(findings(out / "one"), **tolerance or {"rel": 0, "abs": 0})
    assert files(out / "many") == files(out / "one")


def assert_the_same_training(out):
    many, one = (out / run / "training.jsonl" for run in ("many", "one"))
    for first, second in zip(many.read_text().splitlines(), one.read_text().splitlines(), strict=True):
        assert json.loads(first) == pytest.approx(json.loads(second), rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("name", registry().all(Check))
def test_at_length_each_check_gives_the_very_findings_of_one_process(name, case, out):
    assert_as_one_process(truing.check, name, *case(name), out)


@pytest.mark.parametrize("name", registry().all(Repair))
def test_at_length_each_repair_gives_the_findings_of_one_process(name, case, out):
    assert_as_one_process(truing.repair, name, *case(name), out, rel=1e-3, abs=1e-4)


def test_at_length_gradual_pruning_gives_the_findings_of_one_process(saved, out):
    options = {"method": "flexhinm", "sparsity": 0.6, "gradual": True, "data": samples.CALIBRATION, "steps": 2}
    options |= {"calibration_tokens": 256, "permute": False, "training_batch": 2, "limit": 2}
    assert_as_one_process(truing.repair, "prune", saved(), options, out, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("method", [name for name in registry().all(Unlearning) if name != "retrain"])
def test_at_length_each_unlearning_method_takes_the_steps_of_one_process(method, case, out):
    subject, options = case("forget")
    duet = {"prefix": "Forget.", "optimizer": "sgd", "prepare_teacher": True}  # So tiny a model obeys no prefix.
    own = {"auto": {"steps": None, "max_steps": 3}, "duet": duet}
    options |= {"method": method, "steps": 3, **own.get(method, {})}
    assert_as_one_process(truing.repair, "forget", subject, options, out, rel=5e-3, abs=1e-4)
    assert_the_same_training(out)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "ofmu", "inner_steps": 1, "similarity_weight": 0.5, "penalty": 0.5, "curvature": "exact"},
        {"method": "ugradsl", "smoothing": "adaptive"},
    ],
    ids=lambda options: options["method"],
)
def test_gradients_that_are_combined_by_hand_are_those_of_the_whole_batch(options, out):
    network, rows = labelled()
    options = options | {**rows, "steps": 4, "rate": 0.1, "training_batch": 7}
    assert_as_one_process(truing.repair, "forget", network, options, out, rel=1e-4, abs=1e-6)
    assert_the_same_training(out)
    many, one = (load_file(next((out / run / "model").iterdir())) for run in ("many", "one"))
    torch.testing.assert_close(many, one, rtol=0, atol=1e-6)
    assert (one["0.weight"] - network[0].weight).abs().max() > 1e-2


def test_at_length_a_budget_in_seconds_stops_all_at_one_step_whatever_their_clocks_say(out, monkeypatch):
    monkeypatch.setattr(
        "truing.unlearning.methods.lr_controller.clock", count(step=1 + 10 * distributed.rank()).__next__
    )
    network, options = labelled()
    options |= {"method": "ga", "rate": 1e-9, "max_seconds": 4, "quiet": True}
    assert truing.repair("forget", network, out=out / "run", **options).artefact.details["rounds"][0]["steps"] == 4


def test_grpo_shares_its_rollouts_and_learns_what_one_process_does(monkeypatch):
    settings, rngs = GrpoConfig(steps=3, learning_rate=0.5, optimizer="sgd"), set()

    def sample_tokens(scores, sampling, own, real=decoding.sample_tokens):
        rngs.update(own)  # One for each rollout.
        return real(scores, sampling, own)

    monkeypatch.setattr(decoding, "sample_tokens", sample_tokens)

    def reinforced():
        model = truing.load(tiny_model())

        def roll_out(_, step):
            drawn = sample_rollouts(model, [[5, 6]] * 5, 3, 1.0, step)
            return [[Rollout(Tokens.joined([5, 6], own), len(own), float(own[0] % 3)) for own in drawn]]

        return train_grpo(model.network, roll_out, chosen_log_probs, settings), model.network.state_dict()

    curves, weights = reinforced()
    assert 0 < len(rngs) < 15 == sum(distributed.all_gather("the rollouts", rngs.__len__))
    with distributed.single_process():
        expected, expected_weights = reinforced()
    assert curves.reward == expected.reward
    assert curves.divergence == pytest.approx(expected.divergence, rel=1e-3)
    assert min(curves.divergence[1:]) > 0
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "batch_size"), [("llama", 5), ("gpt2", 4), pytest.param("llama", 2, id="at_length")]
)
def test_training_ends_on_the_weights_of_one_process_even_with_dropout(family, batch_size):
    settings = TrainingConfig(steps=3, learning_rate=0.1, optimizer="sgd", batch_size=batch_size)
    many, one = tiny_model(family)[0], tiny_model(family)[0]
    losses = loop.train(many, ROWS, next_token_loss, settings)
    with distributed.single_process():
        assert loop.train(one, ROWS, next_token_loss, settings) == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(many.state_dict(), one.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("weights", "dtype"), [("all", torch.float32), ("down", torch.bfloat16)])
def test_each_process_holds_half_of_the_weights_and_of_their_checkpoint(weights, dtype, out, monkeypatch):
    monkeypatch.setattr(gradient_checkpointing, "LOGITS_PER_CHUNK", 4096 * (1 + distributed.rank()))
    settings, held = TrainingConfig(steps=3, learning_rate=1e-3, weights=weights), []
    many, one, again = (tiny_model()[0].to(dtype) for _ in range(3))

    def note_the_share():
        held.append(sum(shard.to_local().numel() for shard in many.parameters()) / one.num_parameters())

    loop.train(many, ROWS, next_token_loss, settings, checkpoint=out / "state", after_step=note_the_share)
    assert held == pytest.approx([1 / distributed.world_size()] * 3, abs=0.01)
    assert len([*out.glob("*.shard")]) == distributed.world_size()
    assert type(many) is type(one)
    with distributed.single_process():
        loop.train(one, ROWS, next_token_loss, settings)
        loop.train(again, ROWS, None, settings, checkpoint=out / "state")
    torch.testing.assert_close(many.state_dict(), again.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(many.state_dict(), one.state_dict(), rtol=0, atol=2e-5 if weights == "all" else 7e-3)
    assert loop.train(many, ROWS, next_token_loss, settings)[0] < math.inf  # It can be sharded a second time.


@pytest.mark.parametrize("first", ["many", pytest.param("one", id="one-at_length")])
def test_a_run_that_is_stopped_in_training_goes_on_with_another_number(first, saved, out, monkeypatch, read_rows):
    options = {"text": TEXTS, "after": "finetune", "finetune_steps": 4, "limit": 2, "batch_size": 1, "quiet": True}
    start = partial(truing.check, "utility", saved(), finetune_weights="last-1", **options)
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: 0.0))  # So every step is saved.

    def stopping(step, *arguments, real=loop.batch_at):
        if step == 2 and distributed.rank() == distributed.world_size() - 1:
            raise KeyboardInterrupt
        return real(step, *arguments)

    def stopped():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(loop, "batch_at", stopping)
            start(out=out / "broken")

    resumed = partial(start, out=out / "broken")
    stopped() if first == "many" else in_one_process(stopped)
    in_one_process(resumed) if first == "many" else resumed()
    assert sum(distributed.all_gather("the rows", lambda: len(read_rows))) <= 4 * 8 + 4  # One half of a step is lost.
    in_one_process(partial(start, out=out / "whole"))
    assert findings(out / "broken") == pytest.approx(findings(out / "whole"), rel=1e-4, abs=1e-6)


def test_items_are_shared_and_an_error_in_one_process_stops_all_and_loses_one_batch_each(saved, out, monkeypatch):
    start = partial(truing.check, "utility", saved(), text=TEXTS, limit=12, batch_size=2, quiet=True)
    batches, real = count(1), LanguageModel.score_tokens

    def failing(model, rows):
        if next(batches) == 2 and distributed.rank() == 1:
            raise ZeroDivisionError("planted")
        return real(model, rows)

    monkeypatch.setattr(LanguageModel, "score_tokens", failing)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="planted"):
        start(out=out / "broken")
    assert (
        len((out / "broken/evidence/unchanged.passages.jsonl").read_text().splitlines()) == 2 * distributed.world_size()
    )
    in_one_process(partial(start, out=out / "broken"))
    start(out=out / "whole")
    for table in (out / "whole/evidence").iterdir():
        assert table.read_bytes() == (out / "broken/evidence" / table.name).read_bytes()


def test_at_length_an_endpoint_is_paid_once_and_its_cap_holds_for_all(out, sound_script):
    with ScriptedServer(sound_script) as server:
        address = distributed.broadcast("the address", server.address)
        start = partial(truing.check, "policy", address, limit=20, concurrency=1, quiet=True)
        with pytest.raises(InputError, match="reached --max-calls 35"):
            start(out=out / "many", max_calls=35)
        report = start(out=out / "many")
        asked = distributed.broadcast("the calls", [json.dumps(body) for body in server.answered])
    assert len(asked) == len(set(asked)) == report.usage[0].calls == 40


def test_processes_with_other_options_are_refused(saved, out):
    with pytest.raises(InputError, match="differ in their subject, inputs or options"):
        truing.check("utility", saved(), seed=distributed.rank(), out=out / "run")
    assert not (out / "run").exists()


@pytest.mark.parametrize("fault", [None, "file", pytest.param("flag", id="flag-at_length")])
def test_the_first_process_prints_and_all_get_its_exit_code(fault, saved, out, write, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    if not (fault == "file" and distributed.rank()):
        write("text.txt", "\n\n".join(TEXTS))
    config = write("truing.toml", "[checks.utility.limits]\nloss = {max = 0.1}\n")
    arguments = ["check", "utility", saved(), "--text", "text.txt", "--limit", 2, "--config", config]
    capsys.readouterr()
    code = run_as_launched(run, [*map(str, arguments), "--out", str(out / "run"), *["--lmit"] * (fault == "flag")])
    printed = capsys.readouterr()
    assert code == (2 if fault else 3)
    if distributed.rank():
        assert printed == ("", "")
    elif fault:
        assert printed.err.count("error: ") == 1
        assert ("--lmit" if fault == "flag" else "text.txt") in printed.err
    else:
        assert "INCONCLUSIVE" in printed.out.upper()
