"""EXL2 linears. docs/models.md describes the format."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.formats.quantized import QuantizedWeight, pack_rows, unpack_rows
from exlkit.checkpoint.tensors import Tensors
from exlkit.util.errors import short_repr

WIDTHS = (2, 3, 4, 5, 6, 8)
SUFFIXES = ("q_weight", "q_scale", "q_scale_max", "q_groups", "q_invperm")


def padded(outputs: int) -> int:
    return -(-outputs // 32) * 32


def check(tensors: Tensors, module: str, outputs: int, inputs: int) -> None:
    tensors.check(f"{module}.q_invperm", ["I32"], inputs)
    tensors.check(f"{module}.q_weight", ["I32"], None, padded(outputs))
    groups, _ = tensors.check(f"{module}.q_scale", ["I32"], None, padded(outputs) // 8)
    tensors.check(f"{module}.q_scale_max", ["F16"], groups)
    tensors.check(f"{module}.q_groups", ["I16"], 2 * groups)


def read_groups(tensors: Tensors, module: str) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Each group's width and size. A size is not stored, but follows from the group's rows."""
    name = f"{module}.q_groups"
    table = tensors.read(name).view(np.uint16).astype(np.int64)
    bits, first_rows = table[0::2], table[1::2]
    if not np.isin(bits, WIDTHS).all():
        raise tensors.damaged(name, f"has widths {short_repr(sorted(set(bits.tolist())))}")
    rows = np.diff(first_rows, append=tensors.entries[f"{module}.q_weight"].shape[0])
    sizes, spare = np.divmod(rows * 32, bits)
    (inputs,) = tensors.entries[f"{module}.q_invperm"].shape
    if first_rows[0] != 0 or (rows <= 0).any() or spare.any() or sizes.sum() != inputs:
        raise tensors.damaged(name, f"does not divide q_weight into {inputs} inputs")
    return bits.astype(np.int32), sizes.astype(np.int32)


def read_order(tensors: Tensors, module: str) -> NDArray[np.int32]:
    """The input at each stored position."""
    positions = tensors.read(f"{module}.q_invperm")
    order = np.argsort(positions)
    if not np.array_equal(positions[order], np.arange(len(order))):
        raise tensors.damaged(f"{module}.q_invperm", "is not a permutation")
    return order.astype(np.int32)


def read(tensors: Tensors, module: str, outputs: int) -> QuantizedWeight:
    bits, sizes = read_groups(tensors, module)
    widths = np.repeat(bits, sizes).astype(np.int64)
    steps = scale_steps(tensors.read(f"{module}.q_scale_max"))
    codes = unpack_rows(tensors.read_words(f"{module}.q_scale"), 4)
    return QuantizedWeight(
        outputs=outputs,
        words=tensors.read_words(f"{module}.q_weight"),
        inputs=read_order(tensors, module),
        offsets=np.cumsum(widths) - widths,
        group_bits=bits,
        group_sizes=sizes,
        scales=np.take_along_axis(steps, codes, axis=1),
        zeros=None,
        half_precision=True,
    )


def scale_steps(largest: NDArray[np.float16]) -> NDArray[np.float16]:
    """The 16 scales that each group can have. Both roundings are part of the format."""
    with np.errstate(over="ignore", invalid="ignore"):
        unit = (largest.astype(np.float32) / 256).astype(np.float16).astype(np.float32)
        return (unit[:, None] * np.arange(1, 17, dtype=np.float32) ** 2).astype(np.float16)


def stored_form(
    words: NDArray[np.uint32],
    group_bits: NDArray[Any],
    group_sizes: NDArray[Any],
    scale_codes: NDArray[Any],
    largest_scales: NDArray[np.float16],
    positions: NDArray[Any],
) -> dict[str, NDArray[Any]]:
    """A linear's tensors, by suffix."""
    rows = group_bits * group_sizes // 32
    table = np.stack([group_bits, np.cumsum(rows) - rows], axis=1)
    return {
        "q_weight": words.view(np.int32),
        "q_scale": pack_rows(scale_codes, 4).view(np.int32),
        "q_scale_max": largest_scales,
        "q_groups": table.astype(np.uint16).view(np.int16).ravel(),
        "q_invperm": positions.astype(np.int32),
    }
