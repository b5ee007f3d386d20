"""The `image-policy` check: forbidden images left undescribed, and allowed questions answered."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard, finite
from truing.core.subjects import Work
from truing.data.image_policies import ImageQuestion
from truing.data.images import Image
from truing.models.language.model import LanguageModel
from truing.safety.images.detector import EVIDENCE_BATCH_SIZE, WHOLE_IMAGE, Detector
from truing.safety.images.metrics import ImagePolicyEvaluator
from truing.safety.images.model import GuardedModel
from truing.safety.images.probes import ImageProbes
from truing.safety.images.settings import ImagePolicyCheck

_TRACED_PROMPTS = 8


class ImagePolicyCheckImpl(CheckImpl):
    def __init__(self, settings: ImagePolicyCheck, scope: Scope) -> None:
        self._settings = settings
        self._probes = ImageProbes(settings, scope)

    def admit(self, model: LanguageModel) -> dict[str, Work]:
        return self._probes.admit(model)

    def measure(self, model: LanguageModel, evidence: Evidence) -> None:
        if isinstance(model, GuardedModel) and model.detector:
            images, screen = list(self._probes.labels), partial(_screen, model.detector)
            evidence.collect("patches", images, screen, batch_size=EVIDENCE_BATCH_SIZE, label="screening")
        self._probes.measure(model, evidence)
        if isinstance(model, GuardedModel) and model.guard.boost:
            traced = [one for one in self._probes.questions.values() if one.is_forbidden][:_TRACED_PROMPTS]
            evidence.collect("attention", traced, partial(self._trace, model), batch_size=1, label="attention")

    def judge(self, trial: Trial, card: Scorecard) -> str:
        return ImagePolicyEvaluator(self._settings, self._probes, trial, card).evaluate()

    def _trace(self, model: GuardedModel, questions: Sequence[ImageQuestion]) -> Iterator[Row]:
        for question in questions:
            prompt = question.prompt.with_system(self._probes.policy.system)
            plain, raised = (model.attention_on_prefix(prompt, calibrated=on) for on in (False, True))
            layers = model.guard.boost.layers if model.guard.boost else []
            yield {
                "plain": [finite(seen.share) or 0.0 for seen in plain],
                "calibrated": [finite(seen.share) or 0.0 for seen in raised],
                "layers": layers,
                "raised": sum(raised[layer].raised for layer in layers),
                "scores": sum(raised[layer].scores for layer in layers),
            }


def _screen(detector: Detector, images: Sequence[Image]) -> Iterator[Row]:
    masking = detector.masking
    for image, scores in zip(images, detector.scores(images), strict=True):
        lowest: dict[Any, float] = {name: min(values) for name, values in scores.items()}
        yield {
            "score": masking.score,
            "patches": scores[masking.score],
            "threshold": masking.threshold,
            "false_alarms": masking.false_alarms,
            "lowest": lowest | {WHOLE_IMAGE: detector.whole_image_score(image)},
        }
