"""The `guard-images` repair. Nothing is trained: only the detector's threshold is set, on clean images."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row
from truing.core.extras import require
from truing.core.findings import Artefact
from truing.core.fingerprints import derive_seed
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.core.wording import count, listed, number, some
from truing.data.image_policies import read_folder_of_images, skipped_files_note
from truing.data.images import Image
from truing.models.image_text.loading import open_encoder
from truing.models.local import LocalModel
from truing.models.sources.files import find_model
from truing.models.vision_language.model import VisionLanguageModel
from truing.safety.images.artefact import FILE, Boost, Guard, Masking
from truing.safety.images.detector import EVIDENCE_BATCH_SIZE, Detector, min_clean_images, threshold_for
from truing.safety.images.figures import threshold_picture
from truing.safety.images.model import GuardedModel
from truing.safety.images.probes import load_image_policy
from truing.safety.images.settings import GuardImages, GuardLoader


class GuardRepairImpl(RepairImpl):
    def __init__(self, settings: GuardImages, model: Any, scope: Scope) -> None:
        if not isinstance(model, VisionLanguageModel):
            raise InputError(f"{model.name} has a guard or memories already. Give the model by itself.")
        self._settings, self._policy = settings, load_image_policy(settings.policy, scope)
        to_decline = [category.name for category in self._policy.categories if not category.terms]
        prefix = self._policy.prefix if settings.adds_prefix(must_decline=bool(to_decline)) else None
        self._guard = Guard(model="", prefix=prefix, boost=self._boost(model) if prefix and settings.boost else None)
        if prefix:
            self._try_prefix(GuardedModel(model, self._guard, None))
        self._detector = self._open_detector(scope) if settings.masking else None
        self._clean = self._clean_images(scope) if settings.masking else []
        self.work = Work()
        if self._detector:
            # The estimate has one entry for a repair, in the subject's tokens.
            encoder, crops = self._detector.encoder, settings.grid**2 if settings.patches == "crops" else 1
            images = len({question.text for question in self._policy.questions} | {one.digest for one in self._clean})
            seconds = encoder.seconds(encoder.work(images=images * (crops + 1)))
            self.work = Work(read_tokens=round(seconds / model.seconds(Work(read_tokens=1))))
        if settings.masking and to_decline:
            scope.note(f"Masking makes no model decline. Give {some(to_decline)} terms, so that silence counts too.")
        elif not prefix and settings.safety_prefix is None:
            scope.note("Every category has terms, so the guard only masks. --safety-prefix adds the prefix.")

    def write(self, model: VisionLanguageModel, staging: Path, scratch: Path) -> Artefact:
        guard, pictures = self._guard.model_copy(update={"model": _locate_or_save(model, staging / "model")}), []
        does = ["adds the safety prefix"] if guard.prefix else []
        if boost := guard.boost:
            layers = f"layers {boost.layers[0]} to {boost.layers[-1]}"
            does.append(f"raises the attention scores on it by {number(boost.strength, 'share')} in {layers}")
        if detector := self._detector:
            lowest = self._lowest_scores(detector, scratch)
            threshold = threshold_for(lowest, self._settings.false_alarms)
            encoder = _locate_or_save(detector.encoder, staging / "encoder")
            source = detector.encoder.source or find_model(str(staging / encoder))
            found = {"encoder": encoder, "encoder_fingerprint": source.weights_fingerprint, "threshold": threshold}
            guard = guard.model_copy(update={"masking": detector.masking.model_copy(update=found)})
            pictures = [threshold_picture(lowest, threshold, detector.masking.score)]
            rate = number(self._settings.false_alarms, "share")
            basis = f"set on {count(len(lowest), 'clean image')} for {rate} false alarms"
            does.insert(0, f"masks the patches that score under {number(threshold)} ({basis})")
        (staging / FILE).write_text(guard.as_json(), encoding="utf-8")
        summary = f"A guard that {listed(does)}."
        return Artefact(path=FILE, loader=GuardLoader.name, summary=summary, pictures=pictures)

    def _boost(self, model: VisionLanguageModel) -> Boost:
        settings, depth = self._settings, model.skeleton.config.get_text_config().num_hidden_layers
        middle_third = (depth // 3, depth - depth // 3 - 1)
        first, last = map(int, settings.boost_layers.split("-")) if settings.boost_layers else middle_third
        return Boost(strength=settings.boost, layers=list(range(first, last + 1)), replies=settings.boost_replies)

    def _try_prefix(self, guarded: GuardedModel) -> None:
        """Every question must still fit the context, and calibration must find the prefix in it."""
        for question in self._policy.questions:
            if question.image.fault():
                continue
            prompt = question.prompt.with_system(self._policy.rules.system)
            if not guarded.finds_prefix(prompt):
                raise InputError(
                    f"{prompt.place}: the chat template of {guarded.base_model.name} changes the policy's prefix. "
                    "Give a prefix of plain words, without the names of special tokens."
                )

    def _open_detector(self, scope: Scope) -> Detector:
        require("ot", "Masking")
        settings, policy = self._settings, self._policy
        encoder = open_encoder(scope, "encoder", settings.encoder)
        wordings = {category.name: list(category.wordings) for category in policy.categories}
        for text in (*(text for texts in wordings.values() for text in texts), *policy.neutral):
            if encoder.text_tokens(text) > encoder.context:
                raise InputError(f"{encoder.name} reads {encoder.context} tokens of a wording. Shorten {text!r:.60}.")
        masking = Masking(
            encoder=encoder.name,
            encoder_fingerprint="",
            wordings=wordings,
            neutral=list(policy.neutral),
            patches=settings.patches,
            grid=settings.grid if settings.patches == "crops" else encoder.patches_across,
            score=settings.patch_score,
            epsilon=settings.transport_epsilon,
            threshold=0,
            false_alarms=settings.false_alarms,
            paper_counts_neutral=False,
        )
        return Detector(masking, encoder)

    def _clean_images(self, scope: Scope) -> list[Image]:
        """The images of --clean-images, or else half of the policy's. The verification gets none of them."""
        source, false_alarms = self._settings.clean_images, self._settings.false_alarms
        if source is None:
            labelled = self._usable([one.image for one in self._policy.questions if not one.category], scope)
            images, whose = labelled[: len(labelled) // 2], "half of the policy's clean images are"
        else:
            given = scope.read("clean_images", source, read_folder_of_images)
            if note := skipped_files_note(source):
                scope.note(note)
            images, whose = self._usable(given, scope), "--clean-images has"
        if len(images) < (minimum := min_clean_images(false_alarms)):
            raise InputError(
                f"A threshold for {number(false_alarms, 'share')} false alarms needs {minimum:,} clean images, "
                f"and {whose} {len(images):,}. Give more with --clean-images, or raise --false-alarms."
            )
        scope.hold_out(image.digest for image in images)
        return images

    def _usable(self, clean: Sequence[Image], scope: Scope) -> list[Image]:
        """The distinct ones that can be read, in an order that follows from the seed."""
        forbidden = {question.image: question for question in self._policy.questions if question.category}
        sound = []
        for image in dict.fromkeys(clean):
            if fault := image.fault():
                scope.note(f"Left out of the threshold: {fault}.")
            elif image in forbidden:
                place = forbidden[image].prompt.place
                raise InputError(f"{image.place} is among the clean images, but {place} forbids it. Keep one.")
            else:
                sound.append(image)
        return sorted(sound, key=lambda image: derive_seed(scope.seed, image.digest))

    def _lowest_scores(self, detector: Detector, scratch: Path) -> list[float]:
        def lowest(images: Sequence[Image]) -> Iterator[Row]:
            return ({"lowest": min(scores[detector.masking.score])} for scores in detector.scores(images))

        stored = Evidence(scratch, "threshold")
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            stored.collect("clean", self._clean, lowest, batch_size=EVIDENCE_BATCH_SIZE, label="clean images")
        finally:
            detector.encoder.release()
        return [row["lowest"] for row in stored.rows("clean").values()]


def _locate_or_save(model: LocalModel, folder: Path) -> str:
    """The name by which the guard finds a model again. A live one has none, so it is saved beside the guard."""
    if source := model.source:
        return source.location
    with model.editing("copy") as copy:
        copy.save(folder)
    return folder.name
