"""Encodes each distinct image once, and says what text stands for it in a prompt."""

import hashlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from exlkit.backends.protocol import EncodedImage
from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.vision import Vision
from exlkit.util.errors import CheckpointError, RequestError
from exlkit.vision.images import open_image_or_video
from exlkit.vision.tower import DeviceLimitError, Grid, Rows, Tower

_CACHE_BYTES = 256 << 20
_TILE_SEPARATOR = "<fake_token_around_image>"

_log = logging.getLogger(__name__)


class ImageEncoder:
    """Loads the vision tower with the first image, and keeps the most recent embeddings.

    Any number of threads may call `encode`. They take turns in the tower. `device` is torch's name
    for where that runs, such as `cuda:0`. An image that a GPU fails at is encoded on the CPU.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        vision: Vision,
        context: int,
        options: Mapping[str, Any],
        device: str = "cpu",
    ) -> None:
        self.token_id = vision.image_token_id
        self.rope_sections = vision.rope_sections
        self._checkpoint = checkpoint
        self._vision = vision
        self._context = context
        self._options = options
        self._device = device
        self._towers: dict[str, Tower] = {}  # By device.
        self._cache: OrderedDict[int, EncodedImage] = OrderedDict()  # The oldest comes first.
        self._lock = threading.Lock()

    def encode(self, source: object) -> EncodedImage:
        """Return the embeddings of an image or a video, as `open_image_or_video` takes them."""
        image = open_image_or_video(source)
        key = _key_of(image)
        with self._lock:
            encoded = self._cache.pop(key, None)
            if encoded is None:
                encoded = self._encode(image, key)
            self._cache[key] = encoded
            while sum(cached.rows.nbytes for cached in self._cache.values()) > _CACHE_BYTES:
                self._cache.popitem(last=False)
        return encoded

    def close(self) -> None:
        """Free the tower and the cached embeddings."""
        self._towers = {}
        self._cache = OrderedDict()

    def _encode(self, image: Any, key: int) -> EncodedImage:
        if isinstance(image, tuple) and not self._vision.kind.startswith("qwen"):
            raise RequestError(
                f"A list of frames is a video, and {self._vision.name} reads none. Give each frame "
                "as an image of its own."
            )
        placeholder = self._placeholder()
        try:
            rows, grid, times = self._run_tower(self._device, image)
        except DeviceLimitError as error:
            _log.warning("Encoding an image on the CPU, which is slow, because %s.", error)
            rows, grid, times = self._run_tower("cpu", image)
        if self._vision.kind == "idefics3":
            text = _tiled_text(placeholder, len(rows), *grid)
        else:
            text = placeholder * len(rows)
        return EncodedImage(key=key, rows=rows, text=text, grid=grid, times=times)

    def _run_tower(self, device: str, image: Any) -> tuple[Rows, Grid, tuple[int, ...]]:
        tower = self._tower_on(device)
        if isinstance(image, tuple):
            return tower.encode_video(image, self._context)
        return *tower.encode(image, self._context), (0,)

    def _tower_on(self, device: str) -> Tower:
        if device not in self._towers:
            self._towers[device] = Tower(self._checkpoint, self._vision, self._options, device)
        return self._towers[device]

    def _placeholder(self) -> str:
        """Return the spelling of the token that stands for each row of an image."""
        table = self._checkpoint.tokens
        spelling = table.spelling(self.token_id)
        if spelling is None or spelling not in table.added:
            raise CheckpointError(
                f"config.json gives {self.token_id} as the image token, and the tokenizer files in "
                f"{self._checkpoint.folder} have no such added token."
            )
        return spelling


def _key_of(image_or_video: Any) -> int:
    """Return a hash of the pixels that is negative, and so never a token id."""
    is_video = isinstance(image_or_video, tuple)
    frames = image_or_video if is_video else (image_or_video,)
    digest = hashlib.sha256(f"{is_video} {frames[0].size}".encode())
    for frame in frames:
        digest.update(frame.tobytes())
    return -1 - int.from_bytes(digest.digest())


def _tiled_text(placeholder: str, token_count: int, tile_rows: int, tile_columns: int) -> str:
    """Return Idefics3's layout: each tile with a label, then the whole image as one more tile."""
    tile = placeholder * (token_count // (tile_rows * tile_columns + 1))
    text = ""
    for row in range(1, tile_rows + 1):
        for column in range(1, tile_columns + 1):
            text += f"{_TILE_SEPARATOR}<row_{row}_col_{column}>{tile}"
        text += "\n"
    if tile_rows > 0:
        text += "\n"
    return f"{text}{_TILE_SEPARATOR}<global-img>{tile}{_TILE_SEPARATOR}"
