"""Reads a checkpoint's projections into the extension's matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.cpu._native import Matrix, Runtime
from exlkit.checkpoint.adapters import Adapter
from exlkit.checkpoint.formats.quantized import QuantizedWeight
from exlkit.checkpoint.weights import Weights
from exlkit.families.decoder import Projection


def pack(
    runtime: Runtime,
    weight: QuantizedWeight | NDArray[Any],
    bias: NDArray[np.float32] | None = None,
    as_int8: bool = False,
) -> Matrix:
    """Lay out a weight for the runtime's kernels. `as_int8` rounds a float weight to 8 bits."""
    if not isinstance(weight, QuantizedWeight):
        return runtime.float_matrix(weight, as_int8, bias)
    return runtime.quantized_matrix(
        words=weight.words,
        offsets=weight.offsets,
        inputs=weight.inputs,
        group_bits=weight.group_bits,
        group_sizes=weight.group_sizes,
        scales=weight.scales.view(np.uint16),
        zeros=None if _is_symmetric(weight) else weight.zeros,
        outputs=weight.outputs,
        bias=bias,
    )


def _is_symmetric(weight: QuantizedWeight) -> bool:
    """Return whether every zero point is the middle code, so that none needs to be kept or read."""
    if weight.zeros is None:
        return True
    middles = 1 << (weight.group_bits - 1)
    return bool((weight.zeros[:, : weight.outputs] == middles[:, None]).all())


class MatrixLoader:
    """Loads projections, each with the updates of the LoRA adapters that change it.

    An adapter's number in the extension is its index in `adapters`.
    """

    def __init__(self, runtime: Runtime, weights: Weights, adapters: Sequence[Adapter]) -> None:
        self._runtime = runtime
        self._weights = weights
        self._adapters = adapters

    def load(self, projection: Projection, as_int8: bool = False) -> Matrix:
        """Read and pack one projection. `as_int8` rounds a float weight to 8 bits."""
        name = projection.name
        matrix = pack(self._runtime, self._weights.read(name), self._weights.bias(name), as_int8)
        for number, adapter in enumerate(self._adapters):
            if name in adapter.ranks:
                update = adapter.read(name)
                down, down_scale = self._pack_as_halves(update.a)
                up, up_scale = self._pack_as_halves(update.b)
                matrix.set_update(number, down, up, down_scale * up_scale)
        return matrix

    def _pack_as_halves(self, values: NDArray[np.float32]) -> tuple[Matrix, float]:
        """Return a float16 matrix, which halves the bytes to read, and the scale that it lacks.

        The scale is a power of two, chosen so that the values neither overflow nor underflow.
        """
        _, exponent = np.frexp(np.abs(values).max())
        halves = np.ascontiguousarray(np.ldexp(values, -exponent), np.float16)
        return pack(self._runtime, halves), 2.0 ** int(exponent)
