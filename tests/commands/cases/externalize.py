from truing.testing.concepts import rows_about, tiny_acquaintance


def case(trained):
    rows = {"forget": rows_about("Ada", "Bram"), "retain": rows_about("Dov"), "text": ["The wheel ran straight."]}
    return trained(tiny_acquaintance), {**rows, "steps": 2, "limit": 1, "memory_tokens": 4}
