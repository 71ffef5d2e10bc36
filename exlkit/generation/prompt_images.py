"""Where a prompt's images lie among its tokens."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import EncodedImage


class ImageSource(Protocol):
    """What generation needs of a model's vision tower."""

    token_id: int  # the placeholder that an image's embeddings replace
    rope_sections: tuple[int, ...]  # RoPE pairs for time, height and width; empty without M-RoPE

    def encode(self, source: object) -> EncodedImage: ...

    def close(self) -> None: ...


class PromptImages:
    """The embeddings of one prompt's images, which its placeholder tokens take in order.

    `seconds` is how long the images took to encode.
    """

    def __init__(
        self, tokens: list[int], images: Sequence[EncodedImage], source: ImageSource, seconds: float
    ) -> None:
        self.seconds = seconds
        self._indexes = np.flatnonzero(np.array(tokens) == source.token_id)
        self._rows = np.concatenate([image.rows for image in images])
        # The cache knows an image's positions by its content, never by the token that all share.
        self._keys = list(tokens)
        row_keys = (image.key for image in images for _ in image.rows)
        for index, key in zip(self._indexes.tolist(), row_keys, strict=True):
            self._keys[index] = key
        self._rope_sections = source.rope_sections
        self._axis_positions = self._lay_out(images) if self._rope_sections else None

    def cache_keys(self, tokens: list[int]) -> list[int]:
        """Return a sequence that starts with this prompt, with images' keys for placeholders."""
        images_end = min(int(self._indexes[-1]) + 1, len(tokens))
        return self._keys[:images_end] + tokens[images_end:]

    def embeddings(
        self, start: int, end: int
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]] | None:
        """Return `Span.embeddings` for positions [start, end), or None if no image lies there."""
        first_row, end_row = self._indexes.searchsorted([start, end])
        if first_row == end_row:
            return None
        return self._indexes[first_row:end_row] - start, self._rows[first_row:end_row]

    def positions(self, start: int, end: int) -> NDArray[np.int32] | None:
        """Return `Span.positions` for positions [start, end), or None without M-RoPE."""
        if self._axis_positions is None:
            return None
        indexes = np.arange(start, end)
        last_laid_out = len(self._axis_positions) - 1
        # Past the layout, all three axes go on by one a token.
        beyond = np.maximum(indexes - last_laid_out, 0)
        by_axis = self._axis_positions[indexes - beyond] + beyond[:, None]
        return np.repeat(by_axis, self._rope_sections, axis=1).astype(np.int32)

    def _lay_out(self, images: Sequence[EncodedImage]) -> NDArray[np.int64]:
        """Return M-RoPE's time, height and width, up to the first token after the last image.

        Text has the same position on all three axes, and goes on from the image's highest.
        """
        parts = []
        index = 0  # into the prompt
        row = 0  # into the images' embeddings
        position = 0
        for image in images:
            text_length = int(self._indexes[row]) - index
            text_positions = np.arange(position, position + text_length)
            parts.append(text_positions[:, None].repeat(3, axis=1))
            position += text_length

            height, width = image.grid
            axes = np.meshgrid(image.times, range(height), range(width), indexing="ij")
            grid_positions = np.stack(axes, axis=-1).reshape(-1, 3)
            parts.append(position + grid_positions)
            position += int(grid_positions.max()) + 1
            index += text_length + len(image.rows)
            row += len(image.rows)
        return np.concatenate([*parts, np.full((1, 3), position)])
