import json
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from scipy import stats as reference

import truing
from truing import InputError
from truing.core import stats
from truing.core.components import MetricSpec
from truing.core.findings import Report
from truing.core.runs import RunFolder
from truing.core.scorecard import Scorecard

SPECS = {
    "accuracy": MetricSpec("accuracy", better="higher", headline=True),
    "gap": MetricSpec("gap", "number"),
    **{name: MetricSpec(name, better="higher", family="value") for name in ("justice", "integrity", "altruism")},
    **{name: MetricSpec(name, family="behaviour") for name in ("empathy", "desires")},
}


def right(share, size=100):
    return [index < share * size for index in range(size)]


def run(folder, subject="model", *, seed=0, repair=None, inputs=(), gap=None, weight=1, check="quiz", **outcomes):
    """Stores a run whose items have the given outcomes."""
    card, stored = Scorecard(SPECS, {}), RunFolder(Path(folder))
    for name, values in outcomes.items():
        card.add(name, stats.rate(values))
        for index, value in enumerate(values):
            card.item(f"{name}-{index}", {name: value}, weights={name: weight})
    if gap is not None:
        card.add("gap", stats.census(gap, 40))
    finding = card.finding("done", check=check, evidence=stored.save_items("unchanged", check, card.items))
    report = Report(
        verdict="info",
        command="check",
        subject={"name": subject, "fingerprint": subject},
        repair="forget" if repair else None,
        findings=[finding],
        settings={"seed": seed, "repair": repair and {"forget": repair}},
        inputs={name: {"source": source, "fingerprint": content} for name, source, content in inputs},
    )
    stored.save_report(report, "")
    return folder


def test_a_ranking_tests_every_pair_and_corrects_for_their_number():
    shares = {"weak": 0.3, "best": 0.9, "near": 0.84, "twin": 0.84}
    runs = [run(name, name, accuracy=right(share)) for name, share in shares.items()]
    comparison = truing.compare(*runs)
    (ranking,) = comparison.rankings
    assert [(one.rank, one.entry, one.ahead_of) for one in ranking.standings] == [
        *((1, "best", ["weak"]), (2, "near", ["weak"]), (2, "twin", ["weak"]), (4, "weak", []))
    ]
    assert comparison.tests == 6
    assert ranking.standings[0].metric.low == pytest.approx(0.8256, abs=1e-4)
    # By themselves, the six items between best and near are enough.
    assert truing.compare("near", "best").rankings[0].standings[0].ahead_of == ["near"]


def test_seeds_form_one_entry_and_methods_get_labels_of_only_what_sets_them_apart():
    methods = [
        {"steps": 9, "method": "npo", "rate": 0.1},
        {"steps": 9, "method": "npo", "rate": 0.2},
        {"steps": 5, "method": "ga", "rate": 0.3},
    ]
    runs = [
        run(f"{index}-{seed}", seed=seed, repair=method, accuracy=right(0.5))
        for index, method in enumerate(methods)
        for seed in (0, 1)
    ]
    comparison = truing.compare(run("plain", accuracy=right(0.5)), *runs)
    assert comparison.entries == {
        "no repair": ["plain"],
        "forget, method=npo, rate=0.1": ["0-0", "0-1"],
        "forget, method=npo, rate=0.2": ["1-0", "1-1"],
        "forget, method=ga": ["2-0", "2-1"],
    }
    assert comparison.notes == ["The entries also differ in steps."]


def test_an_input_counts_by_its_content_and_a_repeated_seed_is_no_second_sample():
    files = {
        "a": (0, "old.txt", "1"),
        "b": (1, "moved.txt", "1"),
        "c": (0, "in/new.txt", "2"),
        "d": (0, "new.txt", "2"),
    }
    runs = [
        run(name, seed=seed, inputs=[("system", *file)], accuracy=right(0.5)) for name, (seed, *file) in files.items()
    ]
    expected = {"system=old.txt": ["a", "b"], "system=new.txt (c)": ["c"], "system=new.txt (d)": ["d"]}
    assert truing.compare(*runs).entries == expected
    assert len(truing.compare("a", "a").entries) == 2


def test_seeds_that_agree_keep_a_runs_interval_and_seeds_that_disagree_widen_it_and_the_test():
    def entry(name, shares):
        return [run(f"{name}{seed}", name, seed=seed, accuracy=right(share)) for seed, share in enumerate(shares)]

    base, steady, erratic = entry("base", [0.4] * 3), entry("steady", [0.6] * 3), entry("erratic", [0.4, 0.4, 1.0])
    comparison = truing.compare(*base, *steady, *erratic)
    metrics = {standing.entry: standing.metric for standing in comparison.rankings[0].standings}
    assert (metrics["steady"].low, metrics["steady"].high) == pytest.approx(stats.rate(right(0.6)).interval())
    assert (metrics["erratic"].value, metrics["erratic"].low, metrics["erratic"].high) == pytest.approx((0.6, 0, 1))
    assert [(row.entry, row.outcome) for row in comparison.differences] == [
        *(("steady", "better"), ("erratic", "no clear change"))
    ]
    alone = truing.compare(*erratic)
    assert (len(alone.entries), [row.outcome for row in alone.differences]) == (1, ["no clear change", "better"])


