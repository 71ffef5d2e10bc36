"""Tells which of the visible GPUs torch has kernels for, and what to compile for them."""

import re
from typing import Any

from exlkit.util.errors import BackendError

Capability = tuple[int, int]


def unusable_reason(torch: Any, device: int) -> str | None:
    """Return why this build of torch cannot run on a GPU, or None if it can."""
    if _is_usable(torch, device):
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return (
        f"GPU {device} ({torch.cuda.get_device_name(device)}) has compute capability "
        f"{major}.{minor}, and torch {torch.__version__} has kernels only for "
        f"{', '.join(torch.cuda.get_arch_list())}."
    )


def architectures_to_build(torch: Any) -> str:
    """Return a value of `TORCH_CUDA_ARCH_LIST` that covers every GPU that torch can use.

    Left to itself, exllamav2 would include an old display card that nvcc no longer compiles for.
    For other cards this is the list that it would choose, so that a program that imports it
    directly can share the build. Raises `BackendError` if no GPU is left.
    """
    devices = range(torch.cuda.device_count())
    usable = [device for device in devices if _is_usable(torch, device)]
    if not usable:
        reasons = " ".join(str(unusable_reason(torch, device)) for device in devices)
        raise BackendError(
            f"{reasons} Install a build of torch for this card, as pytorch.org describes. "
            "Pascal and Volta cards need one for CUDA 12.6, and that toolkit."
        )
    # nvcc may not know a card that is newer than torch's kernels. Such a card runs the PTX.
    newest = max(_compiled_for(torch, "sm") + _compiled_for(torch, "compute"))
    capabilities = {min(torch.cuda.get_device_capability(device), newest) for device in usable}
    return ";".join(f"{major}.{minor}" for major, minor in sorted(capabilities)) + "+PTX"


def _is_usable(torch: Any, device: int) -> bool:
    """Machine code runs on later cards of the same major version, and PTX on any later card."""
    card: Capability = torch.cuda.get_device_capability(device)
    for capability in _compiled_for(torch, "sm"):
        if capability <= card and capability[0] == card[0]:
            return True
    return any(capability <= card for capability in _compiled_for(torch, "compute"))


def _compiled_for(torch: Any, kind: str) -> list[Capability]:
    """Parse the names of one kind in torch's list, such as `sm_86`, `sm_90a` or `compute_120`."""
    matches = [re.match(rf"{kind}_(\d+)(\d)", name) for name in torch.cuda.get_arch_list()]
    return [(int(match[1]), int(match[2])) for match in matches if match]
