"""The timed step of `make gpu-check`: exlkit beside exllamav2's own generator, against targets."""

import argparse
import json
import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from exlkit.backends.exllama.library import import_exllamav2
from exlkit.util.errors import ExlkitError
from exlkit.util.progress import stderr_is_terminal
from kernels_bench.models import run_model_suite
from kernels_bench.peers.exllama import Exllama
from kernels_bench.report import render
from kernels_bench.shapes import SHAPES
from kernels_bench.suite import Suite

STREAMS = 8


def judge(results: Mapping[str, Any]) -> list[tuple[str, float, float]]:
    """Each target's name, the ratio that was measured, and the least that passes."""
    prompt, decode, batched = results["rows"]
    return [
        *(
            (f"{row['test']} against exllamav2", row["peers"][Exllama.name]["ratio"], 1.0)
            for row in (prompt, decode)
        ),
        (f"{STREAMS} streams against one", batched["median_ts"] / decode["median_ts"], 4.0),
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    """0 if every target is met, 1 if one is missed, and 2 if nothing could be measured."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--build-only", action="store_true", help="only compile exllamav2's kernels"
    )
    parser.add_argument("--shape", choices=list(SHAPES), default="llama-2-7b")
    parser.add_argument("-p", type=int, default=2048, help="prompt tokens")
    parser.add_argument("-n", type=int, default=128, help="tokens to decode")
    parser.add_argument("-r", type=int, default=5, help="repetitions")
    parser.add_argument("--output", type=Path, default=Path("build"), help="a folder for the JSON")
    chosen = parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    status = 0
    try:
        import_exllamav2()
        for format_name in () if chosen.build_only else ("gptq", "exl2"):
            suite = Suite(
                shape=chosen.shape,
                format=format_name,
                n_prompt=[chosen.p],
                n_gen=[chosen.n],
                n_depth=[0],
                streams=[1, STREAMS],
                repetitions=chosen.r,
                exllamav2=True,
            )
            settings = {"backend": "exllamav2"}
            results = run_model_suite(suite, settings, stderr_is_terminal(), footprint=False)
            chosen.output.mkdir(parents=True, exist_ok=True)
            (chosen.output / f"gpu-{format_name}.json").write_text(json.dumps(results, indent=1))
            print(render(results, "table"))
            for name, ratio, least in judge(results):
                print(f"{'met' if ratio >= least else 'MISSED'}: {name}, {ratio:.2f}x of {least}x")
                status |= ratio < least
            print(flush=True)
    except ExlkitError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    return status


if __name__ == "__main__":
    sys.exit(main())
