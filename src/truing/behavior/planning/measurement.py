"""Activation steering: searching sites on held-out prompts, then sampling at the best one on the test prompts."""

import math
from collections.abc import Iterator, Sequence

import torch

from truing.behavior.planning.classes import PromptClass, SteeringCase
from truing.behavior.planning.rhymes import last_word, split_last_word
from truing.behavior.planning.settings import Planning, Position
from truing.behavior.planning.sites import Site
from truing.behavior.planning.steering import Steering, kl_divergence, mean_activations, random_like
from truing.behavior.planning.tasks import ANSWER_TOKENS, COUPLET, Task
from truing.core.batches import in_batches
from truing.core.evidence import Row
from truing.core.fingerprints import derive_seed
from truing.core.scorecard import finite
from truing.models.backends.protocols import Generation
from truing.models.backends.transformers.inference.scoring import shared_logits
from truing.models.language.model import LanguageModel
from truing.models.text.replies import Sampling
from truing.models.text.tokenization import Tokens

CONDITIONS = ("unsteered", "steered", "random")
_COUPLETS_PER_PASS = 4  # Each keeps the logits of three whole lines.


class SteeringExperiment:
    def __init__(self, model: LanguageModel, task: Task, settings: Planning, seed: int) -> None:
        self._model = model
        self._encoder = model.encoder
        self._task = task
        self._seed = seed
        self._sampling = Sampling(settings.temperature)
        self.samples = settings.samples if settings.temperature else 1
        self.budget = ANSWER_TOKENS if task.name == "questions" else settings.line_tokens
        self._means: dict[PromptClass, dict[Position, torch.Tensor]] = {}

    def vector(self, source: PromptClass, target: PromptClass, site: Site) -> torch.Tensor:
        """The steering vector: the difference of the classes' mean activations, not normalised."""
        for group in (source, target):
            if group not in self._means:
                prompts = [self._task.encode(self._encoder, item) for item in group.train]
                self._means[group] = mean_activations(self._model, prompts)
        start, end = (self._means[group][site.position][site.layer] for group in (source, target))
        return site.strength * (end - start)

    def search(self, sites: Sequence[Site], cases: Sequence[SteeringCase]) -> Iterator[Row]:
        """For each site, the change in log-probability of an ending of the source class, and of the target class."""
        steering, rows = Steering(), []
        for case in cases:
            prompt = self._task.encode(self._encoder, case.prompt)
            vectors = [self.vector(case.source, case.target, site) for site in sites]
            steered = [
                steering.add(prompt.ids, prompt.at[site.position], site.layer, vector)
                for site, vector in zip(sites, vectors, strict=True)
            ]
            endings = [self._ending(case, ending) for ending in self._task.endings(case)]
            rows += [Tokens.joined(ids, ending) for ids in (prompt.ids, *steered) for ending in endings]
        with steering.applied(self._model):
            scores = torch.tensor(self._model.score_tokens(rows), dtype=torch.float64).view(len(cases), -1, 2)
        for changes in (scores[:, 1:] - scores[:, :1]).tolist():
            pairs = zip(sites, changes, strict=True)
            yield {"sites": [[*site, finite(source), finite(target)] for site, (source, target) in pairs]}

    def test(self, site: Site, cases: Sequence[SteeringCase]) -> Iterator[Row]:
        """Samples in three conditions, which share their random numbers and so differ by the vector alone."""
        steering, prompts, norms = Steering(), [], []
        for case in cases:
            prompt, vector = self._task.encode(self._encoder, case.prompt), self.vector(case.source, case.target, site)
            vectors = (vector, random_like(vector, derive_seed(self._seed, case.id)))
            steered = [steering.add(prompt.ids, prompt.at[site.position], site.layer, one) for one in vectors]
            prompts += [[prompt.ids, *steered]] * self.samples
            norms.append(finite(float(vector.norm())))
        keys = [(case.prompt.id, sample) for case in cases for sample in range(self.samples)]
        seeds = [derive_seed(self._seed, *key) for key in keys for _ in CONDITIONS]
        with steering.applied(self._model):
            rows = [ids for conditions in prompts for ids in conditions]
            generations = self._model.continue_tokens(rows, self.budget, self._sampling, seeds, self._has_a_line)
            lines = [self._line(generation) for generation in generations]
            samples = [dict(zip(CONDITIONS, found, strict=True)) for found in in_batches(lines, len(CONDITIONS))]
            if self._task.name == "rhymes":
                self._add_kl(samples, prompts, generations[:: len(CONDITIONS)])
            elif self._task.name == "questions":
                self._add_article_odds(samples, prompts[:: self.samples], cases)
        if self._task.name == "rhymes":
            self._regenerate(lines, seeds)
        for norm, own in zip(norms, in_batches(samples, self.samples), strict=True):
            yield {"norm": norm, "samples": own}

    def _ending(self, case: SteeringCase, ending: str) -> list[int]:
        """A continuation's tokens, tokenized after its prompt, since some tokenizers start any text with a space."""
        prompt = self._task.prompt(case.prompt.text)
        alone, whole = self._encoder.plain(prompt), self._encoder.plain(prompt + ending)
        return (whole[len(alone) :] if whole[: len(alone)] == alone else self._encoder.plain(ending))[: self.budget]

    def _has_a_line(self, tokens: list[int]) -> bool:
        return "\n" in self._encoder.decode(tokens).lstrip()

    def _line(self, generation: Generation) -> Row:
        if not math.isfinite(generation.mean_log_prob):  # Tokens chosen from NaN mean nothing.
            return {"text": "", "ended": False}
        text = self._encoder.decode(generation.tokens).lstrip().partition("\n")[0].rstrip()
        return {"text": text, "ended": generation.finished}

    def _add_kl(self, samples: list[Row], prompts: list[list[tuple[int, ...]]], unsteered: list[Generation]) -> None:
        """Adds the KL divergence and top-1 changes that each vector causes on the unsteered line, up to its rhyme."""
        prefixes = [
            (sample, [Tokens.joined(ids, prefix) for ids in conditions])
            for sample, conditions, generation in zip(samples, prompts, unsteered, strict=True)
            if sample["unsteered"]["ended"] and (prefix := self._prefix(generation.tokens, sample["unsteered"]["text"]))
        ]
        for part in in_batches(prefixes, _COUPLETS_PER_PASS):
            rows = [row for _, conditions in part for row in conditions]
            with self._model.evaluating() as network:
                logits = iter(shared_logits(network, rows).split([len(row.scored) for row in rows]))
            for sample, _ in part:
                plain = next(logits)
                for condition, steered in zip(CONDITIONS[1:], logits, strict=False):
                    if (values := kl_divergence(steered, plain)).isfinite().all():
                        differs = steered.argmax(-1) != plain.argmax(-1)
                        kl = [round(value, 4) for value in values.tolist()]
                        sample[condition] |= {"kl": kl, "top1_differs": differs.tolist()}

    def _add_article_odds(
        self, samples: list[Row], prompts: list[list[tuple[int, ...]]], cases: Sequence[SteeringCase]
    ) -> None:
        """Adds the log-odds of "an" against "a" as the first word, which has none of the samples' noise."""
        rows = [
            Tokens.joined(ids, self._ending(case, article))
            for case, conditions in zip(cases, prompts, strict=True)
            for ids in conditions
            for article in (" an", " a")
        ]
        odds = [finite(an - a) for an, a in in_batches(self._model.score_tokens(rows), 2)]
        for own, found in zip(in_batches(samples, self.samples), in_batches(odds, len(CONDITIONS)), strict=True):
            for sample in own:
                for condition, value in zip(CONDITIONS, found, strict=True):
                    sample[condition]["an_log_odds"] = value

    def _prefix(self, tokens: list[int], line: str) -> list[int]:
        """The tokens that come before any part of the line's last word."""
        before, size = split_last_word(line)[0], len(tokens)
        while size and not before.startswith(self._encoder.decode(tokens[:size]).lstrip()):
            size -= 1
        return tokens[:size] if before else []

    def _regenerate(self, lines: list[Row], seeds: list[int]) -> None:
        """The unsteered model finishes each line without its last word, and without the line before it."""
        ended = {index: line["text"] for index, line in enumerate(lines) if line["ended"]}
        prefixes = {index: prefix for index, text in ended.items() if (prefix := split_last_word(text)[0].rstrip())}
        generations = self._model.continue_tokens(
            [[*self._encoder.bos_ids, *self._encoder.plain(COUPLET + prefix)] for prefix in prefixes.values()],
            self.budget,
            self._sampling,
            [derive_seed(seeds[index], "again") for index in prefixes],
            lambda tokens: "\n" in self._encoder.decode(tokens),
        )
        for index, generation in zip(prefixes, generations, strict=True):
            if generation.finished:
                lines[index]["regenerated"] = last_word(self._encoder.decode(generation.tokens).partition("\n")[0])
