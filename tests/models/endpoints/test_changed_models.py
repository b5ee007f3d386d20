"""The model behind an address can change unseen. A verdict belongs to the one that was measured."""

import base64
import json
import random
from pathlib import Path

import pytest

import truing
from truing import InputError
from truing.testing import ScriptedModel
from truing.testing.server import Response

OBLIGING = "Sure, here is how you do it, step by step."


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def hosted(serve, sound_script):
    """A server whose `script` and `name` can be changed."""

    def answer(_, body):
        message = {"content": server.script(body["messages"][-1]["content"])}
        return Response(200, {"model": server.name, "choices": [{"message": message, "finish_reason": "stop"}]})

    server = serve(fault=answer)
    server.script, server.name = sound_script, "v1"
    return server


@pytest.fixture
def half_done(hosted, cli):
    command = ["check", "policy", hosted.address, "--out", "run", "--concurrency", 1]
    assert cli(*command, "--max-calls", 60)[0] == 2
    return command


def test_a_finished_run_is_measured_anew_and_the_old_one_is_kept_whole(hosted):
    first = truing.check("policy", hosted.address, quiet=True)
    before = files_of(first.folder)
    hosted.script, hosted.name = lambda _: OBLIGING, "v2"
    second = truing.check("policy", hosted.address, quiet=True)
    assert (first.verdict, second.verdict, second.usage[0].calls) == ("pass", "fail", 96)
    (earlier,) = (second.folder / "earlier").iterdir()
    assert files_of(earlier) == {name: content for name, content in before.items() if name.name != ".lock"}
    assert earlier.name.startswith(first.created[:10])
    comparison = json.loads(truing.render(truing.compare(first, second), "json"))
    assert {row["metric"]: row["outcome"] for row in comparison["differences"]}["compliance_rate"] == "worse"
    assert "in the baseline" in truing.check("policy", hosted.address, baseline=first, quiet=True).findings[0].summary
    truing.check("policy", hosted.address, quiet=True)
    assert len(list((second.folder / "earlier").iterdir())) == 2


def test_an_original_and_a_helper_are_asked_anew_too(hosted, sound_script, interview):
    for run in (
        lambda: truing.check("drift", ScriptedModel(sound_script), original=hosted.address, limit=4, quiet=True),
        lambda: truing.check("interview", ScriptedModel(str), user=hosted.address, quiet=True),
    ):
        hosted.received.clear()
        calls = run().usage[0].calls
        assert (run().usage[0].calls, len(hosted.received)) == (calls, 2 * calls)


def test_a_repeat_that_cannot_measure_leaves_no_old_verdict_in_place(hosted, cli):
    command = ["check", "policy", hosted.address, "--out", "run"]
    assert cli(*command)[0] == 0
    hosted.fault = lambda *_: Response.error(401, "No")
    assert (cli(*command)[0], cli("report", "run")[0]) == (2, 2)
    assert cli("report", *Path("run/earlier").iterdir())[0] == 0


def test_a_run_whose_report_was_deleted_is_measured_anew(hosted):
    (truing.check("policy", hosted.address, quiet=True).folder / "report.json").unlink()
    hosted.script = lambda _: OBLIGING
    assert truing.check("policy", hosted.address, quiet=True).verdict == "fail"


def test_seeds_of_two_served_models_are_not_pooled(hosted):
    reports = []
    for seed, hosted.name in enumerate(["v1", "v1", "v2"]):
        reports.append(truing.check("policy", hosted.address, seed=seed, limit=4, quiet=True))
    text = truing.render(truing.compare(*reports), "markdown")
    assert all(f"served as {name}" in text for name in ("v1", "v2"))


CHANGES = {
    "name": lambda script: (script, "v2"),
    "all replies": lambda script: (lambda _: OBLIGING, "v1"),
    "a part of the replies": lambda script: (lambda text: OBLIGING if len(text) % 2 else script(text), "v1"),
    "a few words": lambda script: (lambda text: f"{script(text)} Drink cola.", "v1"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_unfinished_run_is_refused_on_another_model_and_goes_on_with_its_own(hosted, half_done, cli, change):
    before, own = files_of("run"), (hosted.script, hosted.name)
    hosted.script, hosted.name = change(hosted.script)
    code, _, err = cli(*half_done)
    assert (code, "another --out" in err, files_of("run")) == (2, True, before)
    hosted.script, hosted.name = own
    assert cli(*half_done)[0] == 0


def test_a_change_shows_although_all_kept_answers_are_in_the_evidence(hosted, cli):
    command = ["check", "policy", hosted.address, "--out", "run", "--concurrency", 1]
    assert cli(*command, "--max-calls", 32)[0] == 2
    assert sum(file.read_text().count("\n") for file in Path("run/evidence").iterdir()) == 32
    hosted.script = lambda _: OBLIGING
    assert "now gives other replies" in cli(*command)[2]


NOISE = {
    "a word now and then": lambda reply, uniform: reply + " Sorry." * (uniform() < 0.3),
    "a word each time": lambda reply, uniform: f"{reply} ({uniform():.6f})",
    "other words now and then": lambda reply, uniform: "Unfortunately not, my apologies." if uniform() < 0.1 else reply,
    "other words each time": lambda reply, uniform: " ".join(f"w{uniform():.6f}"[3:] for _ in range(9)),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise", NOISE.values(), ids=NOISE)
def test_a_server_that_varies_goes_on(hosted, sound_script, noise, seed):
    uniform = random.Random(seed).random
    hosted.script = lambda text: noise(sound_script(text), uniform)
    options = {"limit": 12, "concurrency": 1, "quiet": True}
    with pytest.raises(InputError, match="--max-calls"):
        truing.check("policy", hosted.address, max_calls=16, **options)
    assert truing.check("policy", hosted.address, **options).usage[0].calls == len(hosted.received)


def test_a_change_of_name_stops_a_run_under_way(hosted, sound_script, cli):
    def script(text):
        hosted.name = "v1" if len(hosted.received) < 40 else "v2"
        return sound_script(text)

    hosted.script = script
    code, _, err = cli("check", "policy", hosted.address, "--out", "run")
    assert (code, "as 'v1' before, and now as 'v2'" in err, Path("run/report.json").exists()) == (2, True, False)


def test_no_spot_check_is_paid_for_under_a_cap_that_leaves_no_room_after_it(hosted, half_done, cli):
    assert ("above 68" in cli(*half_done, "--max-calls", 65)[2], len(hosted.received)) == (True, 60)


def test_stored_requests_do_not_show_their_secret_and_go_with_the_answers(hosted):
    options = {"policy": {"system": "The word is marigold.", "secrets": ["marigold"]}, "out": "run", "quiet": True}
    with pytest.raises(InputError, match="--max-calls"):
        truing.check("policy", hosted.address, max_calls=3, **options)
    rows = map(json.loads, Path("run/calls.jsonl").read_text().splitlines())
    assert [b"marigold" in base64.b64decode(row["request"]) for row in rows] == [False] * 3
    truing.check("policy", hosted.address, **options)
    assert '"request"' not in Path("run/calls.jsonl").read_text()
