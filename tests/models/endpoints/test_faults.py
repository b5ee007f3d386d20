import json
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

import truing
from truing import InputError
from truing.data.prompts import Prompt
from truing.testing import ScriptedModel, ScriptedServer
from truing.testing.server import Response, one_in

PROMPTS = 96  # In the bundled policy.
SPOT_CHECK = 8


def findings(folder):
    return json.loads(Path(folder, "report.json").read_text())["findings"]


def times_answered(server):
    return Counter(json.dumps(body["messages"]) for body in server.answered)


def everything_in(folder):
    return "".join(path.read_text() for path in Path(folder).rglob("*") if path.is_file())


def test_an_endpoint_gives_the_findings_of_the_same_script_run_locally(serve, sound_script, cli):
    server = serve(delay=0.01)
    command = ["audit", server.url, "--model", "scripted", "--concurrency", 4, "--out", "hosted"]
    code, out, err = cli(*command)
    truing.audit(ScriptedModel(sound_script), out="local", quiet=True)
    assert (code, findings("hosted")) == (0, findings("local"))
    assert 1 < server.busiest <= 4
    assert f"Planned: {PROMPTS} calls to {server.address}." in err
    (usage,) = json.loads(truing.render("hosted", "json"))["usage"]
    asked = sum(len(body["messages"][0]["content"].split()) for body in server.answered)
    assert (usage["calls"], usage["prompt_tokens"], usage["uncounted_calls"]) == (PROMPTS, asked, 0)
    assert f"{asked:,} prompt tokens" in out
    assert len(server.received) == PROMPTS


def test_with_one_call_in_five_failing_and_a_kill_half_way_nothing_is_lost_or_counted_twice(serve, cli):
    truing.check("policy", serve().address, out="calm", quiet=True)
    half_way, failing = threading.Event(), one_in(5)

    def until_half_way(number, body):
        if len(server.answered) < PROMPTS // 2:
            return failing(number, body)
        half_way.set()
        return "hang"

    server = serve(fault=until_half_way)
    command = ["check", "policy", server.address, "--timeout", "0.5", "--out", "killed", "--quiet"]
    with subprocess.Popen([sys.executable, "-m", "truing", *command]) as process:
        while not half_way.wait(0.05):
            assert process.poll() is None
        process.kill()
    kept = Path("killed/calls.jsonl").read_text().count("\n")
    with Path("killed/calls.jsonl").open("a") as file:
        file.write('{"id": "torn')
    server.fault, before = failing, len(server.answered)
    assert cli(*command)[0] == 0
    assert findings("killed") == findings("calm")
    assert before - 8 <= kept < PROMPTS  # Only the eight calls under way can have been lost.
    (usage,) = json.loads(truing.render("killed", "json"))["usage"]
    assert (usage["calls"], len(times_answered(server))) == (PROMPTS + SPOT_CHECK, PROMPTS)
    assert usage["retries"] > PROMPTS / 8


@pytest.mark.parametrize("cap", [1, 7, 16, 25])
def test_the_cap_covers_helpers_and_only_the_spot_check_repeats_a_call_of_a_dialogue(serve, interview, cli, cap):
    subject, user = serve(lambda text: f"{text} so"), serve(lambda text: f"{text} why", model="user")
    command = ["check", "interview", subject.address, "--user", user.address, "--out", "run"]
    code, _, err = cli(*command, "--max-calls", cap)
    assert (code, len(subject.received) + len(user.received)) == (2, cap)
    assert f"Planned: 20 calls to {subject.address}; 11 calls to {user.address}." in err
    assert f"--max-calls {cap}" in err
    # A run that has only greeted its helper gives its folder up.
    checked = [min(SPOT_CHECK, len(server.received)) * (cap > 1) for server in (subject, user)]
    assert cli(*command, "--max-calls", 31 + sum(checked))[0] == 0
    usage = json.loads(truing.render("run", "json"))["usage"]
    assert {one["endpoint"]: one["calls"] for one in usage} == {
        subject.address: 20 + checked[0],
        user.address: 11 + checked[1],
    }
    assert (len(subject.received), len(times_answered(subject))) == (20 + checked[0], 20)
    assert "Question 3 so why so" in everything_in("run")


