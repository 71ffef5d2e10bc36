"""Matches the image placeholders in a prompt with the images that they stand for."""

from collections.abc import Sequence
from typing import Any

from exlkit.backends.protocol import EncodedImage
from exlkit.generation.prompt_images import ImageSource
from exlkit.text.table import TokenTable
from exlkit.util.errors import PromptTooLongError, RequestError


class ImagePlaceholders:
    """Encodes a prompt's images, and gives each of their rows a placeholder token."""

    def __init__(self, source: ImageSource, table: TokenTable, context: int) -> None:
        self.source = source
        # A tokenizer that lacks the token is reported when the first image is encoded.
        self.spelling = table.spelling(source.token_id) or "\0"
        self._context = context

    def encode_images(self, sources: Sequence[Any]) -> list[EncodedImage]:
        """Run the vision tower on each image, but stop once those so far fill the context."""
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
            images.append(self.source.encode(source))
            tokens += len(images[-1].rows)
        return images

    def expand(self, template_source: str | None, images: Sequence[EncodedImage], text: str) -> str:
        """Replace the one placeholder that a template writes for an image with all its tokens."""
        before_first, *after_each = text.split(self.spelling)
        if len(after_each) != len(images):
            raise RequestError(
                f"The template in {template_source} wrote {len(after_each)} image placeholders "
                f"for {len(images)} images, so the model would not see them all. Many templates "
                "take images only from user messages."
            )
        pieces = [image.text + after for image, after in zip(images, after_each, strict=True)]
        return before_first + "".join(pieces)

    def stray_error(self) -> RequestError:
        return RequestError(
            f"The prompt has the placeholder {self.spelling} with no image. "
            'Remove it, and give a message a part like {"type": "image", "image": PATH}.'
        )
