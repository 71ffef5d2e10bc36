"""AWQ linears in the GEMM layout. docs/formats.md describes it."""

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.formats.quantized import QuantizedWeight, unpack_rows
from exlkit.checkpoint.formats.reader import Format, StoredLinear
from exlkit.checkpoint.formats.uniform import read_scales
from exlkit.checkpoint.tensors import FLOATS, Tensors

FORMAT: Format = "awq"
SUFFIXES: tuple[str, ...] = ("qweight", "qzeros", "scales")
BITS = 4
# A word holds 8 neighbouring outputs, and output i is in this nibble.
NIBBLE_OF = [0, 4, 1, 5, 2, 6, 3, 7]


def recognizes(linear: StoredLinear) -> bool:
    """Tell AWQ from GPTQ, whose tensors have the same names, by the config or by their shape."""
    entry = linear.tensors.entries.get(f"{linear.module}.qweight")
    if entry is None:
        return False
    return linear.settings.layout == "gemm" or entry.shape == (linear.inputs, linear.outputs // 8)


def check(linear: StoredLinear) -> int:
    tensors, module = linear.tensors, linear.module
    groups, _ = tensors.check(f"{module}.scales", FLOATS, None, linear.outputs)
    if linear.inputs % groups or linear.inputs % 8 or linear.outputs % 8:
        raise tensors.damaged(f"{module}.scales", f"does not divide {linear.inputs} inputs evenly")
    tensors.check(f"{module}.qweight", ["I32"], linear.inputs, linear.outputs // 8)
    tensors.check(f"{module}.qzeros", ["I32"], groups, linear.outputs // 8)
    return BITS


def count_groups(linear: StoredLinear) -> int:
    return linear.tensors.entries[f"{linear.module}.scales"].shape[0]


def read(linear: StoredLinear) -> QuantizedWeight:
    tensors, module = linear.tensors, linear.module
    scales, zeros = read_groups(tensors, module)
    groups = len(scales)
    return QuantizedWeight(
        outputs=linear.outputs,
        words=_pack_along_inputs(tensors.read_words(f"{module}.qweight")),
        inputs=np.arange(linear.inputs, dtype=np.int32),
        offsets=np.arange(linear.inputs, dtype=np.int64) * BITS,
        group_bits=np.full(groups, BITS, np.int32),
        group_sizes=np.full(groups, linear.inputs // groups, np.int32),
        scales=scales,
        zeros=zeros,
    )


def read_groups(tensors: Tensors, module: str) -> tuple[NDArray[np.float16], NDArray[np.uint8]]:
    """Return the scales and the zero points, each as [groups, outputs]."""
    scales = read_scales(tensors, f"{module}.scales")
    nibbles = unpack_rows(tensors.read_words(f"{module}.qzeros"), BITS).reshape(len(scales), -1, 8)
    return scales, np.ascontiguousarray(nibbles[:, :, NIBBLE_OF].reshape(scales.shape))


def _pack_along_inputs(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Turn words of 8 outputs into words of 8 inputs, as GPTQ has them, overwriting `words`.

    Each 8 x 8 square of nibbles is transposed by swapping ever smaller corners.
    """
    columns = words.shape[1]
    for size, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        halves = words.reshape(-1, 2, size, columns)
        upper = halves[:, 0]
        lower = halves[:, 1]
        shift = BITS * size
        difference = ((upper >> shift) ^ lower) & np.uint32(mask)
        lower ^= difference
        upper ^= difference << shift
    by_output = words.reshape(-1, 8, columns)[:, NIBBLE_OF]
    return np.ascontiguousarray(by_output.transpose(0, 2, 1)).reshape(-1, 8 * columns)
