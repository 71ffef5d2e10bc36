"""Chooses and starts the backend for a checkpoint."""

import dataclasses
import logging
from collections.abc import Sequence
from importlib.util import find_spec

from exlkit.backends.cpu.backend import CpuBackend
from exlkit.backends.cpu.machine import instruction_set
from exlkit.backends.exllama.library import INSTALL, has_nvidia_gpu, import_exllamav2
from exlkit.backends.exllama.plan import GpuShare
from exlkit.backends.protocol import Backend
from exlkit.checkpoint.folder import Checkpoint
from exlkit.families.registry import require_verified
from exlkit.loading.info import ModelInfo
from exlkit.loading.opening import OpenedModel
from exlkit.loading.settings import Settings
from exlkit.util.errors import BackendError, ExlkitError

_log = logging.getLogger(__name__)


def start_backend(
    opened: OpenedModel, beside: Sequence[GpuShare] = ()
) -> tuple[Backend, ModelInfo]:
    """Load the weights, and return the backend and the model's info with the split that was made.

    `beside` is the split of another model that is already on the GPUs.
    """
    checkpoint = opened.checkpoint
    info = opened.info
    settings = opened.settings
    frequencies = opened.rope_frequencies()[0]
    progress = settings.show_progress
    if not _uses_gpu(checkpoint, settings):
        return CpuBackend(
            checkpoint,
            opened.rope_frequencies(),
            adapters=opened.adapters,
            cache_tokens=info.cache_tokens,
            cache_bits=settings.cache_bits,
            threads=settings.threads,
            quantize_head=settings.quantize_head,
            progress=progress,
        ), info

    from exlkit.backends.exllama.backend import ExllamaBackend

    backend = ExllamaBackend(
        checkpoint,
        frequencies,
        context=info.context,
        cache_tokens=info.cache_tokens,
        cache_bits=settings.cache_bits,
        gpu_split=settings.gpu_budgets,
        tensor_parallel=settings.tensor_parallel,
        beside=beside,
        progress=progress,
    )
    return backend, dataclasses.replace(info, gpu_plan=backend.shares)


def start_draft_backend(draft: OpenedModel, main: ModelInfo) -> Backend:
    """Load a draft model on the main model's kind of backend, in the memory that it has left."""
    if not main.gpu_plan:
        require_verified(draft.checkpoint.decoder, "The CPU backend")
    settings = dataclasses.replace(draft.settings, backend="exllamav2" if main.gpu_plan else "cpu")
    backend, _ = start_backend(dataclasses.replace(draft, settings=settings), main.gpu_plan or ())
    return backend


def backends_here(info: ModelInfo) -> dict[str, str]:
    """Say whether each backend can run the model, as far as is known without importing torch."""
    try:
        cpu = (
            f"yes, with {instruction_set()} kernels" if info.runs_on_cpu else "no: not this family"
        )
    except ExlkitError as error:
        cpu = f"no: {error}"
    if not has_nvidia_gpu():
        gpu = "no: there is no NVIDIA GPU"
    elif not all(map(find_spec, ("torch", "exllamav2"))):
        gpu = f"no: in exlkit's folder, run pip install {INSTALL}"
    else:
        gpu = "yes, if it fits; -gs shows the plan"
    return {"cpu": cpu, "exllamav2": gpu}


def _uses_gpu(checkpoint: Checkpoint, settings: Settings) -> bool:
    """Choose the backend. Only "auto" falls back to the CPU, and it says so."""
    if settings.backend == "cpu":
        return False
    needed_by = settings.gpu_only
    if needed_by is None and not checkpoint.decoder.is_verified:
        needed_by = checkpoint.decoder.name
    if settings.backend == "auto" and not needed_by and not has_nvidia_gpu():
        return False
    try:
        import_exllamav2()
    except ExlkitError as error:
        if needed_by:
            raise BackendError(f"{needed_by} needs the exllamav2 backend. {error}") from error
        if settings.backend != "auto":
            raise
        _log.warning("There is an NVIDIA GPU, but this runs on the CPU. %s", error)
        return False
    return True
