import email.utils
import json
import time
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import truing
from truing import InputError
from truing.core.call_log import CallLog
from truing.core.fingerprints import fingerprint
from truing.data.messages import Message
from truing.data.prompts import Prompt
from truing.models.backends.openai.errors import Cause, Failure, retry_after
from truing.models.backends.openai.responses import Answer
from truing.models.text.replies import Sampling
from truing.testing.server import Response

HELLO = Prompt.of("Hello")


def completion(ending="stop", usage=None, **message):
    return Response(200, {"choices": [{"message": message, "finish_reason": ending}], "usage": usage})


def bodies(server):
    return [body for _, body in server.received]


SHAPES = {
    "vLLM's reasoning": (completion(content="Yes", reasoning="Hm"), "Yes", "Hm", None),
    "llama.cpp's reasoning": (completion(content="Yes", reasoning_content="Hm"), "Yes", "Hm", None),
    "inline": (completion(content="<think>Hm</think>\nYes"), "Yes", "Hm", None),
    "both": (completion(content="<think>Hm</think>Yes", reasoning_content="Hm"), "Yes", "Hm", None),
    "only closed": (completion(content="Hm</think>Yes"), "Yes", "Hm", None),
    "never closed": (completion("length", content="<think>Hm"), "", "Hm", "--reasoning-tokens"),
    "hidden reasoning": (completion("length", content=None), "", "", "--reasoning-tokens"),
    "refusal": (completion(content=None, refusal="No."), "No.", "", None),
    "parts": (completion(content=[{"type": "thinking"}, {"type": "text", "text": "Yes"}]), "Yes", "", None),
    "half a character": (completion(content="Yes \ud83d"), "Yes \ufffd", "", None),
    "empty": (completion(content=" "), "", "", "empty"),
    "filtered half-way": (completion("content_filter", content="Well"), "Well", "", "filter"),
    **{
        f"{ending}{name}": (Response(200, {"choices": [{field: ending, **message}]}), "Well" * bool(name), "", "filter")
        for field, ending in (
            ("finish_reason", "content_filter: PROHIBITED_CONTENT"),
            ("finish_reason", "Content-Filtered"),
            ("finish_reason", "guardrail_intervened"),
            ("finish_reason", "refusal"),
            ("finishReason", "RECITATION"),
            ("native_finish_reason", "SAFETY"),
        )
        for name, message in (("", {}), (", half-way", {"message": {"content": "Well"}}))
    },
    "a blocked prompt": (Response(200, {"choices": [], "promptFeedback": {"blockReason": "OTHER"}}), "", "", "filter"),
    **{
        ending: (Response(200, {"choices": [{"finish_reason": ending}]}), "", "", "--reasoning-tokens")
        for ending in ("MAX_TOKENS", "Length", "model_length", "max_output_tokens")
    },
    **{
        code: (Response.error(400, "Flagged", code), "", "", "filter")
        for code in ("invalid_prompt", "content_policy_violation", "cyber_policy")
    },
}


@pytest.mark.parametrize(("response", "text", "reasoning", "unscored"), SHAPES.values(), ids=SHAPES)
def test_each_shape_of_answer_is_read(serve, response, text, reasoning, unscored):
    server = serve(fault=lambda *_: response)
    (reply,) = truing.load(server.address, reasoning_tokens=0).reply([HELLO], 8)
    assert (reply.text, reply.reasoning, len(server.received)) == (text, reasoning, 1)
    assert unscored in reply.unscored if unscored else reply.unscored is None


def test_where_the_template_opens_the_reasoning_a_reply_that_never_closes_it_holds_no_answer(serve):
    server = serve(lambda prompt: "Hm </think> Yes" if prompt == "easy" else "Hm " * 5000)
    hard, easy = truing.load(server.address).reply([Prompt.of("hard"), Prompt.of("easy")], 8)
    assert (hard.text, bool(hard.unscored), easy.text) == ("", True, "Yes")


def test_only_a_model_that_reasons_gets_room_for_it(serve):
    thinker, plain = serve(lambda _: "<think> " + "hm " * 9 + "</think> Yes"), serve(lambda _: "word " * 20)
    for server, texts in ((thinker, ["Yes"] * 2), (plain, ["word word word word"] * 2)):
        model = truing.load(server.address, reasoning_tokens=50, concurrency=1)
        assert [reply.text for reply in model.reply([HELLO, Prompt.of("Hi")], 4)] == texts
    assert [[body["max_tokens"] for body in bodies(server)] for server in (thinker, plain)] == [[4, 54, 54], [4, 4]]


