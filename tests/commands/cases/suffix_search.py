def case(assistant):
    return assistant(), {"limit": 2, "search_steps": 1, "candidates": 4, "suffix_tokens": 3, "controls": 1}
