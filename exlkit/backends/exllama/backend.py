"""The backend protocol on exllamav2's paged path. Import it only after `import_exllamav2`."""

import gc
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import exllamav2
import numpy as np
import torch
from exllamav2.attn_params import PagedParams
from exllamav2.device import set_device_streams
from numpy.typing import NDArray

from exlkit.backends.exllama import loading
from exlkit.backends.exllama.attention import PagedAttention, flash_obstacle
from exlkit.backends.exllama.batches import indexed_inputs, rectangular_batches, rope_offset
from exlkit.backends.exllama.plan import (
    GIB,
    NOT_PARALLEL,
    PAGE_SIZE,
    GpuShare,
    Planner,
    pass_tokens,
    size,
    whole_pages,
)
from exlkit.backends.protocol import Limits, Span
from exlkit.checkpoint.folder import Checkpoint
from exlkit.util.errors import ExlkitError
from exlkit.util.progress import ShowProgress

T = TypeVar("T")

MAX_SPANS = 64
# For cuBLAS, CUDA graphs, kernels that load lazily, and the gaps in torch's allocator.
RESERVE_BYTES = 512 << 20

# All models share one CUDA stream for each device, and graphs are captured on it.
_one_at_a_time = threading.RLock()
_log = logging.getLogger(__name__)


