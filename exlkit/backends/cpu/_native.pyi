from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE: int

# The fields of a `QuantizedWeight`, and a bias.
_QuantizedFields: TypeAlias = tuple[
    NDArray[np.uint32],  # words
    NDArray[np.int64],  # offsets
    NDArray[np.int32],  # inputs
    NDArray[np.int32],  # group_bits
    NDArray[np.int32],  # group_sizes
    NDArray[np.uint16],  # scales, as float16 bits
    NDArray[np.uint8] | None,  # zeros
    NDArray[np.uint8] | None,  # scale_codes
    int,  # outputs
    NDArray[np.float32] | None,  # bias
]

def instruction_sets() -> list[str]:
    """Return the instruction sets that this processor can run, best first."""

def sample_tokens(
    isa: str,
    rows: Sequence[tuple[NDArray[np.float32], float, int, float, float, float]],
    runtime: Runtime | None = None,
) -> list[int]:
    """Draw a token for each (logits, temperature, top_k, top_p, min_p, quantile), without the GIL.

    A runtime's threads share the rows. A row that holds NaN or +inf, or nothing but -inf, gives -1.
    """

class Activation(Enum):
    SILU = 1
    GELU_TANH = 2

class Matrix:
    """A weight, laid out for the kernels of the runtime that made it."""

    @property
    def nbytes(self) -> int:
        """The bytes that one product reads, without adapters."""
    def set_update(self, adapter: int, down: Matrix, up: Matrix, scale: float) -> None:
        """Add scale * up @ down @ x for the rows of this adapter. Both matrices are floats."""

class Runtime:
    """A thread pool and the kernels of one instruction set."""

    def __init__(self, threads: int, isa: str) -> None: ...
    def quantized_matrices(self, weights: Sequence[_QuantizedFields], /) -> list[Matrix]:
        """Pack weights with equally many outputs, so that their strips lie in memory in turn."""
    def float_matrix(
        self, values: NDArray[Any], as_int8: bool, bias: NDArray[np.float32] | None
    ) -> Matrix:
        """Pack [outputs, inputs] of float32, float16, or bfloat16 held as uint16."""
    def multiply(self, matrix: Matrix, rows: NDArray[np.float32], /) -> NDArray[np.float32]:
        """Return rows @ matrix.T + bias."""
    def measure_bandwidth(self, buffer: NDArray[np.uint8], /) -> list[float]:
        """Return the bytes a second of each of eight ways for the threads to read a buffer."""
    def start_trace(self) -> None:
        """Start to record the stages of work that programs give the threads."""
    def stop_trace(self) -> list[tuple[str, int, int]]:
        """Return each stage's name, its tasks, and the bytes that its smallest task reads.

        A stage of more than one task ends in a barrier.
        """

class Program:
    """A forward pass as a list of operations on numbered buffers, and its paged cache.

    Arguments that do not fit each other raise ValueError.
    """

    def __init__(
        self,
        runtime: Runtime,
        max_rows: int,
        pages: int,
        layers: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        cache_bits: int = 16,
    ) -> None: ...
    @property
    def cache_bytes(self) -> int: ...
    def add_buffer(self, width: int, /) -> int:
        """Return the number of a new buffer of float rows. The first one is the input."""
    def add_rope(
        self, inverse_frequencies: Sequence[float], factor: float, interleaved: bool
    ) -> int:
        """Return the number of a new RoPE table. The factor multiplies its cosines and sines."""
    def add_norm(
        self,
        source: int,
        target: int,
        gain: Sequence[float],
        bias: Sequence[float],
        size: int,
        epsilon: float,
        centered: bool = False,
        accumulate: bool = False,
    ) -> None:
        """Normalise each run of `size` columns: RMSNorm, or LayerNorm if it is centered.

        The gain covers one run or the whole row. The bias is like it, or empty.
        """
    def add_linear(
        self,
        source: int,
        targets: Sequence[tuple[Matrix, int]],
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        """Multiply the source by each matrix and the scale, and write or add it to that buffer."""
    def add_activated(
        self, source: int, target: int, gate: Matrix | None, up: Matrix, activation: Activation
    ) -> None:
        """Write activation(gate(x)) * up(x), or activation(up(x)) if there is no gate."""
    def add_attention(
        self,
        layer: int,
        queries: int,
        keys: int,
        values: int,
        target: int,
        scale: float,
        window: int = 0,
        rope: int = -1,
        soft_cap: float = 0.0,
    ) -> None:
        """Rotate, cache and attend. The defaults mean no window, no RoPE and no cap."""
    def add_experts(
        self,
        source: int,
        target: int,
        router: Matrix,
        experts: Sequence[tuple[Matrix | None, Matrix, Matrix, Activation]],
        top_k: int,
        renormalize: bool,
        shared_gate: Matrix | None,
        scale: float,
    ) -> None:
        """Add a mixture of experts, times the scale, to the target.

        An expert is (gate, up, down, activation). With a shared gate, the last one is shared.
        """
    def add_soft_cap(self, buffer: int, cap: float, /) -> None:
        """Replace each x with cap * tanh(x / cap)."""
    def add_keep_wanted(self, buffers: Sequence[int], /) -> None:
        """From here on keep only the rows whose logits are wanted, and only in these buffers."""
    def set_output(self, buffer: int, /) -> None:
        """Name the buffer that `run` returns."""
    def run(
        self,
        rows: NDArray[np.float32],
        spans: Sequence[tuple[int, int, int, Sequence[int], int]],
        positions: NDArray[np.int32] | None = None,
    ) -> NDArray[np.float32]:
        """Run one pass without the GIL. A span is (tokens, start, logits, pages, adapter or -1)."""
    def copy(self, source: int, target: int, /) -> None:
        """Copy one page to another."""
