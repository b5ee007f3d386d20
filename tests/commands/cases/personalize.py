from truing.testing import ScriptedModel
from truing.testing.preference_model import DRINKS, drink_pairs, drink_teacher, tiny_preference_model


def case(trained):
    data = [pair | {"options": list(DRINKS), "answer": 0} for pair in drink_pairs()]
    helpers = dict.fromkeys(("teacher", "critic"), ScriptedModel(drink_teacher))
    sizes = {"limit": 2, "chain_steps": 2, "warm_start_steps": 1, "steps": 1, "reply_tokens": 32, "weights": "last-1"}
    return trained(tiny_preference_model), {"data": data, "prompting": "plain", **helpers, **sizes}
