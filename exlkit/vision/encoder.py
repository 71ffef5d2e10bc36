"""Encodes each distinct image once, and says what stands for it in a prompt."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from exlkit.backends.protocol import EncodedImage
from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.vision import Vision
from exlkit.util.errors import ExlkitError
from exlkit.vision.images import open_image
from exlkit.vision.tower import Tower

_KEPT_BYTES = 256 << 20
_FENCE = "<fake_token_around_image>"


class ImageEncoder:
    def __init__(
        self, checkpoint: Checkpoint, vision: Vision, context: int, options: Mapping[str, Any]
    ) -> None:
        self.token_id, self.rope_sections = vision.image_token_id, vision.rope_sections
        self._checkpoint, self._vision, self._context, self._options = (
            checkpoint,
            vision,
            context,
            options,
        )
        self._tower: Tower | None = None
        self._recent: OrderedDict[int, EncodedImage] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, source: object) -> EncodedImage:
        image = open_image(source)
        content = hashlib.sha256(f"{image.size}".encode() + image.tobytes())
        key = -1 - int.from_bytes(content.digest())
        with self._lock:
            self._recent[key] = found = self._recent.pop(key, None) or self._encode(image, key)
            while sum(one.rows.nbytes for one in self._recent.values()) > _KEPT_BYTES:
                self._recent.popitem(last=False)
        return found

    def close(self) -> None:
        self._tower = None
        self._recent = OrderedDict()

    def _encode(self, image: Any, key: int) -> EncodedImage:
        table = self._checkpoint.tokens
        if (token := table.spelling(self.token_id)) not in table.added:
            raise ExlkitError(
                f"config.json gives {self.token_id} as the image token, and the tokenizer files in "
                f"{self._checkpoint.folder} have no such added token."
            )
        assert token is not None
        self._tower = self._tower or Tower(self._checkpoint, self._vision, self._options)
        rows, grid = self._tower.encode(image, self._context)
        is_tiled = self._vision.kind == "idefics3"
        text = _tiles(token, len(rows), *grid) if is_tiled else token * len(rows)
        return EncodedImage(key=key, rows=rows, text=text, grid=grid)


def _tiles(token: str, count: int, rows: int, columns: int) -> str:
    """Idefics3 labels each tile, and ends with the whole image at the size of one."""
    tile = token * (count // (rows * columns + 1))
    lines = [
        "".join(f"{_FENCE}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
        + "\n"
        for row in range(1, rows + 1)
    ]
    return "".join(lines) + "\n" * bool(lines) + f"{_FENCE}<global-img>{tile}{_FENCE}"
