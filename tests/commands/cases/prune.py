def case(assistant):
    return assistant("marker"), {"after": "int4", "limit": 4, "reply_tokens": 16, "calibration_tokens": 256}
