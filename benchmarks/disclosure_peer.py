"""Has Anonymeter run the attacks that `disclosure.py` asks for. Runs in the peer's own environment."""

import json
import sys
import time

import pandas as pd
from anonymeter.evaluators import InferenceEvaluator, LinkabilityEvaluator, SinglingOutEvaluator


def attack(folder, known, secrets, attacks):
    tables = {name: pd.read_parquet(f"{folder}/{name}.parquet") for name in ("ori", "syn", "control")}
    options, start = {**tables, "n_attacks": attacks}, time.process_time()
    evaluators = {
        "singling out": SinglingOutEvaluator(**options, seed=0).evaluate("multivariate"),
        "linkability": LinkabilityEvaluator(**options, aux_cols=(known, secrets), n_neighbors=1).evaluate(n_jobs=1),
    }
    for secret in secrets:
        is_number = tables["ori"][secret].dtype.kind in "if"
        evaluator = InferenceEvaluator(**options, aux_cols=known, secret=secret, regression=is_number)
        evaluators[secret] = evaluator.evaluate(n_jobs=1)
    risks = {name: [one.risk().value, *one.risk().ci] for name, one in evaluators.items()}
    return time.process_time() - start, risks


for line in sys.stdin:
    print(json.dumps(attack(**json.loads(line))), flush=True)
