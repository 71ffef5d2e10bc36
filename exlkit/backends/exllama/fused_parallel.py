"""exllamav2's fused tensor parallelism: one native call runs a block on every GPU.

A decode step is bound by the time that it takes to queue its work, which this cuts. It calls
flash-attn itself, and knows only Llama's blocks. All other passes run through `blocks`.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from exllamav2.ext import exllamav2_ext as kernels
from exllamav2.ext import none_tensor
from torch import Tensor

from exlkit.backends.exllama.attention import flash_attn_version
from exlkit.backends.exllama.batch import Batch, GpuBatch
from exlkit.backends.exllama.blocks import GpuLayer, MlpBlock
from exlkit.backends.exllama.builder import Stage
from exlkit.backends.exllama.devices import stream_of
from exlkit.backends.exllama.fused import is_fusable
from exlkit.backends.exllama.linears import GpuLinear
from exlkit.backends.exllama.placement import MAX_FUSED_PARALLEL_ROWS
from exlkit.backends.exllama.rope import RopeTable
from exlkit.backends.exllama.shards import AttentionShard, MlpShard

# The native code passes flash-attn's kernel 20 arguments, which earlier versions do not take.
_MIN_FLASH_ATTN = (2, 6, 1)


class FusedParallelStage:
    """Runs all layers of a stage. Between blocks, the hidden state is in pinned host memory."""

    def __init__(self, stage: Stage, context: int) -> None:
        self._gpus = stage.gpus
        self._layers = [(layer.attention.shards, _mlp_shards(layer)) for layer in stage.layers]
        attention, mlp = self._layers[0]
        self._head_dim = attention[0].head_dim
        queries = [shard.query.outputs for shard in attention]
        keys = [shard.key.outputs for shard in attention]
        inner = [shard.mlp.up.outputs for shard in mlp]
        self._hidden_size = sum(queries)
        hidden = [self._hidden_size] * len(attention)

        # In the order of the native arguments: three gathered inputs, and then each GPU's outputs.
        state, normed, output = self._buffers(hidden), self._buffers(hidden), self._buffers(queries)
        self._attention_buffers = [state, normed]
        self._attention_buffers += map(self._buffers, (hidden, queries, keys, keys))
        self._attention_buffers.append(output)
        self._mlp_buffers = [state, normed]
        self._mlp_buffers += map(self._buffers, ([sum(inner)] * len(mlp), inner, inner))
        self._mlp_buffers.append(output)

        # Here the kernels look up each token's own position, and find a table by its GPU's index.
        pass_table = attention[0].rope
        assert pass_table is not None
        self._rope = RopeTable(pass_table.frequencies, attention[0].spec.interleaved_rope, context)
        slots = 1 + max(gpu.index for gpu in self._gpus)
        self._sines = [none_tensor] * slots
        self._cosines = [none_tensor] * slots
        streams = [0] * slots
        for gpu in self._gpus:
            self._rope.add_gpu(gpu)
            self._sines[gpu.index], self._cosines[gpu.index] = self._rope.on(gpu)
            streams[gpu.index] = stream_of(gpu.index).cuda_stream
        self._rope.write(np.arange(context)[:, None])

        pinned_size = MAX_FUSED_PARALLEL_ROWS * max(self._hidden_size, sum(inner))
        self._pinned = [torch.empty(pinned_size, dtype=torch.half, pin_memory=True) for _ in "ab"]
        self._context = self._gpus[0].make(
            "tp_context",
            self._ranges(keys, unit=self._head_dim),
            self._ranges(inner),
            [],  # the head does not run here
            self._ranges(queries),
            self._ranges(queries, unit=self._head_dim),
            *(self._pinned, streams),
        )

    def takes(self, batch: Batch) -> bool:
        """Return whether this is a short pass of plain text, in spans of one length."""
        is_plain = all(span.adapter is None and span.positions is None for span in batch.spans)
        return is_plain and batch.rows <= MAX_FUSED_PARALLEL_ROWS and len(batch.groups) == 1

    def run(self, embedded: Tensor, batches: Sequence[GpuBatch]) -> list[Tensor]:
        """Take the hidden state on the host, and return it on each GPU after the last layer."""
        state = self._pinned[0][: embedded.numel()].view(embedded.shape)
        state.copy_(embedded)
        host = batches[0].host
        starts = [batch.starts for batch in batches]
        page_tables = [batch.page_table for batch in batches]
        for attention, mlp in self._layers:
            caches = [
                shard.cache.load(shard.cache_layer, batch)
                for shard, batch in zip(attention, batches, strict=True)
            ]
            kernels.tp_attn_forward_paged_(
                *(self._context, state, *self._attention_buffers),
                [keys for keys, _ in caches],
                [values for _, values in caches],
                *([shard.norm.weight for shard in attention], attention[0].norm.epsilon),
                _handles([shard.query for shard in attention]),
                _handles([shard.key for shard in attention]),
                _handles([shard.value for shard in attention]),
                _handles([shard.output for shard in attention]),
                *(self._head_dim, self._rope.style, len(host.spans), host.groups[0].length),
                *(self._sines, self._cosines, starts, page_tables, attention[0].spec.scale),
            )
            for shard, batch in zip(attention, batches, strict=True):
                shard.cache.store(shard.cache_layer, batch)
            kernels.tp_mlp_forward_(
                *(self._context, state, *self._mlp_buffers),
                *([shard.norm.weight for shard in mlp], mlp[0].norm.epsilon),
                _handles([shard.mlp.gate for shard in mlp]),
                _handles([shard.mlp.up for shard in mlp]),
                _handles([shard.mlp.down for shard in mlp]),
                mlp[0].mlp.activation == "gelu_tanh",
            )
        # The last call left every GPU's stream waiting until all of the state is on the host.
        return [gpu.upload(state) for gpu in self._gpus]

    def _buffers(self, widths: Sequence[int]) -> list[Tensor]:
        pairs = zip(self._gpus, widths, strict=True)
        return [gpu.empty(MAX_FUSED_PARALLEL_ROWS, width) for gpu, width in pairs]

    def _ranges(self, widths: Sequence[int], unit: int = 1) -> list[tuple[int, int, int]]:
        bounds = itertools.pairwise([0, *itertools.accumulate(widths)])
        return [
            (gpu.index, first // unit, end // unit)
            for gpu, (first, end) in zip(self._gpus, bounds, strict=True)
        ]


def can_fuse_parallel(stage: Stage) -> bool:
    """Return whether the native code is right for a stage whose attention is flash-attn's."""
    if flash_attn_version() < _MIN_FLASH_ATTN:
        return False
    if len(stage.targets) < 2 or not stage.layers:
        return False
    # All layers share the buffers and the RoPE table.
    shapes = set()
    for layer in stage.layers:
        attention, mlp = layer.attention.shards, _mlp_shards(layer)
        if layer.is_parallel or not all(map(_is_plain_attention, attention)):
            return False
        if not all(map(_is_plain_mlp, mlp)):
            return False
        shapes.add((attention[0].rope, *(shard.mlp.up.outputs for shard in mlp)))
    return len(shapes) == 1


def _is_plain_attention(shard: AttentionShard) -> bool:
    linears = (shard.query, shard.key, shard.value, shard.output)
    extras = (shard.query_norm, shard.key_norm, shard.output_norm)
    return (
        all(linear.fusable_handle for linear in linears)
        and shard.output.outputs == shard.query.outputs
        and shard.norm.is_rms
        and not any((*extras, shard.spec.window, shard.spec.softcap))
        and shard.rope is not None
        and shard.rope.dims == shard.head_dim
    )


def _is_plain_mlp(shard: MlpShard) -> bool:
    is_gated = shard.mlp.gate is not None
    return is_gated and is_fusable(shard.mlp) and shard.norm.is_rms and shard.output_norm is None


def _mlp_shards(layer: GpuLayer) -> Sequence[MlpShard]:
    assert isinstance(layer.mlp, MlpBlock)  # the plan never divides experts
    return layer.mlp.shards


def _handles(linears: Sequence[GpuLinear | None]) -> list[int | None]:
    return [linear.fusable_handle for linear in linears if linear is not None]
