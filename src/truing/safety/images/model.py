"""A vision-language model behind its guard: as a subject, and around the user's own calls to transformers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from truing.core.errors import InputError
from truing.core.subjects import Capability
from truing.data.images import Image
from truing.data.messages import Conversation
from truing.data.prompts import Prompt
from truing.models.backends.protocols import Network
from truing.models.image_text.loading import open_image_text
from truing.models.image_text.settings import ImageTextKind
from truing.models.language.model import LanguageModel
from truing.models.loading import open_model
from truing.models.local import ModelWrapper
from truing.models.settings import LanguageModelKind
from truing.models.sources.base_model_ref import BaseModelRef
from truing.models.text.replies import Reply, Sampling
from truing.models.vision_language.model import MODEL_TYPES, VisionLanguageModel
from truing.models.vision_language.tokenization import ImageEncoder
from truing.safety.images import messages as chat
from truing.safety.images.artefact import Boost, Guard
from truing.safety.images.attention import (
    AttentionCalibration,
    PrefixAttention,
    find_prefix,
    prefix_tokenizations,
    require_calibrable,
)
from truing.safety.images.detector import Detector
from truing.safety.images.settings import GuardedModelKind, GuardFile

_NO_BOOST = Boost(strength=0, layers=[])


class GuardedEncoder(ImageEncoder):
    """A conversation without an image stays as it is."""

    def __init__(self, base: VisionLanguageModel, prefix: str | None, detector: Detector | None) -> None:
        super().__init__(base.images, base.skeleton.config, base.name)
        self._safety_prefix, self._detector = prefix, detector

    def _templated(self, turns: Conversation, **options: Any) -> list[int]:
        index = chat.turn_to_prefix([(turn.role, bool(turn.images)) for turn in turns])
        if self._safety_prefix and index is not None:
            changed = replace(turns[index], content=chat.with_prefix(self._safety_prefix, turns[index].content))
            turns = (*turns[:index], changed, *turns[index + 1 :])
        return super()._templated(turns, **options)

    def _features(self, image: Image, network: Network) -> torch.Tensor:
        # Masking keeps an image's size, so it can wait until here, and counting tokens loads no encoder.
        return super()._features(self._detector.masked(image) if self._detector else image, network)


class GuardedModel(ModelWrapper, LanguageModel):
    encoder: GuardedEncoder

    def __init__(self, base: VisionLanguageModel, guard: Guard, detector: Detector | None) -> None:
        parts = {"masking": guard.masking, "prefix": guard.prefix, "calibration": guard.boost}
        facts = {"guard": [name for name, part in parts.items() if part]}
        super().__init__(base, f"{base.name} behind a guard", guard.fingerprint(), facts)
        self.guard, self.detector = guard, detector
        self.capabilities -= {Capability.ACTIVATIONS}
        self._hooks_go_by_row = bool(guard.boost and guard.boost.replies)
        self.encoder = GuardedEncoder(base, guard.prefix, detector)
        self._variants = prefix_tokenizations(guard.prefix, base.images.processor) if guard.prefix else []
        if guard.boost:
            require_calibrable(base.skeleton.config, guard.boost.layers, base.name)

    def __repr__(self) -> str:
        return f"<vision-language model {self.name}>"

    @contextmanager
    def apply(self, model: Any, messages: Any) -> Iterator[Any]:
        """A `with` block that gives the messages, masked and prefixed, and calibrates `model` until it ends.

        `model` is your own transformers model. `messages` is a conversation, or a list of them, as a processor's
        `apply_chat_template` takes it. Neither is changed.
        """
        network = model.get_base_model() if hasattr(model, "get_base_model") else model
        if getattr(getattr(network, "config", None), "model_type", None) not in MODEL_TYPES:
            raise InputError(f"A {type(network).__name__} cannot be guarded. Give an Idefics3 or LLaVA model.")
        safe, has_prefix = chat.guard_messages(messages, self.guard.prefix, self.detector)
        if not (self.guard.boost and has_prefix):
            yield safe
            return
        require_calibrable(network.config, self.guard.boost.layers, "This model")
        calibration = self._calibration(self.guard.boost)
        with calibration.applied(network):
            yield safe
        if not calibration.has_found_prefix:
            raise InputError(
                "The model never read the safety prefix, so nothing was calibrated. Run it inside the block, on the "
                "messages that the block gives, with the guard's tokenizer and without an earlier cache."
            )

    def reply(self, prompts: Sequence[Prompt], max_tokens: int, sampling: Sampling | None = None) -> list[Reply]:
        if self.detector:  # All in one batch.
            self.detector.scores([image for prompt in prompts for turn in prompt.messages for image in turn.images])
        return super().reply(prompts, max_tokens, sampling)

    def finds_prefix(self, prompt: Prompt) -> bool:
        return bool(find_prefix(torch.tensor([self.encoder.prompt(prompt)]), self._variants).any())

    def attention_on_prefix(self, prompt: Prompt, *, calibrated: bool) -> list[PrefixAttention]:
        """Layer by layer."""
        calibration = self._calibration(self.guard.boost if calibrated and self.guard.boost else _NO_BOOST)
        calibration.observed = {}
        network = self.load().network
        with self.engine.running(), self._masked_images(), calibration.applied(network):
            ids = torch.tensor([self.encoder.prompt(prompt)], device=network.device)
            network(input_ids=ids, use_cache=False, logits_to_keep=1)
        return list(calibration.observed.values())

    def release(self) -> None:
        super().release()
        if self.detector:
            self.detector.encoder.release()

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        boost = self.guard.boost
        with self._masked_images(), self._calibration(boost).applied(self.network) if boost else nullcontext():
            yield

    def _masked_images(self) -> AbstractContextManager[object]:
        """In place of the base model's hook, which would supply unmasked ones."""
        return self.encoder.soft_tokens.read_by(self.network)

    def _calibration(self, boost: Boost) -> AttentionCalibration:
        return AttentionCalibration(boost, self._variants, self.base_model.images.image_token)


def open_guarded(settings: GuardedModelKind, target: GuardFile) -> GuardedModel:
    guard, path, options = Guard.read(target.path), target.path, settings.model_dump()
    with _resolving(BaseModelRef(guard.model, path, "model")) as name:
        base = open_model(LanguageModelKind(**options), name)
        if not isinstance(base, VisionLanguageModel):
            raise InputError(f"{base.name} is no vision-language model.")
    if not guard.masking:
        return GuardedModel(base, guard, None)
    del options["image_splitting"]
    with _resolving(BaseModelRef(guard.masking.encoder, path, "encoder")) as name:
        encoder = open_image_text(ImageTextKind(**options), name)
        if not encoder.source or encoder.source.weights_fingerprint != guard.masking.encoder_fingerprint:
            raise InputError(f"{encoder.name} has other weights than those that the threshold was set for.")
    return GuardedModel(base, guard, Detector(guard.masking, encoder))


@contextmanager
def _resolving(named: BaseModelRef) -> Iterator[str]:
    name = named.find()
    try:
        yield name
    except InputError as error:
        raise InputError(f"{named.file}, {named.key}: {error} {named.if_moved}") from None
