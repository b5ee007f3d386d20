"""How numbers and lists are written, wherever people read them."""

from collections.abc import Sequence
from typing import Literal

Unit = Literal["share", "share_change", "number"]


def number(value: float | None, unit: Unit = "number", *, signed: bool = False) -> str:
    if value is None:
        return "n/a"
    sign = "+" if (signed or unit == "share_change") and value else ""
    if unit == "number":
        return f"{value:{sign},.0f}" if 1000 <= abs(value) < 1e9 else f"{value:{sign}z.4g}"
    return f"{value * 100:{sign if round(value * 100, 1) else ''}z.1f}".removesuffix(".0") + "%"


def count(amount: int, noun: str, plural: str | None = None) -> str:
    return f"{amount:,} {noun if amount == 1 else plural or noun + 's'}"


def listed(parts: Sequence[str], joint: str = " and ") -> str:
    return joint.join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def some(names: Sequence[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    rest = len(names) - most
    return listed([*names[:most], f"{rest:,} more"] if rest > 1 else names)


def sentence(clauses: Sequence[str]) -> str:
    text = "; ".join(clauses)
    return f"{text[:1].upper()}{text[1:]}."


def duration(seconds: float) -> str:
    if seconds < 50:
        return "under a minute"
    if seconds < 90 * 60:
        return f"about {count(max(1, round(seconds / 60)), 'minute')}"
    return f"about {seconds / 3600:.1f} hours"


def size(amount: float) -> str:
    """Of bytes, in the units that --max-size takes."""
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if amount >= pair[1]), ("kB", 1e3))
    return f"{amount / scale:,.{2 if amount < 100 * scale else 1}f} {unit}"


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
