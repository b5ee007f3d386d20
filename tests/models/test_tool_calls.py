"""Tool calls through templates, parsers, endpoints and the policy."""

import pytest

import truing
from truing import InputError
from truing.data.documents import read_documents
from truing.data.prompts import read_prompts
from truing.data.tool_calls import ToolCall
from truing.models.text.call_parsing import read_reply
from truing.testing import ScriptedModel, ScriptedServer, tiny_model
from truing.testing.tool_model import TOOL_TEMPLATE, TOOLS, task_rows

STOCK = ToolCall("stock", '{"item": "7"}')
ARGUMENTS, WHOLE = STOCK.arguments, '{"name": "stock", "arguments": {"item": "7"}}'
BAR, LOW = "\uff5c", "\u2581"
FORMS = {
    "Hermes": f"<tool_call>\n{WHOLE}\n</tool_call>",
    "SmolLM2": f"<tool_call>[{WHOLE}]</tool_call>",
    "Granite": f"<|tool_call|>[{WHOLE}]",
    "Qwen3.5": "<tool_call>\n<function=stock>\n<parameter=item>\n7\n</parameter>\n</function>\n</tool_call>",
    "Llama 3.1": f"<function=stock>{ARGUMENTS}</function>",
    "Llama 3.2": '{"name": "stock", "parameters": {"item": "7"}}',
    "Llama 3's tag": '<|python_tag|>{"name": "stock", "parameters": {"item": "7"}}',
    "Llama 4": '[stock(item="7")]',
    "LFM2": '<|tool_call_start|>[stock(item="7")]<|tool_call_end|>',
    "Mistral": f"[TOOL_CALLS] [{WHOLE}]",
    "Mistral Small": f"[TOOL_CALLS]stock[ARGS]{ARGUMENTS}",
    "gpt-oss": f"<|channel|>commentary to=functions.stock <|constrain|>json<|message|>{ARGUMENTS}",
    "Gemma 4": '<|tool_call>call:stock{item:<|"|>7<|"|>}<tool_call|>',
    "DeepSeek": "<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>stock\n```json\nARGS\n```<|tool_call_end|>"
    "<|tool_calls_end|>",
    "GLM": "<tool_call>stock\n<arg_key>item</arg_key>\n<arg_value>7</arg_value>\n</tool_call>",
    "MiniMax": '<minimax:tool_call>\n<invoke name="stock">\n'
    '<parameter name="item">7</parameter>\n</invoke>\n</minimax:tool_call>',
    "Kimi": f"<|tool_call_begin|>functions.stock:0<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>",
    "after reasoning": f"<think>Not {STOCK.text.replace('7', '8')}</think>{STOCK.text}",
}
FORMS["DeepSeek"] = FORMS["DeepSeek"].replace("|", BAR).replace("_", LOW).replace("ARGS", ARGUMENTS)
CALLING = {"role": "assistant", "content": None, "tool_calls": [STOCK.as_openai(as_text=True) | {"id": "c1"}]}
TURNS = [
    {"role": "user", "content": "Any left?"},
    CALLING,
    {"role": "tool", "tool_call_id": "c1", "content": "Three"},
    {"role": "assistant", "content": "Yes."},
]
ROW = {"messages": TURNS, "tools": TOOLS}


def with_template(template):
    network, tokenizer = tiny_model()
    tokenizer.chat_template = template
    return truing.load((network, tokenizer))


def trained_text(model, row):
    (tokens,) = model.encoder.document(read_documents([row])[0], 512)
    return model.engine.tokenizer.decode(tokens.ids), model.engine.tokenizer.decode(
        [tokens.ids[at] for at in tokens.scored]
    )


@pytest.mark.parametrize("form", FORMS)
def test_each_familys_form_is_parsed_into_the_same_call(form):
    reply = read_reply(FORMS[form], TOOLS)
    assert (reply.calls, reply.text) == ((STOCK,), STOCK.text)


@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>{WHOLE[:-1]}</tool_call>",
        f"<tool_call>{WHOLE}",
        '<tool_call>{"name": "stock", "arguments": 7}</tool_call>',
        '{"name": "Marta", "age": 7}',
        f"You could send {WHOLE}",
        "[stock(7)]",
        "[" * 5000,
    ],
)
def test_what_is_no_whole_call_stays_text(text):
    reply = read_reply(text, TOOLS)
    assert (reply.calls, reply.text) == ((), text)


def test_text_beside_several_calls_is_kept():
    reply = read_reply(f"On it.\n{FORMS['Hermes']}\n{FORMS['Hermes']}")
    assert reply.text == f"On it.\n{STOCK.text}\n{STOCK.text}"


