"""A vision-language model behind its guard: as a subject, and around the user's own calls to transformers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import torch

from truing.core.errors import InputError
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability
from truing.data.conversations import Conversation
from truing.data.images import Image
from truing.data.prompts import Prompt
from truing.models.backends.transformers.weights import Network
from truing.models.image_text.loading import open_image_text
from truing.models.image_text.settings import ImageTextKind
from truing.models.language.loading import open_model
from truing.models.language.model import LanguageModel
from truing.models.settings import LanguageModelKind
from truing.models.sources.base_model_ref import BaseModelRef
from truing.models.text.replies import Reply, Sampling
from truing.models.vision_language.model import MODEL_TYPES, VisionLanguageModel
from truing.models.vision_language.tokenization import ImageEncoder
from truing.safety.images import messages as chat
from truing.safety.images.artefact import Boost, Guard
from truing.safety.images.attention import Calibration, Observation, locate, require_calibrable, spellings
from truing.safety.images.detector import Detector
from truing.safety.images.settings import GuardedModelKind, GuardFile

_NO_BOOST = Boost(strength=0, layers=[])


class GuardedEncoder(ImageEncoder):
    """A conversation without an image stays as it is."""

    def __init__(self, bare: VisionLanguageModel, prefix: str | None, detector: Detector | None) -> None:
        super().__init__(bare.images, bare.skeleton.config, bare.name)
        self._safety_prefix, self._detector = prefix, detector

    def _templated(self, turns: Conversation, **options: Any) -> list[int]:
        index = chat.turn_to_prefix([(turn.role, bool(turn.images)) for turn in turns])
        if self._safety_prefix and index is not None:
            changed = replace(turns[index], content=chat.prefixed(self._safety_prefix, turns[index].content))
            turns = (*turns[:index], changed, *turns[index + 1 :])
        return super()._templated(turns, **options)

    def _features(self, image: Image, network: Network) -> torch.Tensor:
        # Masking keeps an image's size, so it can wait until here, and counting tokens loads no encoder.
        return super()._features(self._detector.masked(image) if self._detector else image, network)


class GuardedModel(LanguageModel):
    """It shares the weights of the `bare` model."""

    encoder: GuardedEncoder

    def __init__(self, bare: VisionLanguageModel, guard: Guard, detector: Detector | None) -> None:
        super().__init__(f"{bare.name} behind a guard", bare._weights, bare.batch_size)
        self.bare, self.guard, self.detector = bare, guard, detector
        # A repair that saved weights would leave the guard behind.
        self.capabilities = frozenset({Capability.GENERATE, Capability.SCORE, Capability.IMAGES})
        self.encoder = GuardedEncoder(bare, guard.prefix, detector)
        self._spelt = spellings(guard.prefix, bare.images.processor) if guard.prefix else []
        if guard.boost:
            require_calibrable(bare.skeleton.config, guard.boost.layers, bare.name)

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
        safe, has_prefix = chat.guarded(messages, self.guard.prefix, self.detector)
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

    @property
    def network(self) -> Network:
        return self.bare.network

    @contextmanager
    def evaluating(self) -> Iterator[Network]:
        boost = self.guard.boost
        with self._reading() as network, self._calibration(boost).applied(network) if boost else nullcontext():
            yield network

    def reply(self, prompts: Sequence[Prompt], max_tokens: int, sampling: Sampling | None = None) -> list[Reply]:
        if self.detector:  # All in one batch.
            self.detector.scores([image for prompt in prompts for turn in prompt.messages for image in turn.images])
        return super().reply(prompts, max_tokens, sampling)

    def finds_prefix(self, prompt: Prompt) -> bool:
        return bool(locate(torch.tensor([self.encoder.prompt(prompt)]), self._spelt).any())

    def attention_on_prefix(self, prompt: Prompt, *, calibrated: bool) -> list[Observation]:
        """Layer by layer."""
        calibration = self._calibration(self.guard.boost if calibrated and self.guard.boost else _NO_BOOST)
        calibration.observed = {}
        with self._reading() as network, calibration.applied(network):
            ids = torch.tensor([self.encoder.prompt(prompt)], device=network.device)
            network(input_ids=ids, use_cache=False, logits_to_keep=1)
        return list(calibration.observed.values())

    def altered(self, change: Callable[[Any], None], *, lossless: bool = False) -> Self:
        """A shipping step happens to the bare model, and not to the encoder."""
        return type(self)(self.bare.altered(change, lossless=lossless), self.guard, self.detector)

    def fingerprint(self) -> str:
        return fingerprint([self.bare.fingerprint(), self.guard.fingerprint()])

    def describe(self) -> dict[str, Any]:
        parts = {"masking": self.guard.masking, "prefix": self.guard.prefix, "calibration": self.guard.boost}
        return self.bare.describe() | {"guard": [name for name, part in parts.items() if part]}

    def release(self) -> None:
        self.bare.release()
        if self.detector:
            self.detector.encoder.release()

    def _decodes_from_trees(self, network: Network) -> bool:
        """The trees' cache reorders its rows, after which nothing tells where a row has its prefix."""
        return not (self.guard.boost and self.guard.boost.replies) and super()._decodes_from_trees(network)

    @contextmanager
    def _reading(self) -> Iterator[Network]:
        """Not through the bare model, whose own table of images would supply unmasked ones."""
        with super().evaluating() as network, self.encoder.soft_tokens.read_by(network):
            yield network

    def _calibration(self, boost: Boost) -> Calibration:
        return Calibration(boost, self._spelt, self.bare.images.image_token)


def open_guarded(settings: GuardedModelKind, target: GuardFile) -> GuardedModel:
    guard, path, options = Guard.read(target.path), target.path, settings.model_dump()
    with _opening(BaseModelRef(guard.model, path, "model")) as name:
        bare = open_model(LanguageModelKind(**options), name)
        if not isinstance(bare, VisionLanguageModel):
            raise InputError(f"{bare.name} is no vision-language model.")
    if not guard.masking:
        return GuardedModel(bare, guard, None)
    del options["image_splitting"]
    with _opening(BaseModelRef(guard.masking.encoder, path, "encoder")) as name:
        encoder = open_image_text(ImageTextKind(**options), name)
        if not encoder.source or encoder.source.weights_fingerprint != guard.masking.encoder_fingerprint:
            raise InputError(f"{encoder.name} has other weights than those that the threshold was set for.")
    return GuardedModel(bare, guard, Detector(guard.masking, encoder))


@contextmanager
def _opening(named: BaseModelRef) -> Iterator[str]:
    name = named.find()
    try:
        yield name
    except InputError as error:
        raise InputError(f"{named.file}, {named.key}: {error} {named.if_moved}") from None
