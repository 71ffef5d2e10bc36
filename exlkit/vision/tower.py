"""transformers' vision tower and projector, without its language model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.tensors import FLOATS, to_float32
from exlkit.checkpoint.vision import Vision, tower_names
from exlkit.util.errors import CheckpointError, RequestError, is_out_of_gpu_memory
from exlkit.util.extras import import_extra
from exlkit.util.task_thread import TaskThread
from exlkit.vision.images import INSTALL
from exlkit.vision.processor import load_processor

Rows = NDArray[np.float32]
Grid = tuple[int, int]

# A list of frames does not say how fast it plays. This is the rate at which Qwen samples a video.
_FRAMES_PER_SECOND = 2
# Parts of the names that transformers gives to the language model's parameters.
_TEXT_PARTS = ("language_model.", "text_model.", "lm_head.")


class DeviceLimitError(Exception):
    """An image overflowed the GPU's 16-bit numbers or its memory, and the CPU may still manage."""


class Tower:
    """Turns an image into the embeddings of its tokens: in FP32 on the CPU, or in FP16 on a GPU."""

    def __init__(
        self, checkpoint: Checkpoint, vision: Vision, options: Mapping[str, Any], device: str
    ) -> None:
        self._torch = import_extra("torch", "An image", INSTALL)
        transformers = import_extra("transformers", "An image", INSTALL)
        self._kind = vision.kind
        self._device = device
        self._dtype = self._torch.float32 if device == "cpu" else self._torch.float16
        with _silenced(transformers):
            self._processor = load_processor(transformers, checkpoint.folder, options)
            model = self._load(transformers, checkpoint, vision)
        with self._on_device():
            self._model = model.to(device)
        # torch keeps a cuBLAS workspace of up to 32 MiB for each thread that multiplies on a GPU.
        # The threads of a busy server would fill memory that no plan has counted.
        self._thread = None if device == "cpu" else TaskThread("exlkit vision tower")

    def encode(self, image: Any, max_tokens: int) -> tuple[Rows, Grid]:
        """Return a row for each of the image's tokens, and the height and width of its grid.

        The grid counts tokens for Qwen and tiles for Idefics3. For LLaVA it is (0, 0).
        Raises `DeviceLimitError` only on a GPU.
        """
        inputs, grid = self._preprocess(image, max_tokens)
        return self._run(inputs), grid

    def encode_video(
        self, frames: Sequence[Any], max_tokens: int
    ) -> tuple[Rows, Grid, tuple[int, ...]]:
        """Return the rows of a video for Qwen, the grid of one frame, and M-RoPE's times.

        Qwen joins successive frames into one grid, and its tower attends only within a grid. So
        they are encoded one at a time, and a video needs no more memory than an image.
        """
        config = self._model.config.vision_config
        depth = config.temporal_patch_size
        frames = [*frames, *[frames[-1]] * (-len(frames) % depth)]
        grid_count = len(frames) // depth
        _, grid = self._preprocess(frames[0], max_tokens)
        tokens = grid_count * grid[0] * grid[1]
        if tokens > max_tokens:
            raise RequestError(
                f"A video takes {tokens} tokens, and the context is {max_tokens}. Use fewer or "
                "smaller frames, or set max_pixels in image_options."
            )
        rows = [
            self._run(self._preprocess_frames(frames[start : start + depth], max_tokens))
            for start in range(0, len(frames), depth)
        ]
        # Qwen2-VL counts the grids, and Qwen2.5-VL counts the seconds.
        step = 1.0
        if self._kind == "qwen2_5_vl":
            step = config.tokens_per_second * depth / _FRAMES_PER_SECOND
        return np.concatenate(rows), grid, tuple(int(index * step) for index in range(grid_count))

    def _run(self, inputs: dict[str, Any]) -> Rows:
        if self._thread is None:
            return self._forward(inputs)
        return self._thread.submit(partial(self._forward, inputs)).result()

    def _forward(self, inputs: dict[str, Any]) -> Rows:
        with self._torch.inference_mode(), self._on_device():
            inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
            inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
            features = self._model.get_image_features(**inputs, return_dict=True).pooler_output
            parts = [part.reshape(-1, part.shape[-1]).cpu() for part in features]
        rows: Rows = self._torch.cat(parts).float().numpy()
        if self._device != "cpu" and not np.isfinite(rows).all():
            raise DeviceLimitError("its numbers overflowed FP16")
        return rows

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Make the tower's GPU the thread's current one, by which torch picks its kernels."""
        is_gpu = self._device.startswith("cuda")
        try:
            with self._torch.cuda.device(self._device) if is_gpu else nullcontext():
                yield
        except RuntimeError as error:
            if self._device == "cpu" or not is_out_of_gpu_memory(error):
                raise
            raise DeviceLimitError("the GPU ran out of memory") from None

    def _preprocess(self, image: Any, max_tokens: int) -> tuple[dict[str, Any], Grid]:
        """Return the tower's inputs and the image's grid."""
        size = f"{image.width} x {image.height}"
        extra = {"return_row_col_info": True} if self._kind == "idefics3" else {}
        try:
            inputs = dict(self._processor(images=[image], return_tensors="pt", **extra))
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise RequestError(f"An image of {size} cannot be used: {error}") from None

        if self._kind == "idefics3":
            tile_rows = int(inputs.pop("rows")[0][0])
            tile_columns = int(inputs.pop("cols")[0][0])
            return inputs, (tile_rows, tile_columns)
        if "image_grid_thw" not in inputs:
            return inputs, (0, 0)
        merge = self._model.config.vision_config.spatial_merge_size
        _, height, width = (int(patches) // merge for patches in inputs["image_grid_thw"][0])
        if height * width > max_tokens:  # Encoding it would take minutes, for nothing.
            raise RequestError(
                f"An image of {size} takes {height * width} tokens, and the context is "
                f"{max_tokens}. Scale it down, or set max_pixels in image_options."
            )
        return inputs, (height, width)

    def _preprocess_frames(self, frames: Sequence[Any], max_tokens: int) -> dict[str, Any]:
        """Return the tower's inputs for the frames of one grid.

        A patch is [colour, time, pixel], and the image processor repeats its image at every time.
        """
        inputs = [self._preprocess(frame, max_tokens)[0] for frame in frames]
        patch_count = len(inputs[0]["pixel_values"])
        by_time = [
            frame["pixel_values"].reshape(patch_count, 3, len(frames), -1)[:, :, 0]
            for frame in inputs
        ]
        return {**inputs[0], "pixel_values": self._torch.stack(by_time, dim=2).flatten(1)}

    def _load(self, transformers: Any, checkpoint: Checkpoint, vision: Vision) -> Any:
        """Return transformers' whole model, with a language model that has no layers.

        This goes through `from_pretrained`, which knows the tensor names of every release.
        """
        tensors = checkpoint.weights.tensors
        state = {
            name: self._torch.from_numpy(to_float32(tensors.read(name))).to(self._dtype)
            for name in tower_names(tensors.entries)
            if tensors.entries[name].dtype in FLOATS
        }
        values = {**checkpoint.whole_config.values, "model_type": vision.kind}
        values.pop("quantization_config", None)
        try:
            config = transformers.AutoConfig.for_model(**values)
            config.text_config.num_hidden_layers = 0
            config.text_config.vocab_size = 1
            config.text_config.pad_token_id = None
            config.text_config.quantization_config = None
            model, report = getattr(transformers, vision.name).from_pretrained(
                None,
                config=config,
                state_dict=state,
                dtype=self._dtype,
                output_loading_info=True,
            )
        except Exception as error:  # Its validators have errors of their own.
            raise CheckpointError(
                f"The vision tower in {checkpoint.folder} does not load: {error}"
            ) from error
        # transformers fills whatever is missing with random numbers.
        missing = [name for name in sorted(report["missing_keys"]) if not _is_text_part(name)]
        if missing:
            raise CheckpointError(
                f"The weights in {checkpoint.folder} lack {len(missing)} float tensors of the "
                f"vision tower, such as {missing[0]}. Use a checkpoint with a whole float tower."
            )
        return model.eval()


def _is_text_part(parameter_name: str) -> bool:
    return any(part in parameter_name for part in _TEXT_PARTS)


@contextmanager
def _silenced(transformers: Any) -> Iterator[None]:
    """Turn off transformers' messages and bars, which would call the language model missing."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
