"""What this machine gives the CPU backend: the extension, an instruction set and threads."""

import importlib
import logging
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from exlkit.util.cgroups import own_groups, read_system_file
from exlkit.util.errors import BackendError, short_repr

if TYPE_CHECKING:
    from exlkit.backends.cpu._native import Runtime

_log = logging.getLogger(__name__)

_OPENMP_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_COMPILERS = {
    "linux": "`apt install g++ python3-dev`, or your distribution's equivalent",
    "darwin": "`xcode-select --install`",
    "win32": "Visual Studio Build Tools",
}


def instruction_set() -> str:
    """Return the best instruction set that runs here, or the one that EXLKIT_ISA names.

    Raises:
        BackendError: The extension was not built, or this machine cannot run the named set.
    """
    try:
        native = importlib.import_module("exlkit.backends.cpu._native")
    except ImportError as error:
        raise BackendError(
            f"The CPU backend's extension was not built ({error}). {_how_to_build()}"
        ) from None
    available: list[str] = native.instruction_sets()
    name = os.environ.get("EXLKIT_ISA") or available[0]
    if name not in available:
        raise BackendError(
            f"EXLKIT_ISA is {short_repr(name)}, and this machine can run {' or '.join(available)}."
        )
    return name


def start_runtime(threads: int | None) -> "Runtime":
    """Start the extension's thread pool, with the default number of threads if none is given.

    Raises:
        BackendError: The extension cannot run, or the system refuses that many threads.
    """
    isa = instruction_set()
    from exlkit.backends.cpu._native import Runtime

    threads = threads or default_threads()
    try:
        return Runtime(threads, isa)
    except RuntimeError as error:
        raise BackendError(
            f"The system would not start {threads} threads ({error}). Lower threads, or raise its "
            "limit on processes or on memory."
        ) from None


def default_threads(root: Path = Path("/")) -> int:
    """Return the number of physical cores that this process may use, within its cgroup's quota."""
    if not hasattr(os, "sched_getaffinity"):
        # Windows and macOS, which are the only systems where psutil is a dependency.
        import psutil

        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return max(min([_allowed_cores(root), *_cpu_quotas(root)]), 1)


def warn_if_confined(threads: int | None) -> None:
    """Warn if OpenMP has left this thread a single core, or `threads` would have to share CPUs."""
    if not hasattr(os, "sched_getaffinity"):
        return
    allowed = min([len(os.sched_getaffinity(0)), *_cpu_quotas(Path("/"))])
    bindings = [
        name for name in _OPENMP_BINDINGS if os.environ.get(name, "").lower() not in ("", "false")
    ]
    if threads != 1 and bindings and "torch" in sys.modules and _allowed_cores(Path("/")) == 1:
        _log.warning(
            "%s is set, and so torch has tied this thread to one core, which exlkit's threads "
            "inherit. Unset it to use the other cores.",
            bindings[0],
        )
    elif threads is not None and threads > allowed:
        _log.warning(
            "threads is %d, and this process may use only %d of the CPUs. Fewer will be faster.",
            threads,
            allowed,
        )


def _how_to_build() -> str:
    compiler = f"a C++17 compiler ({_COMPILERS.get(sys.platform, 'g++ or clang')})"
    folder = Path(__file__).parents[3]
    # Python prefers the working folder's sources to the package that was built from them.
    if (folder / "setup.py").is_file():
        return (
            f"Python imported the sources in {folder}. If you have installed exlkit, work in "
            f"another folder. To use these sources, install {compiler}, and run "
            "`pip install -v -e .` there."
        )
    return (
        f"Install {compiler}, then run "
        "`pip install --force-reinstall --no-deps --no-cache-dir -v .` in exlkit's folder."
    )


def _allowed_cores(root: Path) -> int:
    """Count the cores in the affinity mask. Logical CPUs of one core list the same siblings."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        siblings = read_system_file(topology / "thread_siblings_list")
        cores.add(siblings or str(cpu))
    return len(cores)


def _cpu_quotas(root: Path) -> list[int]:
    """Return the limit, in whole CPUs, of each cgroup that this process is in and that has one."""
    quotas = []
    for group in own_groups("cpu", root):
        # cgroup v2 has the quota and the period in one file, and v1 has a file for each.
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        limit = " ".join(read_system_file(group / name) for name in names).split()
        if len(limit) == 2 and all(number.isdecimal() for number in limit):
            quota, period = map(int, limit)
            quotas.append(math.ceil(quota / period))
    return quotas
