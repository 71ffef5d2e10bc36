"""Replays short passes as CUDA graphs, since the host takes longer to queue them than a GPU to run.

A graph fixes the arguments of its kernels, and cannot wait for the host. That leaves out experts,
which wait for their router, and any attention whose arguments change with every token. Those are
queued as usual, and all that lies between two of them becomes one graph.

No graph calls cuBLAS, because torch may free cuBLAS's workspace whenever any graph is destroyed.
That rules out adapters, FP16 linears, and passes of more than `MAX_GRAPH_ROWS`.
"""

import itertools
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from exlkit.util.errors import BackendError, is_out_of_gpu_memory

# exllamav2's own switch, which it takes for set whatever its value.
_NO_GRAPHS = "EXLLAMA_NO_GRAPHS"
# A capture costs about what this many replays save, so a shape that seldom comes loses little.
_PASSES_BEFORE_CAPTURE = 4
# The EXL2 kernel times its first products of each size that have few rows, and a capture cannot
# wait for a timing.
_TIMED_EXL2_PRODUCTS = 200
_TIMED_EXL2_ROWS = 4
# The driver takes memory for graphs, so only those of the shapes that were used last are kept.
_KEPT_SHAPES = 32

_log = logging.getLogger(__name__)


class _Step(NamedTuple):
    """A part of a pass."""

    queue: Callable[[PagedAttention], None]
    is_for_graph: bool = False


@dataclass(frozen=True, slots=True)
class _Shape:
    """All that two passes must have in common for the same graphs to serve them."""

    rows: int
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
    batch: GpuBatch | None  # kept alive here, if the graphs hold attention and so read it

    def __call__(self, state: Tensor, attention: PagedAttention) -> Tensor:
        self.state.copy_(state)
        if self.batch is not None:
            self.batch.rewrite(attention.batch.host)
        for step in self.steps:
            step.queue(attention)
        return self.state


class GraphedLayers:
    """Runs consecutive layers that are whole on one GPU.

    `linears` are the headers of their attention blocks and dense MLPs, and none may run as FP16.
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
        """Return the hidden state after the last layer, which holds until the next pass.

        `state` may be overwritten.
        """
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
        """Return None for a pass that would call cuBLAS."""
        batch = attention.batch
        if batch.host.rows > MAX_GRAPH_ROWS or batch.adapters:
            return None
        return _Shape(batch.host.rows, attention.layout(self._specs))

    def _count_pass(self, shape: _Shape) -> bool:
        """Count a pass that was queued as usual, and return whether to capture its shape."""
        self._passes_by_rows[shape.rows] += 1
        self._passes_by_shape[shape] += 1
        if shape.rows <= _TIMED_EXL2_ROWS and self._passes_by_rows[shape.rows] < self._timed_passes:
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
            self._may_capture = False
            if not is_out_of_gpu_memory(error):
                raise BackendError(
                    "A CUDA graph could not be captured. That happens if another thread waits for "
                    "the whole GPU, as torch.cuda.synchronize() does. Start the program again with "
                    f"{_NO_GRAPHS}=1."
                ) from error
            _log.warning("GPU %d has no memory for more CUDA graphs.", self._gpu.index)
        if len(self._replays) > _KEPT_SHAPES:
            del self._replays[next(iter(self._replays))]

    def _capture(self, shape: _Shape, attention: PagedAttention) -> _Replay:
        """Return the replay of a pass that has just run. Nothing runs again."""
        buffers = self._buffers.first(shape.rows)
        holds_attention = shape.attention_layout is not None
        all_steps = itertools.chain.from_iterable(
            _steps_of(layer, buffers, holds_attention) for layer in self._layers
        )
        steps: list[_Step] = []
        for is_for_graph, run in itertools.groupby(all_steps, key=lambda step: step.is_for_graph):
            if is_for_graph:
                steps.append(self._graph_of(run, attention))
            else:
                steps.extend(run)
        return _Replay(steps, buffers.state, attention.batch if holds_attention else None)

    def _graph_of(self, steps: Iterable[_Step], attention: PagedAttention) -> _Step:
        with torch.cuda.device(self._gpu.index):
            graph = _new_graph(self._gpu)
            # Under the stricter modes, a garbage collection on this thread can spoil a capture.
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                for step in steps:
                    step.queue(attention)
            finally:
                graph.capture_end()
        return _Step(lambda _: graph.replay())


def _new_graph(gpu: Gpu) -> Any:
    """Return an empty graph that does not get in the way of the program's own.

    Before torch 2.13, all graphs on a GPU update two tensors of its random generator, which the
    first of them makes. Made in inference mode, those could not be updated outside it.
    """
    graph: Any = torch.cuda.CUDAGraph()
    if torch.__version__ < "2.13":  # torch compares this as a version
        with torch.inference_mode(False):
            graph.register_generator_state(torch.cuda.default_generators[gpu.index])
    return graph


def _steps_of(layer: GpuLayer, buffers: _Buffers, holds_attention: bool) -> Iterator[_Step]:
    """Yield a layer's steps in order."""
    block, states = layer.attention, [buffers.state]

    def project(attention: PagedAttention) -> None:
        block.project_into(buffers.heads, buffers.state)

    def attend(attention: PagedAttention) -> None:
        buffers.attended.copy_(attend_heads(block.shards[0], buffers.heads, attention))

    def add_attention(attention: PagedAttention) -> None:
        block.add_output(states, [buffers.attended], [attention.batch])

    def add_mlp(attention: PagedAttention) -> None:
        layer.mlp.add_output(states, [attention.batch])

    yield _Step(project, is_for_graph=True)
    yield _Step(attend, is_for_graph=holds_attention)
    additions = [
        _Step(add_attention, is_for_graph=True),
        _Step(add_mlp, is_for_graph=isinstance(layer.mlp, MlpBlock)),
    ]
    yield from reversed(additions) if layer.is_parallel else additions


def _timed_passes(linears: Iterable[Linear]) -> int:
    """Return in how many passes of some number of rows the EXL2 kernel will time these linears."""
    products_by_size = Counter(
        (linear.inputs, linear.outputs) for linear in linears if kernel_for(linear) == "exl2"
    )
    rarest = min(products_by_size.values(), default=math.inf)
    return math.ceil(_TIMED_EXL2_PRODUCTS / rarest)
