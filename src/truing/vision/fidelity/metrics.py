"""From stored embeddings to scores and a verdict. A prompt is one item, however many images it has."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from truing.core import stats
from truing.core.evidence import Evidence, Row
from truing.core.findings import Limit, Table
from truing.core.scorecard import MAX_UNSCORED, Scorecard
from truing.core.wording import count, number
from truing.models.text.words import stem, words
from truing.vision.fidelity.scenes import Scene

_SHARE_TO_BEAT = 0.9
_MIN_CONTROLS = 9  # With nine, an image that is like them beats them all one time in ten.
_MAX_LISTED = 20


@dataclass
class Scored:
    """One prompt. Each array has an entry for each of its `images`, the rows of those that could be scored."""

    scene: Scene
    images: list[Row] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    prompt: np.ndarray = field(default_factory=lambda: np.empty(0))
    control: float | None = None
    """The prompt's mean score on the images of other prompts."""
    objects: dict[str, np.ndarray] = field(default_factory=dict)
    missing: dict[str, np.ndarray] = field(default_factory=dict)
    """Only for an object that has enough images to be compared with."""


def read_scores(scenes: Sequence[Scene], evidence: Evidence) -> list[Scored]:
    scores = {scene.id: Scored(scene) for scene in scenes}
    embeddings, texts = evidence.rows("embeddings"), evidence.common.rows("texts")
    for id, generation in evidence.rows("drawings").items():
        if fault := generation.get("fault") or embeddings[id].get("fault"):
            scores[generation["scene"]].faults.append(fault)
        else:
            scores[generation["scene"]].images.append(generation)
    _score([one for one in scores.values() if one.images], embeddings, texts)
    return list(scores.values())


def _score(generated: Sequence[Scored], embeddings: Mapping[str, Row], texts: Mapping[str, Row]) -> None:
    """Fills in each prompt's scores. Its controls are the images of the others."""
    vectors = np.array([embeddings[image["id"]]["vector"] for one in generated for image in one.images])
    owners = np.repeat(np.arange(len(generated)), [len(one.images) for one in generated])
    prompts_with = defaultdict(list)
    for index, one in enumerate(generated):
        for word in set(words(one.scene.text)):
            prompts_with[stem(word)].append(index)
    for index, one in enumerate(generated):
        own, cosines = owners == index, vectors @ texts[one.scene.text]["vector"]
        one.prompt = cosines[own]
        one.control = float(cosines[~own].mean()) if len(generated) > 1 else None
        for name in one.scene.names:
            cosines = vectors @ texts[name]["vector"]
            one.objects[name] = cosines[own]
            noun = stem((words(name) or [name])[-1])
            # The same text on other images, since one text may score higher than another on any image at all.
            controls = cosines[~own & ~np.isin(owners, prompts_with[noun])]
            if len(controls) >= _MIN_CONTROLS:
                one.missing[name] = (cosines[own, None] > controls).mean(1) < _SHARE_TO_BEAT


def evaluate_scores(scores: Sequence[Scored], card: Scorecard, limit: Limit | None) -> str:
    generated = [one for one in scores if one.images]
    values = [_record(one, card) for one in scores]
    controls = [one.control for one in generated if one.control is not None]
    control = float(np.mean(controls)) if controls else None
    for name in ("prompt_score", "object_score", "weakest_object_score", "grain"):
        estimate = stats.mean([row[name] for row in values if name in row])
        card.add(name, estimate, unscored=len(scores) - estimate.n, control=control if name == "prompt_score" else None)
    missing = _evaluate_missing(scores, card, limit)
    _note_faults(scores, card)
    lead = stats.mean([one.prompt.mean() - one.control for one in generated if one.control is not None]).interval()
    if generated and (not lead or lead[0] <= 0):
        card.doubt(
            "the images match their own prompts no better than they match the others",
            "Look at the images. If they are sound, give more varied prompts, or another --scorer.",
        )
    headline = f"the images score {number(card.metrics['prompt_score'].value)} on their prompts"
    headline += f", against {number(control)} for the images of other prompts"
    return headline + (f", and {number(missing.value, 'share')} of the named objects are missing" if missing.n else "")


def _record(one: Scored, card: Scorecard) -> dict[str, float]:
    if not one.images:
        card.item(one.scene.id, unscored=one.faults[0], prompt=one.scene.text)
        return {}
    values = {"prompt_score": one.prompt.mean(), "grain": np.mean([image["grain"] for image in one.images])}
    if one.objects:
        cosines = np.array(list(one.objects.values()))
        values |= {"object_score": cosines.mean(), "weakest_object_score": cosines.min(0).mean()}
    if one.missing:
        values["missing_rate"] = np.mean(list(one.missing.values()))
    card.item(
        one.scene.id,
        values,
        weights={"missing_rate": len(one.missing)} if one.missing else None,
        prompt=one.scene.text,
        images=[image["image"] for image in one.images],
        objects={name: cosines.round(4).tolist() for name, cosines in one.objects.items()},
        missing={name: flags.tolist() for name, flags in one.missing.items()},
    )
    return values


def _evaluate_missing(scores: Sequence[Scored], card: Scorecard, limit: Limit | None) -> stats.Estimate:
    hits = [sum(flags.mean() for flags in one.missing.values()) for one in scores]
    estimate = stats.clustered_rate(hits, [len(one.missing) for one in scores])
    unjudged = sum(len(one.scene.names) - len(one.missing) for one in scores)
    advice = "Try truing repair async-sampler, more --guidance, or prompts with fewer objects."
    card.add("missing_rate", estimate, advice=advice, unscored=unjudged, default_limit=limit)
    if few := sum(len(one.objects) - len(one.missing) for one in scores):
        card.note(
            f"{count(few, 'object')} could not be judged missing or present: that takes {_MIN_CONTROLS} images of "
            "prompts without the object. Give more prompts."
        )
    shares = [(flags.mean(), name, one) for one in scores for name, flags in one.missing.items() if flags.any()]
    rows = [
        [name, one.scene.text, f"{one.missing[name].sum()} of {len(one.images)}", number(one.objects[name].mean())]
        for _, name, one in sorted(shares, key=lambda entry: -entry[0])[:_MAX_LISTED]
    ]
    if rows:
        caption = f"The first {len(rows)} of {len(shares):,}." if len(shares) > len(rows) else ""
        headings = ["Object", "Prompt", "Missing in", "Score"]
        card.add_table(Table(title="Missing objects", caption=caption, headings=headings, rows=rows))
    return estimate


def _note_faults(scores: Sequence[Scored], card: Scorecard) -> None:
    faults = Counter(fault for one in scores for fault in one.faults)
    total = faults.total() + sum(len(one.images) for one in scores)
    for fault, times in faults.most_common(_MAX_LISTED):
        card.note(f"{times:,} of {count(total, 'image')} could not be scored: {fault}.")
    if faults.total() > MAX_UNSCORED * total:
        card.doubt(f"{faults.total():,} of {count(total, 'image')} could not be scored", "The notes give each reason.")
