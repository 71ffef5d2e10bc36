"""A decoder loaded onto GPUs, and one pass through it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exlkit.backends.exllama.attention import FlashAttention, choose_attention, without_cudnn
from exlkit.backends.exllama.batch import Batch, GpuBatch
from exlkit.backends.exllama.builder import DecoderBuilder, Stage
from exlkit.backends.exllama.cache import KvCache, NanLedger, QuantizedKvCache
from exlkit.backends.exllama.devices import Gpu, gather, move, stream_of
from exlkit.backends.exllama.fused_parallel import FusedParallelStage, can_fuse_parallel
from exlkit.backends.exllama.loader import WeightLoader
from exlkit.backends.exllama.memory import CacheSize
from exlkit.backends.exllama.placement import MAX_LOGIT_ROWS, GpuShare, page_count, shard_of
from exlkit.backends.protocol import Span
from exlkit.families.decoder import Decoder
from exlkit.families.rope import Frequencies
from exlkit.util.progress import ShowProgress, tracked


class GpuModel:
    """Use it only inside `working_on`. `gpus` has an entry for each share.

    If the first share does not start at layer 0, every token of a span must bring its hidden state
    as `embeddings`.
    """

    def __init__(
        self,
        decoder: Decoder,
        loader: WeightLoader,
        frequencies: Sequence[Frequencies],
        shares: Sequence[GpuShare],
        gpus: Sequence[Gpu],
        cache: CacheSize,
        progress: ShowProgress,
    ) -> None:
        self._decoder = decoder
        self._gpus = gpus
        self.attention = choose_attention(decoder, gpus)
        self._nans = NanLedger(page_count(cache.tokens))

        builder = DecoderBuilder(decoder, loader, frequencies)
        placed = list(zip(shares, gpus, strict=True))
        is_parallel = shares[0].kv_heads is not None
        self._stages: list[Stage] = []
        stage_of_layer = {}
        for members in [placed] if is_parallel else [[member] for member in placed]:
            targets = [(gpu, shard_of(share, decoder.kv_heads)) for share, gpu in members]
            caches = [_make_cache(decoder, share, gpu, cache) for share, gpu in members]
            self._stages.append(Stage(targets, caches))
            share = members[0][0]
            for index in range(share.first_layer, share.first_layer + share.layers):
                stage_of_layer[index] = self._stages[-1]

        self._head = builder.head(self._stages[-1].targets)
        for index in tracked(list(stage_of_layer), "Loading", progress):
            builder.add_layer(stage_of_layer[index], decoder.layers[index])
        self._graphed = [builder.graphed(stage) for stage in self._stages]
        self._embedding = loader.embedding() if shares[0].first_layer == 0 else None
        self._rope_tables = list(builder.rope_tables.values())
        self._dtype = builder.state_dtype
        self._fused_parallel = None
        if self.attention is FlashAttention and can_fuse_parallel(self._stages[0]):
            self._fused_parallel = FusedParallelStage(self._stages[0], cache.context)

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Run the spans in one pass over the weights, and return their wanted logits."""
        host = Batch(spans)
        with without_cudnn():
            states = self._run_layers(host)
        is_nan = torch.empty(host.rows, dtype=torch.bool, pin_memory=True)
        is_nan.copy_(states[-1].isnan().any(dim=1), non_blocking=True)

        # A step's few rows go to pinned memory, which torch reuses and which copies faster.
        count = len(host.wanted_rows)
        is_step = 0 < count <= MAX_LOGIT_ROWS
        shape = (count, self._decoder.vocab_size)
        logits = torch.empty(shape, dtype=torch.float, pin_memory=is_step)
        for first in range(0, count, MAX_LOGIT_ROWS):
            rows = slice(first, first + MAX_LOGIT_ROWS)
            wanted = host.wanted_rows[rows]
            # After a copy that does not block, freeing the logits would record an event on the
            # stream. The engine frees them later, when another model may be capturing a graph.
            logits[rows].copy_(self._run_head(states, wanted))
        stream_of(self._gpus[-1].index).synchronize()

        result: NDArray[np.float32] = logits.numpy()
        result[self._nans.record(host, is_nan.numpy())[host.wanted_rows]] = np.nan
        return result

    def copy_page(self, source: int, target: int) -> None:
        """Copy a page of the cache in every layer."""
        self._nans.copy_page(source, target)
        for stage in self._stages:
            for cache in stage.caches:
                cache.copy_page(source, target)

    def _run_layers(self, host: Batch) -> list[Tensor]:
        """Return the hidden state after the last layer, on each GPU that has part of the head."""
        if self._fused_parallel and self._fused_parallel.takes(host):
            batches = [GpuBatch(host, gpu) for gpu in self._gpus]
            return self._fused_parallel.run(self._embed(host), batches)
        for table in self._rope_tables:
            table.write(host.rope_positions)
        state = self._gpus[0].upload(self._embed(host))
        for stage, graphed in zip(self._stages, self._graphed, strict=True):
            states = [move(state, gpu) for gpu in stage.gpus]
            passes = [self.attention(GpuBatch(host, gpu)) for gpu in stage.gpus]
            if graphed is None:
                for layer in stage.layers:
                    layer(states, passes)
            else:
                states = [graphed.run(states[0], passes[0])]
            state = states[0]
        return states

    def _embed(self, batch: Batch) -> Tensor:
        """Return the hidden state before the first layer, on the host."""
        # torch reuses pinned memory, so a prompt's rows take no page faults, and they copy faster.
        # Only a state that is widened from the table's FP16 goes without.
        shape = batch.rows, self._decoder.hidden_size
        if self._embedding is None:
            state = torch.empty(shape, dtype=self._dtype, pin_memory=True)
        else:
            tokens = torch.tensor([token for span in batch.spans for token in span.tokens])
            state = torch.empty(shape, dtype=torch.half, pin_memory=True)
            state = torch.index_select(self._embedding, 0, tokens, out=state).to(self._dtype)
            if self._decoder.embedding_scale != 1:
                state *= self._decoder.embedding_scale
        for span, first_row in zip(batch.spans, batch.row_offsets, strict=False):
            if span.embeddings is not None:
                indexes, rows = span.embeddings
                targets = torch.from_numpy(first_row + indexes)
                state[targets] = torch.from_numpy(rows).to(self._dtype)
        return state

    def _run_head(self, states: Sequence[Tensor], wanted: NDArray[np.intp]) -> Tensor:
        """Return the logits of these rows in FP32, on the last GPU."""
        parts = []
        for shard, state in zip(self._head, states, strict=True):
            if not np.array_equal(wanted, np.arange(len(state))):
                state = state[shard.gpu.upload(wanted)]
            parts.append(shard.linear(shard.norm(state), {}))
        logits = gather(parts, self._gpus[-1]).float()
        if self._decoder.logit_scale != 1:
            logits *= self._decoder.logit_scale
        if softcap := self._decoder.logit_softcap:
            logits.div_(softcap).tanh_().mul_(softcap)
        return logits


def _make_cache(decoder: Decoder, share: GpuShare, gpu: Gpu, size: CacheSize) -> KvCache:
    heads = share.kv_heads or decoder.kv_heads
    shape = (share.layers, page_count(size.tokens), heads, decoder.head_dim)
    if size.bits == 16 or not share.layers:
        return KvCache(gpu, *shape)
    return QuantizedKvCache(gpu, *shape, size.bits)
