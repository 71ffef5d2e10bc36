"""Linears in compressed-tensors' "pack-quantized" format. docs/formats.md describes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.formats.quantized import QuantizedWeight, unpack_rows, words_for
from exlkit.checkpoint.formats.reader import Format, StoredLinear
from exlkit.checkpoint.formats.settings import COMPRESSED_TENSORS_WIDTHS
from exlkit.checkpoint.formats.uniform import from_group_index, read_scales
from exlkit.checkpoint.tensors import FLOATS
from exlkit.util.errors import CheckpointError

FORMAT: Format = "compressed-tensors"
SUFFIXES: tuple[str, ...] = (
    "weight_packed",
    "weight_scale",
    "weight_zero_point",
    "weight_g_idx",
    "weight_shape",
)


def recognizes(linear: StoredLinear) -> bool:
    return f"{linear.module}.weight_packed" in linear.tensors


def check(linear: StoredLinear) -> int:
    tensors, module = linear.tensors, linear.module
    _, words = tensors.check(f"{module}.weight_packed", ["I32"], linear.outputs, None)
    widths = [bits for bits in COMPRESSED_TENSORS_WIDTHS if words_for(linear.inputs, bits) == words]
    if not widths:
        fault = f"has {words} words a row, which is not {linear.inputs} inputs at 4 or 8 bits"
        raise tensors.damaged(f"{module}.weight_packed", fault)
    bits = widths[0]
    _, groups = tensors.check(f"{module}.weight_scale", FLOATS, linear.outputs, None)
    if f"{module}.weight_zero_point" in tensors:
        zero_words = words_for(linear.outputs, bits)
        tensors.check(f"{module}.weight_zero_point", ["I32"], zero_words, groups)
    elif linear.settings.needs_zero_points:
        raise CheckpointError(
            f"{linear.settings.source} in {tensors.folder} says that the weights are asymmetric, "
            f"but {module} has no weight_zero_point. Some versions of compressed-tensors lost "
            "them: quantise the model again with a newer one."
        )
    if f"{module}.weight_g_idx" in tensors:
        tensors.check(f"{module}.weight_g_idx", ["I32", "I64"], linear.inputs)
    return bits


def count_groups(linear: StoredLinear) -> int:
    return linear.tensors.entries[f"{linear.module}.weight_scale"].shape[1]


def read(linear: StoredLinear) -> QuantizedWeight:
    tensors, module = linear.tensors, linear.module
    bits = check(linear)
    # Every tensor is the transpose of its GPTQ counterpart.
    words = np.ascontiguousarray(tensors.read_words(f"{module}.weight_packed").T)
    scales = read_scales(tensors, f"{module}.weight_scale").T
    zeros = None
    if f"{module}.weight_zero_point" in tensors:
        packed_zeros = tensors.read_words(f"{module}.weight_zero_point").T
        zeros = unpack_rows(packed_zeros, bits)[:, : linear.outputs]
    group_of = _read_group_index(linear, groups=len(scales))
    return from_group_index(words, bits, scales, zeros, group_of)


def _read_group_index(linear: StoredLinear, groups: int) -> NDArray[Any]:
    """Return the group of each input."""
    tensors, module = linear.tensors, linear.module
    name = f"{module}.weight_g_idx"
    if name in tensors:
        group_of = tensors.read(name)
        # An index that was never filled in holds -1, and means that the inputs are in order.
        if (group_of != -1).any():
            if group_of.min() < 0 or group_of.max() >= groups:
                raise tensors.damaged(name, f"names a group outside its {groups}")
            return group_of
    for size in (*linear.settings.group_sizes, linear.inputs):
        if -(-linear.inputs // size) == groups:
            return np.arange(linear.inputs) // size
    fault = f"has {groups} groups, which no stated group_size makes of {linear.inputs} inputs"
    raise tensors.damaged(f"{module}.weight_scale", fault)
