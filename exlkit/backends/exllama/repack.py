"""Turns AWQ, and GPTQ of up to 4 bits, into the one kind that exllamav2 reads, exactly."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.formats import gptq
from exlkit.checkpoint.formats.quantized import QuantizedWeight, pack_columns, read_fields


def as_four_bit_gptq(weight: QuantizedWeight) -> dict[str, NDArray[Any]]:
    """The tensors of a v1 linear, by suffix.

    v1 stores a zero point less one, so it cannot hold 0. Such a group is mirrored instead:
    scale * (q - 0) = -scale * ((15 - q) - 15).
    """
    bits, inputs = int(weight.group_bits[0]), len(weight.inputs)
    group_of = np.empty(inputs, np.int32)
    group_of[weight.inputs] = np.repeat(np.arange(len(weight.group_sizes)), weight.group_sizes)
    words, scales, zeros = weight.words, weight.scales, weight.zeros
    if zeros is None:
        zeros = np.full(scales.shape, 1 << bits - 1, np.uint8)
    mirrored = zeros == 0
    if bits != 4 or mirrored.any():
        codes = read_fields(words, np.arange(inputs, dtype=np.int64) * bits, bits)
        codes ^= (mirrored * np.uint8(15))[group_of]
        words = pack_columns(codes, 4)
        scales, zeros = np.where(mirrored, -scales, scales), np.where(mirrored, np.uint8(15), zeros)
    stored = gptq.stored_form(words, 4, scales, zeros, group_of)
    if (
        np.diff(group_of) >= 0
    ).all():  # given one, the kernels gather even inputs that are in order
        del stored["g_idx"]
    return stored
