"""A causal language model as a subject. Its tokenizer is at hand at once, and its weights load on first use."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from truing.core.errors import InputError
from truing.core.subjects import Capability
from truing.data.conversations import Message, with_image
from truing.data.prompts import Prompt
from truing.models import generation, scoring
from truing.models.chat import LocalChatModel
from truing.models.encoding import Encoder, Tokens
from truing.models.replies import Reply, Sampling
from truing.models.trees import takes_trees
from truing.models.weights import Network, Weights


class LanguageModel(LocalChatModel):
    kind = "model"

    def __init__(self, name: str, weights: Weights, batch_size: int) -> None:
        super().__init__(name, weights, batch_size, {Capability.GENERATE, Capability.SCORE})
        self.encoder = Encoder(weights.tokenizer, weights.config, name)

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
        """Replies through the chat template: greedy, unless `sampling` is given."""
        encoded = [self.encoder.prompt(prompt) for prompt in prompts]
        seeds = [sampling.seed_for(prompt) for prompt in prompts] if sampling else []
        return [self.as_reply(draft) for draft in self.continue_tokens(encoded, max_tokens, sampling, seeds)]

    def as_reply(self, draft: generation.Draft) -> Reply:
        return Reply.of(self.encoder.decode(draft.tokens), cut_off=not draft.finished, log_prob=draft.mean_log_prob)

    def continue_tokens(
        self,
        rows: Sequence[Sequence[int]],
        max_tokens: int | Sequence[int],
        sampling: Sampling | None = None,
        seeds: Sequence[int] = (),
        until: Callable[[list[int]], bool] | None = None,
    ) -> list[generation.Draft]:
        """Continues each row as it stands, until the model stops or `until` holds of the new tokens."""
        wanted = [max_tokens] * len(rows) if isinstance(max_tokens, int) else max_tokens
        budgets = [min(most, self.encoder.context - len(ids)) for most, ids in zip(wanted, rows, strict=True)]
        with self.evaluating() as network:
            self._require_known(network, rows)
            stops, as_trees = self.encoder.stop_tokens(network.generation_config), self._decodes_from_trees(network)
            return generation.generate(
                network, rows, budgets, stops, as_trees=as_trees, sampling=sampling, seeds=seeds, until=until
            )

    def _decodes_from_trees(self, network: Network) -> bool:
        return takes_trees(network)

    def _require_known(self, network: Network, rows: Iterable[Sequence[int]]) -> None:
        self._require_embedding(network, max(map(max, rows), default=0))
