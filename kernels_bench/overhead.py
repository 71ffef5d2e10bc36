"""Measures what a token costs outside the forward pass: `python -m kernels_bench.overhead`.

On a GPU this is what limits small models. The logits are the starter model's own, from a story that
it writes, widened to Qwen's vocabulary by repeating their unlikely part.

A pass on the CPU also pushes Python's code and data out of the processor's caches. The last line
that is printed shows the cost after that.
"""

import itertools
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.typing import NDArray

import exlkit
from exlkit.backends.cpu.backend import CpuBackend
from exlkit.backends.protocol import Span
from kernels_bench.shapes import SHAPES
from kernels_bench.synthetic import write_random_model

VOCAB_SIZE = 151936
TOKENS = 200
RUNS = 9
# This is more than the caches that one core can use.
EVICTING_BYTES = 128 << 20


def real_logits() -> NDArray[np.float32]:
    """Return TOKENS rows of VOCAB_SIZE logits that are as peaked as a trained model's."""
    with exlkit.load() as model:
        request = [{"role": "user", "content": "Write a long story about a lighthouse."}]
        story = model.generate(request, max_tokens=TOKENS, seed=0, ignore_eos=True)
        logits = model.logits(story.prompt_token_ids + story.token_ids, last=TOKENS)
    unlikely = np.minimum(logits, np.percentile(logits, 90, axis=1, keepdims=True))
    return np.hstack([logits, unlikely, unlikely, unlikely], dtype=np.float32)[:, :VOCAB_SIZE]


def milliseconds_outside(
    model: exlkit.Model, logits: NDArray[np.float32], temperature: float, weights: NDArray[np.uint8]
) -> float:
    """Return the mean time to schedule a token, sample it, decode it and hand it to the reader.

    The forward pass is replaced by a read of `weights` and a copy of the next row of `logits`,
    whose time is not counted.
    """
    rows = itertools.cycle(logits)
    seconds_inside = 0.0

    def replay(backend: CpuBackend, spans: Sequence[Span]) -> NDArray[np.float32]:
        nonlocal seconds_inside
        began = time.perf_counter()
        weights.max(initial=0)
        row: NDArray[np.float32] = next(rows)[None].copy()
        seconds_inside += time.perf_counter() - began
        return row

    with mock.patch.object(CpuBackend, "forward", replay):
        began = time.perf_counter()
        stream = model.stream(
            [5], max_tokens=TOKENS, temperature=temperature, top_p=0.95, ignore_eos=True
        )
        count = sum(1 for _ in stream)
        seconds = time.perf_counter() - began
    return 1000 * (seconds - seconds_inside) / count


def main() -> None:
    logits = real_logits()
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), SHAPES["tiny"] | {"vocab_size": VOCAB_SIZE}, "gptq")
        with exlkit.load(folder, backend="cpu") as model:
            for temperature, weight_bytes in ((0, 0), (0.7, 0), (1, 0), (1, EVICTING_BYTES)):
                weights = np.ones(weight_bytes, np.uint8)
                times = [
                    milliseconds_outside(model, logits, temperature, weights) for _ in range(RUNS)
                ]
                caches = "cold" if weight_bytes else "warm"
                print(
                    f"temperature {temperature}, {caches} caches: "
                    f"{statistics.median(times):.3f} ms a token "
                    f"({min(times):.3f} to {max(times):.3f})"
                )


if __name__ == "__main__":
    main()
