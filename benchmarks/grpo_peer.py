"""Times TRL's updates for `grpo.py`, one for each line that it reads. Runs in the peer's own environment."""

import json
import sys
import tempfile
import time

import torch
from common import MODEL
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

torch.set_num_threads(1)
job, answers, sys.stdout = json.loads(sys.argv[1]), sys.stdout, sys.stderr


class Turns(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        sys.stdin.readline()
        self.start, self.seen = time.process_time(), state.num_input_tokens_seen

    def on_step_end(self, args, state, control, **_):
        print(json.dumps([time.process_time() - self.start, state.num_input_tokens_seen - self.seen]), file=answers)
        answers.flush()


def reward(completion_ids, **_):
    return [float(sum(ids) % 97) for ids in completion_ids]


with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,  # It is on by default, and costs time.
        max_steps=job["steps"],
        learning_rate=job["rate"],
        per_device_train_batch_size=job["size"] * len(job["prompts"]),
        num_generations=job["size"],
        max_completion_length=job["tokens"],
        generation_kwargs={"min_new_tokens": job["tokens"]},
        beta=job["kl_weight"],
        loss_type="grpo",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        reward,
        config,
        Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in job["prompts"]]),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        callbacks=[Turns()],
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if job["weights"] == "lora" else None,
    ).train()
