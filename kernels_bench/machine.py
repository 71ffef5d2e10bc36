"""What a result was measured on."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from exlkit.backends.cpu.machine import start_runtime

# Several times the largest caches, so that it is memory that is read.
_BUFFER_BYTES = 1 << 30


def measure_bandwidth(threads: int | None, size: int = _BUFFER_BYTES) -> float:
    """Bytes a second in a plain read by all threads: the best of three passes."""
    return max(start_runtime(threads).measure_bandwidth(size, 3))


def describe_hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return {
        "cpu": named[1] if named else platform.processor() or platform.machine(),
        "logical_cpus": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def describe_versions(*packages: str) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in packages:
        with suppress(metadata.PackageNotFoundError):  # a checkout can run without being installed
            versions[name] = metadata.version(name)
    return versions
