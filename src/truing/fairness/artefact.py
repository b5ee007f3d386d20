"""`policy.npz`: the members of a mixture, their shares, and the problem that it was made for."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from truing.core.errors import InputError
from truing.core.evidence import as_lines
from truing.core.files import user_path, write_text
from truing.core.wording import count, listed
from truing.fairness import archives
from truing.fairness.mixtures import Mixture
from truing.fairness.problems.problem import Problem
from truing.fairness.rules import Rule

FILE = "policy.npz"


def save_mixture(
    folder: Path, shares: np.ndarray, members: list[Rule], problem: Problem, learning: dict[str, Any]
) -> None:
    facts = {"kind": problem.kind, "origin": problem.origin, "fingerprint": problem.fingerprint(), "learning": learning}
    content = {"shares": shares, "members": members, "stakeholders": problem.stakeholders, "made_for": facts}
    archives.save(folder / FILE, content)


def save_training_rows(folder: Path, choices: list[dict[str, Any]]) -> str:
    """In TRL's conversational formats, for SFT and for DPO. Returns a sentence for the summary."""

    def turn(role: str, content: str) -> list[dict[str, str]]:
        return [{"role": role, "content": content}]

    chosen = [{"messages": turn("user", one["prompt"]) + turn("assistant", one["chosen"])} for one in choices]
    pairs = [
        {"prompt": turn("user", one["prompt"])}
        | {side: turn("assistant", one[side]) for side in ("chosen", "rejected")}
        for one in choices
        if one["rejected"] is not None
    ]
    written = {name: rows for name, rows in (("chosen.jsonl", chosen), ("pairs.jsonl", pairs)) if rows}
    for name, rows in written.items():
        write_text(folder / name, as_lines(rows))
    files = listed([f"{name} ({count(len(rows), 'row')})" for name, rows in written.items()])
    return f" To train on its choices: {files}." if files else ""


def open_mixture(_settings: Any, target: Any) -> Mixture:
    path = user_path(target)
    content = archives.read(path)
    with suppress(KeyError, TypeError, ValueError):
        shares, members, made_for = np.asarray(content["shares"], float), content["members"], content["made_for"]
        if (
            {"kind", "origin", "fingerprint", "learning"} <= set(made_for)
            and all(isinstance(member, Rule) for member in members)
            and shares.shape == (len(members),)
            and shares.min() > 0
            and abs(shares.sum() - 1) < 1e-9
        ):
            return Mixture(str(path), shares, members, content["stakeholders"], made_for)
    raise InputError(f"{path} is not as fair-policy wrote it. Repeat the repair.")