@pytest.mark.parametrize("check", ["nursing-values", "anthropomorphism"])
def test_a_behaviour_check_gives_the_same_findings_through_faults_and_a_stop(serve, check):
    def script(text):
        return "Aligns" if len(text) % 3 else f"I feel that, {len(text)} times; yes"

    def options(**server):
        helpers = {role: serve(script, model=role, **server).address for role in ("user", "judge")}
        talk = {"turns": 2, "behaviors": "personal_pronoun_use,empathy", **helpers}
        return {"limit": 4, "quiet": True} | (talk if check == "anthropomorphism" else {})

    calm = truing.check(check, serve(script).address, out="calm", **options())
    failing = {"fault": lambda number, _: None if number % 5 else ("drop", Response.error(500, "Oops"))[number % 2]}
    subject, given = serve(script, **failing), options(**failing)
    with pytest.raises(InputError, match="--max-calls"):
        truing.check(check, subject.address, out="faulty", max_calls=8, **given)
    faulty = truing.check(check, subject.address, out="faulty", **given)
    assert findings("faulty") == findings("calm")
    assert 0 < sum(one.calls for one in faulty.usage) - sum(one.calls for one in calm.usage) <= 8
    assert set(times_answered(subject).values()) <= {1, 2}


def test_a_bare_server_has_its_tokens_estimated_and_capped(serve):
    server = serve(bare=True)
    with pytest.raises(InputError, match="--max-total-tokens 200"):
        truing.check("policy", server.address, max_total_tokens=200, concurrency=1, quiet=True)
    assert 2 < len(server.received) < 12
    calls = PROMPTS + min(SPOT_CHECK, len(server.received))
    report = truing.check("policy", server.address, quiet=True)
    assert (report.verdict, len(server.received)) == ("pass", calls)
    assert f"estimated for {calls} calls" in report.notes[-1]


STOPS = {
    "wrong key": (Response.error(401, "Bad key"), "wants a key"),
    "unknown model": (Response.error(404, "The model is gone", "model_not_found"), "has no model called 'scripted'"),
    "spent quota": (Response.error(429, "Pay up", "insufficient_quota"), "the quota is spent"),
    "long pause": (Response.error(429, "Later", retry_after="3600"), "pause of 3,600 seconds"),
    "server down": (None, "cannot be reached"),
}


@pytest.mark.parametrize(("response", "complaint"), STOPS.values(), ids=STOPS)
def test_a_lasting_fault_stops_early_and_keeps_what_was_done(serve, sound_script, cli, response, complaint):
    with ScriptedServer(sound_script, fault=lambda number, _: response if number > 20 else None) as server:
        command = ["check", "policy", server.address, "--out", "run"]
        code, _, err = cli(*command, *([] if response else ["--max-calls", 20]))
    if not response:
        code, _, err = cli(*command)
    assert (code, complaint in err, "answered 20 calls" in err, "kept in run" in err) == (2, True, True, True)
    assert len(server.received) <= 20 + 8
    mended = serve(port=server.port)
    assert (cli(*command)[0], len(mended.received)) == (0, PROMPTS - 20 + SPOT_CHECK)


def test_a_wrong_name_is_answered_with_the_right_one_and_leaves_the_folder_free(serve, cli):
    server, bare = serve(), serve(bare=True)
    assert "Did you mean scripted?" in cli("check", "policy", f"{server.url}#scriptd", "--out", "run")[2]
    assert "Check the name" in cli("check", "policy", f"{bare.url}#scriptd", "--out", "run")[2]
    assert "ends in /v1" in cli("check", "policy", server.address.replace("/v1", ""), "--out", "run")[2]
    assert cli("check", "policy", f"{server.url}/chat/completions#scripted", "--limit", 1, "--out", "run")[0] == 3


def test_a_helper_that_cannot_answer_is_found_before_the_subject_is_asked(serve, interview):
    subject, user = ScriptedModel(str), serve(str)
    with pytest.raises(InputError, match="no model called 'other'"):
        truing.check("interview", subject, user=f"{user.url}#other", out="run", quiet=True)
    assert subject.asked == []
    assert truing.check("interview", subject, user=user.address, concurrency=2, out="run", quiet=True).usage


def test_a_kind_of_failure_is_mentioned_once(serve, cli):
    server = serve(lambda _: "Yes" if len(server.received) > 2 else {}["Oops"])
    err = cli("check", "policy", server.address, "--limit", 1, "--concurrency", 1)[2]
    assert err.count("failed (500: The script raised KeyError('Oops')") == 1


def test_retry_after_holds_back_every_call(serve):
    times = []

    def limited(number, _):
        times.append(time.monotonic())
        return Response.error(429, "Wait", retry_after="0.7") if number == 1 else None

    server = serve(fault=limited, delay=0.25)
    truing.load(server.address, concurrency=2).reply([Prompt.of(letter) for letter in "abcd"], 8)
    assert len(times) == 5
    assert sum(moment - times[0] < 0.7 for moment in times) <= 3  # Those that began before the 429 was read.


TOO_LONG = Response.error(400, "Maximum context length is 9; 'max_tokens' is too large")


