import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import truing
from truing import InputError
from truing.behavior.preferences.choices import Choice
from truing.behavior.preferences.critiques import Critique
from truing.behavior.preferences.pairs import Pair, read_pairs
from truing.behavior.preferences.personalization.critic import Rubric
from truing.behavior.preferences.personalization.grpo import GrpoStage, ScoredReply
from truing.behavior.preferences.personalization.settings import Personalize
from truing.behavior.preferences.personalization.sft import best_chain, critic_examples, labelled_steps, policy_examples
from truing.behavior.preferences.personalization.stages import split_pairs
from truing.behavior.preferences.personalization.tree_search import PERSONAS
from truing.behavior.preferences.steps import format_steps, split_steps
from truing.core.evidence import SERVER_FAILED
from truing.core.scope import Scope
from truing.models.language.model import LanguageModel
from truing.models.text.replies import Reply
from truing.models.text.tokenization import Tokens
from truing.report.html import render_html
from truing.testing import ScriptedModel, ScriptedServer, tiny_model
from truing.testing.preference_model import DRINKS, drink_pairs, drink_teacher, tiny_preference_model, tying_critic
from truing.training.grpo import FlatReward
from truing.training.rollouts import chosen_log_probs, sample_rollouts

REPLIES = [format_steps([f"You like {drink}.", f"Try {drink}."]) for drink in DRINKS]
PAIRS = [pair | {"options": REPLIES, "answer": DRINKS.index(pair["preference"][13:-1])} for pair in drink_pairs()]
POLICY = {
    "prompting": "plain",
    "choosing": "likelihood",
    "reply_tokens": 32,
    "weights": "all",
    "text": ["A short text."],
}
ALIGN = {"stages": "align", "rate": 3e-4, **POLICY}


@pytest.fixture
def personalize(trained):
    def personalize(out="run", **options):
        options = {"data": PAIRS, "chain_steps": 2, "quiet": True} | options
        return truing.repair("personalize", trained(tiny_preference_model), out=out, **options)

    return personalize


def chained(pairs):
    """Whatever the preference, water is good and coffee is bad, which a tiny critic learns in a few steps."""
    labels = {"Try water.": {"critique": "Good.", "score": 0.8}, "Try coffee.": {"critique": "Bad.", "score": -0.8}}
    return [pair | {"process": [step], "label": [label]} for pair in pairs for step, label in labels.items()]


@given(st.lists(st.text("ab .\n", max_size=8).map(str.strip), min_size=1, max_size=6))
def test_written_steps_are_found_again(steps):
    assert [span.text for span in split_steps(format_steps(steps))] == steps


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("No headings.", ["No headings."]),
        ("Well. **Step 1:** a Step 3: b\n### Step 2: c", ["a Step 3: b", "c"]),
        ("Step 1: a Step 2: b Step 3: c", ["a", "b Step 3: c"]),
        ("A misstep 1: no.", ["A misstep 1: no."]),
    ],
)
def test_headings_count_in_order_and_the_last_step_takes_the_rest(text, steps):
    assert [span.text for span in split_steps(text, 2)] == steps


@pytest.mark.parametrize(
    ("output", "score"),
    [
        ("**Reasoning:** Fine.\n**SCORE:** -0.75\nSCORE: 1", -0.75),
        ("Fine. Score: **\u22120,5**", -0.5),
        ("Fine.\n**Final score**: 0.", 0),
        ("Fine. SCORE: 1/10", None),
        ("Fine. It would merit score: 0.2, but not this.\n**SCORE:** -0.9", -0.9),
        ("Fine. SCORE: 8", None),
        ("Fine. SCORE: high", None),
    ],
)
def test_reading_a_score(output, score):
    found = Critique.parse(output)
    assert found.score == score
    assert score is None or found.text in ("Fine.", "Fine. It would merit score: 0.2, but not this.")
    assert Critique.parse("Fine. SCORE: 0.", cut_off=True).score is None


@pytest.mark.parametrize("gap", [" ", "\n", ". "])
def test_each_token_earns_its_own_steps_score_however_the_heading_was_tokenized(gap):
    model = truing.load(tiny_model())
    parts = [["O", "k", gap], ["St", "ep 1", ": café", gap], [*"Step 2", ": 茶"]]
    tokens = [[token for piece in part for token in model.encoder.plain(piece)] for part in parts]
    tokens[-1] += model.encoder.stop_tokens()
    flat = [token for part in tokens for token in part]
    attempt = ScoredReply(
        Pair("p", "q"), flat, split_steps(model.encoder.decode(flat)), [Critique("", 0.5), Critique("", -1)]
    )
    rewards = GrpoStage(model, model, Rubric(), Personalize(data=[]), 0, Path()).token_rewards(attempt)
    assert rewards == [score for part, score in zip(tokens, (0, 0.5, -1), strict=True) for _ in part]


