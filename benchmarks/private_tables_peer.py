"""Has dpmm's AIM or MST synthesize the binned rows that `private_tables.py` sends. Runs in the peer's environment."""

import json
import sys
from contextlib import redirect_stdout

import pandas as pd
from dpmm.pipelines import AIMPipeline, MSTPipeline

ITERATIONS = {"AIM": 250, "MST": 1000}  # Of each fit. The defaults are 1,000 and 5,000.


def synthesize(method, cells, sizes, epsilon, delta):
    kind = {"AIM": AIMPipeline, "MST": MSTPipeline}[method]
    options = {"disable_processing": True, "n_jobs": 1, "gen_kwargs": {"n_iters": ITERATIONS[method]}}
    pipeline = kind(epsilon=epsilon, delta=delta, compress=method == "MST", **options)
    pipeline.fit(real := pd.DataFrame(cells), domain=sizes)
    return pipeline.generate(len(real)).astype(int).to_dict("list")


for line in sys.stdin:
    with redirect_stdout(sys.stderr):
        answer = synthesize(**json.loads(line))
    print(json.dumps(answer), flush=True)
