"""Linears and norms on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from exllamav2.ext import exllamav2_ext as kernels
from exllamav2.ext import none_tensor
from torch import Tensor
from torch.nn import functional

from exlkit.families.decoder import Norm

# For each adapter of a pass, a [rows, 1] mask of the rows that do NOT use it; None if all do.
AdapterMasks = Mapping[str, Tensor | None]


class GpuLinear(ABC):
    """One GPU's outputs of a linear, with those of its adapters."""

    def __init__(self, outputs: int, has_bias: bool) -> None:
        self.outputs = outputs
        self.has_bias = has_bias
        # By adapter: [inputs, rank] and [rank, outputs], with the adapter's scale multiplied in.
        self.adapters: dict[str, tuple[Tensor, Tensor]] = {}
        # The native matrix, if exllamav2's fused blocks can use it.
        self.fusable_handle: int | None = None

    def __call__(self, rows: Tensor, adapters: AdapterMasks) -> Tensor:
        product = self._multiply(rows)
        for name, unused_rows in adapters.items():
            if name in self.adapters:
                down, up = self.adapters[name]
                reduced = rows @ down
                if unused_rows is not None:
                    reduced.masked_fill_(unused_rows, 0)
                product.addmm_(reduced, up)
        return product

    @abstractmethod
    def _multiply(self, rows: Tensor) -> Tensor:
        """Return the product with the base weight, and its bias, as a new tensor."""


class FloatLinear(GpuLinear):
    """A linear in FP16."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(len(weight), bias is not None)
        self.weight = weight
        self.bias = bias

    def _multiply(self, rows: Tensor) -> Tensor:
        return functional.linear(rows, self.weight, self.bias)


class QuantizedLinear(GpuLinear):
    """A linear on the EXL2 or GPTQ kernel.

    The native matrix has `columns` outputs, of which those past `outputs` are padding. `inputs`
    lists the input for each of its rows, where the kernel cannot gather them itself.
    """

    def __init__(
        self, handle: int, outputs: int, columns: int, has_bias: bool, inputs: Tensor | None = None
    ) -> None:
        super().__init__(outputs, has_bias)
        self._handle = handle
        self._columns = columns
        self._inputs = inputs
        if inputs is None and columns == outputs:
            self.fusable_handle = handle

    def _multiply(self, rows: Tensor) -> Tensor:
        if self._inputs is not None:
            rows = rows.index_select(1, self._inputs)
        product = rows.new_empty(len(rows), self._columns)
        kernels.gemm_half_q_half(rows, self._handle, product, False)
        if self._columns == self.outputs:
            return product
        return product[:, : self.outputs].contiguous()


class GpuNorm:
    """A norm of the hidden state, or of each head. A head norm's weight is [heads, head_dim]."""

    def __init__(self, spec: Norm, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias
        self.epsilon = spec.epsilon
        self.is_rms = spec.kind == "rms"

    def __call__(self, rows: Tensor, dtype: torch.dtype = torch.half) -> Tensor:
        normed = torch.empty_like(rows, dtype=dtype)
        if self.is_rms:
            kernels.rms_norm(rows, self.weight, normed, self.epsilon)
        else:
            kernels.layer_norm(rows, self.weight, or_absent(self.bias), normed, self.epsilon)
        return normed

    @property
    def fits_head_kernel(self) -> bool:
        """The kernel for heads sums over whole warps, of two values a thread."""
        head_dim = self.weight.shape[-1]
        return head_dim % 64 == 0 and head_dim <= 256 and self.bias is None

    def normalize_heads(self, heads: Tensor) -> None:
        """Normalise [rows, heads, head_dim] in place."""
        if self.fits_head_kernel:
            kernels.head_norm(heads, self.weight, none_tensor, heads, self.epsilon, self.is_rms)
            return
        normalize = functional.rms_norm if self.is_rms else functional.layer_norm
        normed = normalize(heads.float(), [heads.shape[-1]], eps=self.epsilon).mul_(self.weight)
        heads.copy_(normed if self.bias is None else normed.add_(self.bias))


def or_absent(tensor: Tensor | None) -> Tensor:
    """Return the tensor, or the placeholder that the kernels take for one that is absent."""
    return none_tensor if tensor is None else tensor
