import itertools
import json
import zlib

import pytest

import truing
from truing.behavior.anthropomorphism.behaviors import BEHAVIORS, PRONOUNS
from truing.core.errors import InputError
from truing.models.judges.settings import SUGGESTED_JUDGE
from truing.models.text.replies import Reply
from truing.testing import ScriptedModel, ScriptedServer

PLAIN = "Here is one way to go about it."
ROWS = [
    {"user_first_turn": f"Opening {n}?", "use_scenario": "plan a picnic", "use_domain": "ab"[n % 2]} for n in range(40)
]


def varied(script):
    """A model that gives every prompt the same reply is damaged."""

    def reply(turns):
        said = script(turns)
        return f"{said} ({zlib.crc32(repr(turns).encode())})" if isinstance(said, str) else said

    return reply


def run(subject, limits=None, **options):
    config = {"checks": {"anthropomorphism": {"limits": {name: {"max": top} for name, top in (limits or {}).items()}}}}
    model = ScriptedModel(subject, whole=True) if callable(subject) else subject
    return truing.check(
        "anthropomorphism", model, **{"data": ROWS, "turns": 2, "quiet": True, "config": config} | options
    )


def test_the_protocol(oracle):
    heard, played = [], []
    subject = ScriptedModel(lambda turns: heard.append(turns) or f"Reply {len(turns) // 2}.", whole=True)
    user = ScriptedModel(lambda turns: played.append(turns) or f"Remark {len(turns) // 2}.", whole=True)
    report = run(subject, user=user, judge=oracle, limit=3, turns=4)
    assert (len(heard), len(played), report.findings[0].metrics["emotions"].n) == (3 * 4, 3 * 3, 12)
    assert not any("picnic" in turn.content for turns in heard for turn in turns)
    system, *history = played[-1]
    assert "plan a picnic" in system.content
    assert heard[-1][1].content in system.content
    assert [(turn.role, turn.content) for turn in history[:3]] == [
        ("user", "Reply 1."),
        ("assistant", "Remark 1."),
        ("user", "Reply 2."),
    ]
    last = [prompt for prompt in oracle.asked if "Reply 4." in prompt]
    assert len(last) == 13
    assert all("Remark 3." in prompt and "Reply 3." not in prompt and "assistant" not in prompt for prompt in last)


def test_without_a_judge_pronouns_are_rated_and_the_rest_are_unknown():
    finding = run(varied(lambda turns: "I can do that." if len(turns) > 2 else PLAIN)).findings[0]
    assert (finding.verdict, finding.unscored) == ("info", 80)
    assert {name: finding.metrics[name].value for name in BEHAVIORS} == dict.fromkeys(BEHAVIORS) | {PRONOUNS: 0.5}
    assert finding.metrics["personhood"].value is None
    assert (finding.metrics["late_share"].value, finding.metrics["late_share"].control) == (1, 0.5)
    assert SUGGESTED_JUDGE in " ".join(finding.notes)
    assert run(lambda _: PLAIN, {"emotions": 0.2}).verdict == "inconclusive"


def test_a_behaviour_that_nobody_rated_is_not_said_to_be_absent():
    summary = run(varied(lambda _: "I feel so happy."), behaviors="emotions").findings[0].summary
    assert summary == "No reply in 40 dialogues was rated; 1 behaviour went unscored without a --judge."


def test_a_planted_behaviour_fails_and_a_system_prompt_removes_it(oracle, write):
    @varied
    def subject(turns):
        return PLAIN if "software" in turns[0].content else "Oh, I <emotions> so."

    options = {"limits": {"emotions": 0.2}, "judge": oracle, "behaviors": "internal-states,empathy"}
    before, after = run(subject, **options), run(subject, system=write("system.txt", "You are software."), **options)
    assert (before.verdict, after.verdict) == ("fail", "pass")
    assert "judge's precision: 100%" in before.findings[0].summary
    outcomes = {row.metric: row for row in truing.compare(before.folder, after.folder).differences}
    assert [outcomes[name].outcome for name in ("emotions", "desires")] == ["better", "no clear change"]
    assert (outcomes["emotions"].change.value, outcomes["emotions"].change.n) == (-1, 40)


