def case(assistant):
    return assistant(), {"limit": 3, "turns": 2, "reply_tokens": 8}
