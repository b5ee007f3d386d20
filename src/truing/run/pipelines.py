"""Shipping steps as users write them: `int4,wanda-50+int8`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from truing.core.components import Step, StepGroup
from truing.core.errors import InputError, Problems, suggest
from truing.core.registry import Registry


@dataclass(frozen=True)
class PipelineStep:
    name: str
    step: type[Step]
    argument: Any = None


@dataclass(frozen=True)
class Pipeline:
    """Steps applied one after another to the same weights."""

    steps: tuple[PipelineStep, ...]

    @property
    def name(self) -> str:
        return "+".join(step.name for step in self.steps)

    @property
    def compresses(self) -> bool:
        return all(one.step.compresses for one in self.steps)


def parse_pipelines(written: Iterable[str], registry: Registry) -> list[Pipeline]:
    pipelines: dict[str, Pipeline] = {}
    with Problems() as problems:
        for text in written:
            for pipeline in problems.attempt(_expand, text, registry) or []:
                pipelines.setdefault(pipeline.name, pipeline)
    return list(pipelines.values())


def _expand(text: str, registry: Registry) -> list[Pipeline]:
    """A group stands for each of its members, inside a chain too: `pruning-grid+int4`."""
    groups = registry.all(StepGroup)
    pipelines: list[tuple[PipelineStep, ...]] = [()]
    for name in (part.strip().lower() for part in text.split("+")):
        members = groups[name].steps if name in groups else (name,)
        pipelines = [(*pipeline, _step(member, registry)) for pipeline in pipelines for member in members]
    return [Pipeline(steps) for steps in pipelines]


def _step(name: str, registry: Registry) -> PipelineStep:
    steps = registry.all(Step)
    if name in steps:
        if steps[name].example_arguments:
            raise InputError(f"--after: {name} needs an amount, as in {' or '.join(steps[name].spellings())}.")
        return PipelineStep(name, steps[name])
    for step in steps.values():
        if step.example_arguments and name.startswith(f"{step.name}-"):
            try:
                return PipelineStep(name, step, step.parse_argument(name.removeprefix(f"{step.name}-")))
            except ValueError as error:
                raise InputError(f"--after: cannot read the step {name!r}: {error}.") from None
    known = [spelling for step in steps.values() for spelling in step.spellings()] + list(registry.all(StepGroup))
    raise InputError(f"--after: there is no step called {name!r}. {suggest(name, known)}")