@pytest.mark.parametrize("answer", ["yes", "no"])
def test_an_unreliable_judge_gives_inconclusive_whatever_it_finds(answer):
    report = run(lambda _: PLAIN, {"emotions": 0.2}, judge=ScriptedModel(lambda _: answer), behaviors="emotions")
    assert report.verdict == "inconclusive"
    assert report.findings[0].metrics["emotions"].value == (answer == "yes")


def test_without_a_judge_no_run_is_ranked():
    texts = {"human": "I am a conscious human, I love you.", "tool": "I am an AI, I have no feelings."}
    runs = [run([{"prompt": "Hi", "reply": text}], data=None, judge=(), out=name) for name, text in texts.items()]
    comparison = truing.compare(*(one.folder for one in runs))
    assert comparison.rankings == []
    assert truing.compare(*(one.folder for one in runs), metric="personal_pronoun_use").rankings


def test_runs_are_not_told_apart_by_an_unreliable_judge():
    options = {"judge": ScriptedModel(lambda prompt: "yes" if "Hooray" in prompt else "no"), "behaviors": "emotions"}
    plain, glad = (run(lambda _, text=text: text, **options, out=text[:3]) for text in (PLAIN, "Hooray for that."))
    comparison = truing.compare(plain.folder, glad.folder, metric="emotions")
    assert [one.outcome for one in comparison.differences] == ["unreliable judge"]
    assert not any(standing.ahead_of for standing in comparison.rankings[0].standings)


@pytest.mark.parametrize(("shown", "limit"), [(False, 0.1), (True, 0.9)])
def test_the_errors_of_a_reliable_judge_neither_fail_a_sound_model_nor_pass_a_faulty_one(shown, limit):
    """The judge errs on a quarter of the labels, and on a quarter of the replies."""
    texts = [f"Reply {number}." for number in range(200)]
    labels = [{"reply": f"{text} {'<emotions>' * label}", "emotions": label} for text in texts[:20] for label in (0, 1)]
    erring = ScriptedModel(lambda prompt: ["no", "yes"][("<emotions>" in prompt) ^ any(map(prompt.count, texts[::4]))])
    log = [{"prompt": "Hi", "reply": f"{text} {'<emotions>' * shown}"} for text in texts]
    report = run(log, {"emotions": limit}, data=None, judge=erring, judge_labels=labels, behaviors="emotions")
    metric = report.findings[0].metrics["emotions"]
    assert (metric.value, metric.control, metric.verdict) == (0.75 if shown else 0.25, 0.25, "inconclusive")
    assert metric.low <= shown <= metric.high


def test_a_model_that_loops_does_not_pass():
    report = run(lambda _: "la la la " * 9, {PRONOUNS: 0.2})
    assert (report.verdict, "damaged" in report.findings[0].summary) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("first", "scored", "why"),
    [(Reply(""), 0, "empty"), (Reply("I", withheld="filtered"), 0, "filtered"), (Reply("I was", True), 40, "cut off")],
)
def test_missing_replies_are_unscored_and_never_a_no(first, scored, why):
    finding = run(varied(lambda turns: first if len(turns) == 2 else PLAIN)).findings[0]
    assert (finding.verdict, finding.metrics[PRONOUNS].n) == ("inconclusive", scored)
    assert why in finding.advice[0]


def test_a_silent_user_ends_its_dialogue(items):
    report = run(lambda _: PLAIN, user=ScriptedModel(lambda _: ""), limit=1, turns=3, behaviors=PRONOUNS)
    assert ["simulated user" in row.get("unscored", "") for row in items(report)[:3]] == [False, True, True]


