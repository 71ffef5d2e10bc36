"""transformers' image processor, vision tower and projector, without its language model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.tensors import FLOATS, to_float32
from exlkit.checkpoint.vision import Vision, tower_names
from exlkit.util.errors import ExlkitError, did_you_mean
from exlkit.util.extras import import_extra
from exlkit.util.files import JsonObject
from exlkit.vision.images import INSTALL

_TEXT_PARTS = ("language_model.", "text_model.", "lm_head.")


class Tower:
    """Runs on the CPU, in float32."""

    def __init__(self, checkpoint: Checkpoint, vision: Vision, options: Mapping[str, Any]) -> None:
        self._torch = import_extra("torch", "An image", INSTALL)
        transformers = import_extra("transformers", "An image", INSTALL)
        self._kind = vision.kind
        with _quiet(transformers):
            self._processor = _processor(transformers, checkpoint, options)
            self._model = self._load(transformers, checkpoint, vision)

    def encode(self, image: Any, most_rows: int) -> tuple[NDArray[np.float32], tuple[int, int]]:
        """A row for each of the image's tokens, and its grid: of tokens for Qwen, or of tiles."""
        extra = {"return_row_col_info": True} if self._kind == "idefics3" else {}
        try:
            inputs = dict(self._processor(images=[image], return_tensors="pt", **extra))
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise ExlkitError(
                f"An image of {image.width} x {image.height} cannot be used: {error}"
            ) from None
        grid = (0, 0)
        if self._kind == "idefics3":
            grid = int(inputs.pop("rows")[0][0]), int(inputs.pop("cols")[0][0])
        elif "image_grid_thw" in inputs:
            merge = self._model.config.vision_config.spatial_merge_size
            _, height, width = (int(size) // merge for size in inputs["image_grid_thw"][0])
            grid = height, width
            if height * width > most_rows:  # encoding it would take minutes, for nothing
                raise ExlkitError(
                    f"An image of {image.width} x {image.height} takes {height * width} tokens, "
                    f"and the context is {most_rows}. Scale it down, or set max_pixels in "
                    "image_options."
                )
        with self._torch.inference_mode():
            features = self._model.get_image_features(**inputs, return_dict=True).pooler_output
        rows = self._torch.cat([part.reshape(-1, part.shape[-1]) for part in features])
        return rows.float().numpy(), grid

    def _load(self, transformers: Any, checkpoint: Checkpoint, vision: Vision) -> Any:
        """Through from_pretrained, which knows each release's tensor names, with no text layers."""
        tensors, values = checkpoint.weights.tensors, dict(checkpoint.whole_config.values)
        values.pop("quantization_config", None)
        state = {
            name: self._torch.from_numpy(to_float32(tensors.read(name)))
            for name in tower_names(tensors.entries)
            if tensors.entries[name].dtype in FLOATS
        }
        try:
            config = transformers.AutoConfig.for_model(**values | {"model_type": vision.kind})
            text = config.text_config
            text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
            model, report = getattr(transformers, vision.name).from_pretrained(
                None,
                config=config,
                state_dict=state,
                dtype=self._torch.float32,
                output_loading_info=True,
            )
        except Exception as error:  # its validators have errors of their own
            raise ExlkitError(
                f"The vision tower in {checkpoint.folder} does not load: {error}"
            ) from error
        # Whatever is missing was filled with random numbers.
        if missing := sorted(
            k for k in report["missing_keys"] if not any(p in k for p in _TEXT_PARTS)
        ):
            raise ExlkitError(
                f"The weights in {checkpoint.folder} lack {len(missing)} float tensors of the "
                f"vision tower, such as {missing[0]}. Use a checkpoint with a whole float tower."
            )
        return model.eval()


def _processor(transformers: Any, checkpoint: Checkpoint, options: Mapping[str, Any]) -> Any:
    """The PIL one, which needs no torchvision."""
    file = JsonObject.read_if_present(checkpoint.folder / "processor_config.json").get_object(
        "image_processor"
    )
    if not file.values:
        file = JsonObject.read(checkpoint.folder / "preprocessor_config.json")
    name = file.get_str("image_processor_type").removesuffix("Fast").removesuffix("Pil")
    kind = getattr(transformers, name.replace("Qwen2_5_VL", "Qwen2VL") + "Pil", None)
    if kind is None or not name.endswith("ImageProcessor"):
        raise file.invalid("image_processor_type", "one that transformers has")
    known = {*kind.valid_kwargs.__annotations__, *file.values}
    for key in options.keys() - known:
        raise ExlkitError(
            f"image_options has {key}, which {name} lacks. {did_you_mean(key, known)}"
        )
    try:
        return kind.from_dict({**file.values, **options})
    except (ValueError, TypeError) as error:
        raise ExlkitError(f"{file.source}, with image_options, cannot be used: {error}") from None


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """It would report the language model as missing."""
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
