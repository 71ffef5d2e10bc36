"""Measures what a schema and HTTP each cost in decode speed.

Run it as `python -m kernels_bench.costs [SHAPE]`.
"""

import argparse
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import exlkit
from kernels_bench.client import Client
from kernels_bench.footprint import start_module
from kernels_bench.results import paired_ratio
from kernels_bench.shapes import SHAPES
from kernels_bench.synthetic import write_random_model
from kernels_bench.timed import SAMPLING

PROMPT = "a"
TOKENS = 64
PAIRS = 9
_RECORD = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "maximum": 120}}
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {"properties": _RECORD, "required": list(_RECORD), "type": "object"},
}


def rate_in_process(model: exlkit.Model, **options: Any) -> float:
    """Return the tokens a second of one stream, after its first token."""
    stream = model.stream(PROMPT, max_tokens=TOKENS, **SAMPLING, **options)
    arrivals = [time.perf_counter() for _ in stream]
    return (TOKENS - 1) / (arrivals[-1] - arrivals[0])


def rate_over_http(client: Client) -> float:
    """Return the same rate for a stream that comes from a server."""
    reply = client.complete(PROMPT, TOKENS)
    return (TOKENS - 1) / (reply.ended - reply.arrivals[0])


def print_share(name: str, measure: Callable[[], float], baseline: Callable[[], float]) -> None:
    """Alternate two measurements, and print the median ratio of their rates."""
    rates = []
    baseline_rates = []
    for _ in range(PAIRS + 1):
        rates.append(measure())
        baseline_rates.append(baseline())
    share = paired_ratio(rates[1:], baseline_rates[1:])["ratio"]  # the first pair warms up
    print(f"{name}: {share:.1%} of the plain rate", flush=True)


@contextmanager
def serve(folder: str) -> Iterator[str]:
    """Run `exlkit serve` on a free port, and yield its URL."""
    arguments = ["serve", "-m", folder, "--port", "0"]
    with start_module("exlkit", *arguments, stderr=subprocess.PIPE) as server:
        try:
            notices = ""
            for line in server.stderr or ():
                notices += line
                match = re.search(r"http://\S+/v1", line)
                if match:
                    yield match[0]
                    return
            raise exlkit.ExlkitError(f"The server did not start: {notices}")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", choices=list(SHAPES), default="tinyllama-1.1b")
    shape = parser.parse_args().shape
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), SHAPES[shape], "gptq")
        with exlkit.load(folder) as model, serve(folder) as url:
            client = Client(url)

            def plain_rate() -> float:
                return rate_in_process(model)

            print_share("with a schema", lambda: rate_in_process(model, schema=SCHEMA), plain_rate)
            print_share("over HTTP", lambda: rate_over_http(client), plain_rate)


if __name__ == "__main__":
    main()
