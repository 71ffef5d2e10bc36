"""Quantised matrices as exllamav2's kernels read them. It shares no code with exlkit's readers."""

import weakref

import numpy as np
import torch

from standin.devices import device_of


class Pointers:
    """Native objects keep addresses, not tensors. Using one that has been freed is a fault."""

    def __init__(self, *tensors):
        present = [one for one in tensors if not one.is_meta and one.numel()]
        (self.device,) = {device_of(one) for one in present}
        assert self.device is not None and all(one.is_contiguous() for one in present)
        self._storages = [weakref.ref(one.untyped_storage()) for one in present]

    def check(self, tensor):
        assert all(storage() is not None for storage in self._storages), "dangling pointer"
        assert device_of(tensor) == self.device


def fields(words, bits):
    """Each column is one bit stream."""
    stream = np.unpackbits(np.ascontiguousarray(words.T).view(np.uint8), axis=1, bitorder="little")
    return (stream.reshape(len(stream), -1, bits) @ (1 << np.arange(bits))).T


def _exl2(words, perm, scale_codes, scale_max, groups, group_map):
    assert words.shape[1] == 8 * scale_codes.shape[1] and len(scale_max) == len(scale_codes)
    widths, ends = groups[0::2], [*groups[3::2], len(words)]
    assert (np.diff(widths) <= 0).all(), "the kernels take the widths in falling order"
    scales = (fields(scale_codes.T, 4).T + 1).astype(np.float16) ** 2 * scale_max[:, None]
    parts = [
        (fields(words[start:end], bits) - 2 ** (bits - 1)).astype(np.float16) * scale
        for bits, start, end, scale in zip(widths.tolist(), groups[1::2], ends, scales, strict=True)
    ]
    assert all(len(part) % 32 == 0 for part in parts)
    stored = np.concatenate(parts)
    assert len(stored) == len(group_map) // 2
    return stored if perm is None else stored[np.argsort(perm.view(np.uint16))]


def _gptq(words, perm, zeros, scales, g_idx):
    """Always 4 bits, with 1 added to each zero point and the group size guessed."""
    if words.shape[1] != 8 * zeros.shape[1] or words.shape[1] != scales.shape[1]:
        raise RuntimeError("q_weight and gptq_qzeros have incompatible shapes")
    height, size = 8 * len(words), 1
    while size * len(zeros) < height:
        size *= 2
    assert size >= 32, "the kernel looks for the next group only every 32 rows"
    order = np.arange(height) if g_idx is None else np.argsort(g_idx, kind="stable")
    group = np.argsort(order) // size
    codes = fields(words, 4) - fields(zeros.T, 4).T[group] - 1
    stored = codes.astype(np.float16) * scales[group]
    # Given g_idx, it sorts the rows and writes `perm`. Otherwise `perm` says how they were sorted.
    if perm is None or g_idx is not None:
        return stored
    return stored[np.argsort(perm.view(np.uint16))]


class Matrix:
    def __init__(self, *tensors):
        *tensors, dequantized, self.most_dequantized_rows = tensors
        int32, int16, half = torch.int32, torch.int16, torch.half
        types = [int32, int16, int16, int32, half, int16, int16, int32, half, int32, half]
        for tensor, dtype in zip(tensors, types, strict=True):
            if not tensor.is_meta and tensor.dtype != dtype:
                raise RuntimeError(f"a tensor is {tensor.dtype}, and must be {dtype}")
        assert device_of(tensors[9]) is None, "g_idx is read on the host"
        self.pointers = Pointers(*tensors[:9], tensors[10], dequantized)
        arrays = [None if tensor.is_meta else tensor.numpy() for tensor in tensors]
        words, perm, _, scale_codes, scale_max, groups, group_map, zeros, scales, g_idx, bias = (
            arrays
        )
        if scale_codes is None:
            weight = _gptq(words, perm, zeros, scales, g_idx)
        else:
            weight = _exl2(words, perm, scale_codes, scale_max, groups, group_map)
        self.height, self.width = weight.shape
        assert self.height % 32 == 0 and self.width % 32 == 0
        if bias is not None and len(bias) != self.width:
            raise RuntimeError("q_weight and bias have incompatible shapes")
        needed = self.width * min(self.most_dequantized_rows, self.height)
        if not dequantized.is_meta and len(dequantized) < needed:
            raise RuntimeError("Insufficient size of temp_dq buffer")
        self._weight = torch.from_numpy(weight).float()
        self._bias = 0 if bias is None else torch.from_numpy(bias).float()

    def __call__(self, rows):
        assert rows.dtype == torch.half
        return (rows.reshape(-1, self.height).float() @ self._weight + self._bias).half()
