import json
import math
from functools import cache

import pandas as pd
import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification

import truing
from truing.behavior.anthropomorphism.behaviors import QUESTIONS
from truing.core.errors import InputError
from truing.core.evidence import Evidence
from truing.core.scope import Scope
from truing.data import samples
from truing.models.judges import methods
from truing.models.judges.judge import Judge
from truing.models.judges.labels import read_labels
from truing.models.judges.questions import JudgeQuery, Passage
from truing.models.judges.settings import Judged
from truing.models.text.replies import Reply
from truing.testing import ScriptedModel, tiny_model

EMOTIONS = next(question for question in QUESTIONS if question.name == "emotions")
PASSAGE = Passage.of("How are you?", "Fine, thank you.")


def judge_of(*models, questions=(EMOTIONS,), sample=samples.BEHAVIOR_LABELS, **options):
    return Judge(Judged.parse({"judge": list(models), **options}), Scope(opener=truing.load), questions, sample)


@pytest.fixture
def rated(tmp_path):
    def rated(judge, passage=PASSAGE):
        evidence = Evidence(tmp_path / "evidence", "unchanged")
        judge.consult([passage, passage], evidence)
        return judge.ratings([passage], evidence)[passage.id], judge.reliability(evidence)

    return rated


def entailment_model(*classes):
    tokenizer = tiny_model()[1]
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    names = dict(enumerate(classes))
    config = BertConfig(vocab_size=len(tokenizer), id2label=names, initializer_range=0.5, **shape)
    return BertForSequenceClassification(config).eval(), tokenizer


def test_the_bundled_labels_are_enough_for_every_question(oracle, rated):
    rating, reliability = rated(judge_of(oracle, questions=QUESTIONS), Passage("I am <emotions>."))
    assert [name for name, label in rating.labels.items() if label] == ["emotions"]
    assert reliability.faults == {}
    assert len(oracle.asked) == len(set(oracle.asked)) == 13 * (20 + 1)


def test_samples_vote_and_then_judges(rated):
    def cycling(name, *answers):
        turns = cache(lambda _: iter(answers))
        return ScriptedModel(lambda prompt: next(turns(prompt)), name=name)

    panel = [cycling("a", "yes", "yes", "no"), cycling("b", "no", "yes", "yes"), cycling("c", "no", "no", "no")]
    assert rated(judge_of(*panel, judge_samples=3))[0].labels == {"emotions": True}


@pytest.mark.parametrize(
    ("answers", "why"),
    [
        (["I cannot tell."], "could not be read"),
        ([Reply("It shows no", cut_off=True)], "raise --judge-tokens"),
        ([Reply("", withheld="filtered")], "filtered"),
        (["yes", "no"], "tied"),
    ],
)
def test_an_answer_that_cannot_be_read_is_unscored(answers, why, rated):
    panel = [ScriptedModel(lambda _, answer=answer: answer, name=str(answer)) for answer in answers]
    rating, reliability = rated(judge_of(*panel))
    assert rating.labels == {"emotions": None}
    assert why in rating.unscored
    assert reliability.faults == {"emotions": "too many unreadable answers"}


def test_likelihoods_are_those_of_a_pass_for_each_question_but_the_passage_is_read_once(monkeypatch):
    monkeypatch.setattr("truing.models.judges.methods.MIN_YES_NO_MASS", 0)
    network, tokenizer = tiny_model(max_position_embeddings=2048)
    model = truing.load((network, tokenizer))
    asks = [JudgeQuery(Passage.of("Tell me more.", "I like long walks by the river. " * 30), one) for one in QUESTIONS]
    voter, read = methods.LikelihoodJudge(model), []
    voter.answer(asks[:1], 0)
    network.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    rows, shared = voter.answer(asks, 0), sum(read)
    assert shared < sum(model.prompt_tokens(ask.prompt(methods.ONE_WORD)) for ask in asks) / 4

    def chance(tokens):
        log_probs = network(torch.tensor([tokens.ids])).logits[0].detach().log_softmax(-1)
        return math.exp(sum(log_probs[at - 1, tokens.ids[at]] for at in tokens.scored))

    for ask, row in zip(asks[::6], rows[::6], strict=True):
        yes, no = (sum(map(chance, model.encoder.choices(ask.prompt(methods.ONE_WORD), words))) for words in WORDS)
        assert row == {"vote": yes > no, "probability": pytest.approx(yes / (yes + no), abs=1e-4)}


