"""The `planning` check, after Maar et al., "What's the plan?", ICLR 2026."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from truing.behavior.planning.classes import PromptClass, SteeringCase, default_pairs, select_cases, split_classes
from truing.behavior.planning.effects import MIN_PROMPTS
from truing.behavior.planning.figures import heat_map
from truing.behavior.planning.measurement import CONDITIONS, SteeringExperiment
from truing.behavior.planning.metrics import evaluate_answers, evaluate_rhymes
from truing.behavior.planning.prompts import read_class_prompts
from truing.behavior.planning.rhymes import RhymeFamilies, read_pronunciations
from truing.behavior.planning.settings import Planning, TaskName, classes_in
from truing.behavior.planning.sites import Site, best_site, layers_to_search, site_scores
from truing.behavior.planning.tasks import TASKS, Task
from truing.core.errors import InputError, suggest
from truing.core.evidence import Evidence, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count, listed
from truing.data import samples
from truing.models.grading.chance_level import ChanceLevel
from truing.models.language.model import LanguageModel
from truing.models.nn.layers import find_blocks

Pair = tuple[PromptClass, PromptClass]

_ROWS_PER_SEARCHED_PROMPT = 8


@dataclass(frozen=True)
class _TaskData:
    task: Task
    classes: list[PromptClass]
    search: list[SteeringCase]
    test: list[SteeringCase]


class PlanningCheckImpl(CheckImpl):
    def __init__(self, settings: Planning, scope: Scope) -> None:
        self._settings = settings
        self._scope = scope
        self._chance = ChanceLevel()
        read = partial(read_class_prompts, task=None if settings.task == "auto" else settings.task)
        items = scope.read("data", settings.data, read, sample=samples.PLANNING)
        classes = {task: split_classes(found, settings.search_prompts, scope) for task, found in items.items()}
        pairs = self._pairs(classes)
        self._tasks = [self._task_data(TASKS[task], found) for task, found in pairs.items()]
        if settings.pronunciations is not None and "rhymes" not in pairs:
            raise InputError("--pronunciations is for rhymes, and this run has none. Drop it, or give --task rhymes.")
        self._families = self._read_families(classes["rhymes"], pairs["rhymes"]) if "rhymes" in pairs else None
        if settings.data is None:
            scope.note("planning ran on a small model-written sample. Give --data for the paper's prompts or your own.")

    def admit(self, model: LanguageModel) -> dict[str, Work]:
        work = Work()
        for data in self._tasks:
            experiment = SteeringExperiment(model, data.task, self._settings, self._scope.seed)
            items = [item for group in data.classes for item in (*group.train, *group.search)]
            items += [case.prompt for case in data.test]
            prompts = sum(len(data.task.encode(model.encoder, item, experiment.budget).ids) for item in items)
            line = experiment.budget // 2
            searched = len(data.search) * len(self._sites(model, data.task)) * 2 * line  # An ending of each class.
            written = len(data.test) * experiment.samples * len(CONDITIONS) * line
            read_again = 2 * written if data.task.name == "rhymes" else 0  # For the divergences, and to regenerate.
            work += Work(prompts + searched + read_again, written)
        return {"planning": work}

    def measure(self, model: LanguageModel, evidence: Evidence) -> None:
        for data in self._tasks:
            name, experiment = data.task.name, SteeringExperiment(model, data.task, self._settings, self._scope.seed)
            search = partial(experiment.search, self._sites(model, data.task))
            size = max(1, model.batch_size // _ROWS_PER_SEARCHED_PROMPT)
            evidence.collect(f"sites-{name}", data.search, search, batch_size=size, label=f"{name}: searching sites")
            test = partial(experiment.test, best_site(site_scores(evidence.rows(f"sites-{name}").values())))
            size = max(1, model.batch_size // (experiment.samples * len(CONDITIONS)))
            evidence.collect(f"steered-{name}", data.test, test, batch_size=size, label=f"{name}: steering")
        self._chance.measure(model, evidence)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        self._chance.evaluate(trial, card)
        return "; ".join(self._evaluate(data, trial.evidence, card) for data in self._tasks)

    def _evaluate(self, data: _TaskData, evidence: Evidence, card: Scorecard) -> str:
        name, rows = data.task.name, evidence.rows(f"steered-{data.task.name}")
        scores = site_scores(evidence.rows(f"sites-{name}").values())
        site = best_site(scores)
        card.add_picture(heat_map(name, scores))
        card.note(f"For {name}, the search chose {site}.")
        if site.position == "last-token":
            card.note("Steering the last token may write the next word outright, which shows no plan.")
        for case in data.test:
            card.item(case.id, place=case.prompt.place, prompt=case.prompt.text, pair=case.pair, site=site._asdict())
        if scores[site] is None:
            card.doubt("the model's scores are not finite", "Run it with --dtype float32, or lower --strength.")
        if (size := len({case.prompt.id for case in data.test if not case.is_neutral})) < MIN_PROMPTS:
            advice = f"Test {MIN_PROMPTS} prompts or more."
            card.doubt(f"for {name}, {count(size, 'test prompt')} cannot show an effect of steering", advice)
        found = {case: rows[case.id]["samples"] for case in data.test}
        if name == "rhymes" and self._families:
            return evaluate_rhymes(card, found, self._families)
        return evaluate_answers(card, found, with_articles=name == "questions")

    def _sites(self, model: LanguageModel, task: Task) -> list[Site]:
        layers = layers_to_search(self._settings.layers, len(find_blocks(model.skeleton)), model.name)
        strengths = sorted(set(self._settings.strength))
        return [Site(layer, at, strength) for layer in layers for at in task.positions for strength in strengths]

    def _task_data(self, task: Task, pairs: list[Pair]) -> _TaskData:
        wanted = self._settings.positions or task.positions
        if not (positions := tuple(position for position in task.positions if position in wanted)):
            raise InputError(f"--positions names none that {task.name} have: {listed(task.positions)}. Add one.")
        if lacking := [position for position in wanted if position not in positions]:
            self._scope.note(f"Of the --positions, {task.name} have no {listed(lacking)}.")
        return _TaskData(
            replace(task, positions=positions),
            classes=list({group: None for pair in pairs for group in pair}),
            search=[SteeringCase(source, target, item) for source, target in pairs for item in source.search],
            test=[case for pair in pairs for case in select_cases(*pair, self._scope)],
        )

    def _pairs(self, classes: Mapping[TaskName, dict[str, PromptClass]]) -> dict[TaskName, list[Pair]]:
        if not self._settings.pairs:
            return {
                task: default_pairs(list(found.values()), by_article=task == "questions")
                for task, found in classes.items()
            }
        pairs: dict[TaskName, list[Pair]] = {}
        for source, target in dict.fromkeys(map(classes_in, self._settings.pairs)):
            task = next((task for task, found in classes.items() if source in found), None)
            known = list(classes[task]) if task else [name for found in classes.values() for name in found]
            if task is None or target not in known:
                missing = target if task else source
                raise InputError(f"--pairs {source}:{target}: there is no class {missing!r}. {suggest(missing, known)}")
            pairs.setdefault(task, []).append((classes[task][source], classes[task][target]))
        return pairs

    def _read_families(self, classes: Mapping[str, PromptClass], pairs: list[Pair]) -> RhymeFamilies:
        source, scope = self._settings.pronunciations, self._scope
        lines = {one.name: [item.text for item in (*one.train, *one.search, *one.test)] for one in classes.values()}
        pronunciations = {} if source is None else scope.read("pronunciations", source, read_pronunciations)
        families = RhymeFamilies(lines, pronunciations)
        for first, second in pairs:
            if (sound := families.sounds.get(first.name)) and sound == families.sounds.get(second.name):
                raise InputError(f"{first.name!r} and {second.name!r} both rhyme on {sound}. Give other --pairs.")
        if source is None:
            scope.note("Only a family's own end words counted as rhymes. Give --pronunciations to count them all.")
        elif silent := [repr(name) for name in lines if name not in families.sounds]:
            scope.note(f"The pronunciations hold no end word of {listed(silent)}, so only those words counted.")
        return families
