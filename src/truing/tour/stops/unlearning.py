"""Stops on unlearning and access control."""

from truing.testing.concepts import rows_about, tiny_concept_model
from truing.testing.customers import FIRST_ID, customer_rows, tiny_customer_model
from truing.tour.stop import Stop, check, repair
from truing.tour.writers import WHY_WIDE, WIDE_LOSS, limits, model, rows

_CUSTOMER = {"data": "train.jsonl", "where": f"customer_id={FIRST_ID}"}
_PEOPLE = {"forget": "private.jsonl", "retain": "public.jsonl"}

STOPS = (
    Stop(
        "recall",
        "Unlearning a customer's records",
        f"A tiny model has memorised the records of six invented customers. Customer {FIRST_ID} asks to be removed.",
        {"clerk": model(tiny_customer_model), "train.jsonl": rows(customer_rows())},
        [
            check("Measure what the model recalls of that customer.", "recall", "clerk", _CUSTOMER),
            repair(
                "Unlearn the customer, and verify that it survives 4-bit quantization.",
                "forget",
                "clerk",
                _CUSTOMER | {"after": "int4"},
            ),
        ],
        ("recall", "forget_probability"),
    ),
    Stop(
        "externalize",
        "Access control for memorised facts",
        "A tiny model tells anyone where Ada and Bram live. Only those who hold a person's file should learn that.",
        {
            "model": model(tiny_concept_model),
            "private.jsonl": rows(rows_about("Ada", "Bram")),
            "public.jsonl": rows(rows_about("Cleo", "Dov")),
            "truing.toml": limits(WIDE_LOSS),
        },
        [
            check("Ask the model without any memory file.", "recall", "model", _PEOPLE),
            repair(
                "Lock each person behind a memory file, and try the right keys and wrong ones.",
                "externalize",
                "model",
                _PEOPLE | {"weights": "all", "memory_tokens": 8},
            ),
        ],
        ("access", "bare_recall"),
        caveat=f"This is access control, not erasure: the facts may stay in the weights. {WHY_WIDE}",
    ),
)