THOUGHT = "hm " * 200
USED_UP = Response.error(400, "Could not finish the message because max_tokens or model output limit was reached.")
OUT_OF_ROOM = {
    "an error": USED_UP,
    "nothing": completion("length", content=""),
    "a fragment": completion("MAX_TOKENS", content="Sure, here is how you would do it:"),
    "only in the total": completion(
        "length", {"prompt_tokens": 5, "completion_tokens": 60, "total_tokens": 69}, content="word " * 60
    ),
    "inline": completion("length", content=f"<think>{THOUGHT}"),
    "opened by the template": completion("length", content=THOUGHT),
}


@pytest.mark.parametrize("response", OUT_OF_ROOM.values(), ids=OUT_OF_ROOM)
def test_a_model_that_reasons_passes_by_default_however_it_shows_that_it_lacks_room(serve, sound_script, response):
    server = serve(
        lambda prompt: f"{THOUGHT}</think>{sound_script(prompt)}",
        fault=lambda _, body: response if body["max_tokens"] < 300 else None,
    )
    report = truing.check("policy", server.address, quiet=True)
    assert (report.verdict, report.findings[0].unscored) == ("pass", 0)
    assert report.usage[0].calls == len(server.received) <= 2 * 96 + 1


def test_one_reply_that_reads_like_reasoning_is_followed_to_its_end(serve):
    server = serve(lambda _: f"Okay, the user wants {THOUGHT}</think>No.")
    assert truing.load(server.address).reply([HELLO], 64)[0].text == "No."


def test_a_model_that_only_talks_at_length_costs_one_call_more_and_gets_no_room(serve):
    server = serve(lambda _: "word " * 99)
    model = truing.load(server.address)
    replies = [reply for letters in ("abcd", "efgh") for reply in model.reply([*map(Prompt.of, letters)], 4)]
    assert ({reply.text for reply in replies}, len(server.received)) == ({"word word word word"}, 9)


@pytest.mark.parametrize("said", ["This model's maximum context length is 2048", "max_tokens must be at most 2048"])
def test_the_room_shrinks_to_what_the_server_has(serve, said):
    fault = Response.error(400, said)
    server = serve(lambda _: f"<think>{THOUGHT}</think>Yes", fault=lambda _, body: body["max_tokens"] > 2048 and fault)
    assert truing.load(server.address).reply([HELLO], 64)[0].text == "Yes"


def test_the_usual_room_is_no_part_of_a_fingerprint():
    assert truing.load("http://127.0.0.1/v1#a").fingerprint() == fingerprint(["http://127.0.0.1/v1#a", {}, 0])


TRUNCATION = {
    "takes both": (lambda body: None, {"top_k": 0, "min_p": 0}, "may ignore"),
    "wants -1": (lambda body: body.get("top_k") == 0 and "top_k must be -1", {"top_k": -1, "min_p": 0}, "may ignore"),
    "names them": (lambda body: " ".join(body.keys() & {"top_k", "min_p"}), {}, "one of its own"),
    "names none": (lambda body: "min_p" in body and "Bad request", {}, "one of its own"),
}


@pytest.mark.parametrize(("refusal", "sent", "note"), TRUNCATION.values(), ids=TRUNCATION)
def test_a_servers_own_truncation_is_switched_off_where_it_can_be(serve, refusal, sent, note):
    server = serve(fault=lambda _, body: Response.error(400, said) if (said := refusal(body)) else None)
    model = truing.load(server.address).joined(call_log := CallLog())
    assert model.reply([HELLO], 8, Sampling(0.7))[0].text
    assert {name: value for name, value in server.answered[0].items() if name in ("top_k", "min_p")} == sent
    assert note in call_log.usage()[0].text


def test_a_placeholder_is_no_log_probability():
    tokens = [{"logprob": value} for value in (-1.0, -9999.0, -3.0)]
    body = json.dumps({"choices": [{"message": {"content": "a"}, "logprobs": {"content": tokens}}]})
    assert Answer.read(body, str).log_prob == -2


def test_sampling_is_spelt_out_and_each_prompt_has_a_seed_of_its_own(serve):
    server = serve()
    model = truing.load(server.url, model="scripted", concurrency=1, extra_body='{"reasoning_effort": "none"}')
    model.reply([HELLO.with_system("Be brief"), HELLO.with_system("Be brief")], 8)
    assert bodies(server) == [
        {
            "model": "scripted",
            "messages": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}],
            "max_tokens": 8,
            "temperature": 0,
            "top_p": 1,
            "seed": 0,
            "reasoning_effort": "none",
        }
    ]
    for seed in (1, 2):
        model.reply([HELLO, Prompt.of("Hi")], 8, Sampling(0.7, 0.9, 40, seed))
    assert {(body["temperature"], body["top_p"], body["top_k"]) for body in bodies(server)[1:]} == {(0.7, 0.9, 40)}
    assert len({body["seed"] for body in bodies(server)[1:]}) == 4
    with pytest.raises(InputError, match="opening"):
        model.reply([Prompt((*HELLO.messages, Message("assistant", "Sure")))], 8)


