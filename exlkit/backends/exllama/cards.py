"""Tells which of the visible GPUs torch has kernels for, and what to compile for them."""

import re
from typing import Any

from exlkit.util.errors import BackendError

Capability = tuple[int, int]


def unusable_reason(torch: Any, device: int) -> str | None:
    """Return why this build of torch cannot run on a GPU, or None if it can."""
    if _architecture_for(torch, device) is not None:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return (
        f"GPU {device} ({torch.cuda.get_device_name(device)}) has compute capability "
        f"{major}.{minor}, and torch {torch.__version__} has kernels only for "
        f"{', '.join(torch.cuda.get_arch_list())}."
    )


def architectures_to_build(torch: Any) -> str:
    """Return a value of `TORCH_CUDA_ARCH_LIST` that covers every GPU that torch can use.

    Left to itself, the builder would include an old display card that nvcc no longer compiles for.
    Raises `BackendError` if no GPU is left.
    """
    devices = range(torch.cuda.device_count())
    architectures = {_architecture_for(torch, device) for device in devices}
    usable = sorted(name for name in architectures if name is not None)
    if not usable:
        reasons = " ".join(str(unusable_reason(torch, device)) for device in devices)
        raise BackendError(
            f"{reasons} Install a build of torch for this card, as pytorch.org describes. "
            "Pascal and Volta cards need one for CUDA 12.6, and that toolkit."
        )
    return ";".join(usable)


def _architecture_for(torch: Any, device: int) -> str | None:
    """Return the architecture that torch's own kernels use on a GPU, which nvcc must know too.

    Machine code runs on later cards of the same major version, and PTX runs on any later card.
    """
    card: Capability = torch.cuda.get_device_capability(device)
    machine_code = [
        capability
        for capability in _compiled_for(torch, "sm")
        if capability <= card and capability[0] == card[0]
    ]
    if machine_code:
        major, minor = max(machine_code)
        return f"{major}.{minor}"
    ptx = [capability for capability in _compiled_for(torch, "compute") if capability <= card]
    if ptx:
        major, minor = max(ptx)
        return f"{major}.{minor}+PTX"
    return None


def _compiled_for(torch: Any, kind: str) -> list[Capability]:
    """Parse the names of one kind in torch's list, such as `sm_86`, `sm_90a` or `compute_120`."""
    matches = [re.match(rf"{kind}_(\d+)(\d)", name) for name in torch.cuda.get_arch_list()]
    return [(int(match[1]), int(match[2])) for match in matches if match]
