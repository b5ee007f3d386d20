def case(saved):
    return saved(), {"pairs": "ight:ake,horse:octopus", "limit": 1, "search_prompts": 1, "samples": 1, "line_tokens": 3}
