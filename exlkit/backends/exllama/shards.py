"""The weights that one GPU holds of each kind of block."""

from dataclasses import dataclass

from torch import Tensor

from exlkit.backends.exllama.cache import KvCache
from exlkit.backends.exllama.devices import Gpu
from exlkit.backends.exllama.linears import GpuLinear, GpuNorm
from exlkit.backends.exllama.rope import RopeTable
from exlkit.families.decoder import Activation, Attention, Experts

# The queries, keys and values of a pass, each as [rows, heads, head_dim].
Heads = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionShard:
    gpu: Gpu
    spec: Attention
    head_dim: int
    norm: GpuNorm
    query: GpuLinear
    key: GpuLinear
    value: GpuLinear
    output: GpuLinear
    query_norm: GpuNorm | None
    key_norm: GpuNorm | None
    output_norm: GpuNorm | None
    rope: RopeTable | None
    cache: KvCache
    cache_layer: int  # counted from the first layer on this GPU


@dataclass(frozen=True, slots=True, kw_only=True)
class FeedForward:
    gate: GpuLinear | None
    up: GpuLinear
    down: GpuLinear
    activation: Activation


@dataclass(frozen=True, slots=True, kw_only=True)
class MlpShard:
    gpu: Gpu
    norm: GpuNorm
    mlp: FeedForward
    output_norm: GpuNorm | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsShard:
    gpu: Gpu
    spec: Experts
    norm: GpuNorm
    router: GpuLinear
    experts: list[FeedForward]
    shared: FeedForward | None
    shared_gate: GpuLinear | None
    output_norm: GpuNorm | None


@dataclass(frozen=True, slots=True, kw_only=True)
class HeadShard:
    gpu: Gpu
    norm: GpuNorm
    linear: GpuLinear
