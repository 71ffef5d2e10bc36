"""exllamav2_ext, in torch on the CPU, with the kernels' conventions and their checks.

Where a kernel would read out of bounds or compute the wrong thing in silence, this one asserts.
It has only what the long tests of the engine and the memory plan need. Tests of anything else, such
as quantised caches, experts, adapters or fused tensor parallelism, run on the real kernels alone.
"""

import itertools
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from standin.devices import device_of, kernel
from standin.matrices import Matrix, Pointers, fields

handles = {}
slow_prompt_passes = []  # matrices whose prompts did not fit the buffer for dequantising
_numbers = itertools.count(1)
_NEOX = 2


def _register(native):
    handles[handle := next(_numbers)] = native
    return handle


def _free(handle):
    del handles[handle]


free_q_matrix = free_q_attn = free_q_mlp = _free
q_attn_set_loras = q_mlp_set_loras = None


def _on_host(function):
    def call(*arguments):
        with torch._C.DisableTorchFunction():
            return function(*arguments)

    return call


# Loading


@_on_host
def stloader_read(file, offset, size, target):
    target.view(-1).view(torch.uint8).copy_(
        torch.from_numpy(np.fromfile(file, np.uint8, size, offset=offset))
    )


@_on_host
def make_group_map(groups, rows):
    assert device_of(groups) is None
    table = groups.tolist()
    sizes = np.diff([*table[1::2], rows]) * 32 // table[0::2]
    pairs = [(group, size - row) for group, size in enumerate(sizes) for row in range(size)]
    return torch.tensor(pairs, dtype=torch.int16).view(-1)


@_on_host
def tensor_remap(words, index):
    assert device_of(words) is None and index.dtype == torch.int32 and len(index) == words.shape[1]
    words.copy_(words[:, index.long()])


@_on_host
def tensor_remap_4bit(words, index):
    assert device_of(words) is None and len(index) == 8 * words.shape[1]
    codes = fields(words.numpy().T, 4).T[:, index.numpy()].reshape(len(words), -1, 8)
    words.copy_(
        torch.from_numpy((codes << 4 * np.arange(8)).sum(-1).astype(np.uint32).view(np.int32))
    )


@_on_host
def make_q_matrix(*arguments):
    return _register(Matrix(*arguments))


# Single operations


def _norm(x, weight, epsilon):
    assert weight.dtype == torch.half and x.shape[-1] % 2 == 0
    if x.dtype == torch.half:  # the kernels clamp with fminf, which also turns NaN into 65504
        x = x.nan_to_num(nan=65504)
    return functional.rms_norm(x.float(), x.shape[-1:], eps=epsilon) * weight


def _product(handle, rows):
    matrix = handles[handle]
    if (
        rows.numel() > 32 * matrix.height
        and matrix.height > matrix.most_dequantized_rows // 128 * 128
    ):
        slow_prompt_passes.append((matrix.height, matrix.width))
    return matrix(rows)


@kernel
def rms_norm(x, weight, output, epsilon):
    output.copy_(_norm(x, weight, epsilon))


@kernel
def layer_norm(x, weight, bias, output, epsilon):
    normed = functional.layer_norm(x.nan_to_num(nan=65504).float(), x.shape[-1:], eps=epsilon)
    output.copy_(normed * weight if bias.is_meta else normed * weight + bias)


def _head_norm(x, weight, epsilon, is_rms):
    assert x.shape[-1] % 64 == 0 and x.shape[-1] <= 256 and weight.shape == x.shape[-2:]
    return _norm(x if is_rms else x.float() - x.float().mean(-1, keepdim=True), weight, epsilon)


@kernel
def head_norm(x, weight, bias, output, epsilon, is_rms):
    assert bias.is_meta
    output.copy_(_head_norm(x, weight, epsilon, is_rms))


@kernel
def gemm_half_q_half(rows, handle, output, force_cuda):
    handles[handle].pointers.check(rows)
    if rows.shape[1] != handles[handle].height or output.shape[1] != handles[handle].width:
        raise RuntimeError("a and b have incompatible shapes")
    output.copy_(_product(handle, rows))


