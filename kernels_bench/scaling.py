"""Counts how one decode step is shared among more threads than this machine may have.

python -m kernels_bench.scaling
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from exlkit.backends.cpu.backend import CpuBackend
from exlkit.backends.protocol import Span
from exlkit.checkpoint.folder import Checkpoint
from kernels_bench.shapes import SHAPES
from kernels_bench.synthetic import write_random_model


@dataclass(frozen=True, slots=True)
class Stage:
    """Tasks that may run at once. A stage of several tasks ends in a barrier."""

    name: str
    tasks: int
    least_bytes: int  # read by its smallest task


def write_one_layer(folder: Path, shape: str) -> None:
    """Write a 4-bit GPTQ model that has one layer of a shape, and a small vocabulary."""
    write_random_model(folder, SHAPES[shape] | {"num_hidden_layers": 1, "vocab_size": 512}, "gptq")


def trace_layer(folder: Path, threads: int, depth: int) -> list[Stage]:
    """Return the stages of the first layer, for one token that has `depth` tokens before it."""
    checkpoint = Checkpoint(folder)
    backend = CpuBackend(
        checkpoint,
        [rope.frequencies(depth + 1) for rope in checkpoint.ropes],
        adapters={},
        cache_tokens=depth + 1,
        cache_bits=16,
        threads=threads,
        quantize_head=False,
        progress=False,
        layers=1,
    )
    backend.runtime.start_trace()
    backend.hidden_states([Span([0], depth, range(backend.limits.pages), 0)])
    stages = [Stage(*fields) for fields in backend.runtime.stop_trace()]
    backend.close()
    return [stage for stage in stages if stage.name != "output"]


def main() -> None:
    for shape in ("tinyllama-1.1b", "llama-3-8b"):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / shape
            write_one_layer(folder, shape)
            for threads in (16, 64):
                for depth in (127, 2047, 8191):
                    stages = trace_layer(folder, threads, depth)
                    barriers = sum(stage.tasks > 1 for stage in stages)
                    print(f"{shape}, {threads} threads, depth {depth}: {barriers} barriers a layer")
                    for stage in stages:
                        size = stage.least_bytes / 1024
                        print(f"  {stage.name:8}{stage.tasks:5} tasks of at least {size:.0f} KiB")


if __name__ == "__main__":
    main()
