"""Attention over the paged cache, on the best kernel that the GPUs and the packages offer.

An object serves one pass on one GPU, so that what the layers share is worked out once. It is called
with queries, keys and values as [rows, heads, head_dim], adds the keys and values to the cache, and
returns the attended rows in the queries' shape.
"""

import importlib
import inspect
import itertools
import logging
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from exllamav2 import attn as exllamav2_attention  # which finds flash-attn, unless told not to
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from exlkit.backends.exllama.batch import Batch, GpuBatch
from exlkit.backends.exllama.devices import Gpu
from exlkit.backends.exllama.placement import MAX_GATHERED_KEYS, MAX_SCORES, PAGE_SIZE
from exlkit.backends.protocol import Span
from exlkit.families.decoder import Attention, Decoder
from exlkit.util.errors import short_repr

# The queries that one thread block of flash-attn's paged kernel takes.
_FLASH_BLOCK_QUERIES = 64
# From this version, flash-attn's paged call reads the lengths back to the host to check them.
_FLASH_ATTN_THAT_WAITS = (2, 8, 4)

_log = logging.getLogger(__name__)


def without_cudnn() -> AbstractContextManager[Any]:
    """Return a context for a pass. cuDNN plans anew for every length, and so for every token."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    context: AbstractContextManager[Any] = sdpa_kernel(kernels)
    return context


def flash_attn_version() -> tuple[int, ...]:
    """Return the first three numbers of the version of flash-attn, which must be imported."""
    numbers = re.findall(r"\d+", sys.modules["flash_attn"].__version__)
    return tuple(map(int, numbers[:3]))


class PagedAttention(ABC):
    """The attention of one pass on one GPU."""

    name: ClassVar[str]

    def __init__(self, batch: GpuBatch) -> None:
        self.batch = batch

    @abstractmethod
    def __call__(
        self, spec: Attention, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor: ...

    def layout(self, specs: Iterable[Attention]) -> Hashable | None:
        """Return all that a CUDA graph of these layers' calls would fix, or None if it cannot be.

        Passes of equal layouts differ only in the values of their `GpuBatch`'s tensors.
        """
        return None

    def _window(self, spec: Attention) -> int | None:
        """Return the window only if it hides a key, since any window costs the faster kernels."""
        if spec.window is not None and spec.window < self.batch.host.longest:
            return spec.window
        return None

    def _append(self, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> None:
        keys.flatten(0, 1).index_copy_(0, self.batch.new_slots, k)
        values.flatten(0, 1).index_copy_(0, self.batch.new_slots, v)


class FlashAttention(PagedAttention):
    """The flash-attn package, with one call for each length of span.

    Its kernel can add the new keys to the cache, which saves a decode step two launches a layer.
    But every thread block then copies all the new keys that it sees, so the copying grows with the
    square of a span's length. A pass with a long span therefore adds its keys beforehand.
    """

    name = "flash-attn"

    def __call__(
        self, spec: Attention, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        limits: dict[str, Any] = {}
        if window := self._window(spec):
            limits["window_size"] = (window - 1, 0)  # it counts the keys before a query's own
        if spec.softcap:
            limits["softcap"] = spec.softcap
        kernel_appends = self.batch.host.most_queries <= _FLASH_BLOCK_QUERIES
        if not kernel_appends:
            self._append(k, v, keys, values)
        outputs = []
        for group, starts, page_table in self.batch.groups:
            output = exllamav2_attention.flash_attn_with_kvcache(
                q=group.rectangle(q),
                k=group.rectangle(k) if kernel_appends else None,
                v=group.rectangle(v) if kernel_appends else None,
                k_cache=keys,
                v_cache=values,
                cache_seqlens=starts if kernel_appends else self.batch.ends[group.spans],
                block_table=page_table,
                causal=True,
                softmax_scale=spec.scale,
                **limits,
            )
            outputs.append(output.flatten(0, 1))
        return _joined(outputs)

    def layout(self, specs: Iterable[Attention]) -> Hashable | None:
        if flash_attn_version() >= _FLASH_ATTN_THAT_WAITS:
            return None
        host = self.batch.host
        if len(host.groups) > 1:  # a mix of lengths seldom comes again
            return None
        return host.page_table.shape, frozenset(map(self._window, specs))


class VarlenAttention(PagedAttention):
    """torch's own paged flash kernel, with one call for all spans. It cannot cap scores."""

    name = "torch paged attention"

    def __call__(
        self, spec: Attention, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        self._append(k, v, keys, values)
        host = self.batch.host
        row_offsets, key_offsets = self._offsets
        window = self._window(spec)
        # A decode step needs no causal mask. Without one, the kernel reads each key once for all
        # the heads that share it.
        is_grouped = host.most_queries == 1 and window is None and q.shape[1] > k.shape[1]
        window_size = (-1, -1) if is_grouped else (-1 if window is None else window - 1, 0)
        # On any other path, some builds of torch mix up the spans if they split the keys.
        can_split = is_grouped or len(host.spans) == 1
        output: Tensor = self._kernel(
            *(q, keys, values),
            *(row_offsets, key_offsets, host.most_queries, host.longest),
            scale=spec.scale,
            window_size=window_size,
            num_splits=None if can_split else 1,
            enable_gqa=True,
            seqused_k=self.batch.ends,
            block_table=self.batch.page_table,
        )
        return output

    @cached_property
    def _kernel(self) -> Any:
        return _find_varlen_kernel()

    @cached_property
    def _offsets(self) -> tuple[Tensor, Tensor]:
        host, upload = self.batch.host, self.batch.gpu.upload
        key_offsets = np.concatenate([[0], np.cumsum(host.ends)]).astype(np.int32)
        return upload(host.row_offsets), upload(key_offsets)


@dataclass(frozen=True, slots=True)
class _Call:
    """Some rows of a pass, and the keys that they attend to in one call."""

    rows: slice
    slots: slice | Tensor  # a slice where the keys lie in a row, and need not be copied
    mask: Tensor | None
    is_decode: bool  # each row is a span of its own


class SdpaAttention(PagedAttention):
    """torch's general attention, for any GPU. It copies the keys that do not lie in a row."""

    name = "torch attention"

    def __init__(self, batch: GpuBatch) -> None:
        super().__init__(batch)
        self._calls: dict[tuple[int | None, bool], list[_Call]] = {}

    def __call__(
        self, spec: Attention, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        self._append(k, v, keys, values)
        keys, values = keys.flatten(0, 1), values.flatten(0, 1)
        kind = self._window(spec), spec.softcap is not None
        if kind not in self._calls:
            most_keys = min(len(keys), MAX_GATHERED_KEYS)
            self._calls[kind] = list(self._plan_calls(*kind, most_keys))
        outputs = []
        # torch chooses its kernel for the current GPU, whichever one the tensors are on.
        with torch.cuda.device(self.batch.gpu.index):
            for call in self._calls[kind]:
                attend = _attend_decode if call.is_decode else _attend_prompt
                seen = keys[call.slots], values[call.slots]
                outputs.append(attend(spec, q[call.rows], *seen, call.mask))
                del seen  # before the next call's keys are gathered
        return _joined(outputs)

    def _plan_calls(self, window: int | None, is_capped: bool, most_keys: int) -> Iterator[_Call]:
        host = self.batch.host
        decoding = int((host.lengths == 1).sum())  # these come first
        if decoding:
            spans_per_call = max(1, most_keys // int(host.ends[:decoding].max()))
            for first in range(0, decoding, spans_per_call):
                yield self._decode_call(slice(first, min(first + spans_per_call, decoding)), window)
        for index in range(decoding, len(host.spans)):
            yield self._prompt_call(index, window, is_capped)

    def _decode_call(self, spans: slice, window: int | None) -> _Call:
        host = self.batch.host
        ends = host.ends[spans, None]
        firsts = np.maximum(ends - window, 0) if window else np.zeros_like(ends)
        positions = firsts + np.arange((ends - firsts).max())
        is_padding = positions >= ends
        # A shorter span repeats its last key. A stale slot might hold NaN, which no mask hides.
        indexes = np.arange(spans.start, spans.stop)[:, None]
        slots = host.slots(indexes, np.minimum(positions, ends - 1))
        mask = None
        if is_padding.any():
            mask = _additive_mask(self.batch.gpu.upload(is_padding))[:, None, None]
        return _Call(spans, self._locate(slots.ravel()), mask, is_decode=True)

    def _prompt_call(self, index: int, window: int | None, is_capped: bool) -> _Call:
        host = self.batch.host
        start, end = int(host.starts[index]), int(host.ends[index])
        first = max(start + 1 - window, 0) if window else 0
        mask: Tensor
        if is_capped or (window and window < end):
            device = self.batch.gpu.device
            queries = torch.arange(start, end, device=device)[:, None]
            keys = torch.arange(first, end, device=device)
            is_hidden = keys > queries
            if window:
                is_hidden |= keys <= queries - window
            mask = _additive_mask(is_hidden)
        else:  # this one never reaches the GPU, and leaves torch free to use its flash kernel
            mask = causal_lower_right(end - start, end)
        rows = slice(int(host.row_offsets[index]), int(host.row_offsets[index + 1]))
        slots = host.slots(index, np.arange(first, end))
        return _Call(rows, self._locate(slots), mask, is_decode=False)

    def _locate(self, slots: NDArray[np.int64]) -> slice | Tensor:
        if (np.diff(slots) == 1).all():
            return slice(int(slots[0]), int(slots[-1]) + 1)
        return self.batch.gpu.upload(slots)


def _attend_decode(spec: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """The heads that share a KV head act as its queries, so no key is copied for each of them."""
    spans, _, head_dim = q.shape
    kv_heads = k.shape[1]
    grouped = q.view(spans, kv_heads, -1, head_dim)
    k = k.view(spans, -1, kv_heads, head_dim).transpose(1, 2)
    v = v.view(spans, -1, kv_heads, head_dim).transpose(1, 2)
    if spec.softcap:
        output = _attend_capped(spec.scale, spec.softcap, grouped, k, v, mask)
    else:
        output = functional.scaled_dot_product_attention(grouped, k, v, mask, scale=spec.scale)
    return output.reshape(q.shape)


def _attend_prompt(spec: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Each KV head acts as a batch entry, whose keys all of its heads see through one view."""
    rows, heads, head_dim = q.shape
    key_count, kv_heads, _ = k.shape
    grouped = q.view(rows, kv_heads, -1, head_dim).permute(1, 2, 0, 3)
    k = k.transpose(0, 1)[:, None].expand(-1, heads // kv_heads, -1, -1)
    v = v.transpose(0, 1)[:, None].expand(-1, heads // kv_heads, -1, -1)
    if spec.softcap:
        assert mask is not None
        step = max(1, MAX_SCORES // (heads * key_count))
        steps = zip(torch.split(grouped, step, dim=2), torch.split(mask, step), strict=True)
        blocks = [
            _attend_capped(spec.scale, spec.softcap, queries, k, v, mask_rows)
            for queries, mask_rows in steps
        ]
        output = torch.cat(blocks, dim=2)
    else:
        output = functional.scaled_dot_product_attention(grouped, k, v, mask, scale=spec.scale)
    return output.permute(2, 0, 1, 3).reshape(q.shape)


def _attend_capped(
    scale: float, softcap: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    scores = (q * (scale / softcap) @ k.transpose(2, 3)).tanh_().mul_(softcap)
    if mask is not None:
        scores += mask
    return scores.softmax(-1) @ v


def _additive_mask(is_hidden: Tensor) -> Tensor:
    return torch.zeros_like(is_hidden, dtype=torch.half).masked_fill_(is_hidden, -torch.inf)


def _joined(outputs: list[Tensor]) -> Tensor:
    return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs)


def choose_attention(decoder: Decoder, gpus: Sequence[Gpu]) -> type[PagedAttention]:
    """Return the fastest attention that can run this model on all of these GPUs."""
    is_capped = any(layer.attention.softcap for layer in decoder.layers)
    if any(torch.cuda.get_device_properties(gpu.index).major < 8 for gpu in gpus):
        reason = "paged kernels need an Ampere or newer GPU"
    elif decoder.head_dim > 256 or decoder.head_dim % 8:
        reason = f"paged kernels cannot run heads of {decoder.head_dim}"
    elif exllamav2_attention.has_flash_attn_with_paged and (
        exllamav2_attention.has_flash_attn_with_softcap or not is_capped
    ):
        return FlashAttention
    elif is_capped:
        reason = "this model's capped scores need flash-attn 2.6 or later"
    elif _find_varlen_kernel() is None:
        reason = "there is neither flash-attn 2.5.7 nor torch 2.13, or later"
    elif problem := _varlen_problem(decoder, gpus[0]):
        reason = f"torch's paged kernel {problem}"
    else:
        return VarlenAttention
    _log.info("Attention is slower for long batches, because %s.", reason)
    return SdpaAttention


def _find_varlen_kernel() -> Any:
    """Return torch's `varlen_attn` if it takes a paged cache, and otherwise None."""
    try:
        kernel = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    except ImportError:
        return None
    parameters = inspect.signature(kernel).parameters
    return kernel if "block_table" in parameters and "num_splits" in parameters else None


def _varlen_problem(decoder: Decoder, gpu: Gpu) -> str | None:
    """Try torch's paged kernel on a small case, since some builds of torch lack it or err."""
    generator = torch.Generator().manual_seed(0)
    group = decoder.heads // decoder.kv_heads

    def random(*shape: int) -> Tensor:
        return gpu.upload(torch.randn(*shape, decoder.head_dim, generator=generator).half())

    cache = random(9, PAGE_SIZE, 2), random(9, PAGE_SIZE, 2)
    short = Span([0], 9, [0], 0)
    # These are long enough for the kernel to split their keys.
    step, draft = (Span([0] * length, 2000, range(8, 0, -1), 0) for length in (1, 3))
    for spans, window in itertools.product(([short, step], [short, draft], [draft]), (None, 5)):
        batch = GpuBatch(Batch(spans), gpu)
        spec = replace(decoder.layers[0].attention, window=window)
        q, k, v = (random(batch.host.rows, heads) for heads in (2 * group, 2, 2))
        with without_cudnn():
            # Were this freed, the kernel might get it as its output, with the right rows in it.
            reference = SdpaAttention(batch)(spec, q, k, v, *cache)
            try:
                found = VarlenAttention(batch)(spec, q, k, v, *cache).float()
            except (RuntimeError, TypeError, ValueError) as error:
                return f"does not run here ({short_repr(error, 200)})"
        expected = reference.float()
        error_norms = (found - expected).flatten(1).norm(dim=1)
        if not (error_norms < 0.02 * expected.flatten(1).norm(dim=1)).all():
            return "gives wrong results here"
    return None
