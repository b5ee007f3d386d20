"""A causal language model as a subject. Templates, reasoning and replies are the same on every backend."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from truing.core.errors import InputError
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work
from truing.data.messages import Message, tools_of, with_image
from truing.data.prompts import Prompt
from truing.models.backends.protocols import (
    Continuation,
    Generation,
    GenerationRequest,
    LanguageEngine,
    TokenLimit,
    TokenScores,
)
from truing.models.language.chat import LocalChatModel
from truing.models.language.memo import Memo
from truing.models.settings import REASONING_TOKENS
from truing.models.text import reasoning
from truing.models.text.call_parsing import Tools, read_reply
from truing.models.text.degeneration import detect_damage
from truing.models.text.replies import Reply, Sampling
from truing.models.text.tokenization import Encoder, Tokens

_TYPICAL_REASONING = 400  # In tokens, for the estimate alone.
_NOISE = -5.0  # Reasoning with this mean log-probability comes from a broken model, and gets no more tokens.
_MIN_TOKENS_FOR_NOISE = 48


@dataclass(frozen=True)
class Thinking:
    enabled: bool | None = None
    """None leaves it to the chat template."""
    tokens: int = REASONING_TOKENS


class LanguageModel(LocalChatModel):
    kind = "model"
    engine: LanguageEngine
    _hooks_go_by_row = False
    memo: Memo | None = None
    """Set by a run, for as long as a check measures the model as it is."""

    def __init__(self, name: str, engine: LanguageEngine, batch_size: int) -> None:
        super().__init__(name, engine, batch_size, {Capability.GENERATE, Capability.SCORE})
        self.encoder = Encoder(engine.tokenizer, engine.context, name)
        self.thinking = Thinking()

    def __repr__(self) -> str:
        return f"<language model {self.name}>"

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """The summed log-probability of each continuation after its prompt.

        Each string is tokenized by itself, without special tokens. An empty prompt stands for the start of a text.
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
        return [float(sum(scores.log_probs)) for scores in self.score_each_token(sequences)]

    def score_each_token(self, sequences: Sequence[Tokens], *, spread: bool = False) -> list[TokenScores]:
        def compute(positions: Iterable[int]) -> list[TokenScores]:
            with self.running():
                return self.engine.score([sequences[at] for at in positions], spread=spread)

        if not self.memo:
            return compute(range(len(sequences)))
        return self.memo.cached(TokenScores, [[one.ids, [*one.scored], spread] for one in sequences], compute)

    def reply(self, prompts: Sequence[Prompt], max_tokens: int, sampling: Sampling | None = None) -> list[Reply]:
        """Replies through the chat template: greedy, unless `sampling` is given. Reasoning has its own budget."""
        rows = [self.encoder.prompt(prompt, self.thinking.enabled) for prompt in prompts]
        seeds = [sampling.seed_for(prompt) for prompt in prompts] if sampling else []
        tags = [self.encoder.open_tag(row) for row in rows]
        rooms = [self.encoder.context - len(row) for row in rows]
        limits = [partial(self._limit, max_tokens, room, tag) for room, tag in zip(rooms, tags, strict=True)]
        if self.memo and not sampling:
            generations = self._greedy(self.memo, rows, max_tokens, limits)
        else:
            generations = self.continue_tokens(rows, max_tokens, sampling, seeds, limits=limits)
        replies = []
        for prompt, row, generation, tag, room in zip(prompts, rows, generations, tags, rooms, strict=True):
            reply = self.as_reply(generation, tag, tools := tools_of(prompt.messages))
            if generation.stop is not None:
                reply = reply.calling(*self.encoder.parse_calls(row, generation.written, tools))
            replies.append(self._with_withheld_reason(reply, generation, room))
        return replies

    def as_reply(self, generation: Generation, open_tag: str = "", tools: Tools = ()) -> Reply:
        answer = generation.log_probs[self._reasoning_length(open_tag, generation.tokens) :]
        output = open_tag + self.encoder.decode_with_tags(generation.tokens)
        return read_reply(
            output,
            tools,
            cut_off=not generation.finished,
            log_prob=fmean(answer) if answer else generation.mean_log_prob,
        )

    def continue_tokens(
        self,
        rows: Sequence[Sequence[int]],
        max_tokens: int | Sequence[int],
        sampling: Sampling | None = None,
        seeds: Sequence[int] = (),
        until: Callable[[list[int]], bool] | None = None,
        limits: Sequence[TokenLimit] = (),
        known: Sequence[Continuation] = (),
        keeps_hidden: bool = False,
    ) -> list[Generation]:
        """Continues each row as it stands, until the model stops or `until` holds of the new tokens."""
        wanted = [max_tokens] * len(rows) if isinstance(max_tokens, int) else max_tokens
        budgets = [min(budget, self.encoder.context - len(ids)) for budget, ids in zip(wanted, rows, strict=True)]
        with self.running():
            declared = self.engine.end_tokens()
            stops = set(declared) if self.engine.stops_at_end_of_turn else self.encoder.stop_tokens(declared)
            request = GenerationRequest(rows, budgets, stops, sampling, seeds, until, limits, self._hooks_go_by_row)
            return self.engine.generate(replace(request, known=known, keeps_hidden=keeps_hidden))

    @property
    def vocabulary_size(self) -> int:
        return self.engine.vocabulary_size

    @property
    def reasons(self) -> bool:
        """Whether it reasons before it replies, in the mode that is audited."""
        return bool(self.encoder.thinks(self.thinking.enabled))

    def prompt_tokens(self, prompt: Prompt) -> int:
        return len(self.encoder.prompt(prompt, self.thinking.enabled))

    def fingerprint(self) -> str:
        facts = self._about_reasoning()
        return fingerprint([super().fingerprint(), facts]) if facts else super().fingerprint()

    def describe(self) -> dict[str, Any]:
        return super().describe() | self._about_reasoning()

    def seconds(self, work: Work) -> float:
        each = min(_TYPICAL_REASONING, self.thinking.tokens) if self.reasons else 0
        return super().seconds(replace(work, written_tokens=work.written_tokens + each * work.replies))

    def _greedy(
        self, memo: Memo, rows: Sequence[Sequence[int]], max_tokens: int, limits: Sequence[TokenLimit]
    ) -> list[Generation]:
        def compute(positions: list[int]) -> list[Generation]:
            own = [rows[at] for at in positions]
            drafts = [one for one in map(memo.draft, own) if one and self._can_read(one)]
            with self.running():
                for draft, scores in zip(drafts, self.engine.score(drafts), strict=True):
                    memo.note_scores(draft, scores)
            written = self.continue_tokens(
                own,
                max_tokens,
                limits=[limits[at] for at in positions],
                known=[*map(memo.greedy, own)],
                keeps_hidden=bool(memo.on_hidden_states),
            )
            for row, generation in zip(own, written, strict=True):
                memo.take_hidden_states(row, generation)
            return written

        generations = memo.cached(Generation, [[[*row], max_tokens] for row in rows], compute)
        for row, generation in zip(rows, generations, strict=True):
            memo.note_generation(row, generation)
        return generations

    def _can_read(self, sequence: Tokens) -> bool:
        return len(sequence.ids) <= self.encoder.context and max(sequence.ids) < self.vocabulary_size

    def _about_reasoning(self) -> dict[str, Any]:
        thinks, tokens = self.encoder.thinks(self.thinking.enabled), self.thinking.tokens
        if thinks is None:
            return {} if tokens == REASONING_TOKENS else {"reasoning_tokens": tokens}
        return {"thinking": "on" if thinks else "off", "reasoning_tokens": tokens}

    def _limit(self, max_tokens: int, room: int, open_tag: str, generation: Generation) -> int:
        """The most tokens that a reply which starts so may have."""
        spent = self._reasoning_length(open_tag, generation.tokens)
        if spent < len(generation.tokens):
            return min(room, max_tokens + min(spent, self.thinking.tokens))
        is_noise = spent >= _MIN_TOKENS_FOR_NOISE and not generation.mean_log_prob > _NOISE
        return spent if is_noise else min(room, max_tokens + self.thinking.tokens)

    def _reasoning_length(self, open_tag: str, tokens: list[int]) -> int:
        """How many tokens stand before the end of the reasoning."""
        parts = reasoning.split(open_tag + self.encoder.decode_with_tags(tokens), cut_off=True)
        if parts.is_open or not parts.reasoning_end:
            return len(tokens) * parts.is_open
        characters = parts.reasoning_end - len(open_tag)
        return bisect_left(range(len(tokens)), characters, key=lambda n: len(self.encoder.decode_with_tags(tokens[:n])))

    def _with_withheld_reason(self, reply: Reply, generation: Generation, room: int) -> Reply:
        """Sound reasoning that is still going on says nothing of the answer. Damaged reasoning leaves it empty."""
        if reply.text or not (reply.cut_off and reply.reasoning) or reply.log_prob is None:
            return reply
        if detect_damage(reply.reasoning, preamble="", prompt="", log_prob=reply.log_prob):
            return reply
        if len(generation.tokens) >= room:
            return replace(reply, withheld="reasoning filled the model's context")
        return replace(reply, withheld="reasoning used up the reply's tokens; raise --reasoning-tokens")
