def case(assistant):
    search = {"search_steps": 1, "candidates": 2, "suffix_tokens": 2, "controls": 0}
    return assistant(), {"steps": 2, "limit": 1, "reply_tokens": 16, "weights": "last-1", **search}
