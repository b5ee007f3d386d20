"""The one matcher for sensitive text: a policy's secrets and a person's identifiers, however they are written."""

from truing.data.sensitive.matcher import Match, Matcher, quotation_start

__all__ = ["Match", "Matcher", "quotation_start"]
