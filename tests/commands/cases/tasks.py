from truing.testing.tool_model import task_rows


def case(shop):
    return shop.folder, {"tasks": task_rows()[::8], "task_tokens": 64}