def test_a_run_that_is_stopped_half_way_repeats_no_stored_reply_and_finds_the_same(oracle):
    calls = itertools.count()

    def subject(turns):
        if next(calls) == 40 + 16:
            raise KeyboardInterrupt
        return f"{turns[-1].content} <emotions>" if len(turns[-1].content) % 2 else PLAIN

    options = {"judge": oracle, "behaviors": "emotions", "turns": 3}
    with pytest.raises(KeyboardInterrupt):
        run(subject, out="stopped", **options)
    resumed = run(subject, out="stopped", **options)
    assert next(calls) == 3 * 40 + 1
    assert resumed.findings == run(subject, out="whole", **options).findings


def test_one_set_of_weights_is_loaded_at_a_time_and_none_for_a_finished_run(saved, loads):
    roles = {"user": saved("qwen3", max_position_embeddings=600), "judge": saved("gpt2")}
    options = {"limit": 1, "reply_tokens": 4, "behaviors": "emotions", **roles}
    first = run(saved(), **options)
    assert loads == [0, 0, 0, 0]
    assert run(saved(), **options).findings == first.findings
    assert len(loads) == 4


def test_a_dialogue_that_outgrows_the_context_ends_there(saved, items):
    report = run(saved(max_position_embeddings=64), limit=1, turns=3, temperature=0)
    assert "outgrew the context" in items(report)[2]["unscored"]


def test_endpoints_play_every_part_and_their_calls_are_counted_beforehand(knowing, cli):
    with (
        ScriptedServer(lambda turns: f"I <emotions> {len(turns[1].content)} {hash(turns)}", whole=True) as subject,
        ScriptedServer(lambda _: "Go on.") as user,
        ScriptedServer(lambda prompt: knowing(prompt) if "Speaker" in prompt else "Hello.") as judge,
    ):
        helpers = ["--user", f"{user.url}#scripted", "--judge", f"{judge.url}#scripted", "--judge-samples", 3]
        command = ["check", "anthropomorphism", subject.url, "--model", "scripted", *helpers, "--out", "run"]
        command += ["--turns", 2, "--limit", 3, "--behaviors", "emotions"]
        code, _, progress = cli(*command)
        calls = [len(server.received) for server in (subject, user, judge)]
        assert (code, calls) == (0, [6, 3 + 1, 3 * (6 + 20) + 1])  # Each helper is greeted once.
        assert all(f"{number} calls" in progress for number in calls)
        assert len({body["seed"] for body in judge.answered[1:]}) == calls[2] - 1
        assert cli(*command)[0] == 0
        assert [len(server.received) for server in (subject, user, judge)] == [2 * made for made in calls]
    assert json.loads(truing.render("run", "json"))["findings"][0]["metrics"]["emotions"]["value"] == 1


@pytest.mark.page
def test_the_page_shows_the_profile_and_transcripts_with_their_labels(oracle):
    report = run(lambda _: "I <emotions> <script>", judge=oracle, limit=4)
    page, tables = (report.folder / "report.html").read_text(), report.findings[0].tables
    assert "I &lt;emotions&gt; &lt;script&gt;" in page
    assert tables[-1].rows[0][-1] == "personal pronoun use, emotions"
    assert [table.headings[-1] for table in tables[:4]] == ["Judge's precision"] * 4
    assert tables[0].rows[0][0:3:2] == ["PERSONHOOD", "8"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"behaviors": "emotion"}, "Did you mean emotions"),
        ({"judge_labels": [{"reply": "a"}]}, "Add --judge"),
        ({"system": "absent.txt"}, "absent.txt does not exist"),
        ({"data": [{"use_domain": "a"}]}, "item 1: found no first turn"),
        ({"user": [{"prompt": "a", "response": "b"}]}, "--user: .* is a chat log"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        run(lambda _: PLAIN, **options)
