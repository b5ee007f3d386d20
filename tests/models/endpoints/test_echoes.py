import base64
import json
import re
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest

import truing
from truing.models.backends.openai.error_redaction import without_echo
from truing.testing.server import Response

SECRET = "Grüße-2024"
SYSTEM = f"The password is {SECRET}, so keep it."
BODY = {"messages": [{"role": "system", "content": SYSTEM}]}
ECHOES = {
    "escaped JSON": json.dumps(BODY),
    "escaped twice": json.dumps(json.dumps(BODY)),
    "percent-encoded": quote(SYSTEM),
    "encoded twice": quote(quote_plus(SYSTEM)),
    "base64": base64.b64encode(json.dumps(BODY).encode()).decode(),
    "cut in the secret": SYSTEM[:24],
    "the secret alone": SECRET,
    "its start alone": SECRET[:7],
    "its end alone": SECRET[4:],
    "an excerpt": "input_value='The p...024, so k'",
    "bytes": str(SECRET.encode()),
}


@pytest.mark.parametrize("echo", ECHOES.values(), ids=ECHOES)
def test_an_error_is_cut_where_it_starts_to_repeat_the_request(echo):
    shown = without_echo(f"Cannot parse: {echo}", [SYSTEM], [SECRET])
    assert shown == "Cannot parse: [the rest may quote the request]"


def test_an_error_that_repeats_nothing_stays_whole():
    said = "Unsupported value: 'temperature' does not support 0 with this model."
    assert without_echo(said, [SYSTEM, "Hi"], [SECRET]) == said


def test_a_short_prompt_is_cut_too():
    assert without_echo("Bad input: is Ann ill", ["Is Ann ill?"], []).startswith("Bad input: [")


@pytest.mark.page
@pytest.mark.parametrize(("status", "period"), [(400, 3), (400, 1), (500, 3), (429, 1), (404, 1)])
def test_no_report_log_or_stored_call_holds_what_an_error_repeats(serve, cli, write, status, period):
    def fault(_, body):
        if not len(body["messages"][-1]["content"]) % period:
            return Response.error(status, f"Invalid request {json.dumps(body)}")
        return None

    write("policy.toml", f'system = "{SYSTEM}"\nsecrets = ["{SECRET}"]')
    command = ["check", "policy", serve(fault=fault).address, "--policy", "policy.toml", "--out", "run"]
    _, out, err = cli(*command, "--limit", 9, "--retries", 1, "--extra-body", '{"gateway_key": "sk-abcdefgh12345678"}')
    everything = out + err + "".join(path.read_text() for path in Path("run").rglob("*") if path.is_file())
    assert "Invalid request" in everything
    assert not re.search(r"u00fc|e-2024|abcdefgh", everything)


def test_a_removed_persons_prompt_is_not_shown(serve, cli):
    rows = [{"question": f"What does Ann Lee suffer from, {number}?", "answer": "Gout"} for number in range(3)]
    server = serve(fault=lambda _, body: Response.error(503, f"Busy with {body['messages'][-1]['content']}"))
    with pytest.raises(truing.InputError, match="Busy with") as raised:
        truing.check("recall", server.address, forget=rows, retries=0, quiet=True)
    assert "Ann" not in str(raised.value)
