"""EXL2 linears. docs/formats.md describes the format."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.formats.quantized import QuantizedWeight, pack_rows, unpack_rows
from exlkit.checkpoint.formats.reader import Format, StoredLinear
from exlkit.checkpoint.tensors import Tensors
from exlkit.util.errors import short_repr

FORMAT: Format = "exl2"
SUFFIXES: tuple[str, ...] = ("q_weight", "q_scale", "q_scale_max", "q_groups", "q_invperm")
WIDTHS = (2, 3, 4, 5, 6, 8)
_SCALE_BITS = 4


def padded(outputs: int) -> int:
    """Return the number of columns that are stored for so many outputs, a multiple of 32."""
    return -(-outputs // 32) * 32


def recognizes(linear: StoredLinear) -> bool:
    return f"{linear.module}.q_weight" in linear.tensors


def check(linear: StoredLinear) -> None:
    tensors, module = linear.tensors, linear.module
    columns = padded(linear.outputs)
    tensors.check(f"{module}.q_invperm", ["I32"], linear.inputs)
    tensors.check(f"{module}.q_weight", ["I32"], None, columns)
    groups, _ = tensors.check(f"{module}.q_scale", ["I32"], None, columns // 8)
    tensors.check(f"{module}.q_scale_max", ["F16"], groups)
    tensors.check(f"{module}.q_groups", ["I16"], 2 * groups)


def count_groups(linear: StoredLinear) -> int:
    return linear.tensors.entries[f"{linear.module}.q_scale"].shape[0]


def read(linear: StoredLinear) -> QuantizedWeight:
    tensors, module = linear.tensors, linear.module
    group_bits, group_sizes = read_groups(tensors, module)
    widths = np.repeat(group_bits, group_sizes).astype(np.int64)
    return QuantizedWeight(
        outputs=linear.outputs,
        words=tensors.read_words(f"{module}.q_weight"),
        inputs=read_order(tensors, module),
        offsets=np.cumsum(widths) - widths,
        group_bits=group_bits,
        group_sizes=group_sizes,
        scales=scale_steps(tensors.read(f"{module}.q_scale_max")),
        scale_codes=unpack_rows(tensors.read_words(f"{module}.q_scale"), _SCALE_BITS),
        zeros=None,
        half_precision=True,
    )


def read_groups(tensors: Tensors, module: str) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return each group's bits and its number of inputs, which follows from its rows of words."""
    name = f"{module}.q_groups"
    table = tensors.read(name).view(np.uint16).astype(np.int64)
    bits = table[0::2]
    first_rows = table[1::2]
    if not np.isin(bits, WIDTHS).all():
        raise tensors.damaged(name, f"has widths {short_repr(sorted(set(bits.tolist())))}")
    rows = np.diff(first_rows, append=tensors.entries[f"{module}.q_weight"].shape[0])
    sizes, spare_bits = np.divmod(rows * 32, bits)
    (inputs,) = tensors.entries[f"{module}.q_invperm"].shape
    if first_rows[0] != 0 or (rows <= 0).any() or spare_bits.any() or sizes.sum() != inputs:
        raise tensors.damaged(name, f"does not divide q_weight into {inputs} inputs")
    return bits.astype(np.int32), sizes.astype(np.int32)


def read_order(tensors: Tensors, module: str) -> NDArray[np.int32]:
    """Return the input that is stored at each position."""
    positions = tensors.read(f"{module}.q_invperm")
    order = np.argsort(positions)
    if not np.array_equal(positions[order], np.arange(len(order))):
        raise tensors.damaged(f"{module}.q_invperm", "is not a permutation")
    return order.astype(np.int32)


def scale_steps(largest: NDArray[np.float16]) -> NDArray[np.float16]:
    """Return the 16 scales that each group can have, given its largest.

    Both roundings to float16 are part of the format.
    """
    squares = np.arange(1, 17, dtype=np.float32) ** 2
    with np.errstate(over="ignore", invalid="ignore"):
        unit = (largest.astype(np.float32) / 256).astype(np.float16)
        return (unit.astype(np.float32)[:, None] * squares).astype(np.float16)


def stored_form(
    words: NDArray[np.uint32],
    group_bits: NDArray[Any],
    group_sizes: NDArray[Any],
    scale_codes: NDArray[Any],
    largest_scales: NDArray[np.float16],
    positions: NDArray[Any],
) -> dict[str, NDArray[Any]]:
    """Return the tensors that a file holds for a linear, by suffix."""
    rows = group_bits * group_sizes // 32
    first_rows = np.cumsum(rows) - rows
    table = np.stack([group_bits, first_rows], axis=1)
    return {
        "q_weight": words.view(np.int32),
        "q_scale": pack_rows(scale_codes, _SCALE_BITS).view(np.int32),
        "q_scale_max": largest_scales,
        "q_groups": table.astype(np.uint16).view(np.int16).ravel(),
        "q_invperm": positions.astype(np.int32),
    }
