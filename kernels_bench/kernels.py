"""Times the CPU kernels alone, on more data than any cache holds."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from exlkit.backends.cpu.machine import default_threads, instruction_set, start_runtime
from exlkit.checkpoint.formats import exl2
from exlkit.checkpoint.formats.quantized import QuantizedWeight
from exlkit.families.decoder import Decoder, Experts
from exlkit.families.registry import read_decoder
from exlkit.util.files import JsonObject
from exlkit.util.progress import ShowProgress, tracked
from kernels_bench.machine import measure_bandwidth
from kernels_bench.results import new_results, summarize
from kernels_bench.shapes import SHAPES
from kernels_bench.suite import Suite
from kernels_bench.synthetic import random_words

if TYPE_CHECKING:
    from exlkit.backends.cpu._native import Runtime

ROW_COUNTS = (1, 2, 4, 8, 32, 128)
ATTENTION_DEPTH = 2048
# Up to this many rows, a product waits on memory, and so must be timed on more than a cache holds.
_MEMORY_BOUND_ROWS = 8
_SEQUENCES = 4


@dataclass(frozen=True, slots=True)
class _Kernel:
    """Something to time, with the work that one call of `run` does."""

    name: str
    run: Callable[[], object]
    bytes_read: int
    multiply_adds: int


def run_kernel_suite(suite: Suite, progress: ShowProgress) -> dict[str, Any]:
    """Time the matrix products at each width, and attention, in the sizes of the suite's shape."""
    decoder = read_decoder(JsonObject("the shape", SHAPES[suite.shape or "tinyllama-1.1b"]))
    results = new_results(suite.as_settings())
    results["backend"] = f"cpu ({instruction_set()})"
    widths = [*(suite.bits or exl2.WIDTHS), None]  # None stands for attention
    groups = list(itertools.product(suite.threads or [default_threads()], widths))
    for threads, bits in tracked(groups, "Measuring", progress):
        runtime = start_runtime(threads)
        if bits is None:
            kernels = _attention_kernels(runtime, decoder)
        else:
            kernels = _matmul_kernels(runtime, decoder, bits, suite.group_size or 128)
        bandwidth = measure_bandwidth(threads)
        for kernel in kernels:
            figures = _measure(kernel, suite.repetitions, bandwidth)
            results["rows"].append({"test": kernel.name, "threads": threads, **figures})
    return results


def _measure(kernel: _Kernel, repetitions: int, bandwidth: float) -> dict[str, Any]:
    kernel.run()  # this warms up
    durations = []
    for _ in range(repetitions):
        began = time.perf_counter()
        kernel.run()
        durations.append(time.perf_counter() - began)
    bytes_per_second = kernel.bytes_read / statistics.median(durations)
    return {
        **summarize([kernel.multiply_adds / seconds / 1e9 for seconds in durations], "gmacs"),
        "gb_s": bytes_per_second / 1e9,
        "bandwidth_gb_s": bandwidth / 1e9,
        "bandwidth_share": bytes_per_second / bandwidth,
    }


def _matmul_kernels(
    runtime: "Runtime", decoder: Decoder, bits: int, group_size: int
) -> list[_Kernel]:
    """Return products of each number of rows with act-order matrices of the MLP's size."""
    from exlkit.backends.cpu.matrices import pack

    rng = np.random.default_rng(0)
    mlp = decoder.layers[0].mlp
    projection = mlp.experts[0].up if isinstance(mlp, Experts) else mlp.up
    inputs = projection.inputs
    outputs = projection.outputs
    sizes = np.diff([*range(0, inputs, group_size), inputs]).astype(np.int32)
    weight = QuantizedWeight(
        outputs=outputs,
        words=random_words(rng, inputs * bits // 32, outputs),
        inputs=rng.permutation(inputs).astype(np.int32),
        offsets=np.arange(inputs, dtype=np.int64) * bits,
        group_bits=np.full(len(sizes), bits, np.int32),
        group_sizes=sizes,
        scales=np.full((len(sizes), outputs), 0.01, np.float16),
        zeros=None,
    )
    matrices = [pack(runtime, weight) for _ in range(3 * len(decoder.layers))]

    def kernel(count: int) -> _Kernel:
        rows = rng.standard_normal((count, inputs), np.float32)
        used = matrices if count <= _MEMORY_BOUND_ROWS else matrices[: len(decoder.layers)]

        def run() -> None:
            for matrix in used:
                runtime.multiply(matrix, rows)

        bytes_read = len(used) * used[0].nbytes
        multiply_adds = len(used) * count * inputs * outputs
        return _Kernel(f"matmul {bits}-bit x{count}", run, bytes_read, multiply_adds)

    return [kernel(count) for count in ROW_COUNTS]


def _attention_kernels(runtime: "Runtime", decoder: Decoder) -> list[_Kernel]:
    """Return the attention of every layer for a few sequences, at 1 and 32 rows each."""
    from exlkit.backends.cpu._native import PAGE_SIZE, Program

    pages = ATTENTION_DEPTH // PAGE_SIZE
    query_width = decoder.heads * decoder.head_dim
    key_width = decoder.kv_heads * decoder.head_dim
    program = Program(
        runtime,
        max_rows=PAGE_SIZE,
        pages=pages * _SEQUENCES,
        layers=len(decoder.layers),
        heads=decoder.heads,
        kv_heads=decoder.kv_heads,
        head_dim=decoder.head_dim,
    )
    widths = (query_width, key_width, key_width, query_width)
    q, k, v, output = map(program.add_buffer, widths)
    for layer in range(len(decoder.layers)):
        program.add_attention(layer, q, k, v, output, scale=decoder.head_dim**-0.5)
    program.add_keep_wanted([])
    program.set_output(output)
    rows = np.random.default_rng(0).standard_normal((PAGE_SIZE, query_width), np.float32)
    program.run(rows, [(PAGE_SIZE, 0, 0, [0], -1)])
    for page in range(1, pages * _SEQUENCES):  # unwritten memory would be one shared page of zeros
        program.copy(0, page)

    def kernel(count: int) -> _Kernel:
        def run() -> None:
            for first in range(0, pages * _SEQUENCES, pages):
                span = count, ATTENTION_DEPTH - count, 0, range(first, first + pages), -1
                program.run(rows[:count], [span])

        keys_seen = count * ATTENTION_DEPTH - count * (count - 1) // 2
        multiply_adds = _SEQUENCES * len(decoder.layers) * 2 * query_width * keys_seen
        name = f"attention x{count} @ d{ATTENTION_DEPTH}"
        return _Kernel(name, run, program.cache_bytes, multiply_adds)

    return [kernel(1), kernel(32)]