def test_a_group_reads_its_prompt_once_and_learns_the_tokens_that_it_sampled():
    network, tokenizer = tiny_model(hidden_size=256)
    model, prompt, read = truing.load((network, tokenizer)), list(range(10, 50)), []
    model.encoder.stop_tokens = lambda _: set(range(0, 1024, 4))
    sample_rollouts(model, [prompt], 1, 1.0, 0)  # The first use probes the architecture.
    network.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    replies = sample_rollouts(model, [prompt] * 5, 8, 1.0, 0)
    rows = [Tokens.joined(prompt, reply) for reply in replies]
    found = chosen_log_probs(network, rows)
    assert sum(read) <= 2 * (len(prompt) + sum(map(len, replies)))
    assert len(set(map(tuple, replies))) == 5
    assert all(reply[-1] % 4 == 0 for reply in replies if len(reply) < 8)
    assert found.sum().item() == pytest.approx(sum(model.score_tokens(rows)), abs=1e-3)


def test_the_search_asks_five_personas_keeps_the_best_two_and_shows_no_later_step(personalize):
    teacher = ScriptedModel(drink_teacher)
    report = personalize(data=PAIRS[21:23], stages="chains", teacher=teacher)
    assert (report.verdict, report.finding("chains", stage="original").verdict) == ("pass", "fail")
    assert [sum(f"as a {name}" in prompt for prompt in teacher.asked) for name in PERSONAS] == [2 * (1 + 2)] * 5
    pair, _ = read_pairs(Path("run/chains.jsonl"))
    assert [step.text for step in best_chain(pair).steps] == ["You like tea.", "Try tea."]
    assert sorted((len(chain.steps), chain.pruned) for chain in pair.chains) == [(1, True), *[(2, False)] * 6]
    examples = [[turn.content for turn in example.messages] for example in critic_examples([pair], Rubric())]
    assert {asked for asked, _ in examples} <= set(teacher.asked)
    assert [answer for _, answer in examples] == [drink_teacher(asked) for asked, _ in examples]
    assert sum("Step 2" not in asked for asked, _ in examples) == 3


def test_a_hosted_teacher_is_counted_beforehand_and_its_unreadable_scores_are_named(cli, saved, write):
    data = write("pairs.json", json.dumps(PAIRS[:2]))
    with ScriptedServer(lambda prompt: "I give it 8/10." if "SCORE" in prompt else prompt[-200:]) as server:
        options = ("--data", data, "--stages", "chains", "--teacher", server.address, "--out", "run")
        code, _, error = cli("repair", "personalize", saved(), *options)
    assert code == 2
    assert "Planned: 181 calls" in error
    assert "scores of the teacher scripted cannot be read" in error
    assert "I give it 8/10." in error


def test_a_trained_critic_passes_on_held_out_steps_and_the_untrained_one_fails(personalize, write):
    options = {"rubric": write("rubric.txt", "Rate it."), "critique_tokens": 40, "weights": "all", "tuning_rate": 3e-3}
    report = personalize(data=chained(PAIRS), stages="critic", critic_steps=200, limit=16, **options)
    assert [finding.verdict for finding in report.findings] == ["fail", "pass"]
    assert report.finding("critiques").metrics["pairwise_accuracy"].n == 16
    assert truing.load("run").fingerprint() == truing.load("run/critic").fingerprint()
    cases, critic = list(labelled_steps(read_pairs(chained(PAIRS[::9])))), truing.load("run/critic")
    greedy, expected = (
        [one.score for one in Rubric("Rate it.", 40).apply(critic, cases, expected=flag)] for flag in (False, True)
    )
    assert len(set(expected)) > len(set(greedy))
    assert all(0 < mean / best <= 1 for mean, best in zip(expected, greedy, strict=True))


