"""Walks a `Decoder`, and builds its layers on the GPUs that a plan gives them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from exlkit.backends.exllama.blocks import AttentionBlock, ExpertsBlock, GpuLayer, MlpBlock
from exlkit.backends.exllama.cache import KvCache
from exlkit.backends.exllama.devices import Gpu
from exlkit.backends.exllama.graphs import GraphedLayers
from exlkit.backends.exllama.linears import GpuNorm
from exlkit.backends.exllama.loader import Target, WeightLoader
from exlkit.backends.exllama.rope import RopeTable
from exlkit.backends.exllama.shards import (
    AttentionShard,
    ExpertsShard,
    FeedForward,
    HeadShard,
    MlpShard,
)
from exlkit.families.decoder import Attention, Decoder, Experts, Layer, Mlp, Norm
from exlkit.families.rope import Frequencies


@dataclass(frozen=True, slots=True)
class Stage:
    """Consecutive layers on one GPU, or under tensor parallelism on all of them."""

    targets: list[Target]
    caches: list[KvCache]  # one for each target
    layers: list[GpuLayer] = field(default_factory=list)
    specs: list[Layer] = field(default_factory=list)  # one for each layer

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for gpu, _ in self.targets]


class DecoderBuilder:
    """Builds layers and the head. `rope_tables` are those that its layers read."""

    def __init__(
        self, decoder: Decoder, loader: WeightLoader, frequencies: Sequence[Frequencies]
    ) -> None:
        self._decoder = decoder
        self._loader = loader
        self._frequencies = frequencies
        self.rope_tables: dict[tuple[int, bool], RopeTable] = {}
        self.state_dtype = _state_dtype(decoder)

    def add_layer(self, stage: Stage, layer: Layer) -> None:
        """Load a layer, and put it at the end of a stage."""
        attention = AttentionBlock(self._attention(stage, layer), self.state_dtype)
        mlp: MlpBlock | ExpertsBlock
        if isinstance(layer.mlp, Experts):
            (target,) = stage.targets
            mlp = ExpertsBlock(self._experts(target, layer, layer.mlp))
        else:
            mlp = MlpBlock(self._mlp(stage.targets, layer, layer.mlp), self.state_dtype)
        stage.layers.append(GpuLayer(attention, mlp, is_parallel=layer.mlp_norm is None))
        stage.specs.append(layer)

    def graphed(self, stage: Stage) -> GraphedLayers | None:
        """Return a finished stage's layers with CUDA graphs, or None if they cannot have any."""
        if len(stage.gpus) > 1 or not stage.layers:
            return None
        attentions = [layer.attention for layer in stage.specs]
        dense_mlps = [layer.mlp for layer in stage.specs if isinstance(layer.mlp, Mlp)]
        blocks: list[Attention | Mlp] = [*attentions, *dense_mlps]
        projections = [part for block in blocks for part in block.projections()]
        if any(map(self._loader.runs_as_fp16, projections)):
            return None
        linears = map(self._loader.header, projections)
        return GraphedLayers(stage.layers, linears, self._decoder, stage.gpus[0], self.state_dtype)

    def head(self, targets: Sequence[Target]) -> list[HeadShard]:
        """Load the final norm and the head."""
        linears = self._loader.linears(self._decoder.head, targets)
        return [
            HeadShard(gpu=gpu, norm=self._loader.norm(self._decoder.final_norm, gpu), linear=linear)
            for (gpu, _), linear in zip(targets, linears, strict=True)
        ]

    def _attention(self, stage: Stage, layer: Layer) -> list[AttentionShard]:
        spec, targets, decoder = layer.attention, stage.targets, self._decoder
        queries = self._loader.linears(spec.query, targets)
        keys = self._loader.linears(spec.key, targets)
        values = self._loader.linears(spec.value, targets)
        scale = _linear_scale(layer, layer.attention_output_norm)
        outputs = self._loader.linears(spec.output, targets, scale)
        return [
            AttentionShard(
                gpu=gpu,
                spec=spec,
                head_dim=decoder.head_dim,
                norm=self._loader.norm(layer.attention_norm, gpu),
                query=queries[index],
                key=keys[index],
                value=values[index],
                output=outputs[index],
                query_norm=self._head_norm(spec.query_norm, targets[index], decoder.heads),
                key_norm=self._head_norm(spec.key_norm, targets[index], decoder.kv_heads),
                output_norm=self._output_norm(layer, layer.attention_output_norm, gpu),
                rope=self._rope(spec, gpu),
                cache=stage.caches[index],
                cache_layer=len(stage.layers),
            )
            for index, gpu in enumerate(stage.gpus)
        ]

    def _mlp(self, targets: Sequence[Target], layer: Layer, spec: Mlp) -> list[MlpShard]:
        return [
            MlpShard(
                gpu=gpu,
                norm=self._loader.norm(layer.mlp_norm or layer.attention_norm, gpu),
                mlp=mlp,
                output_norm=self._output_norm(layer, layer.mlp_output_norm, gpu),
            )
            for (gpu, _), mlp in zip(targets, self._feed_forward(targets, layer, spec), strict=True)
        ]

    def _experts(self, target: Target, layer: Layer, spec: Experts) -> ExpertsShard:
        gpu, targets = target[0], [target]
        shared = shared_gate = None
        if spec.shared is not None:
            (shared,) = self._feed_forward(targets, layer, spec.shared)
        if spec.shared_gate is not None:
            (shared_gate,) = self._loader.linears(spec.shared_gate, targets)
        return ExpertsShard(
            gpu=gpu,
            spec=spec,
            norm=self._loader.norm(layer.mlp_norm or layer.attention_norm, gpu),
            router=self._loader.linears(spec.router, targets)[0],
            experts=[self._feed_forward(targets, layer, expert)[0] for expert in spec.experts],
            shared=shared,
            shared_gate=shared_gate,
            output_norm=self._output_norm(layer, layer.mlp_output_norm, gpu),
        )

    def _feed_forward(
        self, targets: Sequence[Target], layer: Layer, spec: Mlp
    ) -> list[FeedForward]:
        gates = None if spec.gate is None else self._loader.linears(spec.gate, targets)
        ups = self._loader.linears(spec.up, targets)
        downs = self._loader.linears(
            spec.down, targets, _linear_scale(layer, layer.mlp_output_norm)
        )
        return [
            FeedForward(
                gate=None if gates is None else gates[index],
                up=ups[index],
                down=downs[index],
                activation=spec.activation,
            )
            for index in range(len(targets))
        ]

    def _head_norm(self, spec: Norm | None, target: Target, heads: int) -> GpuNorm | None:
        return None if spec is None else self._loader.head_norm(spec, target, heads)

    def _output_norm(self, layer: Layer, spec: Norm | None, gpu: Gpu) -> GpuNorm | None:
        return None if spec is None else self._loader.norm(spec, gpu, layer.residual_scale)

    def _rope(self, spec: Attention, gpu: Gpu) -> RopeTable | None:
        if spec.rope_table is None:
            return None
        key = spec.rope_table, spec.interleaved_rope
        if key not in self.rope_tables:
            frequencies = self._frequencies[spec.rope_table]
            self.rope_tables[key] = RopeTable(frequencies, spec.interleaved_rope, gpu.max_rows)
        self.rope_tables[key].add_gpu(gpu)
        return self.rope_tables[key]


def _linear_scale(layer: Layer, output_norm: Norm | None) -> float:
    """The residual scale is multiplied into a block's last module: its output norm, or a linear."""
    return layer.residual_scale if output_norm is None else 1.0


def _state_dtype(decoder: Decoder) -> torch.dtype:
    """Gemma's hidden state outgrows FP16. It can be FP32 where only RMSNorms touch it."""
    norms = [decoder.final_norm]
    for layer in decoder.layers:
        if layer.attention_output_norm is None or layer.mlp_output_norm is None:
            return torch.half
        norms += layer.norms()
    return torch.float if all(norm.kind == "rms" for norm in norms) else torch.half
