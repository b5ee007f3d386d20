import pytest

from truing.core import stats
from truing.core.components import MetricSpec
from truing.core.findings import Finding, Limit, overall
from truing.core.scorecard import Scorecard

SPECS = {"broken": MetricSpec("broken items", limit=Limit(max=0.1)), "free": MetricSpec("another rate")}


def rate(hits, n):
    return stats.rate([True] * hits + [False] * (n - hits))


def judged(hits, n, *, steps=1, unscored=0, limits=None, name="broken"):
    card = Scorecard(SPECS, limits or {}, steps)
    card.add(name, rate(hits, n), unscored=unscored)
    return card.finding("fine", check="test")


@pytest.mark.parametrize(
    ("hits", "n", "verdict"),
    [(0, 35, "pass"), (0, 34, "inconclusive"), (5, 50, "inconclusive"), (10, 50, "fail"), (0, 0, "inconclusive")],
)
def test_a_verdict_needs_the_whole_interval_on_one_side(hits, n, verdict):
    assert judged(hits, n).verdict == verdict


def test_an_inconclusive_finding_names_the_sample_that_would_settle_it():
    assert "about 35 " in judged(0, 10).advice[0]


def test_a_failure_is_corrected_for_the_steps_tried_and_a_pass_is_not():
    borderline = judged(10, 50, steps=7)
    assert borderline.verdict == "inconclusive"
    assert "correcting for 7 steps" in borderline.summary
    assert judged(20, 50, steps=7).verdict == "fail"
    assert judged(0, 35, steps=7).verdict == "pass"


def test_many_unscored_items_stop_a_pass_but_not_a_failure():
    assert judged(0, 60, unscored=20).verdict == "pass"
    assert judged(0, 60, unscored=21).verdict == "inconclusive"
    assert judged(40, 60, unscored=60).verdict == "fail"


def test_a_users_limit_replaces_the_default_and_can_be_a_floor():
    assert judged(10, 50, limits={"broken": Limit(max=0.5)}).verdict == "pass"
    assert judged(10, 50, name="free").verdict == "info"
    assert judged(10, 50, name="free", limits={"free": Limit(min=0.5)}).verdict == "fail"


def test_a_census_is_judged_on_its_value():
    card = Scorecard(SPECS, {})
    assert card.add("broken", stats.census(0.09, 3)).verdict == "pass"


def test_a_doubt_stops_a_pass():
    card = Scorecard(SPECS, {})
    card.add("broken", rate(0, 100))
    card.doubt("the judge is unreliable", "Use another.")
    finding = card.finding("fine", check="test")
    assert (finding.verdict, finding.summary, finding.advice) == (
        "inconclusive",
        "The judge is unreliable.",
        ["Use another."],
    )


def test_only_repaired_findings_decide_and_nothing_run_is_inconclusive():
    def finding(verdict, stage=None):
        return Finding(check="test", verdict=verdict, summary="", stage=stage)

    assert overall([finding("fail", "original"), finding("pass", "repaired")]) == "pass"
    assert overall([finding("skipped")]) == "inconclusive"
    assert overall([finding("inconclusive"), finding("fail"), finding("info")]) == "fail"


def test_a_fault_of_the_original_does_not_decide_a_files_own_verdict():
    card = Scorecard(SPECS, {})
    assert card.own_verdict(()) is None
    card.fail("it refuses too much", is_inherited=True)
    assert card.own_verdict(()) == "pass"
    card.doubt("it may answer too much", "Test more.")
    assert (card.verdict, card.own_verdict(())) == ("fail", "inconclusive")
