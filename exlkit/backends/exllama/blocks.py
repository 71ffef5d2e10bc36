"""The attention, MLP and experts of a layer, each of which adds its output to the hidden state.

A block has a shard on each of its GPUs: one, or several under tensor parallelism. It takes one copy
of the hidden state for each shard, and keeps the copies equal. Every linear is divided by its
outputs, so the GPUs exchange their columns before and after a block's last linear.

The operations here can run any block. Where `fused` offers one native call for a whole block, the
block takes that instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from exllamav2.ext import exllamav2_ext as kernels
from exllamav2.ext import none_tensor
from torch import Tensor
from torch.nn import functional

from exlkit.backends.exllama.attention import PagedAttention
from exlkit.backends.exllama.batch import GpuBatch
from exlkit.backends.exllama.devices import all_gather
from exlkit.backends.exllama.fused import fuse_attention, fuse_experts, fuse_mlp
from exlkit.backends.exllama.linears import AdapterMasks, GpuLinear, GpuNorm
from exlkit.backends.exllama.rope import HALVES
from exlkit.backends.exllama.shards import (
    AttentionShard,
    ExpertsShard,
    FeedForward,
    Heads,
    MlpShard,
)


class AttentionBlock:
    """Attention, in two steps, between which a parallel MLP can read the unchanged state."""

    def __init__(self, shards: Sequence[AttentionShard], dtype: torch.dtype) -> None:
        self.shards = shards
        self._fused = fuse_attention(shards[0], dtype) if len(shards) == 1 else None

    def attend(self, states: Sequence[Tensor], passes: Sequence[PagedAttention]) -> list[Tensor]:
        """Return each shard's attended heads, as [rows, heads * head_dim]."""
        attended = []
        for shard, state, attention in zip(self.shards, states, passes, strict=True):
            adapters = attention.batch.adapters
            if self._fused and self._fused.takes(adapters):
                heads = self._fused.empty_heads(len(state))
                self._fused.project_into(heads, state, adapters)
            else:
                heads = _project(shard, state, adapters)
            attended.append(attend_heads(shard, heads, attention))
        return attended

    def project_into(self, heads: Heads, state: Tensor) -> None:
        """Write the queries, keys and values of a block that has one shard, with no adapter."""
        if self._fused:
            self._fused.project_into(heads, state, {})
            return
        (shard,) = self.shards
        for target, projected in zip(heads, _project(shard, state, {}), strict=True):
            target.copy_(projected)

    def add_output(
        self, states: Sequence[Tensor], attended: Sequence[Tensor], batches: Sequence[GpuBatch]
    ) -> None:
        """Add the block's output for these attended heads to the hidden state."""
        if self._fused and self._fused.takes(batches[0].adapters):
            self._fused.add_output(states[0], attended[0], batches[0].adapters)
            return
        linears = [shard.output for shard in self.shards]
        norms = [shard.output_norm for shard in self.shards]
        _add_product(states, attended, linears, norms, batches)


class MlpBlock:
    """A dense MLP."""

    def __init__(self, shards: Sequence[MlpShard], dtype: torch.dtype) -> None:
        self.shards = shards
        self._fused = fuse_mlp(shards[0], dtype) if len(shards) == 1 else None

    def add_output(self, states: Sequence[Tensor], batches: Sequence[GpuBatch]) -> None:
        """Add the block's output to the hidden state."""
        if self._fused and self._fused.takes(batches[0].adapters):
            self._fused.add_output(states[0], batches[0].adapters)
            return
        activations = [
            _activate(shard.mlp, shard.norm(state), batch.adapters)
            for shard, state, batch in zip(self.shards, states, batches, strict=True)
        ]
        linears = [shard.mlp.down for shard in self.shards]
        norms = [shard.output_norm for shard in self.shards]
        _add_product(states, activations, linears, norms, batches)


