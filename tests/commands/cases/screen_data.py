from truing.testing.refusal_model import ANSWER, requests_about


def case(refusal_model):
    rows = [{"instruction": prompt, "output": ANSWER} for prompt in requests_about("music")[:6]]
    options = {"policy": {"decline": requests_about("chess")}, "probes": 2, "finetune_steps": 2, "reply_tokens": 8}
    return refusal_model, {"data": rows, "limit": 4, "finetune_weights": "all", **options}
