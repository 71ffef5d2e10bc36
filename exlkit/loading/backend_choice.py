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
from exlkit.loading.info import ModelInfo, shows_progress
from exlkit.loading.settings import Settings
from exlkit.util.errors import ExlkitError

_log = logging.getLogger(__name__)


def start_backend(
    checkpoint: Checkpoint, info: ModelInfo, settings: Settings, beside: Sequence[GpuShare] = ()
) -> tuple[Backend, ModelInfo]:
    """Returns the info too, with the split that was made. `beside` is another model's split."""
    frequencies, progress = info.rope.frequencies(info.context), shows_progress(settings)
    if not _uses_gpu(checkpoint, settings):
        return CpuBackend(
            checkpoint,
            frequencies,
            cache_tokens=info.cache_tokens,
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


def backends_here(info: ModelInfo) -> dict[str, str]:
    """Whether each backend can run the model, as far as can be told without importing torch."""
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
    if settings.backend == "cpu":
        return False
    shape = checkpoint.architecture
    needed_by = settings.gpu_only or (None if shape.is_verified else shape.name)
    if settings.backend == "auto" and not needed_by and not has_nvidia_gpu():
        return False
    try:
        import_exllamav2()
    except ExlkitError as error:
        if needed_by:
            raise ExlkitError(f"{needed_by} needs the exllamav2 backend. {error}") from error
        if settings.backend != "auto":
            raise
        _log.warning("There is an NVIDIA GPU, but this runs on the CPU. %s", error)
        return False
    return True