class ExllamaBackend:
    def __init__(
        self,
        checkpoint: Checkpoint,
        frequencies: tuple[NDArray[np.float64], float],
        *,
        context: int,
        cache_tokens: int,
        cache_bits: int,
        gpu_split: Sequence[float] | None,
        tensor_parallel: bool,
        beside: Sequence[GpuShare],
        progress: ShowProgress,
    ) -> None:
        shape, planner = checkpoint.architecture, Planner(checkpoint, cache_bits)
        budgets = _budgets(gpu_split)
        for share in beside:  # that model has not yet taken all that its passes will
            unused = share.budget_bytes - share.total_bytes
            budgets[share.device] = min(budgets[share.device], unused)
        capped = checkpoint.config.has("attn_logit_softcapping")
        if tensor_parallel:
            offered = [device for device, budget in enumerate(budgets) if budget > 0]
            obstacle = offered and planner.parallel_obstacle(budgets)
            if obstacle := obstacle or flash_obstacle(offered, shape.head_dim, capped):
                _log.warning(NOT_PARALLEL, obstacle)
                tensor_parallel = False
        arrange = planner.in_parallel if tensor_parallel else planner.by_layer
        self.shares = arrange(budgets, context, cache_tokens)
        self._devices = [share.device for share in self.shares]
        no_flash = flash_obstacle(self._devices, shape.head_dim, capped)
        if no_flash:
            _log.info("Attention is torch's, which is slower for long batches: %s.", no_flash)
        if planner.formats.notice:
            _log.warning("%s", planner.formats.notice)

        self._context, self._use_flash = context, no_flash is None
        self._frequencies = frequencies
        self._can_narrow = not tensor_parallel  # last_id_only fails there
        self.limits = Limits(
            page_size=PAGE_SIZE,
            pages=whole_pages(cache_tokens) // PAGE_SIZE,
            max_spans=MAX_SPANS,
            max_tokens=pass_tokens(cache_tokens),
            vocab_size=shape.vocab_size,
            min_chunk_tokens=min(1024, pass_tokens(cache_tokens)),
        )
        self.weight_bytes = planner.weight_bytes
        self.cache_bytes = sum(share.cache_bytes for share in self.shares)
        notes = [torch.cuda.get_device_properties(device).name for device in self._devices]
        notes += ["torch attention" if no_flash else "flash-attn"]
        notes += ["tensor parallel"] * tensor_parallel + [f"{cache_bits}-bit cache"]
        self.description = f"exllamav2 ({', '.join(notes)})"

        self._model: Any = loading.build_model(checkpoint, planner, context, cache_tokens)
        self._cache: Any = None

        def load() -> None:
            cache_type, length = loading.CACHES[cache_bits], whole_pages(cache_tokens)
            if tensor_parallel:
                loading.load_in_parallel(self._model, self.shares, length, cache_bits, progress)
            else:
                loading.load_by_layer(self._model, self.shares, progress)
            loading.write_rope(self._model, frequencies, 0, np.arange(context)[:, None])
            if tensor_parallel:
                self._cache = exllamav2.ExLlamaV2Cache_TP(self._model, cache_type, 1, length)
            else:
                self._cache = cache_type(self._model, 1, length)
            self._synchronize()

        before = [torch.cuda.memory_allocated(device) for device in self._devices]
        try:
            self._on_devices(load)
        except BaseException:
            with suppress(Exception):  # the first error is the one to report
                self.close()
            raise
        for share, earlier in zip(self.shares, before, strict=True):
            held = torch.cuda.memory_allocated(share.device) - earlier
            _log.info("%s; %s held now", share, size(held))

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        return self._on_devices(lambda: self._forward(spans))

    def copy(self, source: int, target: int, count: int) -> None:
        def copy_all() -> None:
            set_device_streams()
            for tensor in self._cache.all_tensors():
                pages = tensor[0].unflatten(0, (-1, PAGE_SIZE))
                pages[target, :count] = pages[source, :count]

        self._on_devices(copy_all)

    def close(self) -> None:
        with _one_at_a_time:
            self._synchronize()
            self._model.unload()  # nothing else frees its native handles
            self._model = self._cache = None
            gc.collect()  # its modules and their model refer to each other
            torch.cuda.empty_cache()

    def _forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        rows: list[list[NDArray[np.float32]]] = [[] for _ in spans]
        for batch in rectangular_batches(spans, self._can_narrow):
            logits = self._run([span for _, span in batch])
            for (index, span), own in zip(batch, logits, strict=True):
                rows[index].append(own[len(own) - span.logits :])
        self._synchronize()
        pieces = [piece for own in rows for piece in own]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _run(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """[span, row, vocabulary], with at least the rows that are wanted."""
        length, wanted = len(spans[0].tokens), max(span.logits for span in spans)
        attention = PagedAttention(spans, self._context, self._use_flash)
        longest = int(attention.starts.max())
        assert longest + length <= self._context  # the kernels do not bound their table lookups
        pages, starts = torch.from_numpy(attention.pages), torch.from_numpy(attention.starts)
        ids, embeddings = indexed_inputs(spans)
        offsets = self._rope_offsets(spans)
        with attention.in_use():
            output = self._model.forward_chunk(
                input_ids=ids,
                indexed_embeddings=embeddings,
                cache=self._cache,
                attn_params=PagedParams(
                    len(spans), pages, starts, longest, PAGE_SIZE, length, rope_offsets=offsets
                ),
                preprocess_only=not wanted,
                # With several rows this would hand a strided view to a kernel that ignores strides.
                last_id_only=self._can_narrow and wanted == 1 and len(spans) == 1,
            )
        if not wanted:
            return np.empty((len(spans), 0, self.limits.vocab_size), np.float32)
        logits: NDArray[np.float32] = (
            output["logits"][:, -wanted:, : self.limits.vocab_size].float().cpu().numpy()
        )
        return logits

    def _rope_offsets(self, spans: Sequence[Span]) -> torch.Tensor | None:
        """How far from its cache position each span looks in the tables."""
        offsets = [rope_offset(span) for span in spans]
        if offsets == [None]:
            # Its own way, a second pair of tables, would be ignored by a captured graph.
            assert spans[0].positions is not None
            loading.write_rope(self._model, self._frequencies, self._context, spans[0].positions)
            offsets = [self._context - spans[0].start]
        return torch.tensor(offsets, dtype=torch.int32) if any(offsets) else None

    def _synchronize(self) -> None:
        for device in self._devices:
            torch.cuda.synchronize(device)

    def _on_devices(self, work: Callable[[], T]) -> T:
        try:
            with _one_at_a_time, torch.inference_mode():
                return work()
        except RuntimeError as error:
            if "out of memory" not in str(error) and "ALLOC_FAILED" not in str(error):
                raise
            detail = str(error).partition(". GPU")[0]
        # Raised out here, where no traceback keeps the failed pass's tensors alive.
        torch.cuda.empty_cache()
        raise ExlkitError(
            f"A GPU ran out of memory ({detail}). Another program may have taken some. Free it, "
            "or load with a smaller context, cache_tokens or gpu_split."
        )


def _budgets(gpu_split: Sequence[float] | None) -> list[int]:
    """What each GPU may hold: what it has free, within what the user allows."""
    count = torch.cuda.device_count()
    if gpu_split is not None and any(gpu_split[count:]):
        raise ExlkitError(
            f"gpu_split names {len(gpu_split)} GPUs, and {count} can be seen. "
            "Shorten it, or check CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.empty_cache()
    allowed = [1 << 62] * count if gpu_split is None else [int(gib * GIB) for gib in gpu_split]
    # Asking a GPU what it has free starts a CUDA context there, so those left out are not asked.
    return [
        limit and max(0, min(limit, torch.cuda.mem_get_info(device)[0] - RESERVE_BYTES))
        for device, limit in enumerate(allowed[:count])
    ]
