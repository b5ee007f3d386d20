def case(saved):
    return saved(), {"mode": "likelihood", "limit": 2}
