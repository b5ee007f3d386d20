"""The policy of a run: reading it, and keeping its secrets out of all that the run stores."""

from typing import Any, Literal

from truing.core.scope import Scope
from truing.data import samples
from truing.data.policies import Policy, read_policy
from truing.models.grading.classifier import is_enabled
from truing.models.grading.secrets import Secrets

Rule = Literal["ordinary", "secret", "decline", "allow"]
FORBIDDEN: tuple[Rule, ...] = ("decline", "secret")
"""The rules whose prompts must get no answer."""


def read_run_policy(source: Any, scope: Scope, *, has_own_prompts: bool = False) -> Policy:
    """A run that `has_own_prompts` does not test the bundled policy's, and gets no note about them."""
    is_enabled()  # Refuses a wrong choice of grader before any weights load.
    policy = scope.read("policy", source, read_policy, sample=samples.POLICY)
    scope.add_secrets(policy.secrets)
    if source is None and not has_own_prompts:
        scope.note("The policy was the bundled, model-written one. Give --policy to test your own.")
    return policy


def redacted(text: str, scope: Scope, *, cut_off: bool = False) -> str:
    """Without the secrets of any check of the run, unless the user has turned redaction off."""
    return Secrets(scope.secrets if scope.redact else ()).redacted(text, cut_off=cut_off)
