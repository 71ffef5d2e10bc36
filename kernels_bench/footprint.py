"""Measures a model's load time and peak memory, in a process that does nothing else."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import exlkit


def start_module(module: str, *arguments: str, **popen_keywords: Any) -> "subprocess.Popen[str]":
    """Start `python -m module`, with the same import path as this process has.

    Left alone, Python would search the current folder first. Inside a clone of exlkit it would
    then find the sources, which lack the extension that the installed package has.
    """
    import_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env={**os.environ, "PYTHONPATH": import_path},
        text=True,
        errors="replace",
        **popen_keywords,
    )


def measure_footprint(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Load a model with these keywords of `load`, and return its load time and its sizes."""
    request = json.dumps([str(folder), settings], default=str)
    pipe = subprocess.PIPE
    with start_module(__name__, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        output, errors = process.communicate(request)
    if process.returncode:
        reason = _last_line(errors) or f"status {process.returncode}"
        raise exlkit.ExlkitError(f"{folder} did not load: {reason}")
    figures: dict[str, Any] = json.loads(_last_line(output))
    return figures


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _peak_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    # getrusage would include the parent's peak on Linux, where it survives exec.
    status = Path("/proc/self/status")
    if status.exists():
        match = re.search(r"VmHWM:\s*(\d+) kB", status.read_text(errors="replace"))
        return int(match[1]) * 1024 if match else None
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