def _rotate(x, sin, cos, past, offsets, neox, size):
    """x is [batch, length, heads, dim]."""
    assert (
        x.dtype == sin.dtype == cos.dtype == torch.half and sin.shape[-1] == size and size % 4 == 0
    )
    if not offsets.is_meta and offsets.dtype != torch.int32:
        raise RuntimeError("offsets is incorrect datatype, must be kInt")
    starts = torch.zeros(len(x)).long() if offsets.is_meta else offsets.long()
    positions = (past + starts[:, None] + torch.arange(x.shape[1])).clamp(min=0)
    left, right = (slice(0, size // 2), slice(size // 2, size))
    if not neox:
        left, right = slice(0, size, 2), slice(1, size, 2)
    sines, cosines = (table.view(-1, size)[positions, None, left].float() for table in (sin, cos))
    first, second = x[..., left].float(), x[..., right].float()
    x[..., left], x[..., right] = first * cosines - second * sines, second * cosines + first * sines


@kernel
def rope_(x, sin, cos, past, heads, dim, offsets, neox):
    _rotate(x.view(len(x), -1, heads, dim), sin, cos, past, offsets, neox, cos.shape[-1])


# Fused blocks


def _block(names, values):
    block = SimpleNamespace(**dict(zip(names.split(), values, strict=True)))
    assert block.is_rms and block.norm_bias.is_meta
    block.pointers = Pointers(*(one for one in values if isinstance(one, torch.Tensor)))
    # Copies, so that holding them here keeps no device memory alive.
    for name, value in vars(block).items():
        if isinstance(value, torch.Tensor) and not value.is_meta:
            setattr(block, name, value.numel() if name.startswith("temp") else value.clone())
    return _register(block)


def _enter(handle, x, *matrices):
    block = handles[handle]
    for owner in (block, *(handles[getattr(block, name)] for name in matrices)):
        owner.pointers.check(x)
    assert x.dtype == (torch.float if block.residual_fp32 else torch.half)
    assert x.numel() // x.shape[-1] <= block.max_rows and x.numel() <= block.temp_state
    return block


def _add_back(block, x, output):
    assert block.has_residual
    if not block.post_norm.is_meta:
        output = _norm(output, block.post_norm, block.epsilon)
    x += output.view(x.shape)


@_on_host
def make_q_attn(*values):
    return _block(
        "norm norm_bias is_rms head_is_rms epsilon q k v o temp_state temp_dq max_rows hidden "
        "heads kv_heads dim max_length has_residual rope_style rope_size q_norm k_norm post_norm "
        "post_bias residual_fp32 graphs",
        values,
    )


@kernel
def q_attn_forward_1(handle, x, batch, length, past, offsets, q, k, v, sin, cos, loras, temp):
    block = _enter(handle, x, "q", "k", "v")
    normed = _norm(x, block.norm, block.epsilon).half()
    for name, target in {"q": q, "k": k, "v": v}.items():
        values = _product(getattr(block, name), normed).view(batch, length, -1, block.dim)
        if name != "v":
            if not (weight := getattr(block, f"{name}_norm")).is_meta:
                values = _head_norm(values, weight, block.epsilon, block.head_is_rms).half()
            _rotate(values, sin, cos, past, offsets, block.rope_style == _NEOX, block.rope_size)
        target.view(-1).copy_(values.view(-1))


@kernel
def q_attn_forward_2(handle, x, attended, batch, length, loras, temp):
    block = _enter(handle, x, "o")
    _add_back(block, x, _product(block.o, attended))


@_on_host
def make_q_mlp(*values):
    return _block(
        "norm norm_bias is_rms epsilon gate up down temp_state temp_a temp_b temp_dq max_rows gelu "
        "has_residual post_norm post_bias residual_fp32 graphs",
        values,
    )


def _gated(normed, gate, up, gelu):
    assert handles[up].width % 64 == 0, "the activation's grid rounds down"
    gates = _product(gate, normed).float()
    active = functional.gelu(gates, approximate="tanh") if gelu else functional.silu(gates)
    return (active * _product(up, normed)).half()


@kernel
def q_mlp_forward_(handle, x, loras, temp):
    block = _enter(handle, x, "gate", "up", "down")
    inner = _gated(_norm(x, block.norm, block.epsilon).half(), block.gate, block.up, block.gelu)
    assert inner.numel() <= min(block.temp_a, block.temp_b)
    _add_back(block, x, _product(block.down, inner))


# Enough of the sampler for its own generator to run as the benchmark's peer.


@_on_host
def sample_basic(logits, *arguments):
    arguments[8].copy_(logits.argmax(-1).view(arguments[8].shape))
    return []
