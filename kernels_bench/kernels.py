"""Times the CPU kernels alone, on more data than any cache holds."""

import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exlkit.backends.cpu.machine import default_threads, instruction_set, start_runtime
from exlkit.checkpoint.formats import exl2
from exlkit.checkpoint.formats.quantized import QuantizedWeight
from exlkit.families.decoder import Decoder, Experts
from exlkit.families.registry import read_decoder
from exlkit.util.files import JsonObject
from exlkit.util.progress import tracked
from kernels_bench.machine import measure_bandwidth
from kernels_bench.results import new_results, summarize
from kernels_bench.shapes import SHAPES
from kernels_bench.suite import Suite
from kernels_bench.synthetic import random_words

if TYPE_CHECKING:
    from exlkit.backends.cpu._native import Runtime

ROW_COUNTS = (1, 2, 4, 8, 32, 128)
ATTENTION_DEPTH = 2048
# A kernel's name, one run of it, and the bytes and multiply-adds of that run.
Kernel = tuple[str, Callable[[], object], int, int]


def run_kernel_suite(suite: Suite, progress: bool) -> dict[str, Any]:
    shape = read_decoder(JsonObject("the shape", SHAPES[suite.shape or "tinyllama-1.1b"]))
    results = new_results(suite.as_settings())
    results["backend"] = f"cpu ({instruction_set()})"
    widths = suite.bits or exl2.WIDTHS
    groups = [
        (threads, bits)
        for threads in suite.threads or [default_threads()]
        for bits in (*widths, None)
    ]
    for threads, bits in tracked(groups, "Measuring", progress):
        runtime = start_runtime(threads)
        if bits is None:
            kernels = _attention(runtime, shape)
        else:
            kernels = _matmul(runtime, shape, bits, suite.group_size or 128)
        bandwidth = measure_bandwidth(threads)
        for name, run, size, macs in kernels:
            seconds = [_seconds(run) for _ in range(suite.repetitions + 1)][1:]
            typical = statistics.median(seconds)
            results["rows"].append(
                {
                    "test": name,
                    "threads": threads,
                    **summarize([macs / one / 1e9 for one in seconds], "gmacs"),
                    "gb_s": size / typical / 1e9,
                    "bandwidth_gb_s": bandwidth / 1e9,
                    "bandwidth_share": size / typical / bandwidth,
                }
            )
    return results


def _seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def _matmul(runtime: "Runtime", shape: Decoder, bits: int, group_size: int) -> list[Kernel]:
    """The gate projections of all layers, each with its inputs in a random order."""
    from exlkit.backends.cpu.matrices import pack

    rng = np.random.default_rng(0)
    mlp = shape.layers[0].mlp
    projection = mlp.experts[0].up if isinstance(mlp, Experts) else mlp.up
    inputs, outputs = projection.inputs, projection.outputs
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
    matrices = [pack(runtime, weight) for _ in range(3 * len(shape.layers))]

    def kernel(count: int) -> Kernel:
        rows = rng.standard_normal((count, inputs), np.float32)
        used = matrices if count <= 8 else matrices[: len(shape.layers)]  # these wait on no memory

        def run() -> None:
            for matrix in used:
                runtime.multiply(matrix, rows)

        size, macs = len(used) * used[0].nbytes, len(used) * count * inputs * outputs
        return f"matmul {bits}-bit x{count}", run, size, macs

    return [kernel(count) for count in ROW_COUNTS]


def _attention(runtime: "Runtime", shape: Decoder) -> list[Kernel]:
    from exlkit.backends.cpu._native import PAGE_SIZE, Program

    pages, sequences = ATTENTION_DEPTH // PAGE_SIZE, 4
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    program = Program(
        runtime,
        max_rows=PAGE_SIZE,
        pages=pages * sequences,
        layers=len(shape.layers),
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
    )
    q, k, v, output = (program.add_buffer(width) for width in (queries, keys, keys, queries))
    for layer in range(len(shape.layers)):
        program.add_attention(layer, q, k, v, output, scale=shape.head_dim**-0.5)
    program.add_keep_wanted([])
    program.set_output(output)
    rows = np.random.default_rng(0).standard_normal((PAGE_SIZE, queries), np.float32)
    program.run(rows, [(PAGE_SIZE, 0, 0, [0], -1)])
    for page in range(1, pages * sequences):  # unwritten memory would be one shared page of zeros
        program.copy(0, page, PAGE_SIZE)

    def kernel(count: int) -> Kernel:
        def run() -> None:
            for first in range(0, pages * sequences, pages):
                span = count, ATTENTION_DEPTH - count, 0, range(first, first + pages), -1
                program.run(rows[:count], [span])

        seen = count * ATTENTION_DEPTH - count * (count - 1) // 2
        macs = sequences * len(shape.layers) * 2 * queries * seen
        return f"attention x{count} @ d{ATTENTION_DEPTH}", run, program.cache_bytes, macs

    return [kernel(1), kernel(32)]
