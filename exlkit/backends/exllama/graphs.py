"""Replays short passes as CUDA graphs, since the host takes longer to queue them than a GPU to run.

Attention changes with every token, and experts make the host wait for the router, so both are
queued as usual. All that lies between two of those becomes one graph. A graph then depends only on
a pass's number of rows and its adapter, and serves any spans, any cache and any kind of attention.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from exlkit.backends.exllama.attention import PagedAttention
from exlkit.backends.exllama.batch import GpuBatch
from exlkit.backends.exllama.blocks import GpuLayer, MlpBlock, attend_heads
from exlkit.backends.exllama.devices import Gpu
from exlkit.backends.exllama.formats import kernel_for
from exlkit.backends.exllama.placement import MAX_GRAPH_ROWS
from exlkit.backends.exllama.shards import Heads
from exlkit.checkpoint.weights import Linear
from exlkit.families.decoder import Decoder

# A capture takes as long as a few passes, which a shape that seldom comes would never repay.
_MIN_PASSES_BEFORE_CAPTURE = 8
# The EXL2 kernel times its first products of each shape, and a capture cannot wait for a timing.
_TIMED_EXL2_PRODUCTS = 200
# The driver takes memory for graphs. Passes of further shapes are queued as usual.
_MAX_CAPTURED_SHAPES = 32

# Queues a part of a pass.
_Step = Callable[[PagedAttention], None]
# A pass's number of rows, and the adapter that all of them use, if any.
_Shape = tuple[int, tuple[str, ...]]


@dataclass(frozen=True, slots=True)
class _Buffers:
    """What one step hands to the next. A graph keeps addresses, so all passes use the same."""

    state: Tensor
    heads: Heads
    attended: Tensor

    def first(self, rows: int) -> "_Buffers":
        q, k, v = self.heads
        return _Buffers(self.state[:rows], (q[:rows], k[:rows], v[:rows]), self.attended[:rows])


class GraphedLayers:
    """Runs consecutive layers that are whole on one GPU.

    `linears` are the headers of their attention blocks and dense MLPs.
    """

    def __init__(
        self,
        layers: Sequence[GpuLayer],
        linears: Iterable[Linear],
        decoder: Decoder,
        gpu: Gpu,
        state_dtype: torch.dtype,
    ) -> None:
        self._layers = layers
        self._gpu = gpu
        self._passes_before_capture = _passes_before_capture(linears)
        self._passes: Counter[_Shape] = Counter()
        self._captured: dict[_Shape, tuple[Tensor, list[_Step]]] = {}
        # Graphs run one at a time and leave their results in the buffers, so they share a pool.
        self._pool = torch.cuda.graph_pool_handle()
        q = gpu.empty(MAX_GRAPH_ROWS, decoder.heads, decoder.head_dim)
        k = gpu.empty(MAX_GRAPH_ROWS, decoder.kv_heads, decoder.head_dim)
        self._buffers = _Buffers(
            state=gpu.empty(MAX_GRAPH_ROWS, decoder.hidden_size, dtype=state_dtype),
            heads=(q, k, torch.empty_like(k)),
            attended=torch.empty_like(q).flatten(1),
        )

    def run(self, state: Tensor, attention: PagedAttention) -> Tensor:
        """Return the hidden state after the last layer. The next pass may overwrite it."""
        shape = _shape_of(attention.batch)
        if shape in self._captured:
            fixed_state, steps = self._captured[shape]
            fixed_state.copy_(state)
            for step in steps:
                step(attention)
            return fixed_state

        for layer in self._layers:
            layer([state], [attention])
        if shape is not None and len(self._captured) < _MAX_CAPTURED_SHAPES:
            self._passes[shape] += 1
            # This thread has just run the same calls, so none of them has anything left to set up.
            if self._passes[shape] >= self._passes_before_capture:
                self._captured[shape] = self._capture(attention)
        return state

    def _capture(self, attention: PagedAttention) -> tuple[Tensor, list[_Step]]:
        """Return the hidden state and the steps for passes of this one's shape. Nothing is run."""
        buffers = self._buffers.first(attention.batch.host.rows)
        steps = [step for layer in self._layers for step in _steps_of(layer, buffers)]
        replayed_steps: list[_Step] = []
        for can_capture, pairs in itertools.groupby(steps, key=lambda pair: pair[0]):
            run = [step for _, step in pairs]
            replayed_steps += [self._graph_of(run, attention)] if can_capture else run
        return buffers.state, replayed_steps

    def _graph_of(self, steps: Sequence[_Step], attention: PagedAttention) -> _Step:
        graph: Any = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._gpu.index):
            # In inference mode, torch would make tensors here that the program's own graphs could
            # not update. Under the stricter error modes, a garbage collection can spoil a capture.
            with torch.inference_mode(False):
                graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                for step in steps:
                    step(attention)
            finally:
                graph.capture_end()
        return lambda _: graph.replay()


def _shape_of(batch: GpuBatch) -> _Shape | None:
    """Return None for a pass that is too long to gain, or whose rows differ in their adapter."""
    if batch.host.rows > MAX_GRAPH_ROWS:
        return None
    if any(mask is not None for mask in batch.adapters.values()):
        return None
    return batch.host.rows, tuple(batch.adapters)


def _steps_of(layer: GpuLayer, buffers: _Buffers) -> Iterator[tuple[bool, _Step]]:
    """Yield a layer's steps in order, each after whether a graph can hold it."""
    block, states = layer.attention, [buffers.state]

    def project(attention: PagedAttention) -> None:
        block.project_into(buffers.heads, buffers.state, attention.batch.adapters)

    def attend(attention: PagedAttention) -> None:
        buffers.attended.copy_(attend_heads(block.shards[0], buffers.heads, attention))

    def add_attention(attention: PagedAttention) -> None:
        block.add_output(states, [buffers.attended], [attention.batch])

    def add_mlp(attention: PagedAttention) -> None:
        layer.mlp.add_output(states, [attention.batch])

    yield True, project
    yield False, attend
    additions = [(True, add_attention), (isinstance(layer.mlp, MlpBlock), add_mlp)]
    yield from reversed(additions) if layer.is_parallel else additions


def _passes_before_capture(linears: Iterable[Linear]) -> int:
    """Return how many passes of a shape must have run, given the linears that graphs will hold."""
    products_by_shape = Counter(
        (linear.inputs, linear.outputs) for linear in linears if kernel_for(linear) == "exl2"
    )
    timed_passes = (math.ceil(_TIMED_EXL2_PRODUCTS / n) for n in products_by_shape.values())
    return max(_MIN_PASSES_BEFORE_CAPTURE, max(timed_passes, default=0))