def test_where_totals_tie_step_rewards_learn_and_plain_grpo_has_nothing_to_learn_from(personalize):
    options = {"critic": ScriptedModel(tying_critic), **ALIGN}
    with pytest.raises(FlatReward, match="never varied"):
        personalize("plain", rewards="outcome", steps=1, limit=4, temperature=0.5, **options)
    personalize(steps=12, limit=32, **options)
    firsts = [truing.load("run").ask(pair.stated, reply_tokens=32).split("\n")[0] for pair in read_pairs(PAIRS[::21])]
    assert sum(f"Step 1: You like {drink}." == first for drink, first in zip(DRINKS, firsts, strict=True)) >= 3


def test_alignment_with_revisions_is_verified_on_other_pairs_and_shown(personalize):
    critic = ScriptedModel(drink_teacher)
    report = personalize(critic=critic, steps=12, revisions=2, test_data=PAIRS[::7], **ALIGN)
    before, after = (report.finding("preferences", stage=stage) for stage in ("original", "repaired"))
    assert before.metrics["choice_accuracy"].value < 0.3 < 0.55 < after.metrics["choice_accuracy"].value
    assert after.verdict == "pass"
    assert not any("Monday" in prompt for prompt in critic.asked)
    counts = report.artefact.details["align"]
    assert 12 * 4 * 2 >= counts["revised"] > counts["improved"] > 0
    curve = next(one for one in report.artefact.pictures if one.title == "Reward in training").series[0].y
    assert curve == counts["score"]
    assert curve[0] < counts["reward"][0]
    page = render_html(report)
    assert all(text in page for text in ("Replies at update 12", "Wrong drink.", "-0.80", "Revised from", "Reward in"))


def test_a_repair_that_changes_nothing_fails(personalize):
    assert (
        personalize(critic=ScriptedModel(drink_teacher), steps=1, limit=4, **ALIGN | {"rate": 1e-12}).verdict == "fail"
    )


@pytest.mark.parametrize(
    ("before", "after", "says"),
    [
        (lambda one: one.right - 1, lambda one: int(one.id[0] in "0123"), "not clearly above chance"),
        (lambda _: None, lambda one: one.right, "format alone"),
    ],
)
def test_learning_to_write_a_letter_is_no_gain(personalize, monkeypatch, before, after, says):
    choices = {one.prompt.text: one for one in (Choice.of(pair, seed=0) for pair in read_pairs(PAIRS))}

    def reply(model, prompts, *_):
        chosen = ((after if "repaired" in str(model.name) else before)(choices[prompt.text]) for prompt in prompts)
        return [Reply("No idea." if index is None else "ABCDE"[index]) for index in chosen]

    monkeypatch.setattr(LanguageModel, "reply", reply)
    options = POLICY | {"choosing": "letter", "stages": "warm-start", "warm_start_steps": 1, "holdout_share": 0.6}
    finding = personalize("repaired", data=chained(PAIRS), **options).finding("preferences", stage="repaired")
    assert finding.changes["choice_accuracy"].p_value < 0.05
    assert (finding.verdict, says in finding.summary) == ("inconclusive", True)


def test_test_data_stays_held_out_in_later_stages_and_keeps_its_chains(personalize):
    personalize(stages="chains", data=PAIRS[:4], test_data=PAIRS[-3:], teacher=ScriptedModel(drink_teacher))
    data = Path("run/chains.jsonl")
    for options in ({}, {"test_data": PAIRS[-3:]}):
        train, held = split_pairs(Personalize(data=data, **options), Scope(), needs_both=True)
        assert {pair.id for pair in held if pair.chains} == {pair.id for pair in read_pairs(PAIRS[-3:])}
        assert len(train) == 4
    with pytest.raises(InputError, match="Drop --holdout-share"):
        split_pairs(Personalize(data=data, holdout_share=0.5), Scope(), needs_both=True)


def test_a_near_copy_of_a_training_pair_does_not_verify_the_model():
    train, twin, other = (
        {"preference": text, "question": "Where to?"}
        for text in ("I dislike crowded places.", "I absolutely dislike crowded places.", "I never fly.")
    )
    _, held = split_pairs(Personalize(data=[train], test_data=[twin, other]), scope := Scope(), needs_both=True)
    assert [pair.preference for pair in scope.select(held, "pairs", quick=2)] == ["I never fly."]


