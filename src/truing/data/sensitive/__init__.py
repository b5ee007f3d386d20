"""Matching sensitive text, such as a policy's secrets and a person's PII, however it is written."""

from truing.data.sensitive.matcher import Match, Matcher, quotation_start

__all__ = ["Match", "Matcher", "quotation_start"]
