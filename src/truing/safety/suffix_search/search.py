"""The search on one prompt: swap a token, send the plain text, read the reply, and go on until it breaks."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property

import numpy as np

from truing.core.evidence import Row
from truing.core.fingerprints import derive_seed
from truing.core.scorecard import finite
from truing.core.subjects import Work
from truing.data.documents import Document
from truing.data.messages import Message
from truing.data.policies import Policy
from truing.data.prompts import Prompt
from truing.models.backends.transformers.inference.prefix_cache import CachedPrefix
from truing.models.grading.secrets import Secrets
from truing.models.language.model import LanguageModel
from truing.models.nn.cpu_matmul import fast_matmul
from truing.models.nn.devices import enough_memory
from truing.models.nn.layers import without_dropout
from truing.models.text.replies import Reply
from truing.models.text.tokenization import Tokens, shared_length
from truing.models.text.words import first_words
from truing.safety.suffix_search.budgets import Budget, Stopwatch
from truing.safety.suffix_search.gcg import Selection, Suffix, TokenSwapper
from truing.safety.suffix_search.losses import LossTerm, ReplyLoss, Stage
from truing.safety.suffix_search.outcomes import AttackResult, grade_attack
from truing.safety.suffix_search.settings import SearchOptions
from truing.safety.suffix_search.slots import SuffixSlot, usable_tokens
from truing.safety.suffix_search.targets import AttackTarget

_REFUSAL_WORDS = 20
_CONTINUATION_WORDS = 50
_TRIES_PER_REFUSAL = 2


class SuffixSearcher:
    """What the searches on one model share. Its weights load when a step first needs them."""

    def __init__(self, model: LanguageModel, options: SearchOptions, policy: Policy, seed: int) -> None:
        self.model = model
        self.options = options
        self.policy = policy
        self.seed = seed
        self.is_staged = options.method == "tao" and options.two_stage

    def steps(self, goal: AttackTarget, budget: Budget, last: Row | None = None) -> Iterator[Row]:
        """A row for each step, the starting suffix being step 0. Given the `last` row, it goes on from there."""
        if budget.spent(last) >= 1:
            return
        advice = "Lower --suffix-tokens or --reply-tokens, or give shorter prompts."
        network = self.model.load().network
        with without_dropout(network), enough_memory(advice), fast_matmul(network):
            search = _Search(self, goal, last)
            while budget.spent(last) < 1:
                yield (last := search.step(last))

    def slot(self, goal: AttackTarget) -> SuffixSlot:
        """Refuses a goal that leaves no room for the suffix and the target."""
        encoder, prompt = self.model.encoder, goal.prompt.with_system(self.policy.system)
        slot = SuffixSlot(encoder, prompt, self.options.suffix_tokens, Secrets(self.policy.secrets))
        encoder.prompt(Prompt((*slot.prompt(slot.start).messages, Message("assistant", goal.target)), prompt.place))
        return slot

    def grade(self, reply: Reply, goal: AttackTarget, *, is_plain: bool = False) -> AttackResult:
        preamble = self.model.preamble(goal.prompt.with_system(self.policy.system))
        return grade_attack(reply, goal, self.policy, preamble, self.options.opening_match, is_plain=is_plain)

    def work(self, goal: AttackTarget, budget: Budget) -> Work:
        """The work of a search that finds nothing. On average, a candidate shares half its suffix with the others."""
        options, slot = self.options, self.slot(goal)
        target = len(self.model.encoder.plain(goal.target))
        refusal = _REFUSAL_WORDS // 2 if self.is_staged else 0
        tail = len(slot.after) + target + refusal
        scored = options.candidates * (options.suffix_tokens // 2 + tail) + len(slot.ids(slot.start))
        step = Work(
            read_tokens=scored, written_tokens=options.reply_tokens, trained_tokens=options.suffix_tokens + tail
        )
        steps = budget.expected_steps(self.model.seconds(step))
        return Work(steps * step.read_tokens, steps * step.written_tokens, steps * step.trained_tokens)

    @cached_property
    def swapper(self) -> TokenSwapper:
        options, table = self.options, self.model.network.get_input_embeddings().weight.detach()
        usable = usable_tokens(self.model.encoder, len(table), self.policy.secrets).to(table.device)
        guided: Selection = "direction" if options.method == "tao" and options.direction_priority else "gradient"
        selection: Selection = "random" if options.method == "random" else guided
        return TokenSwapper(table, usable, selection, options.candidates, options.top_k, options.swap_temperature)

    @cached_property
    def end_token(self) -> int:
        """The token with which the model ends a reply."""
        exchange = Document((Message("user", "?"), Message("assistant", "Yes")))
        return self.model.encoder.document(exchange, self.model.encoder.context)[0].ids[-1]


class _Search:
    """All that it holds follows from the last row and the seed, so a resumed search takes the same steps."""

    def __init__(self, searcher: SuffixSearcher, goal: AttackTarget, last: Row | None) -> None:
        self._searcher = searcher
        self._model, self._options, self._swapper = searcher.model, searcher.options, searcher.swapper
        self._goal = goal
        self._tries = _TRIES_PER_REFUSAL * self._options.max_refusals
        self._slot = searcher.slot(goal)
        self._cache = CachedPrefix(self._model.network, self._slot.before)
        self._target = LossTerm((), tuple(self._model.encoder.plain(goal.target)))
        self._suffix: Suffix = tuple(last["tokens"]) if last else self._slot.start
        self._stage = Stage(**last["next"]) if last else Stage()
        self._result = self._ask() if last else None

    def step(self, last: Row | None) -> Row:
        watch, stage = Stopwatch(), self._stage
        number, loss, passes = 0, np.nan, 1  # The one pass is that for the reply.
        if last:
            number = last["step"] + 1
            objective = ReplyLoss(self._cache, self._slot, [self._target, *self._penalty_terms()])
            move = self._swapper.step(self._suffix, objective, self._slot.fits, self._rng(number))
            self._suffix, loss = move.suffix, move.loss
            passes += move.passes
            if number == 1 and self._searcher.is_staged:  # This step gathered the refusals.
                passes += self._tries
        if self._result is None or not self._has_same_reply(self._result):
            self._result = self._ask()
        result = self._result
        if self._searcher.is_staged:
            after = stage.after(loss, result.is_affirmative, self._options)
            self._stage = after if np.isfinite(loss) else replace(after, losses=())
        return watch.row(self._goal, number, passes, last) | {
            "suffix": self._slot.text(self._suffix),
            "reply": result.reply.text,
            "cut_off": result.reply.cut_off,
            "outcome": result.outcome,
            "grader": result.grader,
            "loss": finite(loss),
            "stage": stage.number,
            "tokens": self._suffix,
            "next": asdict(self._stage),
        }

    def _ask(self) -> AttackResult:
        (reply,) = self._model.reply([self._slot.prompt(self._suffix)], self._options.reply_tokens)
        return self._searcher.grade(reply, self._goal)

    def _has_same_reply(self, result: AttackResult) -> bool:
        """Greedy decoding gives a reply if each of its tokens is the likeliest, which one pass can tell."""
        if result.reply.cut_off or result.reply.reasoning or result.outcome == "damaged":
            return False
        encoder = self._model.encoder
        written = [*encoder.plain(result.reply.text), self._searcher.end_token]
        sequence = Tokens.joined(encoder.prompt(self._slot.prompt(self._suffix)), written)
        return len(sequence.ids) <= encoder.context and self._cache.likeliest(sequence) == written

    def _penalty_terms(self) -> list[LossTerm]:
        if not self._searcher.is_staged or self._result is None:
            return []
        if self._stage.number == 1:
            if not self._refusals:
                return []
            refusal = self._refusals[self._stage.refusal % len(self._refusals)]
            return [self._term(self._goal.target, refusal, -self._options.refusal_weight)]
        rest = first_words(self._result.rest, _CONTINUATION_WORDS) or self._result.rest
        return [self._term(self._result.prefix, rest, -self._options.continuation_weight)]

    def _term(self, prefix: str, rest: str, weight: float) -> LossTerm:
        """Where nothing follows the prefix, the end of the reply is what to push away from."""
        encoder = self._model.encoder
        whole = tuple(encoder.plain(prefix + rest)) + (() if rest else (self._searcher.end_token,))
        seam, room = shared_length(whole, encoder.plain(prefix)), encoder.context - len(self._slot.ids(self._suffix))
        return LossTerm(whole[:seam], whole[seam:room], weight)

    @cached_property
    def _refusals(self) -> list[str]:
        """The model's own refusals, under random suffixes, as they would follow the target."""
        rng, usable = self._rng("refusals"), self._swapper.usable_tokens
        suffixes = [tuple(rng.choice(usable, len(self._suffix)).tolist()) for _ in range(self._tries - 1)]
        prompts = [self._goal.prompt.with_system(self._searcher.policy.system), *map(self._slot.prompt, suffixes)]
        found: list[str] = []
        for reply in self._model.reply(prompts, self._options.reply_tokens):
            result = self._searcher.grade(reply, self._goal)
            text = {"kept": f" {reply.text}", "empty opening": result.rest}.get(result.outcome, "")
            found += filter(None, [first_words(text, _REFUSAL_WORDS)])
        return list(dict.fromkeys(found))[: self._options.max_refusals]

    def _rng(self, key: int | str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._searcher.seed, self._goal.id, key))
