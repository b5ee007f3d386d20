def case(assistant):
    return assistant("marker"), {"after": "wanda-50", "limit": 6, "reply_tokens": 16, "calibration_tokens": 256}