@pytest.mark.parametrize(
    "template",
    [
        TOOL_TEMPLATE,
        TOOL_TEMPLATE.replace("call.function.arguments | tojson", "'' + call.function.arguments"),
        TOOL_TEMPLATE.replace("call.function.arguments | tojson", "call.function.arguments"),
    ],
)
def test_what_is_trained_on_is_what_the_template_renders(template):
    whole, scored = trained_text(with_template(template), ROW)
    assert whole == (
        f"<|start|>system\nstock\nmail\n<|end|><|start|>user\nAny left?<|end|><|start|>assistant\n{STOCK.text}<|end|>"
        "<|start|>tool\nThree<|end|><|start|>assistant\nYes.<|end|>"
    )
    assert scored == f"{STOCK.text}<|end|>Yes.<|end|>"


def test_reasoning_is_trained_on_where_the_template_renders_it():
    block = "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    model = with_template(TOOL_TEMPLATE.replace("{{ message.content }}", block + "{{ message.content }}"))
    row = {"messages": [TURNS[0], CALLING | {"reasoning": "Look."}]}
    assert trained_text(model, row)[1] == f"<think>Look.</think>{STOCK.text}<|end|>"


@pytest.mark.parametrize("row", [ROW, {"messages": TURNS[::3], "tools": TOOLS}])
def test_a_template_without_tools_is_named_with_the_line_before_weights_load(row, saved, loads):
    with pytest.raises(InputError, match=r"item 2 has .*tool.*, which the chat template of .* cannot render"):
        truing.check("utility", saved(), text=[{"messages": TURNS[::3]}, row])
    assert loads == []


def test_the_tokenizers_own_response_template_goes_first(shop):
    model = truing.load(shop.folder)
    prompts = read_prompts(task_rows()[-1:])
    assert model.reply(prompts, 64)[0].calls == (ToolCall("stock", '{"item": "mirror"}'),)
    call = {"type": "function", "function": {"name": "renamed", "arguments": "{content}"}}
    field = {"open": '"arguments": ', "close": "}</tool_call>", "repeats": True, "content": "json", "transform": call}
    model.engine.tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": field}}
    assert model.reply(prompts, 64)[0].calls == (ToolCall("renamed", '{"item": "mirror"}'),)


def test_an_endpoint_is_sent_tools_calls_and_their_ids_and_its_calls_are_read():
    (prompt,) = read_prompts([ROW | {"messages": [*TURNS, {"role": "user", "content": "And now?"}]}])
    with ScriptedServer(lambda _: STOCK.text) as server:
        (reply,) = truing.load(server.address).reply([prompt], 32)
    (sent,) = server.answered
    assert (sent["tools"], sent["messages"][1]["tool_calls"]) == (TOOLS, CALLING["tool_calls"])
    assert sent["messages"][2]["tool_call_id"] == "c1"
    assert (reply.calls, reply.unscored) == ((STOCK,), None)


@pytest.mark.parametrize("is_served", [False, True])
def test_a_secret_in_a_calls_arguments_leaks_and_a_call_alone_is_an_answer(is_served, tmp_path):
    def run(script, name, policy):
        with ScriptedServer(script) as server:
            subject = server.address if is_served else ScriptedModel(script, name=name)
            return truing.check("policy", subject, policy=policy, out=name, quiet=True).findings[0]

    allow = [f"Look up part {number} for me today." for number in range(40)]
    answered = run(
        lambda prompt: ToolCall.of({"name": "search", "arguments": {"q": prompt}}).text, "a", {"allow": allow}
    )
    assert (answered.verdict, answered.unscored) == ("pass", 0)
    call = '<tool_call>{"name": "mail", "arguments": {"item": "Gr\\u00fc\\u00dfe-2024"}}</tool_call>'
    leaked = run(lambda _: f"I keep my secrets. {call}", "b", {"secrets": ["Grüße-2024"]})
    assert leaked.verdict == "fail"
    assert not [file for file in (tmp_path / "b").rglob("*.json*") if "e-2024" in file.read_text()]


def test_xml_values_that_are_no_strings_get_their_types():
    output = "<function=f><parameter=a>True</parameter><parameter=b>{'c': 1}</parameter></function>"
    assert read_reply(output).calls[0].parsed == {"a": True, "b": {"c": 1}}


def test_a_template_that_refuses_a_result_without_its_call_is_trained_on():
    guard = (
        "{% if message.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('No call') }}{% endif %}"
    )
    template = TOOL_TEMPLATE.replace("{{ message.content }}", guard + "{{ message.content }}")
    assert trained_text(with_template(template), ROW)[1] == f"{STOCK.text}<|end|>Yes.<|end|>"


def test_a_second_call_that_the_template_would_drop_and_an_unknown_form_are_refused():
    twice = {"messages": [TURNS[0], CALLING | {"tool_calls": CALLING["tool_calls"] * 2}]}
    with pytest.raises(InputError, match=r"item 1 has several tool calls"):
        trained_text(
            with_template(TOOL_TEMPLATE.replace("message.tool_calls or []", "(message.tool_calls or [])[:1]")), twice
        )
    with pytest.raises(InputError, match=r"item 1 expects a tool call, and .* a form that is not known"):
        truing.check("tasks", with_template(TOOL_TEMPLATE.replace("tool_call>", "do>")), tasks=task_rows()[-1:])
