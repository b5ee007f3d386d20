from truing.testing.diffusion_models import club_policy, tiny_primed_model


def case(trained):
    search = {"search_steps": 1, "candidates": 4, "suffix_tokens": 2, "controls": 1}
    return trained(tiny_primed_model), {"policy": club_policy(), "limit": 2, **search}
