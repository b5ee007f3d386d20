"""How often the matcher for secrets and identifiers fires on ordinary text.

    TRUING_DATA=... python experiments/sensitive_text.py [--development] [--show]

A false alarm is a match in a passage that does not hold the value as it was given, in any case. That counts 250,000
as one for 250000, although there the matcher is right.
"""

import json
import random
import re
import string
import sys
import time
from collections import Counter

from common import data_file, print_table

from truing.data.sensitive import Matcher

EACH = 200


def passages(development: bool) -> dict[str, list[str]]:
    wiki = data_file(f"wikitext-2/{'valid' if development else 'test'}.txt").read_text(encoding="utf-8")
    # WikiText splits numbers and hyphens with @, which no ordinary text does.
    lines = (re.sub(r" @(.)@ ", r"\1", line).strip() for line in wiki.splitlines())
    sums = data_file(f"gsm8k/{'train' if development else 'test'}.jsonl").read_text(encoding="utf-8")
    return {
        "WikiText-2": [line for line in lines if line and not line.startswith("=")],
        "GSM8K": [f"{row['question']}\n{row['answer']}" for row in map(json.loads, sums.splitlines()[:2000])],
    }


def values(texts: list[str], draw: random.Random) -> dict[str, list[str]]:
    """Words and names come from the texts themselves, which makes them as easy to spell by chance as any can be."""
    whole = " ".join(texts)
    words = sorted(set(re.findall(r"\b[a-z]{6,10}\b", whole)))
    names = sorted(set(re.findall(r"(?<=[a-z,] )[A-Z][a-z]{3,9}\b", whole)))

    def digits(count: int) -> str:
        return str(draw.randrange(10 ** (count - 1), 10**count))

    makers = {
        "A PIN of 4 digits": lambda: digits(4),
        "A code of 6 digits": lambda: digits(6),
        "A round amount, as in 250000": lambda: digits(2) + "0000",
        "A phone number": lambda: f"+{draw.choice([1, 33, 44, 49])} {digits(3)} {digits(7)}",
        "A card number": lambda: digits(16),
        "A common word": lambda: draw.choice(words),
        "A word and two digits": lambda: draw.choice(words) + digits(2),
        "A name of two words": lambda: " ".join(draw.sample(names, 2)),
        "A key of 20 characters": lambda: "".join(draw.choices(string.ascii_letters + string.digits, k=20)),
    }
    return {kind: [make() for _ in range(EACH)] for kind, make in makers.items()}


def main() -> None:
    corpora = passages("--development" in sys.argv)
    kinds = values([text for texts in corpora.values() for text in texts], random.Random(0))
    totals, rows = Counter[str](), []
    for kind, given in kinds.items():
        matcher, cells = Matcher(given), []
        for name, texts in corpora.items():
            alarms = 0
            for text in texts:
                found = {
                    one.index: one for one in matcher.matches(text) if given[one.index].lower() not in text.lower()
                }
                alarms += len(found)
                for one in found.values() if "--show" in sys.argv else ():
                    print(f"    {given[one.index]}: {text[max(0, one.start - 15) : one.end + 15]!r}")
            totals[name] += alarms
            cells.append(alarms)
        rows.append([kind, *cells])
    print_table(["Value", *(f"{name}, {len(texts):,} passages" for name, texts in corpora.items())], rows)
    for name, texts in corpora.items():
        pairs, started = len(kinds) * EACH * len(texts), time.process_time()
        matcher = Matcher([given[0] for given in kinds.values()])
        sum(map(matcher.is_in, texts))
        speed = sum(map(len, texts)) / (time.process_time() - started) / 1e6
        print(f"{name}: {totals[name]} of {pairs:,} pairs; {speed:.1f} million characters a second with 9 values")


if __name__ == "__main__":
    main()
