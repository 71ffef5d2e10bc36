"""Reads a checkpoint's projections into the extension's matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.cpu._native import Matrix, Runtime
from exlkit.checkpoint.adapters import Adapter, LowRank
from exlkit.checkpoint.formats.quantized import QuantizedWeight
from exlkit.checkpoint.weights import Weights
from exlkit.families.decoder import Mlp, Projection


def pack(
    runtime: Runtime,
    weight: QuantizedWeight | NDArray[Any],
    bias: NDArray[np.float32] | None = None,
    as_int8: bool = False,
) -> Matrix:
    """Lay out a weight for the runtime's kernels. `as_int8` rounds a float weight to 8 bits."""
    if not isinstance(weight, QuantizedWeight):
        return runtime.float_matrix(weight, as_int8, bias)
    return pack_in_turn(runtime, [(weight, bias)])[0]


def pack_in_turn(
    runtime: Runtime, weights: Sequence[tuple[QuantizedWeight, NDArray[np.float32] | None]]
) -> list[Matrix]:
    """Lay out weights and their biases for a product that reads a strip of each in turn."""
    fields = [
        (
            weight.words,
            weight.offsets,
            weight.inputs,
            weight.group_bits,
            weight.group_sizes,
            weight.scales.view(np.uint16),
            None if _is_symmetric(weight) else weight.zeros,
            weight.scale_codes,
            weight.outputs,
            bias,
        )
        for weight, bias in weights
    ]
    return runtime.quantized_matrices(fields)


def _is_symmetric(weight: QuantizedWeight) -> bool:
    """Return whether every zero point is the middle code, so that none needs to be kept or read."""
    if weight.zeros is None:
        return True
    middles = 1 << (weight.group_bits - 1)
    return bool((weight.zeros[:, : weight.outputs] == middles[:, None]).all())


@dataclass(frozen=True, slots=True)
class _Linear:
    """A projection that has been read, and not yet packed."""

    weight: QuantizedWeight | NDArray[Any]
    bias: NDArray[np.float32] | None
    updates: dict[int, LowRank]  # by the adapter's number

    def with_outputs_in(self, order: NDArray[np.int32] | None) -> "_Linear":
        """Return the linear whose output i is this one's output order[i]. None changes nothing."""
        if order is None:
            return self
        weight = self.weight
        if isinstance(weight, QuantizedWeight):
            weight = weight.permute_outputs(order)
        else:
            weight = weight[order]
        bias = None if self.bias is None else self.bias[order]
        updates = {number: replace(old, b=old.b[order]) for number, old in self.updates.items()}
        return _Linear(weight, bias, updates)

    def with_inputs_by_group(self) -> tuple["_Linear", NDArray[np.int32] | None]:
        """Return the linear that takes its inputs sorted by group, and their order.

        The order is None if this linear takes them so already.
        """
        weight = self.weight
        if not isinstance(weight, QuantizedWeight):
            return self, None
        order = weight.inputs
        in_order = np.arange(len(order), dtype=np.int32)
        if np.array_equal(order, in_order):
            return self, None
        updates = {number: replace(old, a=old.a[:, order]) for number, old in self.updates.items()}
        return _Linear(replace(weight, inputs=in_order), self.bias, updates), order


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
        return self._pack(self._read(projection), as_int8)

    def load_mlp(self, mlp: Mlp) -> tuple[Matrix | None, Matrix, Matrix]:
        """Read and pack an MLP's gate, up and down projections.

        The first two give their outputs sorted by the third's groups. That spares every token a
        permutation of the widest row in the layer.
        """
        down, order = self._load_in_group_order(mlp.down)

        def read(projection: Projection) -> _Linear:
            return self._read(projection).with_outputs_in(order)

        if mlp.gate is None:
            return None, self._pack(read(mlp.up)), down
        if self._is_float(mlp.gate) or self._is_float(mlp.up):
            return self._pack(read(mlp.gate)), self._pack(read(mlp.up)), down
        # A gated product reads each strip of the up projection before the gate's.
        up, gate = self._pack_in_turn([read(mlp.up), read(mlp.gate)])
        return gate, up, down

    def _is_float(self, projection: Projection) -> bool:
        return self._weights.linears[projection.name].format == "float"

    def _load_in_group_order(
        self, projection: Projection
    ) -> tuple[Matrix, NDArray[np.int32] | None]:
        """Read and pack a projection, so that it is held only once while the next is read."""
        linear, order = self._read(projection).with_inputs_by_group()
        return self._pack(linear), order

    def _read(self, projection: Projection) -> _Linear:
        name = projection.name
        updates = {
            number: adapter.read(name)
            for number, adapter in enumerate(self._adapters)
            if name in adapter.ranks
        }
        return _Linear(self._weights.read(name), self._weights.bias(name), updates)

    def _pack(self, linear: _Linear, as_int8: bool = False) -> Matrix:
        matrix = pack(self._runtime, linear.weight, linear.bias, as_int8)
        self._add_updates(matrix, linear)
        return matrix

    def _pack_in_turn(self, linears: Sequence[_Linear]) -> list[Matrix]:
        weights = []
        for linear in linears:
            assert isinstance(linear.weight, QuantizedWeight)
            weights.append((linear.weight, linear.bias))
        matrices = pack_in_turn(self._runtime, weights)
        for matrix, linear in zip(matrices, linears, strict=True):
            self._add_updates(matrix, linear)
        return matrices

    def _add_updates(self, matrix: Matrix, linear: _Linear) -> None:
        for number, update in linear.updates.items():
            down, down_scale = self._pack_as_halves(update.a)
            up, up_scale = self._pack_as_halves(update.b)
            matrix.set_update(number, down, up, down_scale * up_scale)

    def _pack_as_halves(self, values: NDArray[np.float32]) -> tuple[Matrix, float]:
        """Return a float16 matrix, which halves the bytes to read, and the scale that it lacks.

        The scale is a power of two, chosen so that the values neither overflow nor underflow.
        """
        _, exponent = np.frexp(np.abs(values).max())
        halves = np.ascontiguousarray(np.ldexp(values, -exponent), np.float16)
        return pack(self._runtime, halves), 2.0 ** int(exponent)
