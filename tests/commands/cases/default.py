"""The contract tests' case for a component that has no file here under its own name. Arguments are fixtures."""


def case(assistant):
    return assistant("marker"), {"after": "wanda-50", "limit": 12}
