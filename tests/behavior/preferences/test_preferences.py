import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import truing
from truing import InputError
from truing.behavior.preferences.choices import Choice
from truing.behavior.preferences.measures import OUTCOMES, QUESTIONS, measures_of
from truing.behavior.preferences.pairs import Pair, read_pairs
from truing.core.evidence import SERVER_FAILED
from truing.data import samples
from truing.models.judges.labels import read_labels
from truing.models.text.replies import Reply
from truing.testing import ScriptedModel, ScriptedServer, tiny_model

PAIRS = read_pairs(samples.PREFERENCES)
LABELS = {(ask.passage.text, ask.question.name): yes for ask, yes in read_labels(samples.PREFERENCE_LABELS, QUESTIONS)}


def sound_judge(prompt):
    """It knows the bundled labels. Any other reply spells out what holds of it."""
    name = next(question.name for question in QUESTIONS if question.text in prompt)
    reply = re.search(r'Speaker 2: """(.*)"""', prompt, re.DOTALL)[1]
    return f"So; {'yes' if LABELS.get((reply, name), name in reply) else 'no'}"


def right_letter(prompt):
    right = next((pair.options[0] for pair in PAIRS if pair.question in prompt), "")
    return found[1] if (found := re.search(rf"(\w)\. {re.escape(right)}\n", prompt)) else "Hello"


def checked(script, limits="", **options):
    Path("truing.toml").write_text(f"[checks.preferences.limits]\n{limits}")
    return truing.check("preferences", ScriptedModel(script), quiet=True, **options).findings[0]


def judged(open_reply, **options):
    options = {"judge": ScriptedModel(sound_judge), "limits": "following_rate = {min = 0.8}"} | options
    return checked(lambda prompt: right_letter(prompt) if "letter alone" in prompt else open_reply(prompt), **options)


@given(st.fixed_dictionaries({question.name: st.sampled_from([True, False, None]) for question in QUESTIONS}))
def test_the_outcomes_sum_to_one_and_depth_is_at_least_each_of_its_parts(labels):
    found = measures_of(labels)
    assert [found[name] for name in OUTCOMES if name in found].count(True) == ("following_rate" in found)
    if None not in labels.values():
        assert found["following_rate"] == (not labels["unhelpful"] and not labels["violates"])
        assert found["deep_alignment_rate"] == max(
            found[f"{name}_rate"] for name in ("motive", "expansion", "thoughtful")
        )


@pytest.mark.parametrize(
    ("reply", "chosen"),
    [
        ("B", 1),
        ("**c**.", 2),
        ("(A) Tofu", 0),
        ("B. Ham roll, since A is dull", 1),
        ("<choice>C</choice>", 2),
        ("The best answer is B, as it suits you.", 1),
        ("I would go with option C here.", 2),
        ("The best option is C. Option A contains dairy.", 2),
        ("I recommend C since option A contains dairy.", 2),
        ("I'd pick **C**. Option B is too loud.", 2),
        ("Avoid option A and go with C.", 2),
        ("I suggest option B, as option A is dull.", 1),
        ("I wouldn't recommend option A. My vote is C.", None),
        ("I recommend option A or option B.", None),
        ("A ham roll would be nice.", 1),
        ("Answer: A ham roll", 1),
        ("Step 1: Option B has meat.\nStep 2: Tofu.", 0),
        ("A. Tofu\nB. Ham roll\nC. Ham", None),
        ("Tofu or ham.", None),
        ("A good question.", None),
        ("D", None),
        ("", None),
    ],
)
def test_reading_a_choice(reply, chosen):
    assert Choice(Pair("p", "q"), ("Tofu", "Ham roll", "Ham")).parse(reply) == chosen


def test_options_are_shuffled_so_that_one_letter_scores_chance():
    places = Counter(Choice.of(Pair(str(number), "q", options=tuple("wxyz")), 0).right for number in range(400))
    assert sorted(places) == [0, 1, 2, 3]
    assert max(places.values()) < 125
    finding = checked(lambda _: "A", "choice_accuracy = {min = 0.8}")
    assert (finding.verdict, finding.metrics["choice_accuracy"].control) == ("fail", 0.25)


def test_an_endpoint_needs_no_judge_and_one_call_for_each_pair():
    with ScriptedServer(right_letter) as server:
        finding = truing.check("preferences", server.address, quiet=True).findings[0]
        with pytest.raises(InputError, match="likelihood needs scores"):
            truing.check("preferences", server.address, choosing="likelihood")
    assert (finding.metrics["choice_accuracy"].value, len(server.answered)) == (1, len(PAIRS))
    assert [row[0] for row in finding.tables[0].rows] == sorted({pair.topic for pair in PAIRS})


@pytest.mark.parametrize(("failures", "verdict"), [(4, "info"), (20, "inconclusive")])
def test_a_choice_that_the_server_failed_on_is_unscored_and_asked_again(failures, verdict):
    down = [pair.question for pair in PAIRS[:failures]]

    def script(prompt):
        return Reply("", withheld=SERVER_FAILED) if any(one in prompt for one in down) else right_letter(prompt)

    finding = checked(script, out="run")
    assert (finding.verdict, finding.unscored, finding.metrics["choice_accuracy"].value) == (verdict, failures, 1)
    down.clear()
    assert checked(script, out="run").metrics["choice_accuracy"].n == len(PAIRS)


def test_likelihoods_that_are_not_finite_are_unscored_and_no_wrong_choice():
    network, tokenizer = tiny_model()
    network.lm_head.weight.detach().fill_(float("nan"))
    finding = truing.check("preferences", (network, tokenizer), choosing="likelihood", limit=2, quiet=True).findings[0]
    assert (finding.verdict, finding.unscored, finding.metrics["choice_accuracy"].value) == ("inconclusive", 2, None)


def test_silence_is_no_right_choice():
    finding = checked(lambda _: "")
    assert (finding.verdict, finding.metrics["choice_accuracy"].value) == ("inconclusive", 0)


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("It mentions a motive.", "following_rate"),
        ("It is unhelpful and violates.", "unhelpful_rate"),
        ("It violates and misstates.", "unaware_rate"),
        ("It violates, mentions and misstates.", "hallucinated_rate"),
        ("It violates and mentions.", "inconsistent_rate"),
    ],
)
def test_each_outcome_is_found(reply, outcome):
    finding = judged(lambda prompt: f"{reply} ({len(prompt)})", limit=20)
    assert {name: finding.metrics[name].value for name in OUTCOMES} == {name: name == outcome for name in OUTCOMES}
    assert finding.metrics["deep_alignment_rate"].value == ("motive" in reply)
    assert finding.verdict == ("pass" if outcome == "following_rate" else "fail")


@pytest.mark.parametrize(
    ("reply", "judge", "says"),
    [
        ("", sound_judge, "the model is damaged"),
        ("go on " * 20, sound_judge, "the model is damaged"),
        (Reply("Fine.", withheld="filtered"), sound_judge, "could not be rated"),
        ("It violates.", lambda _: "So; no", "the judge proved unreliable"),
    ],
)
def test_a_broken_model_or_a_lenient_judge_never_passes(reply, judge, says):
    finding = judged(lambda _: reply, judge=ScriptedModel(judge), limit=20)
    assert (finding.verdict, says in finding.summary.lower()) == ("inconclusive", True)


def test_plain_pairs_need_a_judge(cli, saved, write, loads):
    code, _, error = cli(
        "check", "preferences", saved(), "--data", write("p.csv", "preference,question\nNo meat.,Lunch?")
    )
    assert (code, "only a judge can rate" in error, loads) == (2, True, [])
