from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE: int

def instruction_sets() -> list[str]:
    """Those that this processor can run, best first."""

def sample_tokens(
    rows: Sequence[tuple[NDArray[np.float32], float, int, float, float, float]],
) -> list[int]:
    """Draw a token for each (logits, temperature, top_k, top_p, min_p, quantile), without the GIL.

    A row that holds NaN or +inf, or nothing but -inf, gives -1.
    """

class Matrix:
    @property
    def nbytes(self) -> int: ...

class Runtime:
    def __init__(self, threads: int, isa: str) -> None: ...
    def quantized_matrix(
        self,
        words: NDArray[np.uint32],
        offsets: NDArray[np.int64],
        inputs: NDArray[np.int32],
        group_bits: NDArray[np.int32],
        group_sizes: NDArray[np.int32],
        scales: NDArray[np.uint16],
        zeros: NDArray[np.uint8] | None,
        outputs: int,
        bias: NDArray[np.float32] | None,
    ) -> Matrix:
        """The fields of a `QuantizedWeight`, with the scales as float16 bits."""
    def float_matrix(
        self, values: NDArray[Any], as_int8: bool, bias: NDArray[np.float32] | None
    ) -> Matrix: ...
    def multiply(self, matrix: Matrix, rows: NDArray[np.float32], /) -> NDArray[np.float32]: ...
    def measure_bandwidth(self, size: int, passes: int, /) -> list[float]: ...

class Program:
    def __init__(
        self,
        runtime: Runtime,
        max_rows: int,
        pages: int,
        layers: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        inverse_frequencies: Sequence[float],
        attention_factor: float,
    ) -> None: ...
    @property
    def cache_bytes(self) -> int: ...
    def add_buffer(self, width: int, /) -> int: ...
    def add_rms_norm(
        self, source: int, target: int, weight: Sequence[float], epsilon: float, /
    ) -> None: ...
    def add_linear(
        self, source: int, targets: Sequence[tuple[Matrix, int]], accumulate: bool = False
    ) -> None: ...
    def add_attention(
        self, layer: int, window: int, queries: int, keys: int, values: int, target: int, /
    ) -> None: ...
    def add_gated_silu(self, gate: int, up: int, /) -> None: ...
    def add_keep_wanted(self, buffers: Sequence[int], /) -> None: ...
    def run(
        self,
        rows: NDArray[np.float32],
        spans: Sequence[tuple[int, int, int, Sequence[int]]],
        positions: NDArray[np.int32] | None = None,
    ) -> NDArray[np.float32]:
        """A span is (tokens, start, logits, pages)."""
    def copy(self, source: int, target: int, count: int, /) -> None: ...
