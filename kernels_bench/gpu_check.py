"""The timed step of `make gpu-check`: exlkit beside exllamav2's own generator, against targets."""

import argparse
import json
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exlkit.backends.exllama.library import import_exllamav2
from exlkit.util.errors import ExlkitError
from exlkit.util.progress import stderr_is_terminal
from kernels_bench.models import run_model_suite
from kernels_bench.report import render
from kernels_bench.shapes import SHAPES
from kernels_bench.suite import Suite

STREAMS = 8


@dataclass(frozen=True, slots=True)
class Run:
    """A model's format and placement. Only a run that has exllamav2 as its peer has targets."""

    name: str
    format: str = "gptq"
    bits: int = 4
    tensor_parallel: bool = False
    cpu_layers: int = 0
    has_peer: bool = False


RUNS = (
    Run("gptq", has_peer=True),
    Run("exl2", format="exl2", has_peer=True),
    Run("gptq-8-bit", bits=8),
    Run("gptq-parallel", tensor_parallel=True),
    Run("gptq-8-bit-parallel", bits=8, tensor_parallel=True),
    Run("gptq-cpu-layers", cpu_layers=2),
)


def judge(results: Mapping[str, Any]) -> list[tuple[str, float, float]]:
    """Return each target's name, the ratio that was measured, and the least that passes."""
    prompt, decode, batched = results["rows"]
    targets = []
    for row in (prompt, decode):
        (peer,) = row["peers"].values()
        targets.append((f"{row['test']} against exllamav2", peer["ratio"], 1.0))
    scaling = batched["median_ts"] / decode["median_ts"]
    targets.append((f"{STREAMS} streams against one", scaling, 4.0))
    return targets


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0 if every target is met, 1 if one is missed, and 2 if nothing could be measured."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--build-only", action="store_true", help="only compile exllamav2's kernels"
    )
    parser.add_argument("--shape", choices=list(SHAPES), default="llama-2-7b")
    parser.add_argument("-p", type=int, default=2048, help="prompt tokens")
    parser.add_argument("-n", type=int, default=128, help="tokens to decode")
    parser.add_argument("-r", type=int, default=5, help="repetitions")
    parser.add_argument("--output", type=Path, default=Path("build"), help="a folder for the JSON")
    options = parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    try:
        import_exllamav2()
        if options.build_only:
            return 0
        outcomes = [_measure(run, options) for run in RUNS]
    except ExlkitError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    return 0 if all(outcomes) else 1


def _measure(run: Run, options: argparse.Namespace) -> bool:
    """Time one run, print and save its results, and return whether it met its targets."""
    if run.tensor_parallel and sys.modules["torch"].cuda.device_count() < 2:
        print(f"not run: {run.name}, which needs two GPUs\n")
        return True
    suite = Suite(
        shape=options.shape,
        format=[run.format],
        bits=[run.bits],
        n_prompt=[options.p],
        n_gen=[options.n],
        n_depth=[0],
        streams=[1, STREAMS],
        repetitions=options.r,
        exllamav2=run.has_peer,
    )
    settings = {
        "backend": "exllamav2",
        "tensor_parallel": run.tensor_parallel,
        "cpu_layers": run.cpu_layers,
    }
    results = run_model_suite(suite, settings, stderr_is_terminal(), footprint=False)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / f"gpu-{run.name}.json").write_text(json.dumps(results, indent=1))
    print(render(results, "table"))
    targets = judge(results) if run.has_peer else []
    for name, ratio, least in targets:
        print(f"{'met' if ratio >= least else 'MISSED'}: {name}, {ratio:.2f}x of {least}x")
    print(flush=True)
    return all(ratio >= least for _, ratio, least in targets)


if __name__ == "__main__":
    sys.exit(main())
