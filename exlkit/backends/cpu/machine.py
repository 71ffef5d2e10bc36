"""What this machine gives the CPU backend: the extension, an instruction set and threads."""

import importlib
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from exlkit.util.errors import ExlkitError, short_repr

if TYPE_CHECKING:
    from exlkit.backends.cpu._native import Runtime

_COMPILERS = {
    "linux": "`apt install g++ python3-dev`, or your distribution's equivalent",
    "darwin": "`xcode-select --install`",
    "win32": "Visual Studio Build Tools",
}


def instruction_set() -> str:
    """The best that runs here, unless EXLKIT_ISA names another."""
    try:
        native = importlib.import_module("exlkit.backends.cpu._native")
    except ImportError as error:
        raise ExlkitError(
            f"The CPU backend's extension was not built ({error}). Install a C++17 compiler "
            f"({_COMPILERS.get(sys.platform, 'g++ or clang')}), then run "
            "`pip install --force-reinstall --no-deps --no-cache-dir -v .` in exlkit's folder."
        ) from None
    available: list[str] = native.instruction_sets()
    chosen = os.environ.get("EXLKIT_ISA") or available[0]
    if chosen not in available:
        raise ExlkitError(
            f"EXLKIT_ISA is {short_repr(chosen)}, and this machine can run "
            f"{' or '.join(available)}."
        )
    return chosen


def start_runtime(threads: int | None) -> "Runtime":
    isa = instruction_set()
    from exlkit.backends.cpu._native import Runtime

    return Runtime(threads or default_threads(), isa)


def default_threads(system: Path = Path("/sys")) -> int:
    """One for each physical core that this process may use, within its cgroup's quota."""
    if hasattr(os, "sched_getaffinity"):
        topology = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cpus = os.sched_getaffinity(0)
        cores = len({_read(system / topology.format(cpu)) or str(cpu) for cpu in cpus})
    else:
        cores = os.cpu_count() or 1
    groups = system / "fs/cgroup"
    own = _read(Path("/proc/self/cgroup")).rpartition("0::/")[2]
    quotas = [_read(groups / folder / "cpu.max") for folder in (Path(own), *Path(own).parents)]
    quotas.append(" ".join(_read(groups / f"cpu/cpu.cfs_{n}_us") for n in ("quota", "period")))
    for quota in quotas:
        allowed, _, period = quota.partition(" ")
        if allowed.isdecimal() and period.isdecimal():
            cores = min(cores, math.ceil(int(allowed) / int(period)))
    return max(cores, 1)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii").strip()
    except (OSError, ValueError):
        return ""
