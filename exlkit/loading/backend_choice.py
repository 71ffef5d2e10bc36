"""Chooses and starts the backend for a checkpoint."""

import dataclasses
import logging
from importlib.util import find_spec
from typing import TYPE_CHECKING

from exlkit.backends.cpu.backend import CpuBackend
from exlkit.backends.cpu.machine import instruction_set, warn_if_confined
from exlkit.backends.exllama.library import INSTALL, has_nvidia_gpu, import_exllamav2
from exlkit.backends.pipeline import PipelineBackend
from exlkit.backends.protocol import Backend
from exlkit.checkpoint.folder import Checkpoint
from exlkit.families.registry import require_verified
from exlkit.loading.host_memory import check_before_loading, shortage
from exlkit.loading.info import ModelInfo
from exlkit.loading.opening import OpenedModel
from exlkit.loading.plan import Plan, cache_size, plan_gpus
from exlkit.loading.settings import Settings
from exlkit.util.errors import BackendError, ExlkitError

if TYPE_CHECKING:
    from exlkit.backends.cpu._native import Runtime

_log = logging.getLogger(__name__)


def start_backend(opened: OpenedModel) -> tuple[Backend, ModelInfo]:
    """Load the weights, and return the backend and the model's info with the plan that was made."""
    if not _uses_gpu(opened.checkpoint, opened.settings):
        return _start_cpu(opened), opened.info

    from exlkit.backends.exllama.backend import free_budgets

    plan = plan_gpus(opened, free_budgets(opened.settings.gpu_budgets))
    backend = _start_gpus(opened, plan)
    if plan.cpu_layers:
        try:
            backend = _put_cpu_layers_first(opened, plan.cpu_layers, backend)
        except BaseException:
            backend.close()
            raise
    return backend, plan.applied_to(opened.info)


def vision_device(info: ModelInfo) -> str:
    """Return torch's name for the device on which the plan left room for the vision tower."""
    for share in info.gpu_plan or ():
        if share.vision_bytes:
            return f"cuda:{share.device}"
    return "cpu"


def start_draft_backend(draft: OpenedModel, main: ModelInfo, main_backend: Backend) -> Backend:
    """Load a draft model on the CPU, or on the GPU where the main model's plan left room for it."""
    if not main.gpu_plan:
        require_verified(draft.checkpoint.decoder, "The CPU backend")
        # The two models take turns, and an idle pool would spin on the cores that the other needs.
        return _start_cpu(draft, runtime=main_backend.runtime)
    (share,) = (share for share in main.gpu_plan if share.draft_bytes)
    return _start_gpus(draft, plan_gpus(draft, [0] * share.device + [share.draft_bytes]))


def _put_cpu_layers_first(opened: OpenedModel, layers: int, on_gpus: Backend) -> Backend:
    """Load the first layers on the CPU, with a cache of the same pages and at least 8 bits."""
    info = dataclasses.replace(
        opened.info, cache_tokens=on_gpus.limits.pages * on_gpus.limits.page_size
    )
    settings = dataclasses.replace(opened.settings, cache_bits=max(opened.settings.cache_bits, 8))
    on_cpu = _start_cpu(dataclasses.replace(opened, info=info, settings=settings), layers)
    description = f"{on_gpus.description} after {layers} of {info.layers} layers on "
    return PipelineBackend(on_cpu, on_gpus, description + on_cpu.description)


def _start_cpu(
    opened: OpenedModel, layers: int | None = None, runtime: "Runtime | None" = None
) -> CpuBackend:
    check_before_loading(opened, layers)
    settings = opened.settings
    if runtime is None:
        warn_if_confined(settings.threads)
    return CpuBackend(
        opened.checkpoint,
        opened.rope_frequencies(),
        adapters=opened.adapters,
        cache_tokens=opened.info.cache_tokens,
        cache_bits=settings.cache_bits,
        threads=settings.threads,
        quantize_head=settings.quantize_head,
        progress=settings.show_progress,
        layers=layers,
        runtime=runtime,
    )


def _start_gpus(opened: OpenedModel, plan: Plan) -> Backend:
    from exlkit.backends.exllama.backend import ExllamaBackend

    for warning in plan.warnings:
        _log.warning("%s", warning)
    return ExllamaBackend(
        opened.checkpoint,
        opened.rope_frequencies(),
        plan.shares,
        cache_size(opened),
        adapters=opened.adapters,
        progress=opened.settings.show_progress,
    )


def backends_here(info: ModelInfo, cache_bits: int) -> dict[str, str]:
    """Say whether each backend can run the model, as far as is known without importing torch."""
    if not has_nvidia_gpu():
        gpu = "no: there is no NVIDIA GPU"
    elif not all(map(find_spec, ("torch", "exllamav2"))):
        gpu = f"no: in exlkit's folder, run pip install {INSTALL}"
    else:
        gpu = "yes, if it fits; -gs shows the plan"
    return {"cpu": _cpu_verdict(info, cache_bits), "exllamav2": gpu}


def _cpu_verdict(info: ModelInfo, cache_bits: int) -> str:
    if not info.runs_on_cpu:
        return "no: not this family"
    if cache_bits < 8:
        return f"no: its cache has 16 or 8 bits, not {cache_bits}"
    try:
        verdict = f"yes, with {instruction_set()} kernels"
    except ExlkitError as error:
        return f"no: {error}"
    if reason := shortage(info.weight_bytes):
        return f"no: {reason}"
    if shortage(info.weight_bytes + info.cache_bytes):
        return f"{verdict}, but a full cache would not fit in memory"
    return verdict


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
