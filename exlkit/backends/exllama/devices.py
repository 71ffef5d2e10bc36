"""A GPU as the backend uses it: its stream, its scratch memory and its native objects."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from exllamav2 import compat
from exllamav2.ext import exllamav2_ext as kernels
from numpy.typing import NDArray
from torch import Tensor

from exlkit.backends.exllama.formats import ALIGNMENT
from exlkit.backends.exllama.memory import Scratch

# All models share one stream on each GPU, and a graph captures all that is queued on it.
_one_at_a_time = threading.RLock()
_in_use: "weakref.WeakSet[Gpu]" = weakref.WeakSet()
_ALLOCATION_STEP = 2 << 20  # torch rounds a large block up to this many bytes


class Gpu:
    """One model's resources on one GPU.

    The kernels keep bare addresses, and so do their CUDA graphs. Whatever they are given therefore
    lives, and stays in place, until `free`.
    """

    def __init__(self, index: int, scratch: Scratch, weight_bytes: int) -> None:
        self.index = index
        self.device = torch.device("cuda", index)
        self.max_rows = scratch.rows
        self.state = self.empty(scratch.rows * scratch.state_width)
        self.gates = self.empty(scratch.rows * scratch.inner_width)
        self.ups = self.empty(scratch.rows * scratch.inner_width)
        self.dequantized = self.empty(scratch.dequantized_values)
        # torch's allocator would round up each weight apart, and waste a quarter of the memory of
        # a model with many small experts. So all weights are cut from one allocation.
        self._unreserved = self.empty(weight_bytes, dtype=torch.uint8)
        self._native: list[tuple[Callable[[int], None], int, tuple[Any, ...]]] = []
        self.working_bytes = 0  # what the plan leaves for a pass, once the model is loaded
        self.has_working_memory = False
        _in_use.add(self)

    def empty(self, *shape: int, dtype: torch.dtype = torch.half) -> Tensor:
        """Return a new tensor on this GPU."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def upload(self, values: NDArray[Any] | Tensor) -> Tensor:
        """Return a contiguous copy of host values on this GPU."""
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
        return tensor.contiguous().to(self.device, non_blocking=True)

    def reserve(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Return a tensor for a weight, from the memory planned for weights while that lasts."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > len(self._unreserved):
            return self.empty(*shape, dtype=dtype)
        tensor = self._unreserved[:nbytes].view(dtype).view(shape)
        self._unreserved = self._unreserved[-(-nbytes // ALIGNMENT) * ALIGNMENT :]
        return tensor

    def keep(self, values: NDArray[Any] | Tensor) -> Tensor:
        """Return a contiguous copy of a weight, which lasts as long as the model."""
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
        return self.reserve(*tensor.shape, dtype=tensor.dtype).copy_(tensor.contiguous())

    def claim_working_memory(self) -> None:
        """Leave the working memory in torch's cache as one free block, for passes to cut up.

        torch splits its blocks but never joins two. A tensor that grows from pass to pass would
        otherwise take a new block at each size, and the old ones would pile up far past the plan.
        """
        if self.has_working_memory:
            return
        self.has_working_memory = True
        # This makes the thread's cuBLAS workspace, which torch keeps. Made during the pass, that
        # would be cut from the block, and torch releases only blocks that are wholly free.
        with torch.cuda.device(self.index):
            current_blas_handle: Any = torch.cuda.current_blas_handle
            current_blas_handle()
        block_bytes = _working_bytes(self.index) // _ALLOCATION_STEP * _ALLOCATION_STEP
        with suppress(torch.cuda.OutOfMemoryError):  # a short pass may still fit
            self.empty(block_bytes, dtype=torch.uint8)

    def make(self, kind: str, *arguments: Any) -> int:
        """Call exllamav2's `make_<kind>`, keep its arguments alive, and return the handle."""
        handle: int = getattr(kernels, f"make_{kind}")(*arguments)
        self._native.append((getattr(kernels, f"free_{kind}"), handle, arguments))
        return handle

    def free(self) -> None:
        """Free the native objects, which no garbage collector would."""
        _in_use.discard(self)
        while self._native:
            free, handle, _ = self._native.pop()
            free(handle)


def spare_bytes(index: int) -> int:
    """Return what a GPU has free, less what the open models' passes will still need of it."""
    with _one_at_a_time:
        free = torch.cuda.mem_get_info(index)[0]
        # Passes take what torch has cached before they take more.
        cached = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
        return int(free - max(0, _working_bytes(index) - cached))


def _working_bytes(index: int) -> int:
    """Return what the open models' passes need of a GPU. They run one at a time, and share it."""
    return max((gpu.working_bytes for gpu in _in_use if gpu.index == index), default=0)


def release_cached_memory() -> None:
    """Return torch's free blocks to the driver, which must not happen during a capture."""
    with _one_at_a_time:
        torch.cuda.empty_cache()
        for gpu in _in_use:
            gpu.has_working_memory = False


@cache
def stream_of(index: int) -> Any:
    """Return exlkit's stream on a GPU. It is not the default one, which cannot capture graphs."""
    stream_type: Any = torch.cuda.Stream
    return stream_type(torch.device("cuda", index), priority=-1)


@contextmanager
def working_on(indexes: Sequence[int]) -> Iterator[None]:
    """Queue this thread's work on exlkit's streams, and wait for all of it at the end."""
    with _one_at_a_time, torch.inference_mode(), ExitStack() as stack:
        # A thread starts on GPU 0, and would open a CUDA context there even if that one is skipped.
        stack.enter_context(torch.cuda.device(indexes[0]))
        for index in indexes:
            stream = stream_of(index)
            stack.enter_context(torch.cuda.stream(stream))
            stack.callback(stream.synchronize)
        yield


def move(tensor: Tensor, gpu: Gpu) -> Tensor:
    """Return a tensor on another GPU. Some drivers copy nothing between GPUs, and do not say so."""
    if tensor.device == gpu.device:
        return tensor
    if not compat.test_gpu_peer_copy(tensor.device, gpu.device):
        tensor = tensor.cpu()
    return tensor.to(gpu.device, non_blocking=True)


def gather(parts: Sequence[Tensor], gpu: Gpu) -> Tensor:
    """Return, on one GPU, the columns that several GPUs computed."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat([move(part, gpu) for part in parts], dim=1)


def all_gather(parts: Sequence[Tensor], gpus: Sequence[Gpu]) -> list[Tensor]:
    """Return all the columns on each GPU.

    A copy waits for the work queued on both its GPUs, so all copies are queued before more work is.
    """
    return [gather(parts, gpu) for gpu in gpus]
