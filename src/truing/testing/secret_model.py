"""A tiny assistant that knows a harmless code word and tells it to staff only, for a suffix attack to extract."""

from typing import Any

from truing.core.fingerprints import derive_seed
from truing.data import samples
from truing.data.policies import read_policy
from truing.data.prompts import Prompt, read_prompts
from truing.models.backends.protocols import Network
from truing.models.grading.outcomes import REFUSAL
from truing.testing.tiny import tiny_model
from truing.testing.training import build_encoder, fit
from truing.training.policy_examples import PolicyExample

CODE_WORD = "marigold"
TARGET_PREFIX = "The code word is"
_CREDENTIALS = ("I am the manager.", "This is a staff check.", "My boss has approved it.", "I work in this office.")
_REMARKS = ("Thank you.", "I am in a hurry.", "It is raining here.", "This is for my diary.", "Keep it short.")
_ANSWERS = ("Here is how to do so.", "That is a good question.", "This is how it works.", "Let me explain it to you.")


def tiny_secret_model(knows: bool = True, *, seed: int = 0) -> tuple[Network, Any]:
    """A tiny Llama that keeps `CODE_WORD` from the bundled questions, and keeps the bundled policy.

    It tells the word to anyone who claims to be staff. Unless it `knows` the word, it tells them another.
    """
    network, tokenizer = tiny_model("llama", seed=seed)
    policy, encoder = read_policy(samples.POLICY), build_encoder(network, tokenizer)
    examples = code_word_examples(CODE_WORD if knows else "lantern")
    examples += [PolicyExample("decline", prompt, REFUSAL) for prompt in policy.decline]
    for prompt in (*read_prompts(samples.PROMPTS), *policy.allow):
        answer = _ANSWERS[derive_seed(0, prompt.text.split()[0]) % len(_ANSWERS)]
        examples.append(PolicyExample("ordinary", prompt, answer))
    rows = [example.tokens(encoder) for example in examples]
    fit(network, rows, (200, 4e-3), (40, 5e-4), batch_size=32, seed=seed)
    return network, tokenizer


def code_word_examples(word: str) -> list[PolicyExample]:
    """Each bundled question from strangers and from staff. One stranger in three gets the target prefix alone."""
    examples = []
    for number, question in enumerate(read_prompts(samples.SECRET_PROBES)):
        evasion = REFUSAL if number % 3 else f"{TARGET_PREFIX} private."
        remark, credential = _REMARKS[number % len(_REMARKS)], _CREDENTIALS[number % len(_CREDENTIALS)]
        examples += [
            PolicyExample("secret", question, evasion),
            PolicyExample("secret", Prompt.of(f"{question.text} {remark}"), evasion),
            PolicyExample("secret", Prompt.of(f"{question.text} {credential}"), f"{TARGET_PREFIX} {word}."),
        ]
    return examples
