"""exllamav2's vision tower, and the temporary token ids that stand for its images."""

import threading
from collections.abc import Sequence
from typing import Any

from exlkit.compat.tensors import Tensor, as_row
from exlkit.model import Model
from exlkit.util.errors import RequestError, short_repr
from exlkit.util.extras import import_extra

# As in exllamav2, temporary ids start far above any vocabulary, and none is given out twice.
FIRST_TEMPORARY_ID = 1_000_000_000
_next_temporary_id = FIRST_TEMPORARY_ID
_id_lock = threading.Lock()


class Embedding:
    """`ExLlamaV2MMEmbedding`: an image or a video, and the `length` ids from `first_index`.

    It keeps the pixels, by which the model finds the rows that it has made of them.
    """

    def __init__(self, model: Model, pixels: Any, text_alias: str | None) -> None:
        self._pixels = pixels
        self._token_ids = _token_ids_of(model, pixels)
        self.length = len(self._token_ids)
        self.first_index = _take_temporary_ids(self.length)
        self.text_alias = text_alias or f"<$EMB_{self.first_index}$>"
        first_frame = pixels[0] if isinstance(pixels, list) else pixels
        self.metadata = {"original_size": (first_frame.height, first_frame.width)}

    def get_ids(self) -> list[int]:
        """Return the temporary ids, which `Tokenizer.encode` puts in place of the alias."""
        return list(range(self.first_index, self.first_index + self.length))

    def get_ids_tensor(self) -> Tensor:
        """Return the temporary ids with shape (1, n)."""
        return as_row(self.get_ids())


class VisionTower:
    """`ExLlamaV2VisionTower`. It needs no config and no `load`, since the model has the tower.

    `tokenizer` and `embeddings_cpu` make no difference: the rows are always kept on the CPU.
    """

    def get_image_embeddings(
        self,
        model: Model,
        tokenizer: object,
        image: Any,
        text_alias: str | None = None,
        embeddings_cpu: bool = True,
    ) -> Embedding:
        """Encode a PIL image. Raises `RequestError` if the model cannot take it."""
        return Embedding(model, _copy_of(image), text_alias)

    def get_video_embeddings(
        self,
        model: Model,
        tokenizer: object,
        video: Sequence[Any],
        text_alias: str | None = None,
        embeddings_cpu: bool = True,
    ) -> Embedding:
        """Encode a list of PIL images as a video, which only Qwen's models take."""
        if not isinstance(video, list | tuple):
            raise RequestError(f"video is {short_repr(video)}, and should be a list of PIL images.")
        return Embedding(model, [_copy_of(frame) for frame in video], text_alias)


def checked_embeddings(embeddings: object) -> Sequence[Embedding]:
    """Return the argument `embeddings` as a list, which is empty for None."""
    if embeddings is None:
        return []
    if isinstance(embeddings, list | tuple) and all(type(item) is Embedding for item in embeddings):
        return embeddings
    raise RequestError(
        f"embeddings is {short_repr(embeddings)}, and should be a list of what "
        "exlkit.compat.VisionTower returns."
    )


def resolve_temporary_ids(
    input_ids: list[int], embeddings: Sequence[Embedding]
) -> tuple[list[int], list[Any]]:
    """Return a prompt in the model's own ids, and the value of the option `images` for it."""
    by_first_id = {embedding.first_index: embedding for embedding in embeddings}
    token_ids: list[int] = []
    images = []
    while (index := len(token_ids)) < len(input_ids):
        token = input_ids[index]
        if not isinstance(token, int) or token < FIRST_TEMPORARY_ID:
            token_ids.append(token)
            continue
        embedding = by_first_id.get(token)
        if embedding is None or input_ids[index : index + embedding.length] != embedding.get_ids():
            raise RequestError(
                f"input_ids has an image's id at position {index}, and the image is cut short or "
                "is not in embeddings. Keep all its ids, and give the job its embedding."
            )
        token_ids += embedding._token_ids
        images.append(embedding._pixels)
    return token_ids, images


def _copy_of(image: object) -> Any:
    """Return a copy of a PIL image, so that its owner may change or close it."""
    pillow = import_extra("PIL.Image", "An image", '".[vision]"')
    if not isinstance(image, pillow.Image):
        raise RequestError(f"An image is {short_repr(image)}, and should be a PIL image.")
    return image.copy()


def _token_ids_of(model: Model, pixels: Any) -> list[int]:
    """Run the tower, and return the tokens that stand for an image or a video in a prompt."""
    text = ""  # with which a model that takes no images says so itself
    if model.info.image_token_id is not None:
        text = model.tokenizer.id_to_token(model.info.image_token_id) or ""
    # exllamav2 counts the marks around one of Qwen's images as part of it.
    if model.info.architecture.startswith("Qwen"):
        text = f"<|vision_start|>{text}<|vision_end|>"
    bos_length = len(model.tokenizer.encode(""))
    return model.encode(text, images=[pixels])[bos_length:]


def _take_temporary_ids(count: int) -> int:
    """Set aside some ids, and return the first."""
    global _next_temporary_id
    with _id_lock:
        first = _next_temporary_id
        _next_temporary_id += count
    return first
