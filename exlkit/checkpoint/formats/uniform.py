"""What GPTQ, AWQ and compressed-tensors share: one width for a linear, and float scales."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.formats.quantized import QuantizedWeight
from exlkit.checkpoint.tensors import Tensors, to_float32


def read_scales(tensors: Tensors, name: str) -> NDArray[np.float16]:
    """Read scales of any float type as float16, which is what the kernels take."""
    scales = tensors.read(name)
    if scales.dtype == np.float16:
        return scales
    with np.errstate(over="ignore"):
        return to_float32(scales).astype(np.float16)


def from_group_index(
    words: NDArray[np.uint32],
    bits: int,
    scales: NDArray[np.float16],
    zeros: NDArray[np.uint8] | None,
    group_of: NDArray[Any],
) -> QuantizedWeight:
    """Describe a linear whose codes are in input order, given the group of each input.

    `scales` and `zeros` are [groups, outputs]. Groups that no input belongs to are dropped.
    """
    order = np.argsort(group_of, kind="stable")
    used_groups, sizes = np.unique(group_of, return_counts=True)
    if zeros is not None:
        zeros = np.ascontiguousarray(zeros[used_groups])
        if (zeros == 1 << (bits - 1)).all():
            zeros = None
    return QuantizedWeight(
        outputs=words.shape[1],
        words=words,
        inputs=order.astype(np.int32),
        offsets=order.astype(np.int64) * bits,
        group_bits=np.full(len(used_groups), bits, np.int32),
        group_sizes=sizes.astype(np.int32),
        scales=np.ascontiguousarray(scales[used_groups]),
        zeros=zeros,
    )
