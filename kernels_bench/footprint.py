"""Load time and peak memory, in a process that does nothing else."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import exlkit


def measure_footprint(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    request = json.dumps([str(folder), settings], default=str)
    done = subprocess.run(
        [sys.executable, "-m", __name__], input=request, capture_output=True, text=True
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise exlkit.ExlkitError(f"{folder} did not load: {reason}")
    figures: dict[str, Any] = json.loads(done.stdout.strip().rpartition("\n")[2])
    return figures


def _peak_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    # getrusage would include the parent's peak on Linux, where it survives exec.
    if (status := Path("/proc/self/status")).exists():
        found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text(errors="replace"))
        return int(found[1]) * 1024 if found else None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _main() -> None:
    folder, settings = json.load(sys.stdin)
    began = time.perf_counter()
    try:
        model = exlkit.load(folder, **settings)
    except exlkit.ExlkitError as error:
        sys.exit(str(error))
    with model:
        seconds = time.perf_counter() - began
        model.generate([0] * min(64, model.info.context - 1), max_tokens=2)
        figures = {
            "load_seconds": seconds,
            "peak_memory_bytes": _peak_bytes(),
            "weight_bytes": model.status.weight_bytes,
            "cache_bytes": model.status.cache_bytes,
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    _main()
