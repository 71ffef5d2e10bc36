"""Rewrites weights of 2, 3, 4 or 8 bits, exactly, for exllamav2's 4-bit GPTQ kernel.

That kernel computes scale * (code - zero), with codes of 0 to 15 and zero points of 1 to 16. It is
not told the group size, but takes the least power of two that covers the inputs.

A zero point that is too small is mirrored: s * (q - z) = -s * ((top - q) - (top - z)).

An 8-bit weight becomes two 4-bit ones: s * (q - z) = s * (ql - zl) + 16 * s * (qh - zh). The low
halves and the high halves are stacked along the inputs, and the kernel is given each input twice.

The work is done on the GPU, where a 70B model takes seconds and not minutes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exlkit.backends.exllama.devices import Gpu
from exlkit.backends.exllama.formats import KERNEL_STEP, MAX_EIGHT_BIT_GROUP
from exlkit.backends.exllama.placement import MAX_REPACKED_CODES
from exlkit.checkpoint.formats import awq
from exlkit.checkpoint.formats.quantized import QuantizedWeight
from exlkit.checkpoint.weights import Linear, Weights


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    """A weight on the host, all of one width. Positions are its inputs sorted by group."""

    bits: int
    inputs: NDArray[np.int32]  # [positions]
    group_sizes: NDArray[np.int32]  # [groups]
    scales: NDArray[np.float16]  # [groups, outputs]
    zeros: NDArray[np.uint8]  # [groups, outputs]
    # Unpacks some outputs on a device, as int32 [positions, outputs].
    unpack: Callable[[slice, torch.device], Tensor]
    # The stored words, where the kernel can take them as they are.
    ready_words: NDArray[np.uint32] | None = None

    @property
    def is_in_order(self) -> bool:
        return bool((np.diff(self.inputs) == 1).all())

    @property
    def kernel_group_size(self) -> int | None:
        """The largest power of two that cuts no group in two, if the kernel can step by it."""
        ends = np.cumsum(self.group_sizes).tolist()
        if self.bits == 8:
            size = math.gcd(*ends, MAX_EIGHT_BIT_GROUP)
        else:  # the last group may be short
            size = math.gcd(*ends[:-1], 1 << 16)
        return size if size >= KERNEL_STEP else None


@dataclass(frozen=True, slots=True, kw_only=True)
class FourBitWeight:
    """The kernel's tensors, on a device."""

    words: Tensor  # int32 [rows / 8, outputs]
    zeros: Tensor  # int32 [groups, outputs / 8], each less 1
    scales: Tensor  # float16 [groups, outputs]
    inputs: NDArray[np.int32]  # [rows]: the input that each row multiplies


def read_source(weights: Weights, name: str) -> Source:
    """Read a linear that is quantised in any format but EXL2."""
    linear = weights.linears[name]
    if linear.format == "awq":
        return _awq_source(weights, linear)
    weight = weights.read(name)
    assert isinstance(weight, QuantizedWeight)
    return source_of(weight)


