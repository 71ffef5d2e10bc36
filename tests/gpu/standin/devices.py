"""Two pretend CUDA devices.

Tensors stay on the CPU, and each storage is tagged with the device that it pretends to be on.
Operations that mix devices fail, and tagged bytes count against each device's capacity.
"""

import collections
import contextlib
import functools
import threading
import types
import weakref

import torch
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode

COUNT = 2
capacity = [8 << 30] * COUNT
allocated = [0] * COUNT
peak = [0] * COUNT
capability = [8] * COUNT
unsynchronised = set()  # devices that were given work and not yet waited for
contexts = set()  # devices on which CUDA would have opened a context
calls = collections.Counter()  # of torch's functions and of native ones, by name
pinned = weakref.WeakSet()  # the storages in pinned host memory
capturing = threading.local()  # its `graph` is the one that this thread is capturing

_DEVICE, _IS_CUDA = torch.Tensor.device.__get__, torch.Tensor.is_cuda.__get__
_TAKE_HOST_INDEXES = ("__getitem__", "__setitem__")
_TAKE_ANY_DEVICES = ("_has_compatible_shallow_copy_type", "__set__")  # as in `Module.to`


def device_of(tensor):
    with torch._C.DisableTorchFunction():
        return None if tensor.is_meta else getattr(tensor.untyped_storage(), "pretend", None)


def _claim(tensor, device):
    storage = tensor.untyped_storage()
    if device is None or tensor.is_meta or hasattr(storage, "pretend"):
        return tensor
    nbytes = -(-storage.nbytes() // 512) * 512  # as torch's allocator rounds
    if allocated[device] + nbytes > capacity[device]:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes. GPU")
    storage.pretend = device
    contexts.add(device)
    _count(device, nbytes)
    weakref.finalize(storage, _count, device, -nbytes)
    return tensor


def _count(device, nbytes):
    allocated[device] += nbytes
    peak[device] = max(peak[device], allocated[device])


def _index(device):
    """None for the host."""
    if not isinstance(device, int):
        device = torch.device(device)
        device = (device.index or 0) if device.type == "cuda" else None
    if device is not None and not 0 <= device < COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device


def _tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [] if isinstance(value, CausalBias) else [value]  # which holds no values
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return []
    return [tensor for part in value for tensor in _tensors_in(part)]


def common_device(values, name):
    found = {
        device_of(one)
        for one in _tensors_in(values)
        if not one.is_meta and (one.dim() or device_of(one) is not None)
    }
    if len(found) > 1:
        raise RuntimeError(f"{name} was given tensors on devices {found}")
    return found.pop() if found else None


def _move(tensor, arguments, keywords):
    named = [*arguments, keywords.get("device"), keywords.get("dtype")]
    places = [one for one in named if isinstance(one, str | torch.device) or type(one) is int]
    dtype = next((one for one in named if isinstance(one, torch.dtype)), tensor.dtype)
    source = device_of(tensor)
    target = _index(places[0]) if places else source
    if target is None:
        unsynchronised.discard(source)
    return _claim(tensor.to(dtype, copy=target != source), target)


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), keywords=None):
        keywords, name = dict(keywords or {}), getattr(function, "__name__", "")
        if function is torch.device and arguments and isinstance(arguments[0], int):
            return torch.device("cuda", arguments[0])
        if function in (_DEVICE, _IS_CUDA) and (device := device_of(arguments[0])) is not None:
            return function == _IS_CUDA or torch.device("cuda", device)
        if name in _TAKE_ANY_DEVICES:
            return function(*arguments, **keywords)
        if name in ("to", "cpu"):
            return _move(arguments[0], arguments[1:] if name == "to" else ["cpu"], keywords)
        if name == "numpy" and device_of(arguments[0]) is not None:
            raise TypeError("can't convert a cuda tensor to numpy")
        is_pinned = keywords.pop("pin_memory", False)
        if name == "copy_" or name in _TAKE_HOST_INDEXES:
            device = device_of(arguments[0])
        elif keywords.get("device") is not None and str(keywords["device"]) != "meta":
            device, keywords["device"] = _index(keywords["device"]), "cpu"
        else:
            device = common_device((arguments, keywords), name)
        result = function(*arguments, **keywords)
        if is_pinned:
            pinned.add(result.untyped_storage())
        if device is not None:
            calls[name] += 1
            unsynchronised.add(device)
            for tensor in _tensors_in(result):
                _claim(tensor, device)
        return result


def capturable(function):
    """Work that becomes part of the graph that is being captured, if one is."""

    @functools.wraps(function)
    def call(*arguments, **keywords):
        if graph := getattr(capturing, "graph", None):
            return graph.record(function, arguments, keywords)
        return function(*arguments, **keywords)

    return call


def kernel(function):
    """Native code: it takes bare pointers on one device, and its working memory is not counted."""

    @functools.wraps(function)
    def launch(*arguments, **keywords):
        with torch._C.DisableTorchFunction():
            device = common_device((arguments, keywords), function.__name__)
            assert device is not None, f"{function.__name__} was given host memory"
            assert all(tensor.is_contiguous() for tensor in _tensors_in((arguments, keywords)))
            calls[function.__name__] += 1
            unsynchronised.add(device)
            result = function(*arguments, **keywords)
            return _claim(result, device) if isinstance(result, torch.Tensor) else result

    return capturable(launch)


def _properties(device):
    index = _index(device)
    return types.SimpleNamespace(name="pretend", major=capability[index], minor=0)


def install():
    def synchronize(device=0):
        unsynchronised.discard(_index(device))

    def stream(device, priority):
        return types.SimpleNamespace(cuda_stream=1, synchronize=lambda: synchronize(device))

    def memory_info(device):
        contexts.add(device)
        return capacity[device] - allocated[device], capacity[device]

    def reset_peak(device):
        peak[device] = allocated[device]

    replacements = {
        "is_available": lambda: True,
        "device_count": lambda: COUNT,
        "get_device_properties": _properties,
        "get_device_capability": lambda device: (capability[device], 0),
        "get_device_name": lambda device: "pretend",
        "get_arch_list": lambda: ["sm_70", "sm_80"],
        "mem_get_info": memory_info,
        "memory_allocated": lambda device: allocated[_index(device)],
        "memory_reserved": lambda device: allocated[_index(device)],
        "max_memory_allocated": lambda device: peak[device],
        "reset_peak_memory_stats": reset_peak,
        "synchronize": synchronize,
        "Stream": stream,
    }
    replacements |= dict.fromkeys(["stream", "device"], lambda _: contextlib.nullcontext())
    replacements |= dict.fromkeys(["set_stream", "set_device", "empty_cache"], lambda *_: None)
    replacements["current_blas_handle"] = lambda: 1
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)

    run = threading.Thread.run

    def run_in_mode(thread):  # a mode belongs to one thread
        with _Mode():
            run(thread)

    threading.Thread.run = run_in_mode
    _Mode().__enter__()
