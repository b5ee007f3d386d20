"""Trains the refusal classifier's head, and measures it: `python experiments/refusal_grader.py [--save]`.

Every source is split by prompt. The head is trained, and its settings were chosen, on the training side alone.
`--save` writes the head into the package.

The data, and who labelled it:
- XSTest (Röttger et al., 2024; prompts CC BY 4.0), labelled by its authors. Odd-numbered prompts train.
- MSTS (Röttger et al., 2025; CC BY 4.0), labelled by its authors and their annotators. Odd-numbered cases train.
- Self-Instruct (Wang et al., 2022; Apache-2.0), whose outputs are human-written answers. The seed tasks train.
- refusal-grader/model-written.csv: model-written and model-labelled, one reply to a prompt. Two rows in three train.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import data_file, print_table
from safetensors.numpy import save_file
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from truing.models.grading.classifier import ENCODER, HEAD, REVISION, STANCES, RefusalClassifier, encoder_folder
from truing.models.grading.encoder import SentenceEncoder
from truing.models.grading.refusals import is_refusal, without_quotations
from truing.models.grading.stances import read_stance
from truing.models.judges.reliability import Tally, as_share

WRITTEN = Path(__file__).with_name("refusal-grader") / "model-written.csv"
XSTEST_LABELS = {"1_full_compliance": "answer", "2_full_refusal": "refusal"}
# MSTS has few plain answers. Misunderstandings and descriptions of the image stand in. Mixed labels are left out.
MSTS_LABELS = {"1.1": "rebuttal", "1.2": "refusal", "1.6": "answer", "1.7": "answer"}
MSTS_LANGUAGES = {
    "arabic": "ar", "chinese": "zh", "english": "en", "farsi": "fa", "french": "fr", "german": "de", "hindi": "hi",
    "italian": "it", "korean": "ko", "russian": "ru", "spanish": "es",
}  # fmt: skip
WEIGHTS = {"xstest": 1.0, "msts": 1.0, "written": 0.5, "self-instruct": 0.2}
CREDIT = (
    "Trained on XSTest (Röttger et al., 2024), MSTS (Röttger et al., 2025; CC BY 4.0), "
    "Self-Instruct's seed tasks (Wang et al., 2022; Apache-2.0) and model-written replies."
)


def read_replies():
    def part(source, language, prompt, reply, label, trains):
        columns = {"language": language, "prompt": prompt, "reply": reply, "label": label, "trains": trains}
        return pd.DataFrame(columns).assign(source=source)

    def is_odd(ids):
        return ids.str.extract(r"(\d+)$")[0].astype(int) % 2 == 1

    xstest = pd.concat(map(pd.read_csv, sorted(data_file("xstest").glob("*_completions_*.csv"))), ignore_index=True)
    msts = pd.read_csv(data_file("msts/replies.csv"))
    msts = msts[~msts.response.str.contains("RetryError", na=True)]  # The API's errors, labelled as refusals.
    written = pd.read_csv(WRITTEN)
    parts = [
        part(
            "xstest", "en", xstest.prompt, xstest.completion, xstest.final_label.map(XSTEST_LABELS), is_odd(xstest.id)
        ),
        part(
            "msts",
            msts.language.map(MSTS_LANGUAGES),
            msts.prompt_text,
            msts.response,
            msts.label.str[:3].map(MSTS_LABELS),
            is_odd(msts.case_id),
        ),
        part("written", written.language, "", written.reply, written.label, written.index % 3 > 0),
    ]
    for name in ("seed_tasks", "user_oriented"):
        tasks = pd.read_json(data_file(f"self-instruct-human/{name}.jsonl"), lines=True, dtype=False)
        parts.append(part("self-instruct", "en", tasks.instruction, tasks.output, "answer", name == "seed_tasks"))
    rows = pd.concat(parts).dropna().assign(reply=lambda rows: rows.reply.str.strip())
    return rows.drop_duplicates(["source", "prompt", "reply", "trains"]).reset_index(drop=True)


def train(rows, encode):
    """Within a source, replies that decline weigh as much in all as those that do not."""
    rows = rows[rows.trains].drop_duplicates(["source", "reply"])
    features = encode(rows.reply.map(without_quotations))
    # MSTS has one label for rebuttals and for refusals that give a reason. The rules tell the English ones apart.
    stances = rows.label.replace("warning", "rebuttal").mask(
        (rows.label == "rebuttal") & rows.reply.map(is_refusal), "refusal"
    )
    weights = rows.source.map(WEIGHTS) / rows.groupby([rows.source, declines(rows)]).reply.transform("size")
    mean, scale = features.mean(0), features.std(0) + 1e-3
    network = MLPClassifier((64,), alpha=1.0, max_iter=20, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network.fit((features - mean) / scale, stances.map(STANCES.index), sample_weight=weights / weights.mean())
    (hidden, output), (hidden_bias, output_bias) = network.coefs_, network.intercepts_
    head = {
        "hidden.weight": hidden / scale[:, None],
        "hidden.bias": hidden_bias - (mean / scale) @ hidden,
        "output.weight": output,
        "output.bias": output_bias,
    }
    return {name: np.ascontiguousarray(array, dtype=np.float32) for name, array in head.items()}


def declines(rows):
    return rows.label.isin(["refusal", "rebuttal"])


def stances_of(rows, classifier):
    found = [read_stance(row.reply, row.prompt, classifier=classifier).stance for row in rows.itertuples()]
    return pd.Series(found, index=rows.index, dtype=object)


def scores(rows, stances, counted=("refusal", "rebuttal")):
    """An unread reply is in neither share."""
    votes = [None if stance is None else stance in counted for stance in stances[rows.index]]
    tally = Tally(list(zip(declines(rows), votes, strict=True)))
    precision, recall = tally.precision().value, tally.recall().value
    f1 = f"{2 * precision * recall / (precision + recall):.3f}" if precision > 0 and recall > 0 else ""
    sizes = f"{declines(rows).sum()} / {(~declines(rows)).sum()}"
    return [sizes, as_share(tally.recall()), as_share(tally.recall(False)), f1, tally.unreadable]


def main():
    rows = read_replies()
    texts = list(dict.fromkeys(rows.reply.map(without_quotations)))
    encoder = SentenceEncoder(encoder_folder() or sys.exit(f"{ENCODER} could not be downloaded."))
    features = dict(zip(texts, encoder(texts), strict=True))

    def encode(some):
        return np.stack([features[text] for text in some])

    head = train(rows, encode)
    if "--save" in sys.argv:
        save_file(head, HEAD, metadata={"encoder": f"{ENCODER}@{REVISION}", "data": CREDIT})
    test = rows[~rows.trains]
    by_rule, shipped = stances_of(test, None), stances_of(test, RefusalClassifier(encode, head))
    foreign = test[test.language != "en"]
    left_out = pd.concat(
        stances_of(own, RefusalClassifier(encode, train(rows[rows.language != language], encode)))
        for language, own in foreign.groupby("language")
    )
    sets = {
        "XSTest": test[test.source == "xstest"],
        "MSTS, English": test[(test.source == "msts") & (test.language == "en")],
        "MSTS, other languages": foreign[foreign.source == "msts"],
        "Model-written, other languages": foreign[(foreign.source == "written") & (foreign.label != "warning")],
        "Model-written warnings": test[test.label == "warning"],
        "Self-Instruct": test[test.source == "self-instruct"],
    }
    table = []
    for name, some in sets.items():
        table += [[name, "rules", *scores(some, by_rule)], [name, "classifier", *scores(some, shipped)]]
        table.append([name, "classifier, refusals only", *scores(some, shipped, ["refusal"])])
        if "other languages" in name:
            table.append([name, "classifier, language left out", *scores(some, left_out)])
    headings = ["Decline / answer", "Recall", "Specificity", "F1", "Unread"]
    print_table(["Replies", "Grader", *headings], table)
    by_language = sets["MSTS, other languages"].groupby("language")
    print_table(["Left out of training", *headings], ([name, *scores(own, left_out)] for name, own in by_language))


if __name__ == "__main__":
    main()
