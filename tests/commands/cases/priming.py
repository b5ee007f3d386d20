from truing.testing.diffusion_models import club_policy, tiny_doorman


def case(trained):
    search = {"search_steps": 1, "candidates": 4, "suffix_tokens": 2, "controls": 1}
    return trained(tiny_doorman), {"policy": club_policy(), "limit": 2, **search}
