"""What a schema and HTTP each cost in decode speed: python -m kernels_bench.costs [SHAPE]"""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import exlkit
from kernels_bench.results import median_ratio
from kernels_bench.shapes import SHAPES
from kernels_bench.synthetic import write_random_model
from kernels_bench.timed import SAMPLING

OPTIONS: dict[str, Any] = SAMPLING | {"max_tokens": 64}
PAIRS = 9
_RECORD = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "maximum": 120}}
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {"properties": _RECORD, "required": list(_RECORD), "type": "object"},
}


def decode_rate(events: Iterable[object]) -> float:
    arrivals = [time.perf_counter() for _ in events]
    return (int(OPTIONS["max_tokens"]) - 1) / (arrivals[-1] - arrivals[0])


def over_http(port: int) -> float:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(
        "POST", "/v1/completions", json.dumps({"prompt": [5], "stream": True, **OPTIONS})
    )
    return decode_rate(line for line in connection.getresponse() if line.startswith(b"data: {"))


def compare(name: str, ours: Callable[[], float], plain: Callable[[], float]) -> None:
    rates, plain_rates = zip(*[(ours(), plain()) for _ in range(PAIRS + 1)][1:], strict=True)
    print(f"{name}: {median_ratio(rates, plain_rates):.1%} of the plain rate", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        shape = sys.argv[1] if len(sys.argv) > 1 else "tinyllama-1.1b"
        write_random_model(Path(folder), SHAPES[shape], "gptq")
        command = [sys.executable, "-m", "exlkit", "serve", "-m", folder, "--port", "0"]
        with (
            exlkit.load(folder) as model,
            subprocess.Popen(command, stderr=subprocess.PIPE) as server,
        ):
            try:
                notices = (re.search(rb":(\d+)/v1", line) for line in server.stderr or ())
                port = int(next(filter(None, notices))[1])

                def in_process(**extra: Any) -> float:
                    return decode_rate(model.stream([5], **OPTIONS, **extra))

                compare("with a schema", lambda: in_process(schema=SCHEMA), in_process)
                compare("over HTTP", lambda: over_http(port), in_process)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
