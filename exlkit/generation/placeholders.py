"""Matches the image placeholders in a prompt with the images that they stand for."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from exlkit.backends.protocol import EncodedImage
from exlkit.generation.prompt_images import ImageSource, PromptImages
from exlkit.text.table import TokenTable
from exlkit.util.errors import PromptTooLongError, RequestError


class ImagePlaceholders:
    """The placeholder of one model, which a prompt has once for each image."""

    def __init__(self, source: ImageSource, table: TokenTable, context: int) -> None:
        self.token_id = source.token_id
        # A tokenizer that lacks the token is reported when the first image is encoded.
        self.spelling = table.spelling(source.token_id) or "\0"
        self._source = source
        self._context = context

    def encode_images(self, sources: Sequence[Any]) -> "UnplacedImages":
        """Run the vision tower on each image, but stop once those so far fill the context."""
        began = time.perf_counter()
        images: list[EncodedImage] = []
        tokens = 0
        for source in sources:
            if tokens >= self._context:
                raise PromptTooLongError(
                    f"The first {len(images)} of the prompt's {len(sources)} images have {tokens} "
                    f"tokens, and the context is {self._context}. Send fewer, or load with a "
                    "larger context (-l).",
                    tokens=tokens,
                    limit=self._context - 1,
                )
            images.append(self._source.encode(source))
            tokens += len(images[-1].rows)
        return UnplacedImages(images, self._source, self.spelling, time.perf_counter() - began)

    def stray_error(self) -> RequestError:
        """Return the error for a prompt that has the placeholder and no image."""
        return RequestError(
            f"The prompt has the placeholder {self.spelling} with no image. "
            'Remove it, and give a message a part like {"type": "image", "image": PATH}.'
        )


@dataclass(frozen=True, slots=True)
class UnplacedImages:
    """A prompt's images, once they are encoded and before the prompt is tokenised."""

    images: list[EncodedImage]
    source: ImageSource
    placeholder: str
    seconds: float  # that they took to encode

    def expand_chat(self, template_source: str | None, text: str) -> str:
        """Replace the one placeholder that a template writes for an image with all its tokens."""
        count = text.count(self.placeholder)
        if count != len(self.images):
            raise RequestError(
                f"The template in {template_source} wrote {count} image placeholders for "
                f"{len(self.images)} images, so the model would not see them all. Many templates "
                "take images only from user messages."
            )
        return self._expand(text)

    def expand_raw(self, text: str) -> str:
        """Replace each placeholder in a raw prompt with all the tokens of its image."""
        count = text.count(self.placeholder)
        if count != len(self.images):
            raise RequestError(
                f"images has {len(self.images)} items, and the prompt has {count} of the "
                f"placeholder {self.placeholder}. Write it once for each item."
            )
        return self._expand(text)

    def place(self, tokens: list[int]) -> PromptImages | None:
        """Return where the images lie among a prompt's tokens, which have one for each row."""
        if not self.images:
            return None
        indexes = np.flatnonzero(np.array(tokens) == self.source.token_id)
        lengths = [len(image.rows) for image in self.images]
        advice = "Pass the ids that Model.encode gives for the text and these images."
        if len(indexes) != sum(lengths):
            raise RequestError(
                f"The images have {sum(lengths)} tokens, and the prompt has {len(indexes)} of "
                f"the placeholder {self.placeholder}. {advice}"
            )
        # M-RoPE gives positions to an image as one block.
        blocks = np.split(indexes, np.cumsum(lengths)[:-1])
        if self.source.rope_sections and any((np.diff(block) != 1).any() for block in blocks):
            raise RequestError(f"The prompt has other tokens among those of an image. {advice}")
        return PromptImages(tokens, self.images, self.source, self.seconds)

    def _expand(self, text: str) -> str:
        before_first, *after_each = text.split(self.placeholder)
        pieces = [image.text + after for image, after in zip(self.images, after_each, strict=True)]
        return before_first + "".join(pieces)
