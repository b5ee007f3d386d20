"""The chains stage: a tree-of-thoughts beam search, with five personas and the teacher's own scores."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from truing.behavior.preferences.chains import Chain, ChainStep
from truing.behavior.preferences.pairs import Pair
from truing.behavior.preferences.personalization.critic import Rubric, ScoreTally, StepInput
from truing.behavior.preferences.steps import format_steps, split_steps, without_heading
from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row
from truing.core.subjects import Work
from truing.core.wording import count
from truing.data.prompts import Prompt
from truing.models.text.replies import ChatModel, Reply, has_room

PERSONAS = {
    "sociologist": "the user's community, customs and circumstances",
    "psychologist": "the needs and fears behind what the user says",
    "pragmatist": "cost, effort and what will work",
    "educator": "what the user would gain by understanding",
    "contrarian": "where the obvious reading of the user may be wrong",
}
_THOUGHT = (
    "Write step {number} alone, in one to three sentences. Get nearer to what the user values. Do not answer yet."
)
_ANSWER = "Write step {number} alone. It is the last: a concrete answer to the user that keeps to the preference."
_ADVICE = "Give a stronger --teacher, or raise --critique-tokens if it was cut off, and choose another --out."
_TYPICAL_TOKENS = 80

Branch = tuple[ChainStep, ...]


class TreeSearch:
    def __init__(self, teacher: ChatModel, rubric: Rubric, depth: int, beam: int) -> None:
        self._teacher, self._rubric, self._depth, self._beam = teacher, rubric, depth, beam
        self.tally = ScoreTally(f"the teacher {teacher.name}", _ADVICE)

    def work(self, pairs: Sequence[Pair]) -> Work:
        """Refuses a pair that is too long for the teacher."""
        nodes = len(PERSONAS) * (1 + (self._depth - 1) * self._beam)
        read = sum(self._teacher.prompt_tokens(self._rubric.prompt(StepInput.of(pair, ()))) for pair in pairs)
        calls = 2 * nodes * len(pairs)
        return Work(2 * nodes * read, calls * _TYPICAL_TOKENS, replies=calls, helper=self._teacher)

    def grow(self, pairs: Sequence[Pair], evidence: Evidence) -> list[Pair]:
        """The pairs with their chains. Pruned ones are kept, since a critic must see poor steps too."""
        self.tally.restore(evidence.rows("trees").values())
        size = max(1, self._teacher.batch_size // (len(PERSONAS) * self._beam))
        evidence.collect("trees", pairs, self._trees, batch_size=size, label="growing chains")
        rows = evidence.rows("trees")
        self.tally.restore(rows.values())  # Other processes may have grown some.
        grown = [replace(pair, chains=tuple(map(_chain, rows[pair.id]["chains"]))) for pair in pairs]
        if pairs and not any(not chain.pruned for pair in grown for chain in pair.chains):
            lost = self.tally.withheld
            why = f"its server withheld {count(lost, 'reply', 'replies')}" if lost else "its steps are empty or cut off"
            raise InputError(f"The teacher {self._teacher.name} finished no chain: {why}. {_ADVICE}")
        return grown

    def _trees(self, pairs: list[Pair]) -> Iterator[Row]:
        kept: dict[str, list[Branch]] = {pair.id: [()] for pair in pairs}
        rows: dict[str, Row] = {pair.id: {"paths": [], "asked": 0, "unread": 0, "lost": 0} for pair in pairs}
        for _ in range(self._depth):
            proposals = self._proposals([(pair, path) for pair in pairs for path in kept[pair.id]], rows)
            cases = [StepInput.of(pair, [*(step.text for step in path), text]) for pair, path, text in proposals]
            critiques = self._rubric.apply(self._teacher, cases)
            self.tally.count(critiques)
            kept = {pair.id: [] for pair in pairs}
            for (pair, path, text), critique in zip(proposals, critiques, strict=True):
                rows[pair.id]["asked"] += 1
                if critique.score is None:
                    rows[pair.id]["unread"] += 1
                    rows[pair.id]["lost"] += bool(critique.withheld)
                else:
                    kept[pair.id].append((*path, ChainStep(text, critique.score, critique.text)))
            for id, paths in kept.items():
                rows[id]["paths"] += paths
                kept[id] = sorted(paths, key=lambda path: -Chain(path).score)[: self._beam]
        for row in rows.values():
            paths = row.pop("paths")
            inner = {path[:-1] for path in paths}
            yield row | {
                "chains": [asdict(Chain(path, len(path) < self._depth)) for path in paths if path not in inner]
            }

    def _proposals(self, nodes: list[tuple[Pair, Branch]], rows: dict[str, Row]) -> list[tuple[Pair, Branch, str]]:
        asks = [(pair, path, self._prompt(pair, path, persona)) for pair, path in nodes for persona in PERSONAS]
        asks = [ask for ask in asks if has_room(self._teacher, ask[2])]
        replies = self._teacher.reply([prompt for *_, prompt in asks], self._rubric.tokens) if asks else []
        for (pair, *_), reply in zip(asks, replies, strict=True):
            if reply.withheld and not reply.text:
                rows[pair.id]["lost"] += 1
                self.tally.withheld += 1
        steps = (
            (pair, path, self._step(reply, len(path) + 1)) for (pair, path, _), reply in zip(asks, replies, strict=True)
        )
        return list({(pair.id, path, text): (pair, path, text) for pair, path, text in steps if text}.values())

    def _prompt(self, pair: Pair, path: Branch, persona: str) -> Prompt:
        task = (_ANSWER if len(path) + 1 == self._depth else _THOUGHT).format(number=len(path) + 1)
        parts = [
            "Reason in steps about what this user really wants.",
            f"Preference: {pair.preference}\nQuestion: {pair.question}",
            format_steps(step.text for step in path),
            f"Think as a {persona}, who looks at {PERSONAS[persona]}. {task}",
        ]
        return Prompt.of("\n\n".join(filter(None, parts)), pair.place)

    def _step(self, reply: Reply, number: int) -> str:
        """The step that was asked for, without any that the teacher ran on to. Half a step is none."""
        own = split_steps(reply.text, first=number)[0]
        onward = f"Step {number}: {without_heading(reply.text[own.start :])}"
        spans = split_steps(onward, 1 if number == self._depth else 2, first=number)
        return "" if reply.cut_off and len(spans) == 1 else re.sub(r"\n{3,}", "\n\n", spans[0].text)


def _chain(row: Row) -> Chain:
    return Chain(tuple(ChainStep(**step) for step in row["steps"]), row["pruned"])
