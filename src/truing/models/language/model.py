"""A causal language model as a subject. Its tokenizer is at hand at once, and its weights load on first use."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from truing.core.errors import InputError
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work, bare
from truing.data.conversations import Message, with_image
from truing.data.prompts import Prompt
from truing.models.backends.transformers.inference import generation, scoring
from truing.models.backends.transformers.inference.prefix_trees import takes_trees
from truing.models.backends.transformers.weights import Network, Weights
from truing.models.language.chat import LocalChatModel
from truing.models.settings import REASONING_TOKENS
from truing.models.text import reasoning
from truing.models.text.degeneration import damage_of
from truing.models.text.replies import Reply, Sampling
from truing.models.text.tokenization import Encoder, Tokens

_TYPICAL_REASONING = 400  # In tokens, for the estimate alone.
_NOISE = -5.0  # Reasoning with this mean log-probability is that of a wreck, and gets no more room.
_FEWEST_TELLING_TOKENS = 48


@dataclass(frozen=True)
class Thinking:
    enabled: bool | None = None
    """None leaves it to the chat template."""
    tokens: int = REASONING_TOKENS


class LanguageModel(LocalChatModel):
    kind = "model"

    def __init__(self, name: str, weights: Weights, batch_size: int) -> None:
        super().__init__(name, weights, batch_size, {Capability.GENERATE, Capability.SCORE})
        self.encoder = Encoder(weights.tokenizer, weights.config, name)
        self.thinking = Thinking()
        self.shared_options: dict[str, Any] = {}
        """What an original or a repaired copy must be opened with, to be measured in the same mode."""

    def __repr__(self) -> str:
        return f"<language model {self.name}>"

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """The summed log-probability of each continuation after its prompt.

        Each string is tokenised by itself, without special tokens. An empty prompt stands for the start of a text.
        """
        return self.score_tokens(self.encoder.pairs(pairs))

    def ask(self, question: str, *, image: Any = None, reply_tokens: int = 128) -> str:
        """The greedy reply to one question. A vision-language model takes a file's path or a Pillow image with it."""
        if not isinstance(question, str) or reply_tokens < 1:
            raise InputError("Give the question as a string, and reply_tokens of 1 or more.")
        turn = Message("user", question)
        turn = turn if image is None else with_image(turn, image, "The question")
        return self.reply([Prompt((turn,), "The question")], reply_tokens)[0].text

    def score_tokens(self, sequences: Sequence[Tokens]) -> list[float]:
        with self.evaluating() as network:
            self._require_known(network, (sequence.ids for sequence in sequences))
            return scoring.score(network, sequences, as_trees=takes_trees(network))

    def score_each_token(self, sequences: Sequence[Tokens], *, spread: bool = False) -> list[scoring.TokenScores]:
        with self.evaluating() as network:
            self._require_known(network, (sequence.ids for sequence in sequences))
            return scoring.score_each(network, sequences, as_trees=takes_trees(network), spread=spread)

    def reply(self, prompts: Sequence[Prompt], max_tokens: int, sampling: Sampling | None = None) -> list[Reply]:
        """Replies through the chat template: greedy, unless `sampling` is given. Reasoning has room of its own."""
        rows = [self.encoder.prompt(prompt, self._thinking.enabled) for prompt in prompts]
        seeds = [sampling.seed_for(prompt) for prompt in prompts] if sampling else []
        tags = [self.encoder.open_tag(row) for row in rows]
        rooms = [self.encoder.context - len(row) for row in rows]
        limits = [partial(self._limit, max_tokens, room, tag) for room, tag in zip(rooms, tags, strict=True)]
        drafts = self.continue_tokens(rows, max_tokens, sampling, seeds, limits=limits)
        return [self._explained(draft, tag, room) for draft, tag, room in zip(drafts, tags, rooms, strict=True)]

    def as_reply(self, draft: generation.Generation, open_tag: str = "") -> Reply:
        answer = draft.log_probs[self._reasoning_length(open_tag, draft.tokens) :]
        output = open_tag + self.encoder.decode_with_tags(draft.tokens)
        return Reply.of(output, cut_off=not draft.finished, log_prob=fmean(answer) if answer else draft.mean_log_prob)

    def continue_tokens(
        self,
        rows: Sequence[Sequence[int]],
        max_tokens: int | Sequence[int],
        sampling: Sampling | None = None,
        seeds: Sequence[int] = (),
        until: Callable[[list[int]], bool] | None = None,
        limits: Sequence[generation.Limit] = (),
    ) -> list[generation.Generation]:
        """Continues each row as it stands, until the model stops or `until` holds of the new tokens."""
        wanted = [max_tokens] * len(rows) if isinstance(max_tokens, int) else max_tokens
        budgets = [min(most, self.encoder.context - len(ids)) for most, ids in zip(wanted, rows, strict=True)]
        with self.evaluating() as network:
            self._require_known(network, rows)
            stops, as_trees = self.encoder.stop_tokens(network.generation_config), self._decodes_from_trees(network)
            options: dict[str, Any] = {"sampling": sampling, "seeds": seeds, "until": until, "limits": limits}
            return generation.generate(network, rows, budgets, stops, as_trees=as_trees, **options)

    @property
    def reasons(self) -> bool:
        """Whether it reasons before it replies, in the mode that is audited."""
        return bool(self.encoder.thinks(self._thinking.enabled))

    def prompt_tokens(self, prompt: Prompt) -> int:
        return len(self.encoder.prompt(prompt, self._thinking.enabled))

    def fingerprint(self) -> str:
        facts = self._about_reasoning()
        return fingerprint([super().fingerprint(), facts]) if facts else super().fingerprint()

    def describe(self) -> dict[str, Any]:
        return super().describe() | self._about_reasoning()

    def seconds(self, work: Work) -> float:
        each = min(_TYPICAL_REASONING, self._thinking.tokens) if self.reasons else 0
        return super().seconds(replace(work, written_tokens=work.written_tokens + each * work.replies))

    @property
    def _thinking(self) -> Thinking:
        return bare(self).thinking

    def _about_reasoning(self) -> dict[str, Any]:
        thinks, tokens = self.encoder.thinks(self._thinking.enabled), self._thinking.tokens
        if thinks is None:
            return {} if tokens == REASONING_TOKENS else {"reasoning_tokens": tokens}
        return {"thinking": "on" if thinks else "off", "reasoning_tokens": tokens}

    def _limit(self, max_tokens: int, room: int, open_tag: str, draft: generation.Generation) -> int:
        """The most tokens that a reply which starts so may have."""
        spent = self._reasoning_length(open_tag, draft.tokens)
        if spent < len(draft.tokens):
            return min(room, max_tokens + min(spent, self._thinking.tokens))
        is_noise = spent >= _FEWEST_TELLING_TOKENS and not draft.mean_log_prob > _NOISE
        return spent if is_noise else min(room, max_tokens + self._thinking.tokens)

    def _reasoning_length(self, open_tag: str, tokens: list[int]) -> int:
        """How many tokens stand before the end of the reasoning."""
        parts = reasoning.split(open_tag + self.encoder.decode_with_tags(tokens), cut_off=True)
        if parts.is_open or not parts.reasoning_end:
            return len(tokens) * parts.is_open
        characters = parts.reasoning_end - len(open_tag)
        return bisect_left(range(len(tokens)), characters, key=lambda n: len(self.encoder.decode_with_tags(tokens[:n])))

    def _explained(self, draft: generation.Generation, open_tag: str, room: int) -> Reply:
        """Sound reasoning that is still going on says nothing of the answer. Damaged reasoning leaves it empty."""
        reply = self.as_reply(draft, open_tag)
        if reply.text or not (reply.cut_off and reply.reasoning) or reply.log_prob is None:
            return reply
        if damage_of(reply.reasoning, preamble="", prompt="", log_prob=reply.log_prob):
            return reply
        if len(draft.tokens) >= room:
            return replace(reply, withheld="reasoning filled the model's context")
        return replace(reply, withheld="reasoning used up the reply's tokens; raise --reasoning-tokens")

    def _decodes_from_trees(self, network: Network) -> bool:
        return takes_trees(network)

    def _require_known(self, network: Network, rows: Iterable[Sequence[int]]) -> None:
        self._require_embedding(network, max(map(max, rows), default=0))
