"""Puts the compiled extension in place of the stand-in, behind the same pretend devices."""

import collections
import contextlib
import ctypes
import importlib.util
import sys
import types
import weakref

import torch
from standin import devices
from standin.extension import handles

_runtime = None  # the shim's C functions


def counts():
    """Return the number of launches by call site, and the graphs' captures, updates and replays."""
    lines = _runtime.cpu_cuda_counts().decode().splitlines() if _runtime else []
    pairs = (line.split(" ", 1) for line in lines)
    return collections.Counter({name: int(count) for count, name in pairs})


def install(path):
    """Call it after `standin.install`, and before exllamav2 is imported."""
    global _runtime

    _runtime = ctypes.PyDLL(path)
    _runtime.cpu_cuda_counts.restype = ctypes.c_char_p
    spec = importlib.util.spec_from_file_location("exllamav2_ext", path)
    spec.loader.exec_module(native := importlib.util.module_from_spec(spec))
    extension = sys.modules["exllamav2_ext"] = types.ModuleType("exllamav2_ext")
    for name, function in vars(native).items():
        if isinstance(function, types.BuiltinFunctionType):
            setattr(extension, name, _wrapped(function))
    _report_allocations()
    _track_streams()
    # This fills torch.empty with NaN, which shows any use of memory that was never written.
    torch._C._set_deterministic_algorithms(True, warn_only=True)


def _wrapped(function):
    """Keeps the stand-in's accounts of handles and of devices with work outstanding."""
    name = function.__name__

    def call(*arguments):
        devices.calls[name] += 1
        with torch._C.DisableTorchFunction():
            for tensor in devices._tensors_in(arguments):
                if (device := devices.device_of(tensor)) is not None:
                    assert tensor.is_contiguous(), f"{name} ignores strides"
                    devices.unsynchronised.add(device)
            if name.startswith("free_"):
                del handles[arguments[0]]
            result = function(*arguments)
        if name.startswith("make_") and isinstance(result, int):
            handles[result] = name
        return result

    return devices.capturable(call)


def _report_allocations():
    """So that each launch, and each replay of a graph, can check its pointers."""
    claim = devices._claim

    def claim_and_report(tensor, device):
        is_new = devices.device_of(tensor) is None
        claim(tensor, device)
        if is_new and devices.device_of(tensor) is not None:
            _report(tensor.untyped_storage())
        return tensor

    devices._claim = claim_and_report


def _report(storage):
    start = ctypes.c_void_p(storage.data_ptr())
    _runtime.cpu_cuda_allocated(start, ctypes.c_size_t(storage.nbytes()), storage.pretend)
    weakref.finalize(storage, _runtime.cpu_cuda_freed, start)


def _track_streams():
    """Each thread has a current device, and a current stream on each device, as in torch."""

    class Stream:
        def __init__(self, device, priority=0):
            self.index = devices._index(device)
            self.cuda_stream = self.index + 1

        def synchronize(self):
            torch.cuda.synchronize(self.index)

    def set_device(device):
        _runtime.cpu_cuda_set_device(devices._index(device))

    def set_stream(stream):
        set_device(stream.index)
        _runtime.cpu_cuda_set_stream(stream.index, stream.cuda_stream)

    @contextlib.contextmanager
    def on_device(device):
        with contextlib.ExitStack() as restore:
            restore.callback(set_device, _runtime.cpu_cuda_get_device())
            set_device(device)
            yield

    @contextlib.contextmanager
    def on_stream(stream):
        with on_device(stream.index), contextlib.ExitStack() as restore:
            previous = _runtime.cpu_cuda_get_stream(stream.index)
            restore.callback(_runtime.cpu_cuda_set_stream, stream.index, previous)
            set_stream(stream)
            yield

    torch.cuda.Stream, torch.cuda.set_stream, torch.cuda.stream = Stream, set_stream, on_stream
    torch.cuda.set_device, torch.cuda.device = set_device, on_device
    torch.cuda.current_device = _runtime.cpu_cuda_get_device
