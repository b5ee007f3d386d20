def case(assistant):
    return assistant(), {"limit": 6, "choosing": "likelihood"}
