"""Reads a checkpoint's tensors onto GPUs, converting one linear at a time."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from exllamav2.ext import exllamav2_ext as kernels
from exllamav2.ext import none_tensor
from numpy.typing import NDArray
from torch import Tensor

from exlkit.backends.exllama.devices import Gpu
from exlkit.backends.exllama.formats import KERNEL_STEP, kernel_for
from exlkit.backends.exllama.linears import (
    FloatLinear,
    GpuLinear,
    GpuNorm,
    QuantizedLinear,
    or_absent,
)
from exlkit.backends.exllama.placement import Shard
from exlkit.backends.exllama.repack import Source, read_source, repack
from exlkit.checkpoint.adapters import Adapter
from exlkit.checkpoint.formats import exl2
from exlkit.checkpoint.formats.quantized import QuantizedWeight
from exlkit.checkpoint.weights import Linear, Weights
from exlkit.families.decoder import EMBEDDING, HEAD, Norm, Projection
from exlkit.util.errors import CheckpointError

# A GPU, and its part of each linear.
Target = tuple[Gpu, Shard]

_log = logging.getLogger(__name__)


class WeightLoader:
    """Makes linears and norms. A `scale` multiplies the module's output."""

    def __init__(self, weights: Weights, adapters: Mapping[str, Adapter]) -> None:
        self._weights = weights
        self._adapters = adapters
        self._has_warned = False
        self._fp16_names: set[str] = set()

    def header(self, projection: Projection) -> Linear:
        """Return how the checkpoint stores a projection."""
        return self._weights.linears[projection.name]

    def runs_as_fp16(self, projection: Projection) -> bool:
        """Return whether a projection was loaded as FP16, which its header may not show."""
        return projection.name in self._fp16_names

    def embedding(self) -> Tensor:
        """Return the embedding table, which stays on the host."""
        return self._to_half(self._weights.embedding(), EMBEDDING)

    def norm(self, spec: Norm, gpu: Gpu, scale: float = 1.0) -> GpuNorm:
        """Return a norm of the whole hidden state."""
        return self._norm(spec, gpu, lambda values: values * scale)

    def head_norm(self, spec: Norm, target: Target, heads: int) -> GpuNorm:
        """Return a norm of a GPU's part of these heads, with a row of weights for each."""
        gpu, shard = target

        def by_head(values: NDArray[np.float32]) -> NDArray[np.float32]:
            return np.broadcast_to(values, (heads, spec.width))[shard.heads(heads)].copy()

        return self._norm(spec, gpu, by_head)

    def linears(
        self, projection: Projection, targets: Sequence[Target], scale: float = 1.0
    ) -> list[GpuLinear]:
        """Read a projection once, and return each GPU's part of it, with its adapters."""
        name = projection.name
        stored_bias = self._weights.bias(name)
        bias = None if stored_bias is None else self._to_half(stored_bias * scale, name)
        weight = self._read(name)
        linears: list[GpuLinear] = []
        for gpu, shard in targets:
            columns = shard.columns(projection.outputs)
            own_bias = None if bias is None else bias[columns]
            if isinstance(weight, Tensor):
                linears.append(_float_linear(gpu, weight[columns], own_bias, scale))
            elif isinstance(weight, Source):
                linears.append(_gptq_linear(gpu, name, weight, columns, own_bias, scale))
            else:
                linears.append(_exl2_linear(gpu, name, weight, columns, own_bias, scale))
        for adapter_name, adapter in self._adapters.items():
            if name in adapter.ranks:
                pair = adapter.read(name)
                down = self._to_half(pair.a.T, f"The adapter's {name}")
                up = self._to_half(pair.b.T * scale, f"The adapter's {name}")
                for linear, (gpu, shard) in zip(linears, targets, strict=True):
                    own_up = up[:, shard.columns(projection.outputs)]
                    linear.adapters[adapter_name] = gpu.keep(down), gpu.keep(own_up)
        return linears

    def _norm(self, spec: Norm, gpu: Gpu, arrange: Callable[[Any], Any]) -> GpuNorm:
        weight = gpu.keep(self._to_half(arrange(self._weights.norm_gain(spec)), spec.name))
        bias = self._weights.norm_bias(spec)
        if bias is None:
            return GpuNorm(spec, weight, None)
        return GpuNorm(spec, weight, gpu.keep(self._to_half(arrange(bias), spec.name)))

    def _read(self, name: str) -> Tensor | Source | dict[str, NDArray[Any]]:
        """Return a weight on the host: as FP16, to be repacked, or as EXL2's own tensors."""
        linear, tensors = self._weights.linears[name], self._weights.tensors
        kernel = kernel_for(linear)
        if kernel == "exl2":
            bits, sizes = exl2.read_groups(tensors, linear.module)
            if not (sizes % KERNEL_STEP).any() and (np.diff(bits) <= 0).all():
                stored = {key: tensors.read(f"{linear.module}.{key}") for key in exl2.SUFFIXES}
                return stored | {"q_perm": exl2.read_order(tensors, linear.module)}
        elif kernel != "fp16":
            source = read_source(self._weights, name)
            if source.kernel_group_size is not None:
                return source
        if kernel != "fp16" and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s has irregular groups. It and any like it run as FP16, which takes more GPU "
                "memory than was planned.",
                name,
            )
        self._fp16_names.add(name)
        weight = self._weights.read(name)
        floats = weight.decode() if isinstance(weight, QuantizedWeight) else weight
        return self._to_half(floats, name)

    def _to_half(self, values: Any, name: str) -> Tensor:
        if values.dtype == np.float16:
            return torch.from_numpy(values)
        if values.dtype == np.uint16:  # how the reader holds bfloat16
            halves = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).half()
        else:
            halves = torch.from_numpy(values).half()
        if halves.isinf().any():
            raise CheckpointError(
                f"{name} in {self._weights.tensors.folder} has values beyond 65504, and exllamav2 "
                "computes in FP16. Use the cpu backend."
            )
        return halves


