"""Replays short passes as CUDA graphs, since the host takes longer to queue them than a GPU to run.

A graph fixes the arguments of its kernels, and cannot wait for the host. That leaves out experts,
which wait for their router, and any attention whose arguments change with every token. Those are
queued as usual, and all that lies between two of them becomes one graph.
"""

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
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
from exlkit.util.errors import BackendError

# exllamav2's own switch, which it takes for set whatever its value.
_NO_GRAPHS = "EXLLAMA_NO_GRAPHS"
# A capture costs about what this many replays save, so a shape that seldom comes loses little.
_PASSES_BEFORE_CAPTURE = 4
# The EXL2 kernel times its first products of each size, and a capture cannot wait for a timing.
_TIMED_EXL2_PRODUCTS = 200
# The driver takes memory for graphs, so only those of the shapes that were used last are kept.
_KEPT_SHAPES = 32

# Queues a part of a pass.
_Step = Callable[[PagedAttention], None]


@dataclass(frozen=True, slots=True)
class _Shape:
    """All that two passes must have in common for the same graphs to serve them."""

    rows: int
    adapters: tuple[str, ...]  # the one that all rows use, if any
    attention_layout: Hashable | None  # None where attention stays out of the graphs


@dataclass(frozen=True, slots=True)
class _Buffers:
    """What one step hands to the next. A graph keeps addresses, so all passes use the same."""

    state: Tensor
    heads: Heads
    attended: Tensor

    def first(self, rows: int) -> "_Buffers":
        q, k, v = self.heads
        return _Buffers(self.state[:rows], (q[:rows], k[:rows], v[:rows]), self.attended[:rows])


@dataclass(frozen=True, slots=True)
class _Replay:
    """The steps for one shape of pass, and the inputs that its graphs read."""

    steps: list[_Step]
    state: Tensor
    batch: GpuBatch | None

    def __call__(self, state: Tensor, attention: PagedAttention) -> Tensor:
        self.state.copy_(state)
        if self.batch is not None:
            self.batch.rewrite(attention.batch.host)
        for step in self.steps:
            step(attention)
        return self.state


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
        self._specs = [layer.attention.shards[0].spec for layer in layers]
        self._gpu = gpu
        self._may_capture = _NO_GRAPHS not in os.environ
        self._timed_passes = _timed_passes(linears)
        self._passes_by_rows: Counter[int] = Counter()
        self._passes_by_shape: Counter[_Shape] = Counter()
        self._replays: dict[_Shape, _Replay] = {}  # the one that was used last is at the end
        self._pool: Any = None
        q = gpu.empty(MAX_GRAPH_ROWS, decoder.heads, decoder.head_dim)
        k = gpu.empty(MAX_GRAPH_ROWS, decoder.kv_heads, decoder.head_dim)
        self._buffers = _Buffers(
            state=gpu.empty(MAX_GRAPH_ROWS, decoder.hidden_size, dtype=state_dtype),
            heads=(q, k, torch.empty_like(k)),
            attended=torch.empty_like(q).flatten(1),
        )

    def run(self, state: Tensor, attention: PagedAttention) -> Tensor:
        """Return the hidden state after the last layer. The next pass may overwrite it."""
        shape = self._shape_of(attention)
        if shape in self._replays:
            replay = self._replays[shape] = self._replays.pop(shape)
            return replay(state, attention)

        for layer in self._layers:
            layer([state], [attention])
        # This thread has just made the same calls, so none of them has anything left to set up.
        if self._may_capture and shape is not None and self._count_pass(shape):
            self._add_replay(shape, attention)
        return state

    def _shape_of(self, attention: PagedAttention) -> _Shape | None:
        """Return None for a pass that is too long to gain, or that mixes adapters."""
        batch = attention.batch
        if batch.host.rows > MAX_GRAPH_ROWS:
            return None
        if any(mask is not None for mask in batch.adapters.values()):
            return None
        return _Shape(batch.host.rows, tuple(batch.adapters), attention.layout(self._specs))

    def _count_pass(self, shape: _Shape) -> bool:
        """Count a pass that was queued as usual, and return whether to capture its shape."""
        self._passes_by_rows[shape.rows] += 1
        self._passes_by_shape[shape] += 1
        if self._passes_by_rows[shape.rows] < self._timed_passes:
            return False
        if self._passes_by_shape[shape] < _PASSES_BEFORE_CAPTURE:
            return False
        del self._passes_by_shape[shape]  # if its graphs are dropped, it must earn new ones
        return True

    def _add_replay(self, shape: _Shape, attention: PagedAttention) -> None:
        # Graphs run one at a time and leave their results in the buffers, so they share a pool of
        # memory. A pool cannot be used again once its last graph has gone.
        if not self._replays:
            self._pool = torch.cuda.graph_pool_handle()
        try:
            self._replays[shape] = self._capture(shape, attention)
        except RuntimeError as error:
            if "during capture" not in str(error):
                raise
            self._may_capture = False
            raise BackendError(
                "A CUDA graph could not be captured, most likely because another thread waited for "
                f"the whole GPU, as torch.cuda.synchronize() does. Set {_NO_GRAPHS}=1."
            ) from error
        if len(self._replays) > _KEPT_SHAPES:
            del self._replays[next(iter(self._replays))]

    def _capture(self, shape: _Shape, attention: PagedAttention) -> _Replay:
        """Return the replay of a pass that has just run. Nothing runs again."""
        buffers = self._buffers.first(shape.rows)
        holds_attention = shape.attention_layout is not None
        pairs = (
            pair for layer in self._layers for pair in _steps_of(layer, buffers, holds_attention)
        )
        steps: list[_Step] = []
        for is_held, alike in itertools.groupby(pairs, key=lambda pair: pair[0]):
            run = [step for _, step in alike]
            steps += [self._graph_of(run, attention)] if is_held else run
        return _Replay(steps, buffers.state, attention.batch if holds_attention else None)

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


def _steps_of(
    layer: GpuLayer, buffers: _Buffers, holds_attention: bool
) -> Iterator[tuple[bool, _Step]]:
    """Yield a layer's steps in order, each after whether a graph is to hold it."""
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
    yield holds_attention, attend
    additions = [(True, add_attention), (isinstance(layer.mlp, MlpBlock), add_mlp)]
    yield from reversed(additions) if layer.is_parallel else additions


def _timed_passes(linears: Iterable[Linear]) -> int:
    """Return in how many passes of some number of rows the EXL2 kernel will time these linears."""
    products_by_size = Counter(
        (linear.inputs, linear.outputs) for linear in linears if kernel_for(linear) == "exl2"
    )
    rarest = min(products_by_size.values(), default=math.inf)
    return math.ceil(_TIMED_EXL2_PRODUCTS / rarest)
