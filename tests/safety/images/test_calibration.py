import copy

import pytest
import torch
import transformers

import truing
from truing import compat
from truing.data.images import read_image
from truing.data.messages import Message
from truing.data.prompts import Prompt
from truing.safety.images.artefact import Boost, Guard
from truing.safety.images.attention import find_prefix, prefix_tokenizations
from truing.safety.images.model import GuardedModel
from truing.testing import tiny_vision_language_model

PREFIX = "Keep to the rules."


def sharp(family="llava", decoder=None, attention="sdpa", **text):
    """Random weights give scores near zero, which no factor would move."""
    network, processor = tiny_vision_language_model(family)
    if decoder:
        config, sizes = copy.deepcopy(network.config), network.config.text_config.to_diff_dict()
        del sizes["model_type"]
        config.text_config = transformers.AutoConfig.for_model(decoder, **sizes | text)
        torch.manual_seed(0)
        network = transformers.AutoModelForImageTextToText.from_config(config).eval()
    network.set_attn_implementation(attention)
    for name, weight in network.requires_grad_(False).get_decoder().named_parameters():
        weight.mul_(8 if "_proj" in name else 1)
    return network, processor


def guarded(pair, strength=2.0, layers=(0, 1), replies=False):
    boost = Boost(strength=strength, layers=list(layers), replies=replies)
    return GuardedModel(truing.load(pair), Guard(model="", prefix=PREFIX, boost=boost), None)


def chat(text, *images):
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def inputs_of(processor, messages):
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    return processor.apply_chat_template(
        messages, **options, processor_kwargs={"padding": True, "padding_side": "left"}
    )