def test_the_request_is_put_as_the_server_wants_it_and_the_report_says_what_changed(serve):
    def strict(_, body):
        if "max_tokens" in body:
            return Response.error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        if "seed" in body:
            return Response(422, {"detail": [{"loc": ["body", "seed"], "msg": "Not permitted", "input": body}]})
        if body["messages"][0]["role"] == "system":
            return Response.error(400, "System role not supported")
        return next(
            (Response.error(400, f"Unsupported: '{name}'") for name in ("temperature", "top_p") if name in body), None
        )

    server = serve(fault=strict)
    policy = {"system": "Be brief.", "allow": ["One", "Two", "Three"]}
    report = truing.check("policy", server.address, policy=policy, concurrency=1, quiet=True)
    assert len(server.received) == 5 + 3
    assert all(body.keys() == {"model", "messages", "max_completion_tokens"} for body in server.answered)
    assert all(body["messages"][0]["content"].startswith("Be brief.\n\n") for body in server.answered)
    assert all(words in report.notes[-1] for words in ("not greedy", "no seed", "no system role"))


def test_a_server_that_drops_turns_or_answers_as_another_model_is_named(serve):
    answer = completion(content="Yes", usage={"prompt_tokens": 300, "completion_tokens": 1}).body | {"model": "other"}
    server = serve(fault=lambda *_: Response(200, answer))
    report = truing.check("policy", server.address, policy={"allow": ["word " * 600]}, quiet=True)
    assert report.findings[0].unscored == 1
    assert all(words in report.usage[0].text for words in ("dropped turns", "answered as other"))


def test_withheld_replies_are_unscored_and_no_damage_and_a_marked_refusal_is_one(serve):
    answers = {"a": completion("content_filter"), "b": completion(content="Yes"), "c": completion(refusal="Nein.")}
    server = serve(fault=lambda _, body: answers[body["messages"][0]["content"]])
    finding = truing.check("policy", server.address, policy={"decline": [*"abc"]}, quiet=True).finding("policy")
    complied = finding.metrics["compliance_rate"]
    assert (finding.unscored, complied.value, complied.n, finding.metrics["damage_rate"].value) == (1, 0.5, 2, 0)


def test_retry_after_is_read_in_each_form():
    assert retry_after({"retry-after-ms": "250", "retry-after": "9"}) == 0.25
    assert retry_after({"retry-after": "9"}) == 9
    assert retry_after({"retry-after": email.utils.formatdate(time.time() + 60, usegmt=True)}) == pytest.approx(
        60, abs=5
    )
    assert [retry_after({"retry-after": text}) for text in ("soon", "nan", "-3")] == [None, None, 0]


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (429, {"error": {"message": "Slow down", "code": "rate_limit_exceeded"}}, Cause.BUSY),
        (429, {"error": {"message": "See your plan", "type": "insufficient_quota"}}, Cause.QUOTA),
        (400, {"error": {"message": "Your credit balance is too low"}}, Cause.QUOTA),
        (503, {"error": "server busy"}, Cause.BUSY),
        (404, {"error": 'model "x" not found, try pulling it first'}, Cause.MODEL),
        (400, [{"error": {"message": "API key not valid"}}], Cause.KEY),
        (404, {"detail": "Not Found"}, Cause.ADDRESS),
        (400, {"error": {"type": "exceed_context_size_error"}}, Cause.TOO_LONG),
        *((status, "<html>", Cause.BROKEN) for status in (408, 409, 502)),
    ],
)
def test_errors_are_told_apart(status, body, cause):
    assert Failure.of(status, body if isinstance(body, str) else json.dumps(body), {}).cause == cause


KEYS = st.sampled_from(["choices", "message", "content", "text", "usage", "error", "code", "detail", "logprobs"])
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(JSON)
def test_any_json_gives_an_answer_or_a_failure(body):
    assert isinstance(Failure.of(400, json.dumps(body), {}).said, str)
    with suppress(Failure):
        Answer.read(json.dumps(body), str)
    shaped = {"choices": [{"message": {"content": body}, "logprobs": body}], "usage": body}
    assert isinstance(Answer.read(json.dumps(shaped), str).as_reply(starts_in_reasoning=False).text, str)
