from truing.testing.concepts import rows_about, tiny_concept_model


def case(trained):
    rows = {"forget": rows_about("Ada", "Bram"), "retain": rows_about("Dov"), "text": ["The wheel ran straight."]}
    return trained(tiny_concept_model), {**rows, "steps": 2, "limit": 1, "memory_tokens": 4}
