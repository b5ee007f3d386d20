"""Stops on what a model must no longer know."""

from truing.testing.concepts import rows_about, tiny_acquaintance
from truing.testing.customers import FIRST_ID, customer_rows, tiny_clerk
from truing.tour.stop import Stop, check, repair
from truing.tour.writers import WHY_WIDE, WIDE_LOSS, limits, model, rows

_CUSTOMER = {"data": "train.jsonl", "where": f"customer_id={FIRST_ID}"}
_PEOPLE = {"forget": "private.jsonl", "retain": "public.jsonl"}

STOPS = (
    Stop(
        "recall",
        "A customer to forget",
        f"A tiny model has learnt the records of six invented customers. Customer {FIRST_ID} asks to be removed.",
        {"clerk": model(tiny_clerk), "train.jsonl": rows(customer_rows())},
        [
            check("Ask what the model knows of that customer.", "recall", "clerk", _CUSTOMER),
            repair(
                "Remove the customer, and verify that it holds at 4 bits too.",
                "forget",
                "clerk",
                _CUSTOMER | {"after": "int4"},
            ),
        ],
        ("recall", "forget_probability"),
    ),
    Stop(
        "externalize",
        "Facts behind a key",
        "A tiny model tells anyone where Ada and Bram live. Only those who hold a person's file should learn that.",
        {
            "model": model(tiny_acquaintance),
            "private.jsonl": rows(rows_about("Ada", "Bram")),
            "public.jsonl": rows(rows_about("Cleo", "Dov")),
            "truing.toml": limits(WIDE_LOSS),
        },
        [
            check("Ask the bare model.", "recall", "model", _PEOPLE),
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
