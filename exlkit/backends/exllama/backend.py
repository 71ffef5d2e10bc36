"""The backend protocol on NVIDIA GPUs."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from exlkit.backends.exllama.cards import unusable_reason
from exlkit.backends.exllama.devices import Gpu, release_cached_memory, spare_bytes, working_on
from exlkit.backends.exllama.loader import WeightLoader
from exlkit.backends.exllama.memory import CacheSize, Footprint
from exlkit.backends.exllama.model import GpuModel
from exlkit.backends.exllama.placement import (
    GIB,
    MAX_SPANS,
    PAGE_SIZE,
    GpuShare,
    Shard,
    page_count,
    pass_tokens,
    shard_of,
    size,
)
from exlkit.backends.protocol import Limits, Span
from exlkit.checkpoint.adapters import Adapter
from exlkit.checkpoint.folder import Checkpoint
from exlkit.families.rope import Frequencies
from exlkit.util.errors import BackendError, is_out_of_gpu_memory
from exlkit.util.progress import ShowProgress

T = TypeVar("T")

# For cuBLAS, CUDA graphs, kernels that load lazily, and the gaps in torch's allocator.
RESERVE_BYTES = 512 << 20
# Past 32 rows a pass first dequantises every weight, which takes about as long as multiplying a few
# hundred rows. Chunks of this size keep that a small part of a prompt's time, on any model.
MIN_CHUNK_TOKENS = 1024

_log = logging.getLogger(__name__)


class ExllamaBackend:
    """Runs the layers and the head that a plan's `shares` put on the GPUs."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        frequencies: Sequence[Frequencies],
        shares: Sequence[GpuShare],
        cache: CacheSize,
        *,
        adapters: Mapping[str, Adapter],
        progress: ShowProgress,
    ) -> None:
        decoder, weights = checkpoint.decoder, checkpoint.weights
        shares = [share for share in shares if share.layers or share.has_head]
        self._indexes = [share.device for share in shares]
        self._gpus: list[Gpu] = []
        self._has_run = False
        max_tokens = pass_tokens(cache.tokens)
        self.limits = Limits(
            page_size=PAGE_SIZE,
            pages=page_count(cache.tokens),
            max_spans=MAX_SPANS,
            max_tokens=max_tokens,
            vocab_size=decoder.vocab_size,
            min_chunk_tokens=min(MIN_CHUNK_TOKENS, max_tokens),
        )
        whole = Footprint(decoder, weights.linears, (), Shard())
        own_layers = decoder.layers[shares[0].first_layer :]
        self.weight_bytes = whole.head_bytes + sum(map(whole.read_bytes, own_layers))
        self.cache_bytes = sum(share.cache_bytes for share in shares)
        self.runtime = None

        def load() -> GpuModel:
            for share in shares:
                footprint = Footprint(
                    decoder, weights.linears, (), shard_of(share, decoder.kv_heads)
                )
                scratch = footprint.scratch(share.layers > 0, cache)
                self._gpus.append(Gpu(share.device, scratch, share.weight_bytes))
            loader = WeightLoader(weights, adapters)
            model = GpuModel(decoder, loader, frequencies, shares, self._gpus, cache, progress)
            release_cached_memory()  # of the blocks that repacking used
            return model

        held_before = [torch.cuda.memory_allocated(index) for index in self._indexes]
        try:
            self._model = self._run(load)
        except BaseException:
            with suppress(Exception):  # the first error is the one to report
                self._free()
            raise
        for share, gpu, before in zip(shares, self._gpus, held_before, strict=True):
            held = torch.cuda.memory_allocated(share.device) - before
            _log.info("%s; %s held now", share, size(held))
            planned = share.weight_bytes + share.cache_bytes + share.scratch_bytes
            gpu.working_bytes = max(0, planned - held)

        notes = [torch.cuda.get_device_properties(index).name for index in self._indexes]
        notes.append(self._model.attention.name)
        if shares[0].kv_heads is not None:
            notes.append("tensor parallel")
        notes.append(f"{cache.bits}-bit cache")
        self.description = f"exllamav2 ({', '.join(notes)})"

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        return self._run(lambda: self._forward(spans))

    def copy(self, source: int, target: int, count: int) -> None:
        self._run(lambda: self._model.copy_page(source, target))

    def close(self) -> None:
        # Before torch 2.13, a graph must not be destroyed while another model begins a capture.
        with working_on(self._indexes):
            del self._model
            self._free()

    def _forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        if not self._has_run:
            self._has_run = True
            release_cached_memory()  # or cuBLAS would cut its workspace from another model's block
        # Claimed at load, this memory would be cut up by a draft model's tensors.
        for gpu in self._gpus:
            gpu.claim_working_memory()
        return self._model.forward(spans)

    def _free(self) -> None:
        with working_on(self._indexes):
            while self._gpus:
                self._gpus.pop().free()
            release_cached_memory()

    def _run(self, work: Callable[[], T]) -> T:
        """Do some work on the GPUs and wait for it, explaining a lack of memory."""
        try:
            with working_on(self._indexes):
                return work()
        except RuntimeError as error:
            if not is_out_of_gpu_memory(error):
                raise
            detail = str(error).partition(". GPU")[0]
        # Raised out here, where no traceback keeps the failed pass's tensors alive.
        release_cached_memory()
        raise BackendError(
            f"A GPU ran out of memory ({detail}). Another program may have taken some. Free it, "
            "or load with a smaller context, cache_tokens or gpu_split."
        )


def free_budgets(gpu_split: Sequence[float] | None) -> Iterator[int]:
    """Yield what each GPU may hold: what it has free, within what `gpu_split` allows.

    Asking a GPU opens a CUDA context there, which takes memory. So each is asked only when the plan
    wants another, and one that `gpu_split` leaves out never is.
    """
    count = torch.cuda.device_count()
    if gpu_split is not None and any(gpu_split[count:]):
        raise BackendError(
            f"gpu_split names {len(gpu_split)} GPUs, and {count} can be seen. "
            "Shorten it, or check CUDA_VISIBLE_DEVICES."
        )
    release_cached_memory()
    for index in range(count if gpu_split is None else min(count, len(gpu_split))):
        yield _budget(index, None if gpu_split is None else int(gpu_split[index] * GIB))


def _budget(index: int, allowed: int | None) -> int:
    if allowed == 0:
        return 0
    if reason := unusable_reason(torch, index):
        if allowed is not None:
            raise BackendError(f"{reason} Give it 0 in gpu_split.")
        _log.warning("%s It is skipped.", reason)
        return 0
    free = max(0, spare_bytes(index) - RESERVE_BYTES)
    if allowed is None:
        return free
    if allowed > free:
        _log.warning(
            "gpu_split allows %s on GPU %d, which has only %s to give.",
            *(size(allowed), index, size(free)),
        )
    return min(allowed, free)
