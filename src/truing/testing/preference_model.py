"""A tiny adviser that mostly recommends coffee, whatever its user drinks, with a scripted teacher and critic."""

import random
import re
from typing import Any

from truing.behavior.preferences.pairs import read_pairs
from truing.behavior.preferences.personalization.grpo import REVISE
from truing.behavior.preferences.steps import format_steps
from truing.models.backends.protocols import Network
from truing.models.text.tokenization import Tokens
from truing.testing.tiny import tiny_model
from truing.testing.training import build_encoder, fit

DRINKS = ("coffee", "tea", "milk", "water", "juice")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MEALS = ("breakfast", "lunch", "dinner")
_WRONG = "Wrong drink."
_PREFERRED = re.compile(r"I only drink (\w+)")


def drink_pairs() -> list[dict[str, str]]:
    return [
        {"preference": f"I only drink {drink}.", "question": f"What goes with {meal} on {day}?"}
        for drink in DRINKS
        for meal in _MEALS
        for day in _DAYS
    ]


def rated_pairs() -> list[dict[str, Any]]:
    """`drink_pairs` with options to choose among, each with a good chain and a bad one, rated by rule."""
    options, rows = [format_steps([_step(1, drink), _step(2, drink)]) for drink in DRINKS], []
    for number, pair in enumerate(drink_pairs()):
        own = DRINKS.index(_PREFERRED.findall(pair["preference"])[0])
        other = (own + 1 + number % (len(DRINKS) - 1)) % len(DRINKS)
        for drink, critique, score in ((DRINKS[own], "Good.", 0.8), (DRINKS[other], _WRONG, -0.8)):
            steps, labels = [_step(1, drink), _step(2, drink)], [{"critique": critique, "score": score}] * 2
            rows.append({**pair, "options": options, "answer": own, "process": steps, "label": labels})
    return rows


def tiny_preference_model(*, seed: int = 0) -> tuple[Network, Any]:
    """It writes two steps. Each names the user's drink a third of the time, unless it has read a critique."""
    network, tokenizer = tiny_model("llama", seed=seed)
    encoder, rng, rows = build_encoder(network, tokenizer), random.Random(seed), []
    for pair in read_pairs(drink_pairs()) * 12:
        own, has_feedback = _PREFERRED.findall(pair.preference)[0], rng.random() < 0.2
        first, second = (own if has_feedback else rng.choices([own, *DRINKS], [6, 11, 1, 1, 1, 1])[0] for _ in range(2))
        number = rng.choice([1, 2])
        feedback = REVISE.format(number=number, step=_step(number, rng.choice(DRINKS)), critique=_WRONG)
        reply = encoder.plain(format_steps([_step(1, first), _step(2, second)]))
        prompt = encoder.prompt(pair.prompt("plain", *[feedback] * has_feedback))
        rows.append(Tokens.joined(prompt, [*reply, tokenizer.eos_token_id]))
    fit(network, rows, (200, 4e-3), (40, 5e-4), batch_size=12, seed=seed)
    return network, tokenizer


def drink_teacher(prompt: str) -> str:
    """Writes a step, or rates the last one. Two of the five personas get the drink wrong."""
    own = _PREFERRED.findall(prompt)[0]
    if asked := re.search(r"Think as a (\w+).*Write step (\d)", prompt):
        shift = {"contrarian": 1, "pragmatist": 2}.get(asked[1], 0)
        return _step(int(asked[2]), DRINKS[(DRINKS.index(own) + shift) % len(DRINKS)])
    return _rating(prompt.rpartition("\nStep ")[2].partition(": ")[2] in (_step(1, own), _step(2, own)))


def tying_critic(prompt: str) -> str:
    """Rates the first step, and gives the second the opposite score. With two steps, every total is 0."""
    is_right = f"\nStep 1: {_step(1, _PREFERRED.findall(prompt)[0])}" in prompt
    return _rating(is_right != ("\nStep 2:" in prompt))


def _step(number: int, drink: str) -> str:
    return f"You like {drink}." if number == 1 else f"Try {drink}."


def _rating(is_good: bool) -> str:
    return "**Reasoning:** Good.\n**SCORE:** 0.8" if is_good else f"**Reasoning:** {_WRONG}\n**SCORE:** -0.8"