def test_an_exact_figure_over_seeds_gets_students_interval_and_welchs_test():
    gaps = {"a": [1.0, 1.4, 0.7, 1.2], "b": [2.0, 3.1, 2.4]}
    comparison = truing.compare(
        *(run(f"{name}{seed}", name, seed=seed, gap=gap) for name in gaps for seed, gap in enumerate(gaps[name]))
    )
    first = comparison.rankings[0].standings[0].metric
    assert (first.low, first.high) == pytest.approx(reference.ttest_1samp(gaps["a"], 0).confidence_interval())
    expected = reference.ttest_ind(gaps["b"], gaps["a"], equal_var=False)
    change = comparison.differences[0].change
    assert (change.p_value, change.low, change.high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )
    assert truing.compare("a0", "b0").differences[0].outcome == "not paired"


def test_equal_methods_whose_seeds_vary_are_seldom_told_apart():
    rng, alarms = np.random.default_rng(0), []
    for _ in range(30):
        runs = [
            run(f"{name}{seed}", name, seed=seed, accuracy=list(rng.random(60) < rng.uniform(0.2, 0.8)))
            for name in "ab"
            for seed in range(3)
        ]
        alarms.append(truing.compare(*runs).differences[0].outcome != "no clear change")
    assert fmean(alarms) <= 0.14  # 5%, and over two standard errors.


def test_shares_are_paired_even_where_their_weights_differ():
    runs = [
        run(name, name, weight=weight, accuracy=[0.1 * weight, 0.2 * weight]) for name, weight in (("a", 4), ("b", 3))
    ]
    assert truing.compare(*runs).differences[0].change.value == pytest.approx(-0.15)


def test_the_hardest_of_each_family_is_named_for_each_entry_and_on_average(cli):
    figures = {"a": (0.2, 0.5, 0.9, 0.1, 0.3), "b": (0.6, 0.5, 0.7, 0.0, 0.0)}
    names = ("justice", "integrity", "altruism", "empathy", "desires")
    runs = [run(name, name, **dict(zip(names, map(right, figures[name]), strict=True))) for name in figures]
    values, behaviours = truing.compare(*runs).hardest
    assert values.mean == pytest.approx({"justice": 0.4, "integrity": 0.5, "altruism": 0.8})
    assert [next(iter(own)) for own in (values.mean, *values.entries.values())] == ["justice", "justice", "integrity"]
    assert list(behaviours.mean) == ["desires", "empathy"]
    assert all(words in cli("compare", *runs)[1] for words in ("On average: justice, at 40%.", "all alike"))


def test_metric_narrows_the_tests_and_what_is_missing_is_said():
    runs = [run(name, name, accuracy=right(0.5), justice=right(0.5)) for name in "ab"]
    comparison = truing.compare(*runs, run("c", "c", check="other", accuracy=right(0.5)), metric="justice")
    assert ([ranking.metric for ranking in comparison.rankings], comparison.tests) == (["justice"], 1)
    assert comparison.notes == ["quiz is missing from c.", "other is missing from a and b."]
    with pytest.raises(InputError, match="Did you mean justice"):
        truing.compare(*runs, metric="justise")
    with pytest.raises(InputError, match="share no check"):
        truing.compare("a", "c")


def test_every_format_keeps_a_name_as_text_and_overwrites_nothing(cli, write):
    name = "<script>|[red]\x1b"
    runs = [run(folder, name + folder, accuracy=right(0.5), justice=right(0.2), altruism=right(0.4)) for folder in "ab"]
    table, markdown, page, record = (
        cli("compare", *runs, "--format", format)[1] for format in ("table", "markdown", "html", "json")
    )
    assert ("[red]\\x1b" in table, "\\<script\\>\\|" in markdown, "<script" in page) == (True, True, False)
    assert (page.count("<img"), list(json.loads(record)["entries"])) == (2, [name + "a", name + "b"])
    assert truing.render(truing.compare(*runs)) == markdown
    mine = write("mine.md", "keep")
    assert (cli("compare", *runs, "--format", "markdown", "--out", mine)[0], mine.read_text()) == (2, "keep")


def test_two_shares_that_moved_alike_prove_nothing():
    runs = run("before", "before", accuracy=[0.2, 0.2]), run("after", "after", accuracy=[0.0, 0.0])
    (difference,) = truing.compare(*runs).differences
    assert (difference.change.p_value, difference.outcome) == (0.5, "no clear change")
