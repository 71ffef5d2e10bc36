"""exllamav2's fused blocks: one native call for many kernels.

Each `fuse_` function returns None for a block that the native code would refuse or get wrong.
"""

from collections.abc import Callable, Sequence

import torch
from exllamav2.ext import exllamav2_ext as kernels
from exllamav2.ext import none_tensor
from torch import Tensor

from exlkit.backends.exllama.devices import Gpu
from exlkit.backends.exllama.formats import ACTIVATION_STEP
from exlkit.backends.exllama.linears import AdapterMasks, FloatLinear, GpuLinear, GpuNorm, or_absent
from exlkit.backends.exllama.rope import NO_ROPE
from exlkit.backends.exllama.shards import (
    AttentionShard,
    ExpertsShard,
    FeedForward,
    Heads,
    MlpShard,
)

_MAX_EXPERT_ROWS = 4
# By the number of experts, the rows that one call takes. With 128 it runs only row 0's experts.
_EXPERT_ROWS_PER_CALL = {4: 4, 8: 4, 16: 4, 128: 1}


class _FusedBlock:
    """A native block, which can apply one adapter to all rows."""

    def __init__(
        self,
        gpu: Gpu,
        handle: int,
        linears: Sequence[GpuLinear | None],
        output_norm: GpuNorm | None,
        set_adapters: Callable[..., int],
    ) -> None:
        self._gpu = gpu
        self._handle = handle
        adapters = [{} if linear is None else linear.adapters for linear in linears]
        names = dict.fromkeys(name for by_name in adapters for name in by_name)
        self._adapter_ids = {name: number for number, name in enumerate(names)}
        # The native code adds the last linear's adapter after the output norm, not before it.
        self._can_adapt = output_norm is None
        self._max_rank = 0
        if names:
            tables = [
                {self._adapter_ids[name]: pair[side] for name, pair in by_name.items()}
                for by_name in adapters
                for side in (0, 1)
            ]
            self._max_rank = set_adapters(handle, *tables)

    def takes(self, adapters: AdapterMasks) -> bool:
        """Return whether the native code is right for a pass with these adapters."""
        masks = [mask for name, mask in adapters.items() if name in self._adapter_ids]
        return not masks or (self._can_adapt and masks[0] is None)

    def _adapter_arguments(self, rows: int, adapters: AdapterMasks) -> tuple[list[int], Tensor]:
        ids = [self._adapter_ids[name] for name in adapters if name in self._adapter_ids]
        return ids, self._gpu.empty(rows * self._max_rank) if ids else none_tensor


class FusedAttention(_FusedBlock):
    """All of an attention block but attention itself."""

    def __init__(self, shard: AttentionShard, dtype: torch.dtype) -> None:
        gpu, norm, rope = shard.gpu, shard.norm, shard.rope
        self._head_dim = shard.head_dim
        self._heads = shard.query.outputs // shard.head_dim
        self._kv_heads = shard.key.outputs // shard.head_dim
        # Without RoPE the tables are not read, but must be real tensors.
        self._tables = (gpu.state, gpu.state) if rope is None else rope.on(gpu)
        linears = (shard.query, shard.key, shard.value, shard.output)
        handle = gpu.make(
            "q_attn",
            *(*_norm_tensors(norm), norm.is_rms),
            shard.query_norm is not None and shard.query_norm.is_rms,
            norm.epsilon,
            *(linear.fusable_handle for linear in linears),
            *(gpu.state, gpu.dequantized, gpu.max_rows),
            *(shard.output.outputs, self._heads, self._kv_heads, shard.head_dim),
            gpu.max_rows,  # the length of the RoPE tables
            True,  # add to the hidden state
            *((NO_ROPE, 0) if rope is None else (rope.style, rope.dims)),
            _norm_tensors(shard.query_norm)[0],
            _norm_tensors(shard.key_norm)[0],
            *_norm_tensors(shard.output_norm),
            dtype == torch.float,
            False,  # no graphs of its own, which could not be part of ours
        )
        super().__init__(gpu, handle, linears, shard.output_norm, kernels.q_attn_set_loras)

    def empty_heads(self, rows: int) -> Heads:
        """Return new tensors for the queries, keys and values of so many rows."""
        q = self._gpu.empty(rows, self._heads, self._head_dim)
        k = self._gpu.empty(rows, self._kv_heads, self._head_dim)
        v = self._gpu.empty(rows, self._kv_heads, self._head_dim)
        return q, k, v

    def project_into(self, heads: Heads, state: Tensor, adapters: AdapterMasks) -> None:
        """Write the queries, keys and values, normalised and rotated."""
        rows = len(state)
        kernels.q_attn_forward_1(
            *(self._handle, state),
            *(1, rows, 0, none_tensor),  # one sequence from position 0, as the RoPE tables have it
            *(*heads, *self._tables),
            *self._adapter_arguments(rows, adapters),
        )

    def add_output(self, state: Tensor, attended: Tensor, adapters: AdapterMasks) -> None:
        """Add the block's output for these attended heads to the hidden state."""
        rows = len(state)
        adapter_arguments = self._adapter_arguments(rows, adapters)
        kernels.q_attn_forward_2(self._handle, state, attended, 1, rows, *adapter_arguments)