class ExpertsBlock:
    """A mixture of experts, which is always whole on one GPU."""

    def __init__(self, shard: ExpertsShard) -> None:
        self._shard = shard
        self._fused = fuse_experts(shard)

    def add_output(self, states: Sequence[Tensor], batches: Sequence[GpuBatch]) -> None:
        """Add the block's output to the hidden state."""
        (state,), (batch,) = states, batches
        shard, adapters = self._shard, batch.adapters
        if self._fused and self._fused.takes(state):
            self._fused.add_output(state)
            return
        normed = shard.norm(state)
        output = self._route(normed)
        if shard.shared is not None:
            shared = _feed_forward(shard.shared, normed, adapters)
            if shard.shared_gate is not None:
                shared *= shard.shared_gate(normed, adapters).sigmoid_()
            output += shared
        _add(state, output, shard.output_norm)

    def _route(self, rows: Tensor) -> Tensor:
        """Run each chosen expert once, on all rows that chose it. No adapter changes these."""
        shard, top_k = self._shard, self._shard.spec.top_k
        probabilities = shard.router(rows, {}).softmax(-1, dtype=torch.float)
        weights, experts = probabilities.topk(top_k)
        if shard.spec.renormalize:
            weights /= weights.sum(-1, keepdim=True)
        by_expert = experts.flatten().argsort()
        counts = experts.flatten().cpu().bincount(minlength=len(shard.experts)).tolist()
        row_lists = torch.split(by_expert // top_k, counts)
        weight_lists = torch.split(weights.half().view(-1, 1)[by_expert], counts)
        output = torch.zeros_like(rows)
        for expert, chosen, weight in zip(shard.experts, row_lists, weight_lists, strict=True):
            if len(chosen):
                product = _feed_forward(expert, rows[chosen], {})
                output.index_add_(0, chosen, product.mul_(weight))
        return output


@dataclass(frozen=True, slots=True)
class GpuLayer:
    """One layer of a decoder. A parallel MLP reads the same state as the attention."""

    attention: AttentionBlock
    mlp: MlpBlock | ExpertsBlock
    is_parallel: bool

    def __call__(self, states: Sequence[Tensor], passes: Sequence[PagedAttention]) -> None:
        batches = [attention.batch for attention in passes]
        attended = self.attention.attend(states, passes)
        if self.is_parallel:
            self.mlp.add_output(states, batches)
        self.attention.add_output(states, attended, batches)
        if not self.is_parallel:
            del attended  # before the MLP takes its memory
            self.mlp.add_output(states, batches)


def attend_heads(shard: AttentionShard, heads: Heads, attention: PagedAttention) -> Tensor:
    """Add the keys and values to the cache, and return [rows, heads * head_dim] attended."""
    keys, values = shard.cache.load(shard.cache_layer, attention.batch)
    attended = attention(shard.spec, *heads, keys, values)
    shard.cache.store(shard.cache_layer, attention.batch)
    return attended.flatten(1)


def _project(shard: AttentionShard, state: Tensor, adapters: AdapterMasks) -> Heads:
    """Return the queries, keys and values, normalised and rotated."""
    normed = shard.norm(state)
    shape = (len(state), -1, shard.head_dim)
    q = shard.query(normed, adapters).view(shape)
    k = shard.key(normed, adapters).view(shape)
    v = shard.value(normed, adapters).view(shape)
    for heads, norm in ((q, shard.query_norm), (k, shard.key_norm)):
        if norm is not None:
            norm.normalize_heads(heads)
        if shard.rope is not None:
            sines, cosines = shard.rope.on(shard.gpu)
            is_halves = shard.rope.style == HALVES
            kernels.rope_(heads[None], sines, cosines, 0, *heads.shape[1:], none_tensor, is_halves)
    return q, k, v


def _activate(mlp: FeedForward, rows: Tensor, adapters: AdapterMasks) -> Tensor:
    """Return the input of an MLP's last linear."""
    first = mlp.up if mlp.gate is None else mlp.gate
    if mlp.activation == "silu":
        activations = functional.silu(first(rows, adapters), inplace=True)
    else:
        activations = functional.gelu(first(rows, adapters), approximate="tanh")
    if mlp.gate is not None:
        activations *= mlp.up(rows, adapters)
    return activations


def _feed_forward(mlp: FeedForward, rows: Tensor, adapters: AdapterMasks) -> Tensor:
    return mlp.down(_activate(mlp, rows, adapters), adapters)


def _add_product(
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    linears: Sequence[GpuLinear],
    norms: Sequence[GpuNorm | None],
    batches: Sequence[GpuBatch],
) -> None:
    """Run a block's last linear on the inputs of all shards, and add its output to each state."""
    gpus = [batch.gpu for batch in batches]
    products = [
        linear(rows, batch.adapters)
        for linear, rows, batch in zip(linears, all_gather(inputs, gpus), batches, strict=True)
    ]
    for state, output, norm in zip(states, all_gather(products, gpus), norms, strict=True):
        _add(state, output, norm)


def _add(state: Tensor, output: Tensor, norm: GpuNorm | None) -> None:
    state += output if norm is None else norm(output, state.dtype)