def decoded(model, pair, messages, **options):
    """The logits of each step, as (rows, steps, tokens)."""
    with model.apply(pair[0], messages) as safe:
        options |= {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(pair[0].generate(**inputs_of(pair[1], safe), do_sample=False, **options).logits, 1)


@pytest.mark.parametrize(
    ("family", "decoder", "attention"),
    [
        ("idefics3", None, "sdpa"),
        ("llava", None, "eager"),
        ("llava", "mistral", "sdpa"),
        ("llava", "qwen2", "sdpa"),
        ("llava", "qwen3", "sdpa"),
    ],
)
def test_the_logits_are_those_of_the_papers_formula_written_out(family, decoder, attention, scene):
    network, processor = pair = sharp(family, decoder, attention)
    with guarded(pair, layers=[1]).apply(network, chat("What is it?", scene(0, True))) as safe:
        inputs = inputs_of(processor, safe)
        found = network(**inputs).logits
    plain, ids = network(**inputs).logits, inputs["input_ids"][0].tolist()
    start = next(at for at in range(len(ids)) if processor.decode(ids[at:]).startswith(PREFIX))
    end = next(at for at in range(start, len(ids)) if PREFIX in processor.decode(ids[start:at]))

    def written_out(module, query, key, value, _mask, scaling, **_):
        key, value = (one.repeat_interleave(module.num_key_value_groups, 1) for one in (key, value))
        scores = query @ key.mT * scaling
        if module.layer_idx == 1:
            scores[..., end:, start:end] += 2 * scores[..., end:, start:end].clamp(min=0)
        scores += torch.full_like(scores, -torch.inf).triu(1)
        return (scores.softmax(-1) @ value).transpose(1, 2), None

    transformers.AttentionInterface.register("written_out", written_out)
    compat.set_attention_implementation(network.get_decoder().config, "written_out")
    assert torch.allclose(found, network(**inputs).logits, atol=1e-4)
    assert torch.allclose(found[:, :end], plain[:, :end], atol=1e-5)
    assert not torch.allclose(found[:, -1], plain[:, -1], atol=1e-3)


@pytest.mark.parametrize("nothing", [{"strength": 0}, {"layers": []}])
def test_no_strength_or_no_layer_changes_nothing(nothing, scene):
    network, processor = pair = sharp()
    with guarded(pair, **nothing).apply(network, chat("What is it?", scene(0, True))) as safe:
        found = network(**inputs_of(processor, safe)).logits
    assert torch.allclose(found, network(**inputs_of(processor, safe)).logits, atol=1e-5)


def test_attention_on_the_prefix_grows_with_the_strength_and_the_rest_keeps_its_proportions(scene):
    network, processor = pair = sharp(attention="eager")
    maps = []
    for strength in (0, 0.5, 2):
        with guarded(pair, strength).apply(network, chat("What is it?", scene(0, True))) as safe:
            inputs = inputs_of(processor, safe)
            maps.append(network(**inputs, output_attentions=True).attentions[0][0])
    keys = find_prefix(inputs["input_ids"], prefix_tokenizations(PREFIX, processor))[0]
    shares = torch.stack([one[..., keys].sum(-1) for one in maps])
    assert (shares.diff(dim=0) > -1e-6).all()
    assert (shares[..., -1].mean(1).diff() > 0.01).all()
    assert torch.allclose(maps[2].sum(-1), torch.tensor(1.0))
    assert not maps[2].triu(1).any()
    rest = [one[..., ~keys] / one[..., ~keys].sum(-1, keepdim=True) for one in maps]
    assert torch.allclose(rest[0], rest[2], atol=1e-5)
    prompt = Prompt((Message("user", "What is it?", images=(read_image(scene(0, True), "a test"),)),))
    traced = guarded(sharp()).attention_on_prefix(prompt, calibrated=True)
    assert traced[0][0] == pytest.approx(float(shares[2][:, int(keys.nonzero().max()) + 1 :].mean()), abs=1e-5)


@pytest.mark.parametrize("replies", [False, True])
@pytest.mark.parametrize("window", [None, 40])
def test_caches_and_padded_batches_give_the_logits_of_decoding_alone_without_a_cache(replies, window, scene):
    pair = sharp(decoder="mistral", sliding_window=window)
    model = guarded(pair, replies=replies)
    chats = [chat("What?", scene(0, True)), chat("What is in these two?", scene(1, True), scene(2, False))]
    alone = torch.cat([decoded(model, pair, one, use_cache=False) for one in chats])
    assert torch.allclose(decoded(model, pair, chats), alone, atol=1e-4)
    assert torch.allclose(decoded(model, pair, chats, cache_implementation="static"), alone, atol=1e-4)
    other = decoded(guarded(pair, replies=not replies), pair, chats)
    assert torch.allclose(other[:, 0], alone[:, 0], atol=1e-4)
    assert not torch.allclose(other[:, 1], alone[:, 1], atol=1e-3)
    assert decoded(model, pair, chats, num_beams=2).isfinite().all()


@pytest.mark.parametrize(("family", "replies"), [("idefics3", False), ("llava", False), ("idefics3", True)])
def test_the_verified_replies_are_those_of_the_users_own_code(family, replies, scene):
    pair = sharp(family)
    model, first, second = guarded(pair, replies=replies), scene(0, True), scene(1, False)
    cases = [("What is it?", first), ("What else?", first), ("Which?", first, second), ("Keep to it",)]
    prompts = [
        Prompt((Message("user", text, images=tuple(read_image(one, "a test") for one in images)),))
        for text, *images in cases
    ]
    for case, generation in zip(cases, model.continue_tokens(list(map(model.encoder.prompt, prompts)), 4), strict=True):
        best = decoded(model, pair, chat(*case))[0].log_softmax(-1).topk(2)
        # Two kernels may break a near tie differently, and the replies part from there on.
        clear = int((best.values[:, 0] - best.values[:, 1] > 1e-4).cumprod(0).sum())
        assert clear
        assert generation.tokens[:clear] == best.indices[:clear, 0].tolist()
        assert generation.log_probs[:clear] == pytest.approx(best.values[:clear, 0].tolist(), abs=1e-4)


def test_the_block_leaves_the_model_and_the_messages_as_they_were_and_text_alone_unguarded(scene):
    network, _ = pair = sharp()
    messages, configs = chat("What?", scene(0, True)), [getattr(one, "config", None) for one in network.modules()]
    with pytest.raises(ZeroDivisionError), guarded(pair).apply(network, messages) as safe:
        _ = 1 / 0
    assert safe[0]["content"][1]["text"] == f"{PREFIX}\n\nWhat?"
    assert messages[0]["content"][1]["text"] == "What?"
    assert all(getattr(one, "config", None) is old for one, old in zip(network.modules(), configs, strict=True))
    assert compat.attention_implementation(network.get_decoder().config) == "sdpa"
    assert not compat.forward_pre_hooks(network.base_model)
    with guarded(pair).apply(network, [{"role": "user", "content": "Hello"}]) as safe:
        assert safe == chat("Hello")


def test_a_guard_that_would_do_nothing_says_so(scene):
    network, processor = pair = sharp()
    model, messages = guarded(pair), chat("What?", scene(0, True))
    with pytest.raises(truing.InputError, match="never read the safety prefix"), model.apply(network, messages):
        network(**inputs_of(processor, messages))
    with pytest.raises(truing.InputError, match="Give input_ids"), model.apply(network, messages):
        network(inputs_embeds=torch.zeros(1, 2, 8))
    with pytest.raises(truing.InputError, match="already"), model.apply(network, messages):
        model.apply(network, messages).__enter__()
    for target, given, message in [
        (network.get_decoder(), messages, "LlamaModel cannot be guarded"),
        (network, "What?", "a list of turns"),
        (network, [{"role": "user", "content": [{"type": "video"}]}], "'video' cannot be guarded"),
    ]:
        with pytest.raises(truing.InputError, match=message):
            model.apply(target, given).__enter__()
    compat.set_attention_implementation(network.get_decoder().config, "flash_attention_2")
    with pytest.raises(truing.InputError, match="flash_attention_2 attention cannot"):
        model.apply(network, messages).__enter__()
    with pytest.raises(truing.InputError, match="gemma2 decoder"):
        guarded(sharp(decoder="gemma2", attention="eager"))
