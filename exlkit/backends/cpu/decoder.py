"""Describes a Llama-like decoder to the extension, as operations on buffers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.cpu._native import Matrix, Program, Runtime
from exlkit.checkpoint.formats.quantized import QuantizedWeight
from exlkit.checkpoint.weights import Weights
from exlkit.families.architecture import FINAL_NORM, Architecture


def pack(
    runtime: Runtime,
    weight: QuantizedWeight | NDArray[Any],
    bias: NDArray[np.float32] | None = None,
    as_int8: bool = False,
) -> Matrix:
    if not isinstance(weight, QuantizedWeight):
        return runtime.float_matrix(weight, as_int8, bias)
    return runtime.quantized_matrix(
        words=weight.words,
        offsets=weight.offsets,
        inputs=weight.inputs,
        group_bits=weight.group_bits,
        group_sizes=weight.group_sizes,
        scales=weight.scales.view(np.uint16),
        zeros=weight.zeros,
        outputs=weight.outputs,
        bias=bias,
    )


class DecoderBuilder:
    """Add the layers in order, and then the head."""

    def __init__(
        self, runtime: Runtime, program: Program, architecture: Architecture, weights: Weights
    ) -> None:
        self._runtime, self._program = runtime, program
        self._architecture, self._weights = architecture, weights
        self.weight_bytes = 0

        def buffers(count: int, width: int) -> list[int]:
            return [program.add_buffer(width) for _ in range(count)]

        shape = architecture
        self._hidden, self._normed = buffers(2, shape.hidden_size)
        self._queries, self._attended = buffers(2, shape.heads * shape.head_dim)
        self._keys, self._values = buffers(2, shape.kv_heads * shape.head_dim)
        self._gate, self._up = buffers(2, shape.intermediate_size)
        (self._logits,) = buffers(1, shape.vocab_size)

    def add_layer(self, layer: int) -> None:
        shape, prefix = self._architecture, f"model.layers.{layer}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        queries, keys, values = self._queries, self._keys, self._values

        self._norm(f"{prefix}.input_layernorm", self._hidden, self._normed)
        self._linear(self._normed, attention, q_proj=queries, k_proj=keys, v_proj=values)
        if shape.has_head_norms:
            self._norm(f"{attention}.q_norm", queries, queries)
            self._norm(f"{attention}.k_norm", keys, keys)
        window = shape.windows[layer] or 0
        self._program.add_attention(layer, window, queries, keys, values, self._attended)
        if layer == shape.layers - 1:  # the cache is complete, so the rest serves only the logits
            self._program.add_keep_wanted([self._hidden, self._attended])
        self._linear(self._attended, attention, accumulate=True, o_proj=self._hidden)

        self._norm(f"{prefix}.post_attention_layernorm", self._hidden, self._normed)
        self._linear(self._normed, mlp, gate_proj=self._gate, up_proj=self._up)
        self._program.add_gated_silu(self._gate, self._up)
        self._linear(self._gate, mlp, accumulate=True, down_proj=self._hidden)

    def add_head(self, head: Matrix) -> None:
        self._norm(FINAL_NORM, self._hidden, self._normed)
        self._program.add_linear(self._normed, [(head, self._logits)])

    def load(self, module: str, as_int8: bool = False) -> Matrix:
        weight, bias = self._weights.read(module), self._weights.bias(module)
        matrix = pack(self._runtime, weight, bias, as_int8)
        self.weight_bytes += matrix.nbytes
        return matrix

    def _norm(self, module: str, source: int, target: int) -> None:
        weight = self._weights.norm(module).tolist()
        self._program.add_rms_norm(source, target, weight, self._architecture.norm_epsilon)

    def _linear(self, source: int, block: str, accumulate: bool = False, **targets: int) -> None:
        products = [(self.load(f"{block}.{name}"), target) for name, target in targets.items()]
        self._program.add_linear(source, products, accumulate)