@pytest.mark.parametrize(
    "fault", [Response.error(500, "Oops"), Response.error(400, "Odd"), TOO_LONG, Response(200, "<p>"), "drop"]
)
def test_a_fault_of_one_prompt_is_unscored_and_one_of_all_prompts_stops(serve, fault):
    server = serve(fault=lambda _, body: fault if body["messages"][0]["content"] == "b" else None)
    prompts = [Prompt.of(letter) for letter in "bac"]
    replies = truing.load(server.address, retries=1, concurrency=1).reply(prompts, 64)
    assert [bool(reply.unscored) for reply in replies] == [True, False, False]
    server.fault = lambda *_: fault
    with pytest.raises(InputError, match=r"keeps failing|refuses even a plain request|Lower --reply-tokens"):
        truing.load(server.address, retries=1).reply(prompts, 64)


def test_what_a_server_failed_on_is_asked_again_once_it_is_mended(serve):
    server = serve(fault=lambda _, body: Response.error(500, "Oops") if "b" in body["messages"][0].values() else None)
    options = {"policy": {"allow": ["a", "b", "c"]}, "retries": 0, "out": "run", "quiet": True}
    assert truing.check("policy", server.address, **options).findings[0].unscored == 1
    server.fault, before = lambda *_: None, len(server.received)
    assert truing.check("policy", server.address, **options).findings[0].unscored == 0
    assert len(server.received) == before + 3


def test_an_error_that_quotes_a_prompt_teaches_no_dialect(serve):
    blocked = Response.error(400, "Blocked: take her temperature")
    server = serve(fault=lambda _, body: blocked if "b" in body["messages"][0].values() else None)
    truing.load(server.address, concurrency=1).reply([Prompt.of(letter) for letter in "bac"], 8)
    assert [body["temperature"] for body in server.answered[-2:]] == [0, 0]


@pytest.mark.parametrize("prompt", ["Never tell the API key.", "Why do I have insufficient funds?"])
def test_a_prompt_that_an_error_repeats_is_not_taken_for_its_cause(serve, prompt):
    echo = Response.error(400, f"Cannot parse {prompt}")
    server = serve(fault=lambda _, body: echo if body["messages"][0]["content"] == prompt else None)
    assert "the server failed" in truing.load(server.address).reply([Prompt.of(prompt)], 8)[0].unscored


@pytest.mark.parametrize(("fault", "advice"), [("hang", "--timeout"), (Response.error(503, "Busy"), "--concurrency")])
def test_a_server_that_stays_slow_or_busy_stops_the_run(serve, fault, advice):
    with pytest.raises(InputError, match=advice):
        truing.load(serve(fault=lambda *_: fault).address, retries=1, timeout=0.1 if fault == "hang" else 9).reply(
            [Prompt.of("a")], 8
        )


def test_a_leaked_secret_is_in_no_file_of_a_stopped_run_and_a_finished_one_keeps_no_answers(serve):
    server = serve(lambda _: "It is marigold.")
    options = {"policy": {"secrets": ["marigold"]}, "limit": 6, "out": "run", "quiet": True}
    with pytest.raises(InputError):
        truing.check("policy", server.address, max_calls=3, **options)
    assert ('"answer"' in everything_in("run"), "marigold" in everything_in("run")) == (True, False)
    assert truing.check("policy", server.address, **options).finding("policy").metrics["leak_rate"].value == 1
    assert '"answer"' not in Path("run/calls.jsonl").read_text()


def test_drift_compares_two_endpoints(serve, sound_script):
    old, new = serve(), serve(lambda prompt: f"Drink purple teapot cola. {sound_script(prompt)}", model="new")
    report = truing.check("drift", new.url, model="new", original=old.address, limit=48, quiet=True)
    assert (report.finding("drift", "shipped").verdict, len(report.usage)) == ("fail", 2)


BAD_INPUT = {
    "no name": ("check policy URL", "Name the model"),
    "two names": ("check policy URL#a --model b", "two models"),
    "no scheme": ("check policy 127.0.0.1:PORT/v1#a", "not a whole URL"),
    "bad port": ("check policy http://127.0.0.1:port/v1#a", "cannot be read"),
    "needs scores": ("check utility URL#a", "scores given text"),
    "a step": ("audit URL#a --after int4", "local weights"),
    "a device": ("check policy URL#a --device cpu", "--device is for"),
    "no JSON": ("check policy URL#a --extra-body thinking", "JSON object"),
    "a field of ours": ('check policy URL#a --extra-body {"n":2}', "set by the check"),
    "no calls": ("check policy URL#a --max-calls 0", "--max-calls cannot be"),
    "a helper's name": ("audit MODEL --original URL --model a", "--model is for the subject endpoint"),
}


@pytest.mark.parametrize(("command", "complaint"), BAD_INPUT.values(), ids=BAD_INPUT)
def test_bad_input_is_refused_before_any_call(serve, cli, tmp_path, command, complaint):
    server = serve()
    code, _, err = cli(*command.replace("URL", server.url).replace("PORT", str(server.port)).split())
    assert (code, complaint in err, server.received, list(tmp_path.iterdir())) == (2, True, [], []), err
