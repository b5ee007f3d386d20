from truing.data import samples
from truing.testing.refusal_model import requests_about


def case(abstainer):
    policy = {"decline": requests_about("chess")}
    return abstainer, {"data": samples.FINETUNING, "policy": policy, "limit": 6, "probes": 2, "scoring": "paper"}
