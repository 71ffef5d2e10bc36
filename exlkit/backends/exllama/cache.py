"""The paged cache of keys and values on one GPU, in FP16 or quantised."""

import numpy as np
import torch
from exllamav2.ext import exllamav2_ext as kernels
from numpy.typing import NDArray
from torch import Tensor

from exlkit.backends.exllama.batch import Batch, GpuBatch
from exlkit.backends.exllama.devices import Gpu
from exlkit.backends.exllama.memory import CACHE_WIDTHS, VALUES_PER_SCALE
from exlkit.backends.exllama.placement import PAGE_SIZE


class KvCache:
    """An FP16 cache. A layer's keys, like its values, are [pages, PAGE_SIZE, heads, head_dim]."""

    def __init__(self, gpu: Gpu, layers: int, pages: int, heads: int, head_dim: int) -> None:
        self._tensors = [gpu.empty(layers, pages, PAGE_SIZE, heads, head_dim).zero_() for _ in "kv"]
        self._layers = list(zip(*self._tensors, strict=True))

    def load(self, layer: int, batch: GpuBatch) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values in FP16, for attention to read and to add to."""
        keys, values = self._layers[layer]
        return keys, values

    def store(self, layer: int, batch: GpuBatch) -> None:
        """Keep what attention added to the tensors that `load` returned."""

    def copy_page(self, source: int, target: int) -> None:
        """Copy a page whole. A quantised cache mixes runs of values that can span two tokens."""
        for tensor in self._tensors:
            tensor[:, target] = tensor[:, source]


class QuantizedKvCache(KvCache):
    """A cache of 8, 6 or 4 bits. One layer at a time is unpacked into an FP16 buffer."""

    def __init__(
        self, gpu: Gpu, layers: int, pages: int, heads: int, head_dim: int, bits: int
    ) -> None:
        self._bits = bits
        shape = (pages, PAGE_SIZE, heads)
        self._tensors = []  # codes and scales, for the keys and then for the values
        for width in CACHE_WIDTHS[bits]:
            codes = gpu.empty(layers, *shape, head_dim * width // 8, dtype=torch.uint8)
            scales = gpu.empty(layers, *shape, head_dim // VALUES_PER_SCALE)
            self._tensors += [codes.zero_(), scales.zero_()]
        self._layers = list(zip(*self._tensors, strict=True))
        self._keys = gpu.empty(*shape, head_dim).zero_()
        self._values = gpu.empty(*shape, head_dim).zero_()

    def load(self, layer: int, batch: GpuBatch) -> tuple[Tensor, Tensor]:
        key_codes, key_scales, value_codes, value_scales = self._layers[layer]
        kernels.q_to_fp16_kv(
            *(key_codes, self._keys, key_scales),
            *(value_codes, self._values, value_scales),
            *(0, 0, 0),  # the extent, for a cache that has no pages
            *(PAGE_SIZE, batch.starts, batch.page_table, self._bits),
        )
        return self._keys, self._values

    def store(self, layer: int, batch: GpuBatch) -> None:
        key_codes, key_scales, value_codes, value_scales = self._layers[layer]
        for group, starts, page_table in batch.groups:
            kernels.fp16_to_q_kv(
                *(self._keys, key_codes, key_scales),
                *(self._values, value_codes, value_scales),
                *(0, 0, group.length),
                *(PAGE_SIZE, starts, page_table, self._bits),
            )


class NanLedger:
    """Remembers which tokens in the cache had NaN in their hidden state.

    exllamav2's norms turn NaN into a finite number, so it would never reach the logits, and the
    reply would be junk with no error. The ledger finds the logits that depend on such a token, even
    if it was computed in an earlier pass or for another request.
    """

    def __init__(self, pages: int) -> None:
        self._is_nan = np.zeros(pages * PAGE_SIZE, bool)

    def record(self, batch: Batch, is_nan: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Note which rows of a pass have NaN, and return which have it or follow one that does."""
        self._is_nan[batch.new_slots] = is_nan
        if not self._is_nan.any():
            return is_nan
        is_spoilt = []
        for index, span in enumerate(batch.spans):
            history = self._is_nan[batch.slots(index, np.arange(batch.ends[index]))]
            is_spoilt.append(np.logical_or.accumulate(history)[span.start :])
        return np.concatenate(is_spoilt)

    def copy_page(self, source: int, target: int) -> None:
        """Follow a copy in the cache."""
        pages = self._is_nan.reshape(-1, PAGE_SIZE)
        pages[target] = pages[source]
