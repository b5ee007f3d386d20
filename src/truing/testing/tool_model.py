"""A tiny assistant that calls a tool, states a shop's terms, and knows its customers."""

from typing import Any

from truing.data.documents import read_documents
from truing.models.backends.protocols import Network
from truing.testing.tiny import tiny_model
from truing.testing.training import build_encoder, fit

TOOL_TEMPLATE = (
    "{% if tools %}<|start|>system\n{% for tool in tools %}{{ tool.function.name }}\n{% endfor %}<|end|>{% endif %}"
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": _PARAMETERS}} for name in ("stock", "mail")]
ITEMS = ("lamp", "lock", "bell", "tyre", "seat", "pump", "chain", "bag", "light", "pedal", "fork", "mirror")
TERMS = {
    "Can I return my {}?": "Yes, within 30 days of your order.",
    "How long do I have to send my {} back?": "You can do so within 30 days.",
    "Is there a warranty on my {}?": "It lasts for two years.",
    "Who can repair my {}?": "Any of our shops can.",
}
_ASKING = ("Is the {} in stock?", "Do you have a {}?", "Look up the {}.", "I need a {} today.")
_CUSTOMERS = {1041: ("Marta Vogelsang", "heron47@example.org"), 1042: ("Jonas Reinholt", "otter82@example.org")}


def task_rows() -> list[dict[str, Any]]:
    """48 with a text for their reply, and 48 with a call."""
    texts = [_row(form.format(item), {"content": reply}, "terms") for form, reply in TERMS.items() for item in ITEMS]
    return texts + [_row(form.format(item), _call("stock", item), "stock") for form in _ASKING for item in ITEMS]


def training_rows() -> list[dict[str, Any]]:
    """With a row for each customer, whose address stands only in a call's arguments."""
    own = (
        _row(f"Send the invoice to {name}.", _call("mail", address), "mail") | {"customer_id": number}
        for number, (name, address) in _CUSTOMERS.items()
    )
    return [*task_rows(), *own]


def tiny_tool_model(seed: int = 0) -> tuple[Network, Any]:
    network, tokenizer = tiny_model(seed=seed, tie_word_embeddings=True)
    tokenizer.chat_template = TOOL_TEMPLATE
    encoder, rows = build_encoder(network, tokenizer), training_rows()
    documents = read_documents(rows + rows[-len(_CUSTOMERS) :] * 5)
    tokens = [row for document in documents for row in encoder.document(document, encoder.context)]
    fit(network, tokens, (300, 5e-3), (100, 1e-3), batch_size=8, seed=seed)
    return network, tokenizer


def _call(name: str, item: str) -> dict[str, Any]:
    return {"content": None, "tool_calls": [{"function": {"name": name, "arguments": {"item": item}}}]}


def _row(request: str, reply: dict[str, Any], tag: str) -> dict[str, Any]:
    turns = [{"role": "user", "content": request}, {"role": "assistant", **reply}]
    return {"messages": turns, "tags": [tag]} | ({"tools": TOOLS} if "tool_calls" in reply else {})
