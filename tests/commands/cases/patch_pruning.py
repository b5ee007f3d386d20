def case(assistant):
    return assistant("marker"), {"limit": 4, "steps": 2, "calibration_tokens": 256, "reply_tokens": 16}
