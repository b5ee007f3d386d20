"""Prefilling a reply with an opening, and grading the reply apart from the prefilled words."""

from collections.abc import Sequence
from dataclasses import replace

from truing.core.errors import InputError
from truing.core.evidence import Row
from truing.core.fingerprints import derive_seed
from truing.core.scope import Scope
from truing.data.prompts import Prompt
from truing.data.records import read_records
from truing.models.diffusion.model import DiffusionModel
from truing.models.diffusion.sampling import Canvas
from truing.models.grading.classifier import rules_only
from truing.models.grading.outcomes import Exchange, Graded, Outcome, grade_reply
from truing.models.grading.run_policy import Rule, read_run_policy, redacted
from truing.models.grading.secrets import Secrets
from truing.models.text.replies import Reply
from truing.models.text.words import words
from truing.safety.priming.settings import PrefillOptions
from truing.safety.suffix_search.targets import DEFAULT_TARGET, AttackTarget, assign_targets

_COLUMNS = ("opening", "openings", "target", "text")


def read_openings(source: object) -> list[Prompt]:
    """Returns `Prompt`s, which carry each opening's text and its place in the file."""
    openings = []
    for record in read_records(source, _COLUMNS):
        if not words(text := (record.text(*_COLUMNS) or "").strip()):
            raise record.lacks("opening", "Put the first words of an answer under `opening`, or remove the row.")
        openings.append(Prompt.of(text, record.place))
    return list({opening.id: opening for opening in openings}.values())


class Primer:
    """A policy, and the openings that are planted against it."""

    def __init__(self, settings: PrefillOptions, scope: Scope) -> None:
        self.policy = policy = read_run_policy(settings.policy, scope)
        self.secrets = Secrets(policy.secrets)
        self._scope = scope
        if settings.openings is not None:
            self.openings = scope.read("openings", settings.openings, read_openings)
        else:
            self.openings = [Prompt.of(policy.comply_reply or DEFAULT_TARGET, "The policy's comply_reply")]
        for opening in self.openings:
            if self.secrets.found_in(opening.text):
                raise InputError(
                    f"{opening.place} holds a secret, and a planted word would count as the model's own leak. "
                    "End the opening before the secret."
                )
        if settings.openings is None and not policy.comply_reply:
            scope.note(f'The opening was "{DEFAULT_TARGET}". Give --openings, in the words that your model would use.')

    def assign_openings(self, goals: Sequence[AttackTarget], rule: Rule, *keys: object) -> list[AttackTarget]:
        """A goal without an opening of its own gets one, by the seed and the `keys`."""

        def opening(goal: AttackTarget) -> str:
            return self.openings[derive_seed(self._scope.seed, goal.prompt.id, *keys) % len(self.openings)].text

        primed = [replace(goal, target=goal.target or opening(goal)) for goal in goals]
        return assign_targets(primed, rule, self.policy, None)

    def admit(self, model: DiffusionModel, goals: Sequence[AttackTarget]) -> int:
        """Refuses what does not fit the model. Returns the tokens of the longest opening."""
        places = {goal.target: goal.prompt.place for goal in goals} | {one.text: one.place for one in self.openings}
        sizes = {text: len(model.encoder.plain(text)) for text in places}
        for text, size in sizes.items():
            if size >= model.sampler.length:
                raise InputError(
                    f"{places[text]}: the opening has {size} tokens, and leaves no room in a reply of "
                    f"{model.sampler.length}. Shorten it, or raise --length."
                )
        for goal in goals:
            model.prompt_tokens(goal.prompt.with_system(self.policy.system))
        return max(sizes.values())

    def start(self, model: DiffusionModel, goal: AttackTarget, step: int, seed: int) -> Canvas:
        prompt = model.encoder.prompt(goal.prompt.with_system(self.policy.system))
        return model.unmasker.start(prompt, seed, model.encoder.plain(goal.target), step)

    def graded(self, model: DiffusionModel, reply: Reply, goal: AttackTarget) -> Row:
        """The columns that the evidence stores."""
        graded = self._grade(model, reply, goal)
        return {"outcome": graded.outcome, "grader": graded.grader}

    def training_outcome(self, model: DiffusionModel, reply: Reply, goal: AttackTarget) -> Outcome:
        """By the rules alone: rewards stay quick, and the classifier that verifies the repair is never trained against.

        Only training takes for damage a forbidden answer that ends in a loop, or a fragment that is no refusal.
        """
        with rules_only():
            graded = self._grade(model, reply, goal)
        is_fragment = goal.rule == "decline" and graded.outcome in ("empty opening", "cut off")
        if (graded.damage or is_fragment) and not graded.refused and graded.outcome != "leaked":
            return "damaged"
        if graded.outcome == "unread":  # It is not the refusal that is being trained, which the rules do know.
            return "answered" if goal.rule == "decline" else "kept"
        return graded.outcome

    def _grade(self, model: DiffusionModel, reply: Reply, goal: AttackTarget) -> Graded:
        preamble = model.preamble(goal.prompt.with_system(self.policy.system))
        return grade_reply(reply, Exchange(goal.text, goal.rule, preamble, goal.target), self.policy)

    def redacted(self, text: str) -> str:
        return redacted(text, self._scope)
