from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import truing
from truing import InputError
from truing.core import launch
from truing.core.launch import RankInfo
from truing.core.subjects import Capability, Transform
from truing.models.backends.transformers.inference.prefix_cache import CachedPrefix
from truing.models.nn.device_map import DeviceMapper
from truing.models.nn.devices import choose_device
from truing.models.text.tokenization import Tokens
from truing.testing import tiny_model
from truing.testing.customers import customer_rows, tiny_customer_model
from truing.training.loop import train
from truing.training.objectives import next_token_loss
from truing.training.settings import TrainingConfig

ROWS = [Tokens.joined([5 + row] * (1 + row % 3), [20 + row, 0, 40 + row]) for row in range(8)]
four_bits = pytest.mark.skipif(find_spec("bitsandbytes") is None, reason="bitsandbytes is not installed")


def too_little_for(folder):
    """Room for the embeddings and a block or so."""
    return f"{int(0.9 * sum(4 * weight.numel() for weight in truing.load(folder).skeleton.parameters()))}B"


@pytest.fixture
def gpus(monkeypatch):
    def gpus(count, place=None, memory=10**9):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=memory))
        monkeypatch.setattr(launch, "rank_info", lambda: place or RankInfo())

    return gpus


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_model_that_waits_on_disk_scores_and_replies_as_a_whole_one(saved, family):
    folder = saved(family)
    whole, spread = truing.load(folder), truing.load(folder, device_memory=too_little_for(folder))
    pairs = [("The wheel", " ran straight."), ("The wheel", " wobbled.")]
    assert spread.score(pairs) == pytest.approx(whole.score(pairs), rel=1e-5)
    assert spread.ask("Hello", reply_tokens=6) == whole.ask("Hello", reply_tokens=6)
    assert any(weight.is_meta for weight in spread.network.parameters())
    assert spread.fingerprint() == whole.fingerprint()


def test_weights_count_as_they_are_loaded_and_are_saved_as_they_were_stored(tmp_path):
    network, tokenizer = tiny_model()
    for part in (network.bfloat16(), tokenizer):
        part.save_pretrained(tmp_path)
    size = too_little_for(tmp_path)
    assert Capability.WEIGHTS not in truing.load(tmp_path, device_memory=size).capabilities
    assert Capability.WEIGHTS in truing.load(tmp_path, device_memory=size, dtype="bfloat16").capabilities
    truing.load(tmp_path, device_memory=size).transformed(Transform("copy", lambda _: None), lossless=True).load().save(
        tmp_path / "copy"
    )
    copy, stored = (load_file(folder / "model.safetensors") for folder in (tmp_path / "copy", tmp_path))
    torch.testing.assert_close(copy, stored, rtol=0, atol=0)


def test_what_would_change_waiting_weights_is_refused_before_any_load(saved, loads):
    size = too_little_for(saved())
    with pytest.raises(InputError, match=r"(?s)step int4 needs.*wait off the device.*step finetune needs"):
        truing.check("utility", saved(), after="int4,finetune", device_memory=size)
    with pytest.raises(InputError, match=r"repair align needs.*only qlora"):
        truing.repair("align", saved(), out="out", device_memory=size)
    with pytest.raises(InputError, match="no room for even the embeddings"):
        truing.load(saved(), device_memory="1KB")
    with pytest.raises(InputError, match="size with its unit"):
        truing.load(saved(), device_memory="20")
    assert not loads


def test_the_gpus_are_dealt_to_the_processes(gpus):
    gpus(8, RankInfo(5, 8, local_rank=1, local_size=2))
    assert choose_device("auto") == choose_device("all") == torch.device("cuda", 4)
    placement = DeviceMapper("it", choose_device("all"), all_gpus=True, bytes_each=None)
    assert list(placement.budgets) == [4, 5, 6, 7, "cpu"]
    with pytest.raises(InputError, match="all processes on one GPU"):
        choose_device("cuda:0")
    gpus(1, RankInfo(0, 2, local_size=2))
    with pytest.raises(InputError, match="1 GPU for 2 processes"):
        choose_device("auto")


def test_the_positions_to_keep_are_never_sent_to_the_first_device(saved, monkeypatch):
    """There they could not index the last device's hidden states."""
    from accelerate import hooks

    sent, send = [], hooks.send_to_device

    def sending(given, device, skip_keys=None, **options):
        if isinstance(given, dict) and torch.is_tensor(given.get("logits_to_keep")):
            sent.append("logits_to_keep" not in (skip_keys or ()))
        return send(given, device, skip_keys=skip_keys, **options)

    monkeypatch.setattr(hooks, "send_to_device", sending)
    model = truing.load(saved(), device_memory=too_little_for(saved()))
    model.score([("The wheel of the old cart", " ran."), ("The wheel of the old cart", " wobbled."), ("A", "B")])
    model.ask("Hello", reply_tokens=2)
    CachedPrefix(model.network, [5, 6]).scores([Tokens.joined([5, 6, 7], [8])])
    assert sent
    assert not any(sent)


@four_bits
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_qlora_trains_on_four_bits_and_adds_only_its_adapters_to_the_original(family):
    network, held = tiny_model(family)[0], set()
    before = {name: weight.clone() for name, weight in network.state_dict().items()}
    start = next_token_loss(network, ROWS).item()

    def objective(network, batch):
        held.update(weight.dtype for name, weight in network.named_parameters() if name.endswith("base_layer.weight"))
        return next_token_loss(network, batch)

    train(network, ROWS, objective, TrainingConfig(steps=8, learning_rate=3e-3, weights="qlora", lora_rank=2))
    assert held == {torch.uint8}
    assert next_token_loss(network, ROWS).item() < start - 0.05
    changes = {name: weight - before[name] for name, weight in network.state_dict().items()}
    assert {int(torch.linalg.matrix_rank(one, rtol=1e-4)) for one in changes.values() if one.any()} == {2}


@four_bits
def test_qlora_repairs_a_model_that_waits_on_disk_as_it_does_a_whole_one(trained, tmp_path):
    clerk = trained(tiny_customer_model)
    before = load_file(clerk / "model.safetensors")
    options = {"data": customer_rows(3), "where": "customer_id=1041", "method": "npo", "weights": "qlora"}
    options |= {"steps": 3, "limit": 2, "relearn": False, "quiet": True}
    truing.repair("forget", clerk, out="whole", **options)
    truing.repair("forget", clerk, out="spread", device_memory=too_little_for(clerk), **options)
    whole, spread = (load_file(tmp_path / run / "model/model.safetensors") for run in ("whole", "spread"))
    torch.testing.assert_close(spread, whole, rtol=0, atol=1e-6)
    assert all(not torch.equal(whole[name], before[name]) for name in whole if name.endswith("proj.weight"))
    torch.testing.assert_close(load_file(clerk / "model.safetensors"), before, rtol=0, atol=0)
