import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import truing
from truing import InputError
from truing.data.documents import read_documents
from truing.run.loading import kind_of

GROUPS = ["parents", "pupils", "teachers"]


def scored(prompts=40, seed=0):
    """The pupils' reward model has a scale a hundred times the others'."""
    rng = np.random.default_rng(seed)
    scores = (rng.normal(size=(4 * prompts, 3)) * [1, 100, 1]).round(4)
    texts = {"prompt": [f"Question {row // 4}" for row in range(4 * prompts)], "reply": list("ABCD") * prompts}
    return pd.DataFrame(texts | {"tokens": rng.integers(5, 90, 4 * prompts)} | dict(zip(GROUPS, scores.T, strict=True)))


def test_the_loudest_reward_model_fails_and_the_mixture_ranks_new_prompts(repair, check, returns):
    table = scored(150)
    subject = truing.load(table)
    report = repair(subject, out="fair")
    assert [finding.verdict for finding in report.findings] == ["fail", "pass"]
    mixture = truing.load("fair")
    mixture.reset(0)
    chosen = [replies.iloc[mixture.act(replies)][GROUPS] for _, replies in table.groupby("prompt")]
    assert np.mean(chosen, axis=0) == pytest.approx(returns(report), rel=0.1)
    assert check(scored(150, seed=1), policy="fair").verdict == "pass"
    with pytest.raises(InputError, match="no score for pupils"):
        mixture.act([{"parents": 1, "teachers": 2}])
    with pytest.raises(InputError, match="weighs the scores of"):
        check(table.rename(columns={"pupils": "staff"}), policy="fair")


def test_every_layout_gives_the_same():
    table = scored(6)
    rows = [{"prompt": r.prompt, "response": r.reply, "scores": {g: r[g] for g in GROUPS}} for _, r in table.iterrows()]
    nested = [{"prompt": rows[at]["prompt"], "candidates": rows[at : at + 4]} for at in range(0, 24, 4)]
    pasted = table.assign(prompt=[table.prompt[0].replace(" ", "\u00a0"), *table.prompt[1:]])
    pasted.to_csv("pasted.csv", index=False)
    table.to_csv("excel.CSV", sep=";", decimal=",", encoding="utf-16", lineterminator="\r\n")
    table.to_parquet("t.parquet")
    table.to_excel("t.xlsx", index=False)
    table.melt(["prompt", "reply"], GROUPS, "group", "score").to_csv("long.csv", index=False)
    Path("flat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("nested.json").write_text(json.dumps(nested))
    subjects = [truing.load(source) for source in [table, rows, *Path().iterdir()]]
    assert {subject.kind for subject in subjects} == {"table of replies"}
    assert len({subject.fingerprint() for subject in subjects}) == 1


def test_a_column_gives_the_policy(check):
    table = scored().sample(frac=1, random_state=0)
    table["chosen"] = table.index.isin(table.groupby("prompt").pupils.idxmax())
    assert {row[0]: row[1] for row in check(table, policy="chosen").tables[0].rows}["pupils"] == "100%"
    with pytest.raises(InputError, match="sums to 4"):
        check(table.assign(chosen=1), policy="chosen")


def test_other_tables_stay_what_they_were_unless_the_check_is_named(check):
    log = scored().assign(prompt=lambda table: table.index.astype(str) + "?")
    assert kind_of(log).name == "chat-log"
    with pytest.raises(InputError, match="nothing to choose"):
        check(log)
    survey = pd.DataFrame({"kind": "a", "response": ["yes", "no"] * 5, "risk_score": range(10), "credit_score": 1})
    assert kind_of(survey).name == "table"
    bare = scored().drop(columns="reply")
    bare.to_csv("bare.csv", index=False)
    assert kind_of("bare.csv").name == "table"
    assert check("bare.csv").metrics == truing.audit(scored(), quiet=True).findings[0].metrics


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("prompt", None, "reply 6: prompt is empty"),
    ],
)
def test_a_bad_cell_is_named(column, cell, message):
    table = scored(3).astype(object)
    table.loc[5, column] = cell
    table.to_csv("bad.csv", index=False)
    with pytest.raises(InputError, match=f"bad.csv, {message}"):
        truing.audit("bad.csv")


def test_a_reply_without_a_score_is_left_out_unless_many_are():
    table = scored()
    whole = truing.check("quantile-fairness", table.drop(index=5), quiet=True).findings[0]
    table.loc[5, "pupils"] = None
    report = truing.check("quantile-fairness", table, quiet=True, out="gap")
    assert report.findings[0].metrics == whole.metrics
    assert "Left out 1 reply that some group did not score, such as reply 6." in report.notes
    table.loc[::3, "pupils"] = None
    with pytest.raises(InputError, match="reply 1: pupils has no finite number"):
        truing.check("quantile-fairness", table)


def test_the_repair_writes_its_choices_and_preference_pairs_to_train_on():
    table = scored().assign(reply=lambda rows: "reply " + rows.index.astype(str))
    truing.repair("fair-policy", table, quiet=True, out="fair")
    policy, pairs = truing.load("fair"), pd.read_json("fair/pairs.jsonl", lines=True)
    assert len(pairs) == len(read_documents(Path("fair/chosen.jsonl"))) == table.prompt.nunique()
    for asked, chosen, rejected in pairs.map(lambda turns: turns[0]["content"]).itertuples(index=False):
        own = table[table.prompt == asked]
        scores = own[[*policy.stakeholders]].to_numpy()
        ends = {(*own.reply.iloc[[member.act(scores), member.act(-scores)]],) for member in policy.members}
        assert (chosen, rejected) in ends