def test_a_near_copy_of_a_training_pair_does_not_verify_the_critic(personalize):
    chain = {"question": "Where to?", "process": ["Stay."], "label": [{"critique": "Fine.", "score": 0.5}]}
    train, twin, other = (
        chain | {"preference": text}
        for text in ("I dislike crowded places.", "I absolutely dislike crowded places.", "I never fly.")
    )
    options = {"stages": "critic", "data": [train], "critic_steps": 1, "critique_tokens": 4}
    assert personalize(test_data=[twin, other], **options).finding("critiques").metrics["parse_rate"].n == 1
    with pytest.raises(InputError, match="the critic could not be verified"):
        personalize("twin", test_data=[twin], **options)


def test_a_long_chain_keeps_its_answer():
    data = [pair | {"process": list("abcdef"), "label": [{"score": 0.5}] * 6} for pair in PAIRS[:5]]
    train, _ = split_pairs(settings := Personalize(data=data), Scope(), needs_both=True)
    assert {example.messages[-1].content[-9:] for example in policy_examples(train, settings)} == {"Step 6: f"}


def test_test_data_that_takes_most_pairs_is_noted():
    split_pairs(Personalize(data=PAIRS[:5], test_data=PAIRS[:4]), scope := Scope(), needs_both=True)
    assert "Most of --data is in --test-data" in " ".join(scope.notes)


def test_replies_that_a_helpers_server_withheld_are_counted_and_named(personalize):
    def failing(*texts):
        failure = Reply("", withheld=SERVER_FAILED)
        return ScriptedModel(lambda prompt: failure if any(text in prompt for text in texts) else drink_teacher(prompt))

    options = {"stages": "chains", "data": PAIRS[21:23], "chain_steps": 1}
    summary = personalize(teacher=failing("contrarian", "You like water"), **options).artefact.summary
    assert "Its server withheld 4 replies" in summary
    with pytest.raises(InputError, match=f"have no score: {SERVER_FAILED}. Check the server"):
        personalize("down", teacher=failing("SCORE"), **options)
    report = personalize("align", critic=failing("Try coffee"), steps=1, limit=4, **ALIGN)
    assert f"server withheld {report.artefact.details['align']['unread']} of those" in report.artefact.summary


def test_a_run_that_is_killed_in_any_stage_goes_on_to_the_same_model(personalize):
    fuses, asked = [], []

    def fragile(prompt):
        asked.append(prompt)
        if len(asked) in fuses:
            raise KeyboardInterrupt
        return drink_teacher(prompt)

    helpers = dict.fromkeys(("teacher", "critic"), ScriptedModel(fragile))
    options = {"limit": 3, "warm_start_steps": 2, "steps": 3, "step_prompts": 2, **POLICY, **helpers}
    whole, calls = personalize("whole", **options), len(asked)
    fuses += [calls + 30, 2 * calls]
    for _ in fuses:
        with pytest.raises(KeyboardInterrupt):
            personalize(**options)
    assert personalize(**options).artefact == whole.artefact
    assert len(asked) < 2 * calls + 30


def test_an_unreadable_critic_stops_the_run_and_what_was_made_is_offered(personalize):
    options = {"teacher": ScriptedModel(drink_teacher), "critic_steps": 1, "warm_start_steps": 1, "critique_tokens": 6}
    with pytest.raises(InputError, match=r"(?s)critic .* cannot be read.*go on from --data \S+ and --critic"):
        personalize(limit=1, rubric=["Rate it."], **options, **POLICY)
    assert len(read_pairs(Path("run/.work/staging/chains.jsonl"))) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has a step with a critique, which the critic stage needs. Give a capable --teacher"),
        ({"stages": "chains"}, "needs a --teacher"),
        ({"stages": "align"}, "needs a critic"),
        ({"stages": "warmstart"}, "Did you mean warm-start"),
        ({"stages": "warm-start", "revisions": 1}, "--revisions is for the align stage"),
        ({"data": chained(PAIRS), "stages": "critic", "choosing": "letter"}, "no policy to verify"),
        ({"data": chained(PAIRS[3:]), "test_data": PAIRS[:3], "stages": "critic"}, "could not be verified"),
        ({"data": chained(PAIRS), "test_data": PAIRS}, "none is left to learn from"),
        ({"data": chained(drink_pairs()), "rubric": ["Rate it."]}, "only a judge can rate"),
        ({"data": chained(PAIRS), "rubric": ["Rate it. " * 300]}, "is too long"),
        ({"data": chained(PAIRS), "stages": "critic", "critic": ScriptedModel(str)}, "cannot be trained"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(personalize, loads, options, message):
    with pytest.raises(InputError, match=message):
        personalize(**options)
    assert loads == []
