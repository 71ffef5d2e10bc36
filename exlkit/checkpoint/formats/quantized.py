"""The one description of a quantised linear that every format is read into, and bit packing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, kw_only=True)
class QuantizedWeight:
    """A matrix in which weight = scale * (code - zero), with a scale and a zero for each group.

    Each column of `words` is a little-endian bit stream of one output's codes, and columns from
    `outputs` on are padding. A position is an input's place when the inputs are sorted by group.
    """

    outputs: int
    words: NDArray[np.uint32]  # [rows, columns]
    inputs: NDArray[np.int32]  # [positions]: the input at each position
    offsets: NDArray[np.int64]  # [positions]: the first bit of its code
    group_bits: NDArray[np.int32]  # [groups]
    group_sizes: NDArray[np.int32]  # [groups]
    scales: NDArray[np.float16]  # [groups, columns], or [groups, 16] if there are scale codes
    scale_codes: NDArray[np.uint8] | None = None  # [groups, columns]: indices into `scales`
    zeros: NDArray[np.uint8] | None  # [groups, columns]; None is 2^(bits - 1) throughout
    half_precision: bool = False  # EXL2 defines its weights as rounded to float16

    def codes(self) -> NDArray[np.uint8]:
        """Unpack the codes, as [positions, columns]."""
        widths = np.repeat(self.group_bits, self.group_sizes)
        return read_fields(self.words, self.offsets, widths)

    def column_scales(self) -> NDArray[np.float16]:
        """Return the scales as [groups, columns], however they are held."""
        if self.scale_codes is None:
            return self.scales
        return np.take_along_axis(self.scales, self.scale_codes, axis=1)

    def select(self, outputs: slice) -> "QuantizedWeight":
        """Return a copy that has only these outputs."""
        return self._with_columns(lambda array: np.ascontiguousarray(array[:, outputs]))

    def permute_outputs(self, order: NDArray[np.int32]) -> "QuantizedWeight":
        """Return a copy that has all the outputs in this order, and no padding."""
        return self._with_columns(lambda array: array.take(order, axis=1))

    def _with_columns(self, pick: Callable[[NDArray[Any]], NDArray[Any]]) -> "QuantizedWeight":
        words = pick(self.words)
        zeros = None if self.zeros is None else pick(self.zeros)
        picked = replace(self, outputs=words.shape[1], words=words, zeros=zeros)
        if self.scale_codes is None:
            return replace(picked, scales=pick(self.scales))
        return replace(picked, scale_codes=pick(self.scale_codes))

    def decode(self) -> NDArray[np.float32]:
        """Return the float matrix that this stands for, as [outputs, inputs]."""
        zeros = (1 << (self.group_bits - 1))[:, None] if self.zeros is None else self.zeros
        stored = self.codes().astype(np.float32)
        stored -= np.repeat(zeros.astype(np.float32), self.group_sizes, axis=0)
        stored *= np.repeat(self.column_scales().astype(np.float32), self.group_sizes, axis=0)
        weight = np.empty((self.outputs, len(self.inputs)), np.float32)
        weight[:, self.inputs] = stored[:, : self.outputs].T
        return weight.astype(np.float16).astype(np.float32) if self.half_precision else weight


def words_for(count: int, bits: int) -> int:
    """Return how many 32-bit words a bit stream of `count` codes takes."""
    return -(-count * bits // 32)


def read_fields(
    words: NDArray[np.uint32], offsets: NDArray[np.int64], bits: NDArray[np.int32] | int
) -> NDArray[np.uint8]:
    """Return the fields that start at the bits `offsets` of each column's bit stream."""
    rows = offsets // 32
    shifts = (offsets % 32).astype(np.uint32)[:, None]
    widths = np.broadcast_to(bits, offsets.shape)[:, None]
    fields: NDArray[np.uint8] = (words[rows] >> shifts).astype(np.uint8)
    straddling = np.flatnonzero(shifts + widths > 32)
    high_bits = words[rows[straddling] + 1] << (32 - shifts[straddling])
    fields[straddling] |= high_bits.astype(np.uint8)
    fields &= ((1 << widths) - 1).astype(np.uint8)
    return fields


def pack_columns(codes: NDArray[Any], bits: int) -> NDArray[np.uint32]:
    """Pack each column into a bit stream, padding its last word with zeros."""
    count, columns = codes.shape
    words = np.zeros((-(-count // 32) * bits, columns), np.uint32)
    for index in range(min(32, count)):  # 32 codes fill `bits` words, and then the pattern repeats
        row, shift = divmod(index * bits, 32)
        values = codes[index::32].astype(np.uint32)
        words[row::bits][: len(values)] |= values << shift
        if shift + bits > 32:
            words[row + 1 :: bits][: len(values)] |= values >> (32 - shift)
    return words[: words_for(count, bits)]


def pack_rows(codes: NDArray[Any], bits: int) -> NDArray[np.uint32]:
    """Pack each row into a bit stream, padding its last word with zeros."""
    return np.ascontiguousarray(pack_columns(codes.T, bits).T)


def unpack_rows(words: NDArray[np.uint32], bits: int) -> NDArray[np.uint8]:
    """Return all the whole fields in each row's bit stream."""
    offsets = np.arange(words.shape[1] * 32 // bits, dtype=np.int64) * bits
    return np.ascontiguousarray(read_fields(np.ascontiguousarray(words.T), offsets, bits).T)
