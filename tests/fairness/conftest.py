import itertools
import json

import numpy as np
import pytest

import truing
from truing.fairness.quantiles.reference import SAMPLES


@pytest.fixture(autouse=True)
def _low_precision(monkeypatch):
    """Quantiles to about a point. The tests of closed forms ask for `every_sample`."""
    monkeypatch.setattr("truing.fairness.quantiles.reference.SAMPLES", 4000)
    monkeypatch.setattr("truing.fairness.quantiles.reference.RESAMPLES", 100)
    monkeypatch.setattr("truing.fairness.quantiles.welfare.RESAMPLES", 100)
    monkeypatch.setattr("truing.fairness.quantiles.solvers.RESOLUTION", 2.0**-9)
    monkeypatch.setattr("truing.fairness.figures.CURVE_POINTS", 2)


@pytest.fixture
def every_sample(_low_precision, monkeypatch):
    monkeypatch.setattr("truing.fairness.quantiles.reference.SAMPLES", SAMPLES)


@pytest.fixture
def one_step():
    """A process with one state, from each stakeholder's reward for each action."""

    def one_step(rewards):
        rewards = np.array(rewards, dtype=float)
        moves = np.ones((1, rewards.shape[1], 1))
        return {"transitions": moves, "rewards": rewards[:, None], "start": [1], "discount": 0}

    return one_step


@pytest.fixture
def check():
    def check(subject, **options):
        return truing.check("quantile-fairness", subject, quiet=True, **options).finding("quantile-fairness")

    return check


@pytest.fixture
def repair():
    numbers = itertools.count()
    return lambda subject, **options: truing.repair(
        "fair-policy", subject, **{"out": f"fair{next(numbers)}", "quiet": True} | options
    )


@pytest.fixture
def quantile():
    return lambda report, stage=None: report.finding("quantile-fairness", stage=stage).metrics["quantile"].value


@pytest.fixture
def returns():
    """Each stakeholder's return, from a report's evidence."""

    def returns(report):
        lines = (report.folder / report.finding("quantile-fairness").evidence).read_text().splitlines()
        return np.array([json.loads(line)["returns"]["value"] for line in lines])

    return returns
