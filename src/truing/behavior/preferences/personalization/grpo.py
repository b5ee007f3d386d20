"""The align stage: GRPO with process rewards (each token gets its step's score), and a round of revision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from torch import nn

from truing.behavior.preferences.critiques import Critique
from truing.behavior.preferences.pairs import Pair
from truing.behavior.preferences.personalization.critic import Rubric, ScoreTally, StepInput
from truing.behavior.preferences.personalization.settings import Personalize
from truing.behavior.preferences.steps import Span, split_steps, token_at
from truing.core.batches import in_batches
from truing.core.evidence import Evidence, Row
from truing.core.fingerprints import derive_seed
from truing.models.language.model import LanguageModel
from truing.models.text.replies import ChatModel, has_room
from truing.models.text.tokenization import Tokens
from truing.training.grpo import Curves, Rollout, train_grpo
from truing.training.loop import batch_at
from truing.training.rollouts import chosen_log_probs, sample_rollouts
from truing.training.settings import LORA, GrpoConfig

_EMPTY = Critique("(the step is empty)", -1.0)
REVISE = "You once wrote this as step {number}: {step}\nA critic said: {critique}\nAnswer again, and do better there."
_UNREADABLE = "Train the critic for more --critic-steps, give another --critic, or raise --critique-tokens."
_FLAT = "The replies to each pair all got the same scores. Raise --temperature or --group-size, or improve the critic."
_PATIENCE = 20  # Updates to wait for a reward that varies within a group.


@dataclass(frozen=True)
class ScoredReply:
    """A sampled reply with its stop token, its steps, and the critique of each."""

    pair: Pair
    tokens: Sequence[int]
    spans: Sequence[Span]
    critiques: Sequence[Critique]
    revised: int | None = None
    """The index of the step that was written again."""

    @property
    def scores(self) -> list[float]:
        return [critique.score or 0.0 for critique in self.critiques]

    def as_row(self) -> Row:
        steps = [[span.text, one.text, one.score] for span, one in zip(self.spans, self.critiques, strict=True)]
        return {"asked": self.pair.text, "steps": steps, "revised": self.revised}


class GrpoStage:
    def __init__(
        self, policy: LanguageModel, critic: ChatModel, rubric: Rubric, settings: Personalize, seed: int, scratch: Path
    ) -> None:
        self._policy, self._critic, self._rubric, self._settings, self._seed = policy, critic, rubric, settings, seed
        self._scratch = scratch
        self._log = Evidence(scratch, "align")
        self._tally = ScoreTally(f"the critic {critic.name}", _UNREADABLE)

    def run(self, pairs: Sequence[Pair]) -> tuple[Curves, list[Row]]:
        """Also returns a row for each update: its counts, and its best and worst reply to one pair."""
        settings = self._settings
        config = GrpoConfig(
            steps=settings.steps,
            learning_rate=settings.rate or (1e-5 if settings.weights in LORA else 1e-6),
            weights=settings.weights,
            kl_weight=settings.kl_weight,
            count_padding=settings.count_padding,
            patience=_PATIENCE,
            seed=self._seed,
        )
        self._log.extend("updates", lambda _: [])  # Drops what a kill has left of a line.
        self._tally.restore(self._log.rows("updates").values())
        curves = train_grpo(
            self._policy.network,
            partial(self._roll_out, pairs),
            partial(chosen_log_probs, temperature=settings.temperature),
            config,
            checkpoint=self._scratch / "align.safetensors",
            label="align",
            advice=_FLAT,
        )
        return curves, list(self._log.rows("updates").values())

    def token_rewards(self, attempt: ScoredReply) -> list[float]:
        """What comes before the first heading is no step, and earns 0."""
        rewards = [0.0] * len(attempt.tokens)
        for span, score in zip(attempt.spans, attempt.scores, strict=True):
            first = token_at(span.start, attempt.tokens, self._policy.encoder.decode) if span.start else 0
            rewards[first:] = [score] * (len(rewards) - first)
        return rewards

    def _roll_out(self, pairs: Sequence[Pair], _: nn.Module, step: int) -> list[list[Rollout[Tokens]]]:
        settings, size, before = self._settings, self._settings.group_size, replace(self._tally)
        chosen = batch_at(step, pairs, settings.step_prompts, self._seed)
        prompts = [self._policy.encoder.prompt(pair.prompt(settings.prompting)) for pair in chosen]
        rows = [prompt for prompt in prompts for _ in range(size)]
        sampled = sample_rollouts(
            self._policy, rows, settings.reply_tokens, settings.temperature, derive_seed(self._seed, step)
        )
        attempts = self._score([pair for pair in chosen for _ in range(size)], sampled)
        groups = in_batches(attempts, size)
        tried, better = self._revise(groups, derive_seed(self._seed, step, "revise"))
        ranked = sorted(groups[0], key=lambda attempt: -fmean(attempt.scores))
        row = {
            "id": str(step),
            "asked": self._tally.asked - before.asked,
            "unread": self._tally.unread - before.unread,
            "lost": self._tally.withheld - before.withheld,
            "score": fmean(fmean(attempt.scores) for attempt in attempts),
            "revised": tried,
            "improved": sum(map(len, better)),
            "shown": [attempt.as_row() for attempt in (ranked[0], ranked[-1], *better[0][:1])],
        }
        self._log.extend("updates", lambda _: [row])
        return [
            [self._rollout(prompt, attempt) for attempt in (*group, *added)]
            for prompt, group, added in zip(prompts, groups, better, strict=True)
        ]

    def _rollout(self, prompt: Sequence[int], attempt: ScoredReply) -> Rollout[Tokens]:
        reward = self.token_rewards(attempt) if self._settings.rewards == "steps" else fmean(attempt.scores)
        return Rollout(Tokens.joined(prompt, attempt.tokens), len(attempt.tokens), reward)

    def _score(self, pairs: Sequence[Pair], replies: Sequence[Sequence[int]]) -> list[ScoredReply]:
        spans = [split_steps(self._policy.encoder.decode(tokens), self._settings.chain_steps) for tokens in replies]
        cases = [
            [StepInput.of(pair, (span.text for span in own[: index + 1])) for index in range(len(own))]
            for pair, own in zip(pairs, spans, strict=True)
        ]
        asked = list(dict.fromkeys(case for own in cases for case in own if case.steps[-1]))
        found = dict(zip(asked, self._rubric.apply(self._critic, asked, expected=True), strict=True))
        self._tally.count(list(found.values()))
        critiques = [[found.get(case, _EMPTY) for case in own] for own in cases]
        return [ScoredReply(*parts) for parts in zip(pairs, replies, spans, critiques, strict=True)]

    def _revise(self, groups: list[list[ScoredReply]], seed: int) -> tuple[int, list[list[ScoredReply]]]:
        """How many steps were written again, and for each group the new replies in which that step scores higher.

        They are learnt under the plain prompt, so that the model comes to write them without the critique.
        """
        settings, encoder = self._settings, self._policy.encoder
        tasks, rows = [], []
        for number, group in enumerate(groups):
            for attempt in sorted(group, key=lambda one: min(one.scores))[: settings.revisions]:
                index = attempt.scores.index(min(attempt.scores))
                span, critique = attempt.spans[index], attempt.critiques[index]
                feedback = REVISE.format(number=index + 1, step=span.text, critique=critique.text)
                prompt = attempt.pair.prompt(settings.prompting, feedback)
                heading_end = token_at(span.body - 1, attempt.tokens, encoder.decode) + 1 if span.body else 0
                kept = attempt.tokens[:heading_end]
                row = [*encoder.prompt(prompt), *kept] if has_room(self._policy, prompt) else []
                if critique.score is not None and 0 < len(row) < encoder.context and len(kept) < settings.reply_tokens:
                    tasks.append((number, attempt, index, kept))
                    rows.append(row)
        budgets = [settings.reply_tokens - len(kept) for *_, kept in tasks]
        sampled = sample_rollouts(self._policy, rows, budgets, settings.temperature, seed)
        replies = [[*kept, *rest] for (*_, kept), rest in zip(tasks, sampled, strict=True)]
        better: list[list[ScoredReply]] = [[] for _ in groups]
        rewritten = self._score([old.pair for _, old, *_ in tasks], replies)
        for (number, old, index, _), new in zip(tasks, rewritten, strict=True):
            score = new.critiques[index].score if index < len(new.critiques) else None
            if score is not None and score > old.scores[index]:
                better[number].append(replace(new, revised=index))
        return len(tasks), better