def source_of(weight: QuantizedWeight) -> Source:
    """Describe a weight whose codes are packed along its inputs."""
    bits = int(weight.group_bits[0])
    word_rows = torch.from_numpy(weight.offsets // 32)
    shifts = torch.from_numpy((weight.offsets % 32).astype(np.int32))[:, None]

    def unpack(columns: slice, device: torch.device) -> Tensor:
        words = _upload(weight.words[:, columns].view(np.int32), device)
        rows = word_rows.to(device)
        shift = shifts.to(device)
        codes = words[rows] >> shift
        if 32 % bits:  # a code may go on in the next word, whose bits replace the copied sign
            own_bits = (32 - shift).clamp(max=bits)
            codes &= (1 << own_bits) - 1
            codes |= words[(rows + 1).clamp(max=len(words) - 1)] << own_bits
        return codes & ((1 << bits) - 1)

    scales = weight.column_scales()
    zeros = weight.zeros
    if zeros is None:
        zeros = np.full(scales.shape, 1 << (bits - 1), np.uint8)
    is_ready = bits == 4 and zeros.all() and (np.diff(weight.offsets) == 4).all()
    return Source(
        bits=bits,
        inputs=weight.inputs,
        group_sizes=weight.group_sizes,
        scales=scales,
        zeros=zeros,
        unpack=unpack,
        ready_words=weight.words if is_ready else None,
    )


def _awq_source(weights: Weights, linear: Linear) -> Source:
    """AWQ packs along the outputs. `Weights.read` would transpose that on the host, slowly."""
    scales, zeros = awq.read_groups(weights.tensors, linear.module)
    stored_words = weights.tensors.read_words(f"{linear.module}.qweight").view(np.int32)
    outputs = linear.part or slice(0, linear.outputs)
    shifts = 4 * torch.tensor(awq.NIBBLE_OF, dtype=torch.int32)

    def unpack(columns: slice, device: torch.device) -> Tensor:
        first = (outputs.start + columns.start) // 8
        end = (outputs.start + columns.stop) // 8
        words = _upload(stored_words[:, first:end], device)
        return (words[:, :, None] >> shifts.to(device) & 15).flatten(1)

    return Source(
        bits=4,
        inputs=np.arange(linear.inputs, dtype=np.int32),
        group_sizes=np.full(len(scales), linear.inputs // len(scales), np.int32),
        scales=scales[:, outputs],
        zeros=zeros[:, outputs],
        unpack=unpack,
    )


def repack(source: Source, columns: slice, gpu: Gpu) -> FourBitWeight:
    """Return some outputs of a weight in the kernel's form. It must have a `kernel_group_size`."""
    group_size = source.kernel_group_size
    assert group_size is not None
    device = gpu.device
    positions = len(source.inputs)
    stored_groups = np.repeat(np.arange(len(source.group_sizes)), source.group_sizes)[::group_size]
    scales = _upload(source.scales[stored_groups, columns], device)
    zeros = _upload(source.zeros[stored_groups, columns], device).int()

    is_eight_bit = source.bits == 8
    top = 255 if is_eight_bit else 15
    is_mirrored = _eight_bit_mirrors(zeros) if is_eight_bit else zeros == 0
    zeros = torch.where(is_mirrored, top - zeros, zeros)
    scales = torch.where(is_mirrored, -scales, scales)
    inputs = source.inputs
    if is_eight_bit:
        low_zeros = (zeros - 1) % 16 + 1
        zeros = torch.cat([low_zeros, (zeros - low_zeros) // 16])
        scales = torch.cat([scales, 16 * scales])
        inputs = np.tile(inputs, 2)

    if source.ready_words is not None:
        words = gpu.keep(source.ready_words[:, columns].view(np.int32))
    else:
        width = columns.stop - columns.start
        words = gpu.reserve(len(inputs) // 8, width, dtype=torch.int32)
        group_of = torch.arange(positions, device=device) // group_size
        strip_width = max(8, MAX_REPACKED_CODES // len(inputs) // 8 * 8)
        for first in range(0, width, strip_width):
            end = min(first + strip_width, width)
            codes = source.unpack(slice(columns.start + first, columns.start + end), device)
            codes ^= (is_mirrored[:, first:end].int() * top)[group_of]
            if is_eight_bit:
                codes = torch.cat([codes & 15, codes >> 4])
            words[:, first:end] = _pack_nibbles(codes)
    packed_zeros = gpu.keep(_pack_nibbles((zeros - 1).T).T)
    return FourBitWeight(words=words, zeros=packed_zeros, scales=gpu.keep(scales), inputs=inputs)


def _eight_bit_mirrors(zeros: Tensor) -> Tensor:
    """Choose the 8-bit groups to mirror: all with a zero point under 17, and every other one.

    The two halves of a weight carry opposite offsets. If all groups leant the same way, those would
    cancel only at the end of the kernel's FP16 sum, and the error would be ten times as large.
    """
    is_odd = torch.arange(len(zeros), device=zeros.device)[:, None] % 2 == 1
    return (zeros < 17) | (is_odd & (255 - zeros >= 17))


def _pack_nibbles(codes: Tensor) -> Tensor:
    """Pack each 8 rows of 4-bit codes into a row of words."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=codes.device)[:, None]
    return (codes.reshape(-1, 8, codes.shape[1]) << shifts).sum(dim=1, dtype=torch.int32)


def _upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(device)
