"""Counts the GPU memory that the backend will take, from a checkpoint's headers alone."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from exlkit.backends.exllama.formats import (
    ACTIVATION_STEP,
    ALIGNMENT,
    dequantized_values,
    device_bytes,
    kernel_for,
)
from exlkit.backends.exllama.placement import (
    MAX_FUSED_PARALLEL_ROWS,
    MAX_GATHERED_KEYS,
    MAX_GRAPH_ROWS,
    MAX_LOGIT_ROWS,
    MAX_REPACKED_CODES,
    MAX_SCORES,
    MAX_SPANS,
    PAGE_SIZE,
    Shard,
    page_count,
    pass_tokens,
)
from exlkit.checkpoint.adapters import Adapter
from exlkit.checkpoint.formats import exl2
from exlkit.checkpoint.weights import Linear
from exlkit.families.decoder import HEAD, Decoder, Experts, Layer, Mlp, Projection

# By `cache_bits`, the bits of a key's values and of a value's.
CACHE_WIDTHS = {16: (16, 16), 8: (8, 8), 6: (8, 4), 4: (4, 4)}
VALUES_PER_SCALE = 32  # in a quantised cache

# The kernels whose linears exllamav2's fused blocks can take.
_FUSABLE = {"exl2", "gptq4"}
# For the small tensors of a pass or a layer, each of which torch's allocator rounds up.
_SLACK_BYTES = 32 << 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Scratch:
    """The sizes of the FP16 buffers that the layers on one GPU share."""

    rows: int
    state_width: int
    inner_width: int
    dequantized_values: int


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheSize:
    """How much a model may cache, and in how many bits."""

    context: int  # the most tokens of one sequence
    tokens: int  # of all sequences together
    bits: int


def cache_bytes(decoder: Decoder, layers: int, kv_heads: int, cache: CacheSize) -> int:
    """Return the size of the cache for these layers and heads on one GPU."""
    if not layers:
        return 0
    keys = page_count(cache.tokens) * PAGE_SIZE * kv_heads * decoder.head_dim
    layer_bytes = keys * sum(CACHE_WIDTHS[cache.bits]) // 8
    if cache.bits == 16:
        return layers * layer_bytes
    scale_bytes = 2 * 2 * keys // VALUES_PER_SCALE
    return layers * (layer_bytes + scale_bytes) + 2 * 2 * keys  # and one layer unpacked


class Footprint:
    """What one shard of a model takes: all of it, or a GPU's part under tensor parallelism."""

    def __init__(
        self,
        decoder: Decoder,
        linears: Mapping[str, Linear],
        adapters: Iterable[Adapter],
        shard: Shard,
    ) -> None:
        self._decoder = decoder
        self._linears = linears
        self._adapter_ranks: Counter[str] = Counter()  # summed, by projection
        for adapter in adapters:
            self._adapter_ranks.update(adapter.ranks)
        self._shard = shard
        self.kv_heads = decoder.kv_heads * shard.count // shard.total

        norm_bytes = 16 * (decoder.hidden_size + decoder.heads * decoder.head_dim) + 8192
        layer_bytes = (self._bytes(layer.projections()) + norm_bytes for layer in decoder.layers)
        self._bytes_before = [0, *itertools.accumulate(layer_bytes)]
        self.head_bytes = self._bytes([decoder.head]) + norm_bytes

        body = [linear for name, linear in linears.items() if name != HEAD]
        self._widest = max(linear.outputs for linear in body)
        self._largest = max(linear.inputs * linear.outputs for linear in linears.values())
        self._kernels = {kernel_for(linear) for linear in body}
        # The head is left out. It never has enough rows to gain, and may be ten times as large.
        self._dequantized_values = max(
            dequantized_values(linear, shard.width(linear.outputs)) for linear in body
        )
        self._is_capped = any(layer.attention.softcap for layer in decoder.layers)
        self._window = max(layer.attention.window or 0 for layer in decoder.layers)
        self._max_rank = max(self._adapter_ranks.values(), default=0)
        self._inner_copies = self._count_inner_copies()

    def layer_bytes(self, first: int, end: int) -> int:
        """Return the size of the weights of the layers from `first` to `end`."""
        return self._bytes_before[end] - self._bytes_before[first]

    def read_bytes(self, layer: Layer) -> int:
        """Return the size of the weights that one token reads in a layer."""
        total = self._bytes(layer.projections())
        if isinstance(layer.mlp, Experts):
            idle_experts = layer.mlp.experts[layer.mlp.top_k :]
            total -= sum(self._bytes(expert.projections()) for expert in idle_experts)
        return total

    def scratch(self, has_layers: bool, cache: CacheSize) -> Scratch:
        """Return the buffers that a GPU sets aside at load."""
        fuses = has_layers and self._shard.total == 1 and bool(self._kernels & _FUSABLE)
        return Scratch(
            rows=pass_tokens(cache.tokens),
            state_width=self._decoder.hidden_size if fuses else 0,
            inner_width=self._widest if fuses else 0,
            dequantized_values=self._dequantized_values if has_layers else 0,
        )

    def scratch_bytes(self, has_layers: bool, has_head: bool, cache: CacheSize) -> int:
        """Return the most that a GPU needs at once, besides the weights and the cache."""
        decoder, scratch = self._decoder, self.scratch(has_layers, cache)
        buffers = scratch.rows * (scratch.state_width + 2 * scratch.inner_width)
        held = 2 * (buffers + scratch.dequantized_values) + _SLACK_BYTES
        held += 2 * 4 * scratch.rows * decoder.head_dim  # two RoPE tables
        held += 2 * 4 * scratch.rows * decoder.hidden_size  # the hidden state, at worst in FP32
        if self._shard.total > 1:  # the buffers and the RoPE table of fused parallel layers
            held += 2 * MAX_FUSED_PARALLEL_ROWS * (6 * decoder.hidden_size + 3 * self._widest)
            held += 4 * cache.context * decoder.head_dim
        elif has_layers:  # what the graphs hand on: the state, and four sets of heads
            head_values = (decoder.heads + decoder.kv_heads) * decoder.head_dim
            held += 4 * MAX_GRAPH_ROWS * (decoder.hidden_size + head_values)

        # Repacking holds a few int32 copies of a strip of codes, and of a linear's zero points.
        phases = [24 * (min(MAX_REPACKED_CODES, 2 * self._largest) + self._largest // 32)]
        if has_layers:
            phases.append(self._layer_pass_bytes(scratch.rows, cache))
        if has_head:  # the logits are gathered in FP16, and then widened
            logit_rows = min(MAX_LOGIT_ROWS, scratch.rows)
            phases.append(8 * logit_rows * (exl2.padded(decoder.vocab_size) + decoder.hidden_size))
        return held + max(phases)

    def _layer_pass_bytes(self, rows: int, cache: CacheSize) -> int:
        """Return the most that a layer allocates in a pass, with the hungriest attention."""
        decoder = self._decoder
        state = 2 * rows * max(decoder.hidden_size, decoder.heads * decoder.head_dim)
        mlp = self._inner_copies * 2 * rows * self._widest + 6 * state
        gathered_keys = max(cache.context, min(cache.tokens + PAGE_SIZE, MAX_GATHERED_KEYS))
        attention = 4 * gathered_keys * self.kv_heads * decoder.head_dim + 8 * state
        if self._is_capped:
            attention += 6 * min(MAX_SCORES, rows * decoder.heads * cache.context)
            attention += 4 * cache.context * decoder.heads * decoder.head_dim
        # What attention works out for the first layer, it keeps for the rest.
        masked_keys = 0
        if self._is_capped:
            masked_keys = cache.context
        elif 0 < self._window < cache.context:
            masked_keys = min(cache.context, self._window + rows)
        kept = 8 * rows * masked_keys + 20 * MAX_SPANS * cache.context
        return kept + 2 * rows * self._max_rank + max(mlp, attention)

    def _count_inner_copies(self) -> int:
        """Return how many tensors of an MLP's inner width a pass allocates at once."""
        is_parallel = self._shard.total > 1
        mlps = [layer.mlp for layer in self._decoder.layers]
        fits_fused_mlp = all(
            isinstance(mlp, Mlp) and mlp.up.outputs % ACTIVATION_STEP == 0 for mlp in mlps
        )
        if fits_fused_mlp and self._kernels <= _FUSABLE and not (is_parallel or self._max_rank):
            return 0  # the fused MLP works in the buffers that were set aside
        copies = 2
        if "gptq8" in self._kernels:  # the last linear takes its input twice
            copies += 1
        if is_parallel:  # and that input is gathered
            copies += 1
        return copies

    def _bytes(self, projections: Iterable[Projection]) -> int:
        total = 0
        for projection in projections:
            outputs = self._shard.width(projection.outputs)
            total += device_bytes(self._linears[projection.name], outputs)
            if rank := self._adapter_ranks[projection.name]:
                total += 2 * rank * (projection.inputs + outputs + ALIGNMENT)
        return total
