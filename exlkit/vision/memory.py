"""Estimates the GPU memory that a vision tower needs, from its config and its tensors' shapes."""

import math
from collections.abc import Mapping
from typing import Any

from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.vision import tower_names
from exlkit.util.files import JsonObject
from exlkit.vision.processor import read_processor_config

# On a GPU the tower's numbers have 16 bits.
_VALUE_BYTES = 2
# How many copies of a patch's hidden state, and of its MLP's inner state, a layer holds at once.
# The first figure allows for Qwen, which rotates its queries and keys in float32.
_HIDDEN_COPIES = 16
_MLP_COPIES = 4
# A pixel has three colours and a mask of 64 bits, and these are copied as padding is removed.
_VALUES_PER_PIXEL = 16
# transformers' default for Qwen, where the processor's file gives no limit.
_QWEN_MAX_PIXELS = 28 * 28 * 1280


def gpu_bytes(checkpoint: Checkpoint, image_options: Mapping[str, Any], context: int) -> int:
    """Return the bytes for the tower's weights and for encoding the largest image it can be given.

    Attention is taken to need no matrix of scores, which holds for torch's fused GPU kernels.
    """
    assert checkpoint.vision is not None
    entries = checkpoint.weights.tensors.entries
    shapes = {name: entries[name].shape for name in tower_names(entries)}
    weight_values = sum(math.prod(shape) for shape in shapes.values())

    # Each layer has one first MLP matrix, of [inner size, hidden size].
    mlp_names = ("mlp.fc1.weight", "mlp.up_proj.weight")
    mlps = [shape for name, shape in shapes.items() if name.endswith(mlp_names) and len(shape) == 2]
    inner_size, hidden_size = max(mlps, default=(0, 0))
    values_per_patch = _HIDDEN_COPIES * hidden_size + _MLP_COPIES * inner_size
    # The patch embedding is a convolution, whose last two sizes are a patch's height and width.
    patch_areas = [shape[-1] * shape[-2] for shape in shapes.values() if len(shape) >= 4]
    values_per_patch += _VALUES_PER_PIXEL * max(patch_areas, default=0)
    if checkpoint.vision.kind.startswith("llava"):  # It keeps every layer's output, to pick one.
        values_per_patch += len(mlps) * hidden_size

    config = read_processor_config(checkpoint.folder)
    config = JsonObject(config.source, {**config.values, **image_options})
    if checkpoint.vision.kind.startswith("qwen"):
        patches = _most_qwen_patches(config, context)
    else:
        positions = [shape[0] for name, shape in shapes.items() if "position_embedding." in name]
        patches = _most_tiles(checkpoint.vision.kind, config) * max(positions, default=0)
    return _VALUE_BYTES * (weight_values + patches * values_per_patch)


def _most_qwen_patches(config: JsonObject, context: int) -> int:
    """Qwen keeps an image's shape, up to a number of pixels. One past the context is refused."""
    max_pixels = config.get_object("size").get_positive("longest_edge", _QWEN_MAX_PIXELS)
    max_pixels = config.get_positive("max_pixels", max_pixels)
    patches_per_token = config.get_int("merge_size", 2) ** 2
    patches = int(max_pixels) // config.get_int("patch_size", 14) ** 2
    return min(patches, context * patches_per_token)


def _most_tiles(kind: str, config: JsonObject) -> int:
    """The other families cut an image into tiles of one size, and add the whole as one more."""
    if kind == "idefics3" and config.get_bool("do_image_splitting", True):
        image_edge = config.get_object("size").get_int("longest_edge", 4 * 364)
        tile_edge = config.get_object("max_image_size").get_int("longest_edge", 364)
        return math.ceil(image_edge / tile_edge) ** 2 + 1
    if kind == "llava_next":
        tile_edge = config.get_object("crop_size").get_int("height", 336)
        try:
            areas = [height * width for height, width in config.get_list("image_grid_pinpoints")]
            return math.ceil(max(areas, default=4 * tile_edge**2) / tile_edge**2) + 1
        except (TypeError, ValueError):
            raise config.invalid("image_grid_pinpoints", "a list of [height, width]") from None
    return 1