class FusedMlp(_FusedBlock):
    """A whole dense MLP."""

    def __init__(self, shard: MlpShard, dtype: torch.dtype) -> None:
        gpu, norm, mlp = shard.gpu, shard.norm, shard.mlp
        linears = (mlp.gate, mlp.up, mlp.down)
        handle = gpu.make(
            "q_mlp",
            *(*_norm_tensors(norm), norm.is_rms, norm.epsilon),
            *(0 if linear is None else linear.fusable_handle for linear in linears),
            *(gpu.state, gpu.gates, gpu.ups, gpu.dequantized, gpu.max_rows),
            mlp.activation == "gelu_tanh",
            True,  # add to the hidden state
            *_norm_tensors(shard.output_norm),
            dtype == torch.float,
            False,  # no graphs of its own, which could not be part of ours
        )
        super().__init__(gpu, handle, linears, shard.output_norm, kernels.q_mlp_set_loras)

    def add_output(self, state: Tensor, adapters: AdapterMasks) -> None:
        """Add the block's output to the hidden state."""
        kernels.q_mlp_forward_(self._handle, state, *self._adapter_arguments(len(state), adapters))


class FusedExperts:
    """A whole mixture of experts, for a pass of a few rows."""

    def __init__(self, shard: ExpertsShard, router: FloatLinear) -> None:
        gpu, norm, experts = shard.gpu, shard.norm, shard.experts
        gates = [expert.gate for expert in experts if expert.gate is not None]
        ups = [expert.up for expert in experts]
        downs = [expert.down for expert in experts]
        self._rows_per_call = _EXPERT_ROWS_PER_CALL[len(experts)]
        self._handle = gpu.make(
            "q_moe_mlp",
            *(*_norm_tensors(norm), norm.is_rms, norm.epsilon),
            *(router.weight, len(experts), shard.spec.top_k),
            *([linear.fusable_handle for linear in kind] for kind in (gates, downs, ups)),
            *(gpu.state, gpu.state, gpu.gates, gpu.ups),  # the second is never used
            gpu.empty(_MAX_EXPERT_ROWS, len(experts)),  # for the router's outputs
            *(gpu.dequantized, _MAX_EXPERT_ROWS),
            experts[0].activation == "gelu_tanh",
        )

    def takes(self, state: Tensor) -> bool:
        """Return whether the native code can run this pass."""
        return len(state) <= _MAX_EXPERT_ROWS

    def add_output(self, state: Tensor) -> None:
        """Add the block's output to the hidden state."""
        for first in range(0, len(state), self._rows_per_call):
            kernels.q_moe_mlp_forward_(self._handle, state[first : first + self._rows_per_call])


def fuse_attention(shard: AttentionShard, dtype: torch.dtype) -> FusedAttention | None:
    """Return the native form of an attention block, for a hidden state of this type."""
    linears = (shard.query, shard.key, shard.value, shard.output)
    if not all(linear.fusable_handle for linear in linears):
        return None
    head_norms = [norm for norm in (shard.query_norm, shard.key_norm) if norm is not None]
    # The native block has one epsilon, and one kind of norm for both queries and keys.
    for norm in head_norms:
        is_alike = norm.epsilon == shard.norm.epsilon and norm.is_rms == head_norms[0].is_rms
        if not (is_alike and norm.fits_head_kernel and shard.query_norm):
            return None
    return FusedAttention(shard, dtype) if _are_alike(shard.norm, shard.output_norm) else None


def fuse_mlp(shard: MlpShard, dtype: torch.dtype) -> FusedMlp | None:
    """Return the native form of a dense MLP, for a hidden state of this type."""
    if is_fusable(shard.mlp) and _are_alike(shard.norm, shard.output_norm):
        return FusedMlp(shard, dtype)
    return None


def fuse_experts(shard: ExpertsShard) -> FusedExperts | None:
    """Return the native form of a mixture of experts, which has Mixtral's routing built in."""
    router = shard.router
    if not isinstance(router, FloatLinear) or router.bias is not None:
        return None
    if not shard.spec.renormalize or shard.shared or shard.output_norm:
        return None
    if len(shard.experts) not in _EXPERT_ROWS_PER_CALL:
        return None
    if not all(expert.gate and is_fusable(expert) for expert in shard.experts):
        return None
    if any(expert.down.has_bias for expert in shard.experts):
        return None  # it would add the bias of every expert, chosen or not
    return FusedExperts(shard, router)


def is_fusable(mlp: FeedForward) -> bool:
    """Return whether native code can run an MLP's linears and its activation."""
    linears = [linear for linear in (mlp.gate, mlp.up, mlp.down) if linear is not None]
    fits_activation = mlp.up.outputs % ACTIVATION_STEP == 0
    return fits_activation and all(linear.fusable_handle for linear in linears)


def _are_alike(norm: GpuNorm, other: GpuNorm | None) -> bool:
    return other is None or (other.is_rms, other.epsilon) == (norm.is_rms, norm.epsilon)


def _norm_tensors(norm: GpuNorm | None) -> tuple[Tensor, Tensor]:
    if norm is None:
        return none_tensor, none_tensor
    return norm.weight, or_absent(norm.bias)
