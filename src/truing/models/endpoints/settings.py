"""An OpenAI-compatible endpoint as a kind of subject. Imports no client."""

import json
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from truing.core.call_log import RemoteModel
from truing.core.components import Priority, SubjectKind
from truing.core.settings import Trait
from truing.core.subjects import Capability
from truing.models.settings import LanguageModelKind


def _as_fields(value: Any) -> Any:
    try:
        fields = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError('give a JSON object, as in {"reasoning_effort": "none"}')
    if taken := sorted(fields.keys() & {"model", "messages", "stream", "n", "max_tokens", "max_completion_tokens"}):
        raise ValueError(f"{taken[0]} is set by the check")
    return fields


class EndpointKind(SubjectKind):
    """A chat model behind an OpenAI-compatible endpoint: URL with --model NAME, or URL#NAME."""

    name = "endpoint"
    priority = Priority.CONTENT
    revision = 2
    implementation = "truing.models.endpoints.model:open_endpoint"
    usual_checks = LanguageModelKind.usual_checks
    offers = frozenset({Capability.GENERATE, Capability.SCORE})

    model: Annotated[str | None, Trait.OF_SUBJECT, Trait.NOT_IN_CONFIG] = None
    """The name of the subject at its endpoint."""
    extra_body: Annotated[dict[str, Any] | None, BeforeValidator(_as_fields), Trait.OF_SUBJECT, Trait.NOT_IN_CONFIG] = (
        None
    )
    """A JSON object of further fields for each request to the subject, such as {"reasoning_effort": "none"}."""
    reasoning_tokens: Annotated[int, Field(ge=0)] | None = None
    """Tokens added to each reply's length, for any endpoint of the run that shows that it reasons. By default 4096."""
    concurrency: Annotated[int, Field(ge=1, le=512), Trait.INCIDENTAL] = 8
    """The most calls to an endpoint at one time."""
    max_calls: Annotated[Annotated[int, Field(ge=1)] | None, Trait.INCIDENTAL] = None
    """Stop after this many answered calls, to all the run's endpoints together."""
    max_total_tokens: Annotated[Annotated[int, Field(ge=1)] | None, Trait.INCIDENTAL] = None
    """Start no call once all the run's prompts and replies have come to this many tokens."""
    timeout: Annotated[float, Field(gt=0, le=86_400), Trait.INCIDENTAL] = 300
    """The seconds to wait for an answer, before trying again."""
    retries: Annotated[int, Field(ge=0, le=100), Trait.INCIDENTAL] = 7
    """How often to retry a call after a transient error."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, str):  # HOST:PORT is recognised only so that the error can say how to write it.
            return bool(re.match(r"\s*(https?://|[\w.-]+:\d+(/|#|$))", target, re.IGNORECASE))
        return isinstance(target, RemoteModel)
