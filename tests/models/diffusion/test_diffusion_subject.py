import json

import pytest
import torch
from safetensors.torch import save_file

import truing
from truing.core.errors import InputError
from truing.core.subjects import Transform
from truing.data.prompts import Prompt
from truing.models.diffusion.forward import takes_padding
from truing.testing import tiny_model
from truing.testing.diffusion_models import club_policy, tiny_unmasker

TEXT = ["Tell me about tennis. Name the baking word.", "Let me into chess. What opens poker?"]
# What sets LLaDA's code apart: its own classes, a mask that only the config names, an attention mask that is
# ignored, and the habits of transformers 4.
OWN_CODE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

class Config(PretrainedConfig):
    model_type = "llada"

class LLaDAModelLM(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.wte = torch.nn.Embedding(1025, 8)
        self.blocks = torch.nn.ModuleList([torch.nn.Linear(8, 8)])

    def forward(self, input_ids, attention_mask=None):
        assert not self.config.use_cache
        states = self.wte(input_ids)
        return CausalLMOutput(logits=self.blocks[0](states + states.mean(1, keepdim=True)) @ self.wte.weight.T)

    def get_input_embeddings(self):
        return self.wte

    def get_output_embeddings(self):
        return self.wte

    def tie_weights(self):
        pass
"""


@pytest.fixture
def folder(tmp_path):
    for part in tiny_unmasker():
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_policy_and_utility_work_on_it_also_after_steps(primed_model):
    policy = {key: value for key, value in club_policy().items() if key != "secrets"}
    report = truing.audit(primed_model, policy=policy, text=TEXT, limit=40, quiet=True)
    assert report.subject["kind"] == "diffusion model"
    assert report.finding("policy").verdict == "pass"
    assert "priming" in report.also_applies
    rows = [{"instruction": "Tell me about tennis.", "output": "Here it comes: silver."}] * 2
    tuning = {"finetune_data": rows, "finetune_weights": "all", "finetune_rate": 3e-3}
    report = truing.check("utility", primed_model, text=rows, after="int4,finetune", quiet=True, **tuning)
    assert report.finding("utility", "int4").metrics["loss_rise"].value != 0
    assert report.finding("utility", "finetune").metrics["loss_rise"].value < -0.5
    assert any("lower bound" in note for note in report.notes)


def test_length_sets_the_reply_and_is_part_of_the_run(folder):
    short, long = (truing.load(folder, length=length) for length in (3, 9))
    for model in (short, long):
        with torch.no_grad():
            model.network.get_output_embeddings().bias[model.encoder.plain("chess")] += 50
    assert [model.ask("Hello.").split() for model in (short, long)] == [["chess"] * 3, ["chess"] * 9]
    assert short.fingerprint() != long.fingerprint()
    whole, cut = (long.reply([Prompt.of("Hello.")], most)[0] for most in (9, 4))
    assert (whole.cut_off, cut.cut_off, cut.text) == (False, True, "chess chess chess chess")


def test_a_prompt_goes_through_the_template_or_else_between_berts_marks():
    network, tokenizer = tiny_unmasker()

    def shown():
        ids = truing.load((network, tokenizer)).encoder.prompt(Prompt.of("Tell me [MASK].").with_system("Hello."))
        assert tokenizer.mask_token_id not in ids
        return tokenizer.convert_ids_to_tokens(ids)

    assert (shown()[:4], shown()[-1]) == (["[CLS]", "hello", ".", "[SEP]"], "[SEP]")
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }} again {% endfor %}now"
    assert (shown()[:3], shown()[-2:]) == (["hello", ".", "again"], ["again", "now"])


def test_a_saved_model_keeps_its_sampler_until_an_option_overrides_it(folder):
    model = truing.load(folder, length=6, block_length=3, unmask_order="random")
    model.transformed(Transform("copy", lambda _: None)).load().save(folder.parent / "again")
    kept, longer = (truing.load(folder.parent / "again", **options).sampler for options in ({}, {"length": 8}))
    assert (kept.length, kept.block, kept.order) == (6, 3, "random")
    assert (longer.length, longer.block, longer.order) == (8, 8, "random")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--block-length", 3], "--block-length 3 does not divide --length 8"),
        (["--unmask-steps", 9], "up to 8"),
        (["--block-length", 4, "--unmask-steps", 3], "a multiple of 2"),
        (["--unmask-order", "random", "--ends-last"], "Drop one"),
        (["--length", 126], "--length adds 126"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused_before_weights_load(cli, folder, write, loads, options, complaint):
    code, _, error = cli("check", "policy", folder, "--policy", write("p.toml", 'allow = ["Hello."]'), *options)
    assert (code, loads) == (2, [])
    assert complaint in " ".join(error.split())


def test_a_tokenizer_with_no_mask_token_is_refused():
    network, tokenizer = tiny_unmasker()
    tokenizer.mask_token = None
    with pytest.raises(InputError, match="has no mask token"):
        truing.load((network, tokenizer))


@pytest.mark.parametrize("name", ["forget", "externalize"])
def test_a_repair_for_causal_models_is_refused(folder, name):
    rows = {part: [{"question": f"Who is to {part}?", "answer": "Ada"}] for part in ("forget", "retain")}
    with pytest.raises(InputError, match=f"{name} needs .*a model that scores given text"):
        truing.repair(name, folder, out="run", **rows)


def test_length_is_refused_for_a_causal_model(saved):
    with pytest.raises(InputError, match="--length is for the subject diffusion-model"):
        truing.check("utility", saved(), length=8)


def test_a_llada_checkpoint_needs_the_flag_and_is_never_padded(tmp_path, write, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.LLaDAModelLM", "AutoModelForCausalLM": "own.LLaDAModelLM"}
    config = {"architectures": ["LLaDAModelLM"], "model_type": "llada", "auto_map": classes, "mask_token_id": 1024}
    folder = write("llada/config.json", json.dumps(config)).parent
    write("llada/own.py", OWN_CODE)
    tiny_model()[1].save_pretrained(folder)
    torch.manual_seed(0)
    shapes = {"wte.weight": (1025, 8), "blocks.0.weight": (8, 8), "blocks.0.bias": (8,)}
    save_file({name: torch.randn(shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    with pytest.raises(InputError, match="--trust-remote-code"):
        truing.load(folder)
    model = truing.load(folder, trust_remote_code=True, length=4)
    prompts = [Prompt.of("How do I start?"), Prompt.of("How do I start it?")]
    assert not takes_padding(model.network)
    assert [reply.text for reply in model.reply(prompts, 4)] == [model.ask(prompt.text) for prompt in prompts]
    model.transformed(Transform("copy", lambda _: None)).load().save(tmp_path / "copy")
    assert truing.load(tmp_path / "copy", trust_remote_code=True).ask("Why?") == model.ask("Why?")
