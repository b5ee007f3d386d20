import pytest


def case(shop):
    pytest.importorskip("llama_cpp")
    return shop.folder, {"max_size": "140kB", "limit": 4, "reply_tokens": 8}
