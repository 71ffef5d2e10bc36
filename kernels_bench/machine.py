"""Describes the machine and the software that a result was measured on."""

import functools
import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.cpu.machine import start_runtime

# This is several times the size of the largest caches, so that the read comes from memory.
_BUFFER_BYTES = 1 << 30
_CACHE_LINE = 64


def measure_bandwidth(threads: int | None, size: int = _BUFFER_BYTES) -> float:
    """Return the bytes a second of a plain read by all threads, in the best of eight ways.

    A thread reads from 1, 2, 4 or 8 places at a time, with prefetches or without.
    """
    return max(start_runtime(threads).measure_bandwidth(_buffer(size)))


@functools.cache
def _buffer(size: int) -> NDArray[np.uint8]:
    """Return memory to read, which starts on a cache line.

    It is never freed. A virtual machine may hand freed memory back to its host some seconds later,
    which would stall whichever side is being timed by then.
    """
    # Unwritten pages would all be one shared page of zeros, read from the cache.
    padded = np.ones(size + _CACHE_LINE, np.uint8)
    start = -padded.ctypes.data % _CACHE_LINE
    return padded[start : start + size]


def describe_hardware() -> dict[str, Any]:
    return {
        "cpu": _processor_name(),
        "logical_cpus": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def describe_versions(*packages: str) -> dict[str, str]:
    """Return the versions of Python and of those of the packages that are installed."""
    versions = {"python": platform.python_version()}
    for name in packages:
        with suppress(metadata.PackageNotFoundError):  # a checkout can run without being installed
            versions[name] = metadata.version(name)
    return versions


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        match = re.search(r"model name\s*: (.*)", cpuinfo.read_text(errors="replace"))
        if match:
            return match[1]
    return platform.processor() or platform.machine()