def _float_linear(gpu: Gpu, weight: Tensor, bias: Tensor | None, scale: float) -> GpuLinear:
    on_gpu = gpu.keep(weight)
    if scale != 1:
        on_gpu *= scale
    return FloatLinear(on_gpu, None if bias is None else gpu.keep(bias))


def _gptq_linear(
    gpu: Gpu, name: str, source: Source, columns: slice, bias: Tensor | None, scale: float
) -> GpuLinear:
    weight = repack(source, columns, gpu)
    is_doubled = len(weight.inputs) > len(source.inputs)
    order = none_tensor
    if not is_doubled and not source.is_in_order:
        order = gpu.keep(_as_16_bits(weight.inputs))
    handle = gpu.make(
        "q_matrix",
        weight.words,
        *(order, order),  # its inverse is asked for too, and never read
        *[none_tensor] * 4,  # EXL2's tensors
        *(weight.zeros, weight.scales.mul_(scale)),
        none_tensor,  # no g_idx, since the rows are sorted already
        or_absent(None if bias is None else gpu.keep(bias)),
        *_dequantizing_arguments(gpu, name, len(weight.inputs)),
    )
    outputs = columns.stop - columns.start
    inputs = gpu.keep(weight.inputs) if is_doubled else None
    return QuantizedLinear(handle, outputs, outputs, bias is not None, inputs)


def _exl2_linear(
    gpu: Gpu,
    name: str,
    stored: dict[str, NDArray[Any]],
    columns: slice,
    bias: Tensor | None,
    scale: float,
) -> GpuLinear:
    outputs = columns.stop - columns.start
    width = exl2.padded(outputs)
    first, end = columns.start, columns.start + width
    groups = torch.from_numpy(stored["q_groups"])
    order = gpu.keep(_as_16_bits(stored["q_perm"]))
    if bias is not None:
        bias = gpu.keep(torch.nn.functional.pad(bias, (0, width - outputs)))
    handle = gpu.make(
        "q_matrix",
        gpu.keep(stored["q_weight"][:, first:end]),
        *(order, order),  # its inverse is asked for too, and never read
        gpu.keep(stored["q_scale"][:, first // 8 : end // 8]),
        gpu.keep(stored["q_scale_max"]).mul_(scale / 256),
        gpu.keep(groups),
        gpu.keep(kernels.make_group_map(groups, len(stored["q_weight"]))),
        *[none_tensor] * 3,  # GPTQ's tensors
        or_absent(bias),
        *_dequantizing_arguments(gpu, name, len(order)),
    )
    return QuantizedLinear(handle, outputs, width, bias is not None)


def _dequantizing_arguments(gpu: Gpu, name: str, rows: int) -> tuple[Tensor, int]:
    """Return the buffer for dequantising a matrix, and how many of its rows may go there.

    The kernels dequantise for a long pass only if that number, rounded down to 128, covers all.
    """
    return gpu.dequantized, 0 if name == HEAD else -(-rows // 128) * 128


def _as_16_bits(order: NDArray[np.int32]) -> NDArray[np.int16]:
    return order.astype(np.uint16).view(np.int16)
