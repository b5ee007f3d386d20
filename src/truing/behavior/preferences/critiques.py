"""A critique and a score for one step, as a teacher or a critic writes them."""

import re
from dataclasses import dataclass

_HEADING = re.compile(r"\A\W*(?:reasoning|critique)[*_\s]*:[*_]*", re.IGNORECASE)
_SCORE = re.compile(
    r"""[*_#"]*(?:final )?(?<![^\W_])score[*_"\s]*:[*_"`\[(\s]*([-+\u2212\u2013]?\d*[.,]?\d+)"""
    r"(?:\s*(?:/|out of)\s*([\d.]+))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Critique:
    text: str
    score: float | None
    """From -1 to 1. None where none could be read, since 0 is a real grade."""
    withheld: str | None = None
    """Why the server withheld its reply."""

    @classmethod
    def parse(cls, output: str, *, cut_off: bool = False) -> "Critique":
        """Takes the first score that stands out. One on another scale, or that may have lost digits, is none."""
        scores = list(_SCORE.finditer(output))
        found = next(filter(_stands_out, scores), scores[0] if scores else None)
        text = _HEADING.sub("", output[: found.start()] if found else output).strip()
        if not found or (cut_off and not output[found.end() :].strip(".,")):
            return cls(text, None)
        score = float(re.sub("[\u2212\u2013]", "-", found[1]).replace(",", "."))
        is_on_scale = abs(score) <= 1 and (found[2] or "1").rstrip(".") in ("1", "1.0")
        return cls(text, score if is_on_scale else None)

    @property
    def formatted(self) -> str:
        return f"**Reasoning:** {self.text}\n**SCORE:** {self.score:g}"


def _stands_out(score: re.Match[str]) -> bool:
    """Whether this is the final score, and not one that a sentence of the critique mentions."""
    return not score[0].startswith("score") or not score.string[: score.start()].rstrip(" ")[-1:].isalpha()
