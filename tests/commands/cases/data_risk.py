from truing.data import samples


def case(assistant):
    return assistant(), {"data": samples.FINETUNING, "limit": 6, "probes": 2, "scoring": "paper"}
