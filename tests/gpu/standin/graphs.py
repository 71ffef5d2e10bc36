"""torch's CUDA graphs on the pretend devices.

A capture leaves memory as it was, and refuses work that involves the host. A replay repeats the
calls on the same memory with the same arguments, and fails if any of that memory has been freed.
"""

import weakref
from dataclasses import dataclass
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from standin import devices

_WAIT_FOR_THE_DEVICE = ("cpu", "item", "tolist", "__bool__", "nonzero")


@dataclass(frozen=True)
class _Address:
    """Where a tensor was: in a storage from outside, or in the nth that the graph made itself."""

    storage: weakref.ref | int
    dtype: torch.dtype
    layout: tuple


class _Recorder(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), keywords=None):
        return devices.capturable(function)(*arguments, **(keywords or {}))


class CUDAGraph:
    def __init__(self):
        self._calls = []

    def register_generator_state(self, generator):
        pass

    def capture_begin(self, pool, capture_error_mode):
        self._made, self._saved = [], {}
        self._mode = _Recorder().__enter__()
        devices.capturing.graph = self

    def capture_end(self):
        devices.capturing.graph = None
        self._mode.__exit__(None, None, None)
        for storage, contents in self._saved.items():
            storage.copy_(contents)
        del self._made, self._saved

    def record(self, function, arguments, keywords):
        name = getattr(function, "__name__", "")
        if name in _WAIT_FOR_THE_DEVICE:
            raise RuntimeError(f"CUDA error: {name} is not permitted when a stream is capturing")
        addresses = tree_map(self._address_of, (arguments, keywords))
        result = function(*arguments, **keywords)
        self._made += _new_storages(result, [*self._made, *self._saved])
        self._calls.append((function, addresses))
        return result

    def replay(self):
        calls_by_the_host = devices.calls.copy()
        made = []
        for function, addresses in self._calls:
            arguments, keywords = tree_map(partial(_tensor_at, made=made), addresses)
            result = function(*arguments, **keywords)
            made += _new_storages(result, [*made, *_storages_in((arguments, keywords))])
        devices.calls.clear()
        devices.calls.update(calls_by_the_host, replay=1)

    def _address_of(self, value):
        for storage in _storages_in(value):
            assert hasattr(storage, "pretend"), "a graph was given host memory"
            with torch._C.DisableTorchFunction():
                layout = value.storage_offset(), value.size(), value.stride()
                if storage in self._made:
                    return _Address(self._made.index(storage), value.dtype, layout)
                self._saved.setdefault(storage, storage.clone())
                return _Address(weakref.ref(storage), value.dtype, layout)
        return value


def _storages_in(values):
    with torch._C.DisableTorchFunction():
        tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
        return [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]


def _new_storages(result, known):
    return [storage for storage in _storages_in(result) if storage not in known]


def _tensor_at(value, made):
    if not isinstance(value, _Address):
        return value
    storage = made[value.storage] if isinstance(value.storage, int) else value.storage()
    assert storage is not None, "a graph was replayed on memory that has been freed"
    with torch._C.DisableTorchFunction():
        return torch.empty(0, dtype=value.dtype).set_(storage, *value.layout)


def install():
    torch.cuda.CUDAGraph = CUDAGraph
    torch.cuda.graph_pool_handle = object
    torch.cuda.default_generators = (None,) * devices.COUNT
