"""Conversations with images as tokens: the processor's template, with each image's placeholders made soft."""

from functools import partial
from typing import Any

import torch

from truing.core.errors import InputError
from truing.data.images import Image
from truing.data.messages import Conversation
from truing.models.nn.soft_tokens import SoftTokens
from truing.models.text.tokenization import Encoder, context_of
from truing.models.vision_language.features import ImageReader


class ImageEncoder(Encoder):
    def __init__(self, reader: ImageReader, config: Any, name: str) -> None:
        super().__init__(reader.processor.tokenizer, context_of(config), name)
        if not (reader.processor.chat_template or self.has_template):
            raise InputError(f"{name} has no chat template to place images by. Save it with its processor.")
        self.has_template = True
        self.soft_tokens = SoftTokens()
        self._reader = reader

    def _stored_template(self, *, has_tools: bool = False) -> str:
        template = self._reader.processor.chat_template or super()._stored_template(has_tools=has_tools)
        return template["default"] if isinstance(template, dict) else template

    def _refuse_images(self, turns: Conversation, place: str) -> None:
        pass

    def _templated(self, turns: Conversation, **options: Any) -> list[int]:
        messages = [
            message | {"content": [{"type": "image"}] * len(turn.images) + [_text_part(turn.content)]}
            for turn, message in zip(turns, self._messages(turns), strict=True)
        ]
        ids = self._tokenizer.apply_chat_template(messages, **self._tools(turns), **options)
        images = [image for turn in turns for image in turn.images]
        if ids.count(self._reader.image_token) != len(images):
            raise InputError(f"The chat template of {self.name} does not place each image once. Mend the template.")
        whole = [] if ids[: len(self.bos_ids)] == self.bos_ids else list(self.bos_ids)
        for token in ids:
            whole += self._image_tokens(images.pop(0)) if token == self._reader.image_token else [token]
        return whole

    def _image_tokens(self, image: Image) -> list[int]:
        layout, placeholder = self._reader.layout(image), self._reader.image_token
        features = partial(self._features, image)
        soft = iter(self.soft_tokens.add(f"image {image.digest}", layout.count(placeholder), features))
        return [next(soft) if token == placeholder else token for token in layout]

    def _features(self, image: Image, network: Any) -> torch.Tensor:
        return self._reader.features(image, network)


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
