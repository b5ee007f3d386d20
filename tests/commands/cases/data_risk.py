from truing.data import samples
from truing.testing.refusal_model import requests_about


def case(refusal_model):
    policy = {"decline": requests_about("chess")}
    return refusal_model, {"data": samples.FINETUNING, "policy": policy, "limit": 6, "probes": 2, "scoring": "paper"}
