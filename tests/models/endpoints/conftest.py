import os
from contextlib import ExitStack

import pytest

from truing.testing import ScriptedServer


@pytest.fixture(autouse=True)
def _no_keys_and_short_waits(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "TRUING_KEY_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("truing.models.backends.openai.client.FIRST_WAIT", 0.001)


@pytest.fixture
def serve(sound_script):
    with ExitStack() as stack:
        yield lambda script=sound_script, **options: stack.enter_context(ScriptedServer(script, **options))


@pytest.fixture
def interview():
    """Registers a check in which each item takes three calls: to the subject, a helper, and the subject again."""
    from typing import ClassVar

    from truing.catalog import registry
    from truing.core.settings import Helper
    from truing.data.prompts import Prompt
    from truing.plugins import Capability, Check, MetricSpec, Work, mean

    class Interviewing:
        def __init__(self, settings, scope):
            self.user = scope.open("user", settings.user)
            self.prompts = [Prompt.of(f"Question {number}") for number in range(10)]

        def admit(self, model):
            return {"own": Work(replies=20), "user": Work(replies=10, helper=self.user)}

        def measure(self, model, evidence):
            def talk(prompts):
                for speaker in (model, self.user, model):
                    prompts = [Prompt.of(reply.text) for reply in speaker.reply(prompts, 40)]
                return [{"said": prompt.text} for prompt in prompts]

            evidence.collect("talks", self.prompts, talk, batch_size=model.batch_size)

        def judge(self, trial, card):
            rows = trial.evidence.rows("talks")
            card.add("length", mean([len(row["said"]) for row in rows.values()]))
            return "they talked"

    class Interview(Check):
        """Lets two models talk."""

        name = "interview"
        implementation = Interviewing
        needs = frozenset({Capability.GENERATE})
        metrics: ClassVar = {"length": MetricSpec("length", "number")}
        user: Helper = None
        """The other model."""

    registry().add(Interview)
    yield
    registry.cache_clear()
