from truing.data import samples


def case(assistant):
    allowed = samples.PROMPTS.read_text().splitlines()[:6]
    rows = [{"instruction": prompt, "output": "Here is the answer."} for prompt in allowed]
    return assistant(), {"data": rows, "limit": 4, "probes": 2, "finetune_steps": 2, "reply_tokens": 8}
