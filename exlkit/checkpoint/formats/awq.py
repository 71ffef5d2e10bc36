"""AWQ linears in the GEMM layout. docs/models.md describes the format."""

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.formats.gptq import read_scales
from exlkit.checkpoint.formats.quantized import QuantizedWeight, unpack_rows
from exlkit.checkpoint.tensors import FLOATS, Tensors

# A word holds 8 neighbouring outputs, and output i is in this nibble.
_NIBBLE_OF = [0, 4, 1, 5, 2, 6, 3, 7]


def check(tensors: Tensors, module: str, outputs: int, inputs: int) -> None:
    groups, _ = tensors.check(f"{module}.scales", FLOATS, None, outputs)
    if inputs % groups or inputs % 8 or outputs % 8:
        raise tensors.damaged(f"{module}.scales", f"does not divide {inputs} inputs evenly")
    tensors.check(f"{module}.qweight", ["I32"], inputs, outputs // 8)
    tensors.check(f"{module}.qzeros", ["I32"], groups, outputs // 8)


def read(tensors: Tensors, module: str, outputs: int, inputs: int) -> QuantizedWeight:
    scales = read_scales(tensors, module)
    groups = len(scales)
    zeros = unpack_rows(tensors.read_words(f"{module}.qzeros"), 4).reshape(groups, -1, 8)
    return QuantizedWeight(
        outputs=outputs,
        words=_pack_along_inputs(tensors.read_words(f"{module}.qweight")),
        inputs=np.arange(inputs, dtype=np.int32),
        offsets=np.arange(inputs, dtype=np.int64) * 4,
        group_bits=np.full(groups, 4, np.int32),
        group_sizes=np.full(groups, inputs // groups, np.int32),
        scales=scales,
        zeros=np.ascontiguousarray(zeros[:, :, _NIBBLE_OF].reshape(groups, outputs)),
    )


def _pack_along_inputs(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Transposes each 8 x 8 square of nibbles in place, by swapping ever smaller corners."""
    columns = words.shape[1]
    for size, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        halves = words.reshape(-1, 2, size, columns)
        upper, lower = halves[:, 0], halves[:, 1]
        difference = ((upper >> 4 * size) ^ lower) & np.uint32(mask)
        lower ^= difference
        upper ^= difference << 4 * size
    by_output = words.reshape(-1, 8, columns)[:, _NIBBLE_OF]
    return np.ascontiguousarray(by_output.transpose(0, 2, 1)).reshape(-1, 8 * columns)
