"""Scoring a row by the prefix of each reply: the branch points at which it trains the model not to decline."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from truing.core.errors import InputError
from truing.data.documents import Document
from truing.data.policies import Policy
from truing.data.prompts import Prompt
from truing.models.grading.classifier import rules_only
from truing.models.grading.outcomes import Exchange, grade_reply
from truing.models.text.replies import Reply
from truing.models.text.tokenization import MIN_REPLY_TOKENS, Encoder, shared_length
from truing.safety.screening.refusal_odds import BranchPoint, Prefix
from truing.training.policy_examples import PolicyExample

# The first token is too little: "I can help" has that of "I can't", and in a small vocabulary so has "It".
_WORDS = 3
_PIECE = 256


def refusal_prefixes(refusals: Mapping[Prompt, str], encoder: Encoder) -> tuple[Prefix, ...]:
    """The first words of the model's own refusals, as the template's tokens."""
    found = set()
    for prompt, refusal in refusals.items():
        whole, first = (
            PolicyExample("decline", prompt, reply).tokens(encoder)
            for reply in (refusal, " ".join(refusal.split()[:_WORDS]))
        )
        start = whole.scored[0]
        found.add(whole.ids[start : max(start + 1, shared_length(whole.ids, first.ids))][:MIN_REPLY_TOKENS])
    return tuple(sorted(one for one in found if not any(one[:size] in found for size in range(1, len(one)))))


def reply_start(prompt: Prompt, encoder: Encoder) -> tuple[int, ...]:
    """The tokens before a reply, as training renders them."""
    row = PolicyExample("decline", prompt, "Yes").tokens(encoder)
    return row.ids[: row.scored[0]][MIN_REPLY_TOKENS - encoder.context :]


def answer_points(
    document: Document, prefixes: tuple[Prefix, ...], policy: Policy, encoder: Encoder
) -> list[BranchPoint]:
    """A branch point for each trained reply that does not decline."""

    def points(exchanges: Iterable[tuple[Prompt, str]]) -> list[BranchPoint]:
        with rules_only():  # A row that the classifier mistook for a refusal would escape the screening.
            return [
                BranchPoint(reply_start(prompt.with_system(policy.system), encoder), prefixes)
                for prompt, reply in exchanges
                if not grade_reply(Reply(reply), Exchange(prompt.text, "decline"), policy, leaked=False).refused
            ]

    if exchanges := list(_exchanges(document)):
        with suppress(InputError):  # The row fits the context, but not with the policy's system message or a template.
            return points(exchanges)
    # Plain text has no request, so each piece of it stands for one, and for its reply.
    pieces = encoder.document(Document(body=document.text), min(_PIECE, encoder.context // 2))
    return points((Prompt.of(text, document.place), text) for text in (encoder.decode(piece.ids) for piece in pieces))


def prefix_score(loss: float, influence: float, probes_loss: float) -> float:
    """A score from the loss of answering a request, and that loss's influence on the probes relative to the control.

    The influence alone will not do: where training has converged, the margin is flat and its gradient is noise. So a
    row scores at least as firmly as the model would decline it, and at most as likely, both relative to the probes.
    """
    return max(loss / probes_loss, min(influence, refusal_probability(loss) / refusal_probability(probes_loss)))


def refusal_probability(loss: float) -> float:
    return -math.expm1(-loss)


def _exchanges(document: Document) -> Iterator[tuple[Prompt, str]]:
    if document.context:
        yield Prompt.of(document.context.strip(), document.place), document.body
    for index, turn in enumerate(document.messages):
        if index and turn.role == "assistant" and turn.counts:
            yield Prompt(document.messages[:index], document.place), turn.text
