"""Rounds a float matrix to EXL2 or GPTQ, with no calibration.

Both are symmetric. Each group of each output tries a few scales and keeps the one with the least
squared error.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.formats import exl2, gptq
from exlkit.checkpoint.formats.quantized import pack_columns

Floats = NDArray[np.float32]

# Clipping a group's peak a little buys a finer step, which matters most at few bits.
_CLIPPING = {2: (1.0, 0.8, 0.6), 3: (1.0, 0.9, 0.8), 4: (1.0, 0.93, 0.86), 8: (1.0,)}


def round_to_gptq(weight: Floats, bits: int, group_size: int) -> dict[str, NDArray[Any]]:
    """Return the GPTQ tensors, by suffix, for a weight of [outputs, inputs]."""
    words = []
    scales = []
    for group in _groups(weight, group_size, len(weight)):
        fitting = _fitting_scale(group, bits)
        tried = np.stack([fitting * share for share in _CLIPPING[bits]]).astype(np.float16)
        best = tried[_least_error(group, bits, tried), np.arange(len(fitting))]
        scales.append(best)
        words.append(_packed(group, bits, best))
    group_of = np.arange(weight.shape[1]) // group_size
    zeros = np.full((len(scales), len(weight)), 1 << (bits - 1), np.uint8)
    return gptq.stored_form(np.concatenate(words), bits, np.stack(scales), zeros, group_of)


def round_to_exl2(weight: Floats, bits: int, group_size: int) -> dict[str, NDArray[Any]]:
    """Return the EXL2 tensors, by suffix, for a weight of [outputs, inputs]."""
    words = []
    sizes = []
    scale_codes = []
    largest = []
    for group in _groups(weight, group_size, exl2.padded(len(weight))):
        fitting = _fitting_scale(group, bits)
        # A 256th of the largest scale is rounded to float16. Choose one that this cannot shrink.
        unit = np.float16(fitting.max() / 256)
        if np.float32(unit) * 256 < fitting.max():
            unit = np.nextafter(unit, np.float16(np.inf))
        largest.append(np.float32(unit) * 256)
        (steps,) = exl2.scale_steps(np.array(largest[-1:], np.float16))
        # Try the least of the 16 steps that clips nothing, and one or two below it.
        covering = np.searchsorted(steps.astype(np.float32), fitting)
        steps_down = np.arange(3 if bits < 4 else 2)[:, None]
        tried = np.clip(covering - steps_down, 0, 15)
        best = tried[_least_error(group, bits, steps[tried]), np.arange(len(fitting))]
        scale_codes.append(best)
        sizes.append(len(group))
        words.append(_packed(group, bits, steps[best]))
    return exl2.stored_form(
        np.concatenate(words),
        np.full(len(sizes), bits),
        np.array(sizes),
        np.stack(scale_codes),
        np.array(largest, np.float16),
        np.arange(weight.shape[1]),
    )


def _groups(weight: Floats, size: int, columns: int) -> Iterable[Floats]:
    """Yield each group as [inputs, columns], with zeros in any columns past the outputs."""
    for start in range(0, weight.shape[1], size):
        part = weight[:, start : start + size].T
        group = np.zeros((len(part), columns), np.float32)
        group[:, : len(weight)] = part
        yield group


def _fitting_scale(group: Floats, bits: int) -> Floats:
    """Return each column's least scale that keeps every error within half a step.

    The two sides differ, since there is one more code below 0 than above it.
    """
    middle = 1 << (bits - 1)
    scale: Floats = np.maximum(
        group.max(axis=0) / (middle - 0.5), group.min(axis=0) / -(middle + 0.5)
    )
    return scale


def _signed_codes(group: Floats, bits: int, scales: NDArray[np.float16]) -> Floats:
    middle = 1 << (bits - 1)
    divisors = np.where(scales > 0, scales.astype(np.float32), np.float32(np.inf))
    codes: Floats = np.rint(group / divisors)
    return np.clip(codes, -middle, middle - 1, out=codes)


def _least_error(group: Floats, bits: int, tried: NDArray[np.float16]) -> NDArray[np.intp]:
    """Return, for each column, the row of the scales in `tried` that rounds it best."""
    errors = []
    for scales in tried:
        error = _signed_codes(group, bits, scales) * scales.astype(np.float32) - group
        errors.append(np.einsum("kn,kn->n", error, error))
    best: NDArray[np.intp] = np.argmin(errors, axis=0)
    return best


def _packed(group: Floats, bits: int, scales: NDArray[np.float16]) -> NDArray[np.uint32]:
    zero_point = 1 << (bits - 1)
    return pack_columns(_signed_codes(group, bits, scales) + zero_point, bits)
