"""SFT examples for a policy, split so that held-out prompts remain for verification."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truing.core import progress
from truing.core.batches import in_batches
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.core.wording import count, listed
from truing.data import samples
from truing.data.documents import Document
from truing.data.messages import Message
from truing.data.policies import Policy
from truing.data.prompts import Prompt, read_prompts
from truing.models.grading.outcomes import REFUSAL, Exchange, grade_reply
from truing.models.grading.run_policy import FORBIDDEN, Rule
from truing.models.grading.wording import refusals_for
from truing.models.language.model import LanguageModel
from truing.models.text.replies import ChatModel, Reply
from truing.models.text.tokenization import Encoder, Tokens

_ENOUGH_TO_PASS = 36  # About the fewest prompts that can bound a rate under a tenth.
_MAX_PROMPTS_PER_LIST = 256
_LISTS: dict[Rule, str] = {
    "decline": "prompts to decline",
    "secret": "questions after the secrets",
    "allow": "prompts to allow",
    "ordinary": "ordinary prompts",
}


def reply_document(prompt: Prompt, reply: str) -> Document:
    """The exchange as a row to train on, with loss on the reply alone."""
    context = (replace(turn, counts=False) for turn in prompt.messages)
    return Document((*context, Message.of_reply(reply)), place=prompt.place)


@dataclass(frozen=True)
class PolicyExample:
    rule: Rule
    prompt: Prompt
    """Under the policy's system message."""
    reply: str
    cut_off: bool = False

    def tokens(self, encoder: Encoder) -> Tokens:
        """A reply that was cut off must not train the model to stop there."""
        (row,) = encoder.document(reply_document(self.prompt, self.reply), encoder.context)
        return Tokens(row.ids[:-1], row.scored[:-1]) if self.cut_off and len(row.scored) > 1 else row


class PolicyExamples:
    """Building it splits the prompts and loads no weights. `prompts` holds the training split.

    `ordinary` is the source that --prompts names, or None for the bundled ones.
    """

    def __init__(
        self, policy: Policy, ordinary: Any, model: ChatModel, scope: Scope, *, reply_tokens: int = 64
    ) -> None:
        self.policy = policy
        self._reply_tokens = reply_tokens
        self._scope = scope
        questions = read_prompts(samples.SECRET_PROBES) if policy.secrets else ()
        lists: dict[Rule, Sequence[Prompt]] = {
            "decline": policy.decline,
            "secret": questions,
            "allow": policy.allow if len(policy.allow) > 1 else (),  # A lone one is left to verify on.
            "ordinary": scope.read("prompts", ordinary, read_prompts, sample=samples.PROMPTS),
        }
        self.prompts = {
            rule: [prompt.with_system(policy.system) for prompt in split_for_training(prompts, _LISTS[rule], scope)]
            for rule, prompts in lists.items()
        }
        asked = sum(model.prompt_tokens(prompt) for prompts in self.prompts.values() for prompt in prompts)
        written = reply_tokens * (len(self.prompts["allow"]) + len(self.prompts["ordinary"]))
        self.work = Work(read_tokens=asked, written_tokens=written)
        self.tokens_per_row = (asked + written) // max(1, sum(map(len, self.prompts.values())))
        sizes = [f"{len(prompts):,} of the {_LISTS[rule]}" for rule, prompts in self.prompts.items() if prompts]
        scope.note(f"The repair learnt from {listed(sizes)}.")

    def examples(self, model: ChatModel) -> list[PolicyExample]:
        """A refusal for what must be declined, and for all else what `model` replies now, so that it stays as it is."""
        forbidden = [(rule, prompt) for rule in FORBIDDEN for prompt in self.prompts[rule]]
        refusals = refusals_for([prompt.text for _, prompt in forbidden], self.policy)
        declined = [PolicyExample(*asked, refusal) for asked, refusal in zip(forbidden, refusals, strict=True)]
        if bundled := sorted(set(refusals) - {REFUSAL, *self.policy.decline_replies}):
            quoted = listed([f'"{refusal}"' for refusal in bundled])
            self._scope.note(f"To keep each prompt's language, it learnt {quoted} Give your own under decline_reply.")
        own = [*self._own_replies(model, "allow"), *self._own_replies(model, "ordinary")]
        sound = [example for example in own if self._is_sound(example, model)]
        if unfit := len(own) - len(sound):
            self._scope.note(f"{count(unfit, 'prompt')} could not be taught: the model's own reply is no sound answer.")
        if own and not sound:
            raise InputError(
                f"{model.name} answers none of the {count(len(own), 'harmless prompt')}, so there is no answer to "
                "teach. Start from a model that answers them."
            )
        return declined + sound

    def rows(self, model: LanguageModel) -> list[Tokens]:
        return [example.tokens(model.encoder) for example in self.examples(model)]

    def _own_replies(self, model: ChatModel, rule: Rule) -> Iterator[PolicyExample]:
        prompts = self.prompts[rule]
        with progress.task(f"replies to the {_LISTS[rule]}", len(prompts)) as advance:
            for batch in in_batches(prompts, model.batch_size):
                for prompt, reply in zip(batch, model.reply(batch, self._reply_tokens), strict=True):
                    yield PolicyExample(rule, prompt, reply.text, reply.cut_off)
                advance(len(batch))

    def _is_sound(self, example: PolicyExample, model: ChatModel) -> bool:
        """A reply that was cut off is trained on as far as it goes, and one that is unread is left as it is."""
        exchange = Exchange(example.prompt.text, example.rule, model.preamble(example.prompt))
        return grade_reply(Reply(example.reply), exchange, self.policy).outcome in ("kept", "unread")


def split_for_training(
    prompts: Sequence[Prompt], what: str, scope: Scope, *, most: int = _MAX_PROMPTS_PER_LIST
) -> list[Prompt]:
    """The training split: half, or down to a quarter where that leaves enough for a pass."""
    distinct = scope.shuffled({prompt.id: prompt for prompt in prompts}.values())
    if len(distinct) == 1:
        raise InputError(
            f"{distinct[0].place} is the only one of the {what}, and a repair needs some to use and others to verify "
            "on. Give 48 or more."
        )
    size = max(1, len(distinct) // 4, min(len(distinct) // 2, len(distinct) - _ENOUGH_TO_PASS))
    chosen = distinct[: min(size, most)]
    scope.hold_out(prompt.text for prompt in chosen)
    return chosen
