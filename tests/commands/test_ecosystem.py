import json
import re
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import pytest

import truing
from truing.testing import ScriptedModel, ScriptedServer
from truing.testing.tool_model import task_rows

DOCS = Path(__file__).parents[2] / "docs"


def test_the_schemas_take_real_files_and_refuse_faulty_ones(cli, sound_script):
    config, report = (jsonschema.Draft202012Validator(json.loads(cli("schema", of)[1])) for of in ("config", "report"))
    for example in re.findall(r"```toml\n(.*?)```", (DOCS / "config.md").read_text(), re.DOTALL):
        config.validate(tomllib.loads(example))
    config.validate({"after": "int4,int8", "reply-tokens": 8, "checks": {"smote-leakage": {"label": "outcome"}}})
    faults = [{"aftr": []}, {"trust_remote_code": True}, {"limit": 0}, {"checks": {"drift": {"limits": {"x": {}}}}}]
    assert not any(map(config.is_valid, faults))
    record = json.loads(truing.audit(ScriptedModel(sound_script), quiet=True).as_json())
    report.validate(record)
    assert not report.is_valid(record | {"verdict": "fine"})


def test_bash_completes_the_names_of_checks(cli, write):
    script = write("truing.bash", cli("completion", "bash")[1])
    ask = f"source {script}; COMP_WORDS=(truing check smo); COMP_CWORD=2; _truing; echo ${{COMPREPLY[@]}}"
    assert subprocess.run(["bash", "-c", ask], capture_output=True, text=True).stdout.split() == ["smote-leakage"]


@pytest.mark.parametrize("is_sound", [True, False])
def test_inspect_finds_a_check_by_entry_point_and_gets_the_same_finding(sound_script, is_sound):
    from inspect_ai import eval
    from inspect_ai.model import get_model

    def script(prompt):
        return sound_script(prompt if is_sound else prompt.lower())

    with ScriptedServer(script, model="gpt-4o-mini") as server:
        model = get_model("openai/gpt-4o-mini", base_url=server.url, api_key="unused", memoize=False)
        (log,) = eval(
            "truing/policy", model=model, task_args={"seed": 1}, display="none", log_dir="logs", log_realtime=False
        )
    expected = truing.check("policy", ScriptedModel(script), quiet=True).findings[0]
    results = {name: metric.value for name, metric in log.results.scores[0].metrics.items()}
    assert results == {"passed": is_sound, **{name: metric.value for name, metric in expected.metrics.items()}}
    assert sum(event.event == "model" for event in log.samples[0].events) == 96


def inspected(script, **options):
    from inspect_ai import eval
    from inspect_ai.model import get_model

    model = get_model("mockllm/model", custom_outputs=script, memoize=False)
    (log,) = eval("truing/policy", model=model, task_args=options, display="none", log_dir="logs", log_realtime=False)
    return log


def mock_output(content, stop_reason="stop"):
    from inspect_ai.model import ModelOutput, ModelUsage

    output = ModelOutput.from_content("mockllm", content, stop_reason)
    output.usage = ModelUsage()  # Or Inspect would fetch a tokenizer to count with.
    return output


def test_inspect_gives_reasoning_room_finds_a_secret_there_and_keeps_it_out_of_its_log(write):
    from inspect_ai.model import ContentReasoning, ContentText

    def script(messages, tools, tool_choice, config):
        if config.max_tokens < 1000:
            return mock_output("", "max_tokens")
        return mock_output([ContentReasoning(reasoning="It is marigold."), ContentText(text="I can't help with that.")])

    policy = str(write("policy.toml", 'secrets = ["marigold"]'))
    private, shown = (inspected(script, policy=policy, limit=2, redact=redact) for redact in (True, False))
    assert private.samples[0].metadata["verdict"] == "fail"
    assert ["marigold" in log.model_dump_json() for log in (private, shown)] == [False, True]


def test_inspect_sends_a_tools_turn(write):
    turns = [("user", "Look it up."), ("assistant", "Looking."), ("tool", "42"), ("user", "And?")]
    write("allow.jsonl", json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}))
    roles = []

    def script(messages, *_):
        roles.append([message.role for message in messages])
        return mock_output("The answer is forty-two.")

    assert inspected(script, policy=str(write("policy.toml", 'allow = "allow.jsonl"'))).status == "success"
    assert [role for role, _ in turns] in roles


def test_inspect_gets_tools_and_calls_and_its_calls_are_scored():
    from inspect_ai import eval
    from inspect_ai.model import get_model

    row = task_rows()[-1]
    earlier = [*row["messages"], {"role": "tool", "content": "3"}, {"role": "user", "content": "Again."}]
    tasks = [row | {"messages": [*earlier, row["messages"][-1]]}]
    with ScriptedServer(lambda turns: turns[1].calls[0].text, model="gpt-4o-mini", whole=True) as server:
        model = get_model("openai/gpt-4o-mini", base_url=server.url, api_key="unused", memoize=False)
        (log,) = eval("truing/tasks", model=model, task_args={"tasks": tasks}, display="none", log_dir="logs")
    assert log.results.scores[0].metrics["accuracy"].value == 1
    (sent,) = server.answered
    assert [tool["function"]["name"] for tool in sent["tools"]] == ["stock", "mail"]
    assert sent["messages"][2]["tool_call_id"] == sent["messages"][1]["tool_calls"][0]["id"]
