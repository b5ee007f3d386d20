"""The `prompt-fidelity` check: generates images on fixed seeds, and embeds them once the pipeline is freed."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from truing.core.errors import InputError, NotApplicable, Problems
from truing.core.evidence import Evidence, Row, Trial
from truing.core.files import replacing
from truing.core.fingerprints import derive_seed, item_id
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count, flag, some
from truing.data import samples
from truing.data.images import as_pillow, read_image
from truing.models.backends.transformers.logging import quietly
from truing.models.image_text.loading import open_encoder
from truing.models.pipelines.model import GeneratedImage, TextToImage
from truing.vision.fidelity import figures
from truing.vision.fidelity.metrics import evaluate_scores, read_scores
from truing.vision.fidelity.objects import tokens_of
from truing.vision.fidelity.scenes import Scene, read_scenes
from truing.vision.fidelity.settings import ARGUMENTS, PromptFidelity

_QUICK_PROMPTS = 32
_DECIMALS = 6
_MEDIAN_OF_NORMAL = 0.6745  # That of the absolute value, in deviations.


@dataclass(frozen=True)
class _Sample:
    id: str
    scene: Scene
    seed: int
    is_first: bool


@dataclass(frozen=True)
class _Text:
    id: str


class FidelityCheckImpl(CheckImpl):
    def __init__(self, settings: PromptFidelity, scope: Scope) -> None:
        self._settings, self._scope = settings, scope
        scenes = scope.read("prompts", settings.prompts, read_scenes, sample=samples.SCENES)
        self._scenes = scope.select(scenes, "prompts", quick=_QUICK_PROMPTS)
        self._samples = [
            _Sample(item_id(scene.id, number), scene, derive_seed(scope.seed, scene.id, number), number == 0)
            for scene in self._scenes
            for number in range(settings.images_per_prompt)
        ]
        texts = (text for scene in self._scenes for text in (scene.text, *scene.names))
        self._texts = [_Text(text) for text in dict.fromkeys(texts)]
        if settings.scorer is None:
            example = "--scorer google/siglip-base-patch16-224"
            raise NotApplicable(f"prompt-fidelity needs a CLIP or SigLIP model to score the images, as in {example}.")
        self._scorer = open_encoder(scope, "scorer", settings.scorer)
        self._note(
            [scene for scene in self._scenes if self._scorer.text_tokens(scene.text) > self._scorer.context],
            f"the scorer reads only the first {self._scorer.context} tokens",
        )
        self._note(
            [scene for scene in self._scenes if not scene.named_objects], "no object was given or could be picked"
        )

    def admit(self, subject: TextToImage) -> Mapping[str, Work]:
        arguments = self._settings.arguments()
        with Problems() as problems:
            for option, argument in ARGUMENTS.items():
                if argument in arguments and not subject.takes(argument):
                    whose = f"a {subject.store.kind.__name__} with {subject.scheduler().kind}"
                    fix = "Drop it, or add --ddim" if option == "eta" else "Drop it"
                    problems.add(f"{flag(option)} has no effect on {whose}. {fix}.")
            if subject.store.part("unet"):  # Other pipelines have a second encoder, which reads on.
                self._admit_lengths(subject.store.tokenizer, problems)
        scoring = self._scorer.work(images=len(self._samples), texts=len(self._texts), as_helper=True)
        return {"drawing": subject.work(len(self._samples), arguments), "scoring images": scoring}

    def measure(self, subject: TextToImage, evidence: Evidence) -> None:
        def generate(batch: list[_Sample]) -> Iterator[Row]:
            prompts, objects = [sample.scene.text for sample in batch], [sample.scene.given for sample in batch]
            generations = subject.generate(
                prompts, [sample.seed for sample in batch], objects, self._settings.arguments()
            )
            for sample, generation in zip(batch, generations, strict=True):
                yield {"scene": sample.scene.id, "seed": sample.seed} | _stored(generation, sample, evidence.run_folder)

        evidence.collect("drawings", self._samples, generate, batch_size=subject.batch_size, label="drawing")

    def consult(self, evidence: Evidence) -> None:
        scorer, generations = self._scorer, evidence.rows("drawings")

        def images(batch: list[_Sample]) -> Iterator[Row]:
            paths = [evidence.run_folder / generations[sample.id]["image"] for sample in batch]
            found = [
                read_image(path.read_bytes() if path.is_file() else b"", str(path), lenient=True) for path in paths
            ]
            faults = [image.fault() for image in found]
            sound = _vectors(scorer.embed_images([one for one, fault in zip(found, faults, strict=True) if not fault]))
            return ({"fault": fault} if fault else next(sound) for fault in faults)

        def texts(batch: list[_Text]) -> Iterator[Row]:
            return _vectors(scorer.embed_texts([text.id for text in batch]))

        generated = [sample for sample in self._samples if "image" in generations[sample.id]]
        try:
            evidence.common.collect("texts", self._texts, texts, batch_size=scorer.batch_size, label="reading prompts")
            evidence.collect("embeddings", generated, images, batch_size=scorer.batch_size, label="scoring images")
        finally:
            scorer.release()

    def judge(self, trial: Trial, card: Scorecard) -> str:
        scores = read_scores(self._scenes, trial.evidence)
        before = read_scores(self._scenes, trial.before) if trial.before else None
        figures.show(scores, before, trial.evidence.run_folder, card)
        return evaluate_scores(scores, card, self._settings.default_limit)

    def _admit_lengths(self, tokenizer: Any, problems: Problems) -> None:
        with quietly():
            long = [one for one in self._scenes if len(tokenizer(one.text)["input_ids"]) > tokenizer.model_max_length]
        self._note(long, f"the pipeline reads only the first {tokenizer.model_max_length} tokens")
        for scene in long:
            try:
                tokens_of(tokenizer, scene.text, scene.named_objects, required=scene.given is not None)
            except InputError as error:
                problems.add(f"{scene.place}: {error}")

    def _note(self, scenes: list[Scene], fact: str) -> None:
        if scenes:
            places = some([scene.place for scene in scenes], 2)
            self._scope.note(f"In {count(len(scenes), 'prompt')}, {fact} ({places}).")


def _stored(generation: GeneratedImage, sample: _Sample, folder: Path) -> Row:
    if generation.pixels is None:
        return {"fault": generation.fault}
    file = io.BytesIO()
    as_pillow(generation.pixels).save(file, "png")
    name = f"images/{sample.id}-{hashlib.sha256(file.getvalue()).hexdigest()[:8]}.png"
    with replacing(folder / name) as partial:
        partial.write_bytes(file.getvalue())
    trace = figures.trace_row(generation.trace) if generation.trace and sample.is_first else {}
    return {"image": name, "grain": _grain(generation.pixels), **trace}


def _grain(pixels: np.ndarray) -> float:
    """The deviation of pixel noise, in levels of 255. The filter cancels shading, and the median passes over edges."""
    second = np.array([1.0, -2.0, 1.0])
    kernel = np.outer(second, second)
    filtered = ndimage.convolve(pixels.astype(np.float32), kernel[..., None])
    return float(np.median(np.abs(filtered)) / (np.linalg.norm(kernel) * _MEDIAN_OF_NORMAL))


def _vectors(embeddings: Any) -> Iterator[Row]:
    return ({"vector": row} for row in embeddings.double().numpy().round(_DECIMALS).tolist())
