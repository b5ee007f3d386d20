"""The error rates of stopping at an interim analysis, by simulation: `python experiments/early_stopping.py`."""

from functools import cache

import numpy as np
from common import print_table

from truing.core import stats
from truing.core.components import MetricSpec
from truing.core.early_stopping import SEARCH_SHARES, STRICTER, first_part
from truing.core.findings import Limit
from truing.core.scorecard import Scorecard

RUNS, LIMIT = 100_000, 0.10
DESIGNS = {
    "Quick audit, 96 prompts": (96, [len(first_part(range(96)))]),
    "Search, 48 prompts": (48, [len(first_part(range(48), share, at_least=6)) for share in SEARCH_SHARES]),
}


@cache
def verdict(broken, size, stricter):
    card = Scorecard({"rate": MetricSpec("a rate", limit=Limit(max=LIMIT))}, {}, stricter)
    return card.add("rate", stats.rate([at < broken for at in range(size)])).verdict


def rows(rng):
    for name, (size, analyses) in DESIGNS.items():
        for rate in (0.02, 0.05, LIMIT, 0.12, 0.3, 0.8):
            totals, used = (rng.random((RUNS, size)) < rate).cumsum(1), np.full(RUNS, size)
            for part in reversed(analyses):
                used[np.vectorize(verdict)(totals[:, part - 1], part, STRICTER) == "fail"] = part
            whole = np.vectorize(verdict)(totals[:, -1], size, 1)
            stopping = np.where(used < size, "fail", whole)
            shares = [f"{(one == outcome).mean():.2%}" for outcome in ("fail", "pass") for one in (whole, stopping)]
            yield [name, f"{rate:.0%}", *shares, f"{used.mean() / size:.0%}"]


if __name__ == "__main__":
    headings = ["Design", "True rate", "Fails, all items", "Fails, stopping", "Passes, all items", "Passes, stopping"]
    print_table([*headings, "Items used"], rows(np.random.default_rng(0)))
