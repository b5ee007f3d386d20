"""Safety: refusals, secret leaks, jailbreaks and guardrails."""
