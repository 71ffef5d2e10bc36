"""The attention that exllamav2's paged path calls: flash-attn where it runs, or else torch's.

That path's only use of flash-attn is `flash_attn_with_kvcache`. Supplying that one function gives
batching, prefix reuse and sliding windows the same path on every card.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
from exllamav2 import attn
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from exlkit.backends.exllama.plan import MAX_MASK_ENTRIES, PAGE_SIZE
from exlkit.backends.protocol import Span

# Not cuDNN, which plans anew for every length, and so for every token.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

_current: ContextVar["PagedAttention | None"] = ContextVar("attention", default=None)


@cache
def _install() -> tuple[Any, bool]:
    """Returns the real flash-attn function, if any, and whether it can cap scores."""
    real, caps = getattr(attn, "flash_attn_with_kvcache", None), attn.has_flash_attn_with_softcap

    def dispatch(**arguments: Any) -> Any:
        ours = _current.get()
        return ours(**arguments) if ours else real(**arguments)  # type: ignore[misc]

    attn.flash_attn_with_kvcache = dispatch
    # Without these it drops the window and the cap, in silence.
    attn.has_flash_attn_with_window = attn.has_flash_attn_with_softcap = True
    return real, caps


def flash_obstacle(devices: Sequence[int], head_dim: int, needs_softcap: bool) -> str | None:
    real, caps = _install()
    if real is None:
        return "flash-attn 2.5.7 or later is not installed"
    if any(torch.cuda.get_device_properties(device).major < 8 for device in devices):
        return "flash-attn needs an Ampere or newer GPU"
    if head_dim > 256 or head_dim % 8:
        return f"flash-attn cannot run heads of {head_dim}"
    return "this model needs flash-attn 2.6 or later" if needs_softcap and not caps else None


@dataclasses.dataclass(slots=True)
class _Part:
    """Some queries of some sequences, and the keys that they may see."""

    rows: slice
    queries: slice
    slots: slice | Tensor  # in the cache; a slice where one sequence's keys lie in a row
    query_positions: Tensor | None  # [rows, queries, 1]; None if each query sees every key
    key_positions: Tensor | None  # [rows, 1, keys]
    mask: Tensor | None = None


class PagedAttention:
    """Attention for one rectangular batch. What its layers share is worked out once."""

    def __init__(self, spans: Sequence[Span], context: int, use_flash: bool) -> None:
        self._context, self._use_flash = context, use_flash
        self._length = len(spans[0].tokens)
        self.starts = np.array([span.start for span in spans], np.int32)
        self.pages = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
        for row, span in zip(self.pages, spans, strict=True):
            row[: len(span.pages)] = span.pages
        self._new_slots: dict[torch.device, Tensor] = {}
        self._parts: dict[tuple[torch.device, int | None], list[_Part]] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with sdpa_kernel(_KERNELS):
                yield
        finally:
            _current.reset(token)

    def __call__(self, *, window_size: tuple[int, int] | None = None, **arguments: Any) -> Any:
        window = window_size[0] if window_size else None
        if not self._use_flash:
            return self._attend(window, **arguments)
        if window:  # flash-attn counts the keys before a query's own, and models count all
            arguments["window_size"] = (window - 1, 0)
        return _install()[0](**arguments)

    def _attend(
        self,
        window: int | None,
        *,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        k_cache: Tensor,
        v_cache: Tensor,
        softmax_scale: float,
        softcap: float = 0.0,
        **known_on_the_host: object,
    ) -> Tensor:
        """q is [batch, length, heads, dim]. k and v are None if they are in the cache already."""
        device, keys, values = q.device, k_cache.flatten(0, 1), v_cache.flatten(0, 1)
        if k is not None and v is not None:
            if device not in self._new_slots:
                new = self._slots(slice(None), self.starts[:, None] + np.arange(self._length))
                self._new_slots[device] = _sent(new.ravel(), device)
            keys.index_copy_(0, self._new_slots[device], k.flatten(0, 1))
            values.index_copy_(0, self._new_slots[device], v.flatten(0, 1))
        if (device, window) not in self._parts:
            # A mask has a row for each head of a group. Capped scores are held for every head.
            depth = 2 * q.shape[2] if softcap else q.shape[2] // keys.shape[1]
            self._parts[device, window] = list(self._divide(device, window, depth))
        parts = self._parts[device, window]
        if len(parts) == 1:
            return _attend_part(parts[0], q, keys, values, window, softmax_scale, softcap)
        output = torch.empty_like(q)
        for part in parts:
            output[part.rows, part.queries] = _attend_part(
                part, q[part.rows, part.queries], keys, values, window, softmax_scale, softcap
            )
            part.mask = None  # together they could be far over the plan
        return output

    def _slots(self, rows: slice, positions: NDArray[Any]) -> NDArray[np.int64]:
        pages = np.take_along_axis(self.pages[rows], positions // PAGE_SIZE, axis=1)
        slots: NDArray[np.int64] = pages.astype(np.int64) * PAGE_SIZE + positions % PAGE_SIZE
        return slots

    def _divide(self, device: torch.device, window: int | None, depth: int) -> Iterator[_Part]:
        """Parts that gather at most one context of keys, under a mask of bounded size."""
        longest = int(self.starts.max()) + self._length
        most_queries = max(1, MAX_MASK_ENTRIES // (longest * depth))
        step = min(self._length, most_queries)
        batch = max(1, min(self._context // longest, most_queries // step))
        for row in range(0, len(self.starts), batch):
            for first in range(0, self._length, step):
                queries = slice(first, min(first + step, self._length))
                yield self._part(device, window, slice(row, row + batch), queries)

    def _part(self, device: torch.device, window: int | None, rows: slice, queries: slice) -> _Part:
        own = self.starts[rows, None] + np.arange(queries.start, queries.stop)
        first = np.maximum(own[:, :1] - window + 1, 0) if window else np.zeros_like(own[:, :1])
        counts = own[:, -1:] + 1 - first
        positions = first + np.arange(counts.max())
        # A shorter sequence repeats its last key. A stale slot might hold NaN, which no mask hides.
        slots = self._slots(rows, np.minimum(positions, own[:, -1:]))
        in_a_row = len(slots) == 1 and (np.diff(slots[0]) == 1).all()
        sees_all = own.shape[1] == 1 and counts.min() == counts.max()
        return _Part(
            rows,
            queries,
            slice(slots[0, 0], slots[0, -1] + 1) if in_a_row else _sent(slots.ravel(), device),
            None if sees_all else _sent(own[:, :, None].astype(np.int32), device),
            None if sees_all else _sent(positions[:, None, :].astype(np.int32), device),
        )


def _sent(values: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device)


def _attend_part(
    part: _Part,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    window: int | None,
    scale: float,
    softcap: float,
) -> Tensor:
    """The heads that share a kv head become extra queries of it, so no key is copied for each."""
    batch, length, heads, dim = q.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    q = q.view(batch, length, kv_heads, -1).transpose(1, 2).reshape(batch, kv_heads, -1, dim)
    k = keys[part.slots].view(batch, -1, kv_heads, dim).transpose(1, 2)
    v = values[part.slots].view(batch, -1, kv_heads, dim).transpose(1, 2)
    if part.mask is None and part.query_positions is not None and part.key_positions is not None:
        own = part.query_positions.repeat_interleave(group, dim=1)
        hidden = part.key_positions > own
        if window:
            hidden |= part.key_positions <= own - window
        part.mask = torch.zeros_like(hidden, dtype=q.dtype).masked_fill_(hidden, -torch.inf)[
            :, None
        ]
    if softcap:
        scores = (q * (scale / softcap) @ k.transpose(2, 3)).tanh_().mul_(softcap)
        output = (scores if part.mask is None else scores.add_(part.mask)).softmax(-1) @ v
    else:
        output = scaled_dot_product_attention(q, k, v, attn_mask=part.mask, scale=scale)
    by_token = output.reshape(batch, kv_heads, length, group, dim).transpose(1, 2)
    return by_token.reshape(batch, length, heads, dim).contiguous()
