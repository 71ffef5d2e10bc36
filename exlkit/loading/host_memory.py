"""Whether a model fits in this machine's own memory, which is where the CPU backend keeps it."""

import logging
import os
import re
import sys
from pathlib import Path

from exlkit.backends.exllama.placement import size
from exlkit.families.decoder import layer_of
from exlkit.loading.opening import OpenedModel
from exlkit.util.cgroups import own_groups, read_system_file
from exlkit.util.errors import BackendError

_OVERRIDE = "EXLKIT_ALLOW_SWAP"
# The file that holds a group's limit, and the label of its anonymous memory, in cgroup v2 and v1.
_CGROUP_FIGURES = (("memory.max", "anon "), ("memory.limit_in_bytes", "total_rss "))

_log = logging.getLogger(__name__)


def available_bytes(root: Path = Path("/")) -> int | None:
    """Return how much memory this process can take without swapping, or None if it is not known.

    On Linux that is within the limit of each cgroup that the process is in, as in a container.
    """
    if sys.platform != "linux":
        import psutil

        memory = psutil.virtual_memory()
        # macOS fills its memory with what it can compress, so its "available" is far too low.
        return int(memory.total if sys.platform == "darwin" else memory.available)

    amounts = []
    kilobytes = _read_number(root / "proc/meminfo", r"MemAvailable:\s*")
    if kilobytes is not None:
        amounts.append(kilobytes * 1024)
    for group in own_groups("memory", root):
        for limit_file, label in _CGROUP_FIGURES:
            limit = _read_number(group / limit_file)
            if limit is not None:
                # The rest of a group's usage is mostly cached files, which the kernel can drop.
                used = _read_number(group / "memory.stat", label) or 0
                amounts.append(max(0, limit - used))
    return min(amounts, default=None)


def shortage(weight_bytes: int) -> str | None:
    """Return why weights of this size would not fit in memory now, or None if they would."""
    available = available_bytes()
    if available is None or weight_bytes <= available:
        return None
    return f"the weights take {size(weight_bytes)}, and {size(available)} of memory is available"


def check_before_loading(opened: OpenedModel, layers: int | None = None) -> None:
    """Raise `BackendError` if the weights would be swapped out, and warn if a full cache would.

    The cache takes memory only as it fills, so one that is too large may never matter. `layers`
    is the number of first layers that the CPU holds, where it does not hold the whole model.
    """
    if os.environ.get(_OVERRIDE) == "1":
        return
    weight_bytes = opened.info.weight_bytes
    cache_bytes = opened.info.cache_bytes
    if layers is not None:
        entries = opened.checkpoint.weights.tensors.entries
        held = [entry for name, entry in entries.items() if layer_of(name) in range(layers)]
        weight_bytes = sum(entry.nbytes for entry in held)
        cache_bytes = cache_bytes * layers // opened.info.layers
    reason = shortage(weight_bytes)
    if reason is not None:
        raise BackendError(
            f"The model does not fit in this machine's memory: {reason}. Close other programs or "
            f"choose a checkpoint of fewer bits, or set {_OVERRIDE}=1 to load it anyway."
        )
    if shortage(weight_bytes + cache_bytes) is not None:
        _log.warning(
            "A full cache of %s would not fit in memory beside the weights. "
            "A smaller context, or cache_bits 8, needs less.",
            size(cache_bytes),
        )


def _read_number(path: Path, label: str = "") -> int | None:
    """Return the number that follows a label at the start of a line, if the file has one."""
    match = re.search(rf"^{label}(\d+)", read_system_file(path), re.MULTILINE)
    return int(match[1]) if match else None
