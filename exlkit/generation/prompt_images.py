"""Where a prompt's images lie among its tokens."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import EncodedImage


class ImageSource(Protocol):
    token_id: int
    rope_sections: tuple[int, ...]

    def encode(self, source: object) -> EncodedImage: ...

    def close(self) -> None: ...


class PromptImages:
    """The prompt's image tokens take the images' rows, in order."""

    def __init__(
        self, tokens: list[int], images: Sequence[EncodedImage], source: ImageSource, seconds: float
    ) -> None:
        self.seconds = seconds
        self._places = np.flatnonzero(np.array(tokens) == source.token_id)
        self._rows = np.concatenate([image.rows for image in images])
        # The cache knows an image's positions by its content, never by the token that all share.
        self._keys = list(tokens)
        owners = (image.key for image in images for _ in image.rows)
        for place, key in zip(self._places.tolist(), owners, strict=True):
            self._keys[place] = key
        self._sections = source.rope_sections
        self._positions = self._lay_out(images) if self._sections else None

    def cache_keys(self, tokens: list[int]) -> list[int]:
        known = min(int(self._places[-1]) + 1, len(tokens))
        return self._keys[:known] + tokens[known:]

    def embeddings(
        self, start: int, end: int
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]] | None:
        first, last = self._places.searchsorted([start, end])
        return (self._places[first:last] - start, self._rows[first:last]) if first < last else None

    def positions(self, start: int, end: int) -> NDArray[np.int32] | None:
        if self._positions is None:
            return None
        indexes, last = np.arange(start, end), len(self._positions) - 1
        by_axis = (
            self._positions[np.minimum(indexes, last)] + np.maximum(indexes - last, 0)[:, None]
        )
        return np.repeat(by_axis, self._sections, axis=1).astype(np.int32)

    def _lay_out(self, images: Sequence[EncodedImage]) -> NDArray[np.int64]:
        """M-RoPE's time, height and width, up to the first token after the last image.

        Text has the same position on all three axes, and goes on from the image's longer side.
        """
        parts, index, position, row = [], 0, 0, 0
        for image in images:
            text = int(self._places[row]) - index
            parts.append(np.arange(position, position + text)[:, None].repeat(3, axis=1))
            parts.append(position + text + np.indices((1, *image.grid)).reshape(3, -1).T)
            index, row = index + text + len(image.rows), row + len(image.rows)
            position += text + max(image.grid)
        return np.concatenate([*parts, np.full((1, 3), position)])
