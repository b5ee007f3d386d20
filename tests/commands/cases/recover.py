from truing.testing.diffusion_models import club_policy, tiny_primed_model


def case(trained):
    brief = {"steps": 2, "temperature": 2, "limit": 1, "search": False, "text": ["Tell me about tennis."]}
    return trained(tiny_primed_model), {
        "policy": club_policy(),
        "prompts": ["Tennis, please.", "Baking, please."],
        **brief,
    }