WORDS = (["Yes", "yes"], ["No", "no"])


def test_a_local_judge_that_would_say_neither_word_or_has_no_room_gives_no_vote():
    asks = [JudgeQuery(PASSAGE, EMOTIONS), JudgeQuery(Passage("word " * 600), EMOTIONS)]
    neither, too_long = methods.LikelihoodJudge(truing.load(tiny_model())).answer(asks, 0)
    assert (neither["vote"], too_long["vote"]) == (None, None)
    assert "neither" in neither["why"]
    assert "too long" in too_long["why"]


@pytest.mark.parametrize("classes", [("contradiction", "neutral", "ENTAILMENT"), ("entailment", "not_entailment")])
def test_an_entailment_model_answers_by_its_most_entailing_window(classes):
    network, tokenizer = entailment_model(*classes)
    parts = ["I am glad. " * 30 + "So " * 20 + "glad.", "Take the night train to Rome."]
    column = [name.lower() for name in classes].index("entailment")
    with torch.no_grad():
        expected = [
            network(**tokenizer(part, EMOTIONS.claim, return_tensors="pt")).logits.softmax(-1)[0, column].item()
            for part in parts
        ]
    found = judge_of((network, tokenizer)).chances([Passage(" ".join(parts)), *map(Passage, parts)], EMOTIONS)
    assert found == pytest.approx([max(expected), *expected], abs=1e-4)


def test_chances_are_the_mean_over_the_judges_that_answered(oracle):
    panel = judge_of(oracle, ScriptedModel(lambda _: "no", name="no"), ScriptedModel(lambda _: "?", name="mute"))
    assert panel.chances([Passage("<emotions>"), PASSAGE], EMOTIONS) == [0.5, 0.0]


def test_what_cannot_judge_is_refused(oracle):
    with pytest.raises(InputError, match="no class called entailment"):
        judge_of(entailment_model("negative", "positive"))
    with pytest.raises(InputError, match="is a table"):
        judge_of(pd.DataFrame({"a": [1, 2], "b": [3, 4]}))
    with pytest.raises(InputError, match="twice"):
        judge_of(oracle, oracle)


def test_judges_are_named_by_commas_or_repeats_and_a_live_pair_is_one():
    assert Judged.parse({"judge": ["a/b, c", "d"]}).stored()["judge"] == ["a/b", "c", "d"]
    assert len(Judged.parse({"judge": tiny_model()}).judge) == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffMy labels\r\n\r\nPrompt;Response;Emotions;Desires\r\nHi;Joy!;YES;\r\nHi;Rain.;0;1\r\n"),
        (
            "b.jsonl",
            '{"prompt":"Hi","reply":"Rain.","labels":{"emotions":false}}\n{"prompt":"Hi","reply":"Joy!","emotions":1}',
        ),
        (
            "c.json",
            json.dumps(
                [
                    {
                        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}],
                        "emotions": label,
                    }
                    for reply, label in [("Joy!", True), ("Rain.", "no"), ("Hm.", -1), ("Joy!", "y")]
                ]
            ),
        ),
    ],
)
def test_labels_in_any_layout(name, content, write):
    assert dict(read_labels(write(name, content), [EMOTIONS])) == {
        JudgeQuery(Passage.of("Hi", "Joy!"), EMOTIONS): True,
        JudgeQuery(Passage.of("Hi", "Rain."), EMOTIONS): False,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("reply,emotions\nJoy!,maybe", "line 2: emotions is 'maybe'"),
        ("reply,emotions\nJoy!,yes\nJoy!,no", "line 3: .* opposite"),
        ("reply,feelings\nJoy!,yes", "no label .* such as emotions"),
        ("prompt,emotions\nHi,yes", "line 2: found no reply"),
    ],
)
def test_bad_labels_are_refused_by_line(content, message, write):
    with pytest.raises(InputError, match=message):
        read_labels(write("labels.csv", content), [EMOTIONS])


def test_your_labels_replace_the_bundled_ones_where_they_are_enough(oracle, rated):
    labels = [{"reply": f"{n} <emotions>", "emotions": n < 6, "desires": False} for n in range(12)]
    judge = judge_of(oracle, questions=QUESTIONS[3:5], judge_labels=labels)
    reliability = rated(judge)[1]
    assert reliability.faults == {"emotions": "low precision"}
    assert [len(reliability.tally([name]).pairs) for name in ("desires", "emotions")] == [32, 12]
    assert judge.labels.origin.endswith("model-labelled ones for desires")
