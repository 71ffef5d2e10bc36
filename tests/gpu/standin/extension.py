"""exllamav2_ext, in torch on the CPU, with the kernels' conventions and their checks.

Where a kernel would read out of bounds or compute the wrong thing in silence, this one asserts.
"""

import itertools
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from standin import flash
from standin.devices import device_of, kernel, unsynchronised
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


free_q_matrix = free_q_attn = free_q_mlp = free_q_moe_mlp = free_tp_context = _free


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


make_q_matrix_split = make_q_matrix


# Single operations


def _norm(x, weight, epsilon):
    assert weight.dtype == torch.half and x.shape[-1] % 2 == 0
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


def _head_norm(x, weight, epsilon, is_rms):
    assert x.shape[-1] % 64 == 0 and x.shape[-1] <= 256 and weight.shape == x.shape[-2:]
    return _norm(x if is_rms else x.float() - x.float().mean(-1, keepdim=True), weight, epsilon)


@kernel
def head_norm(x, weight, bias, output, epsilon, is_rms):
    assert bias.is_meta
    output.copy_(_head_norm(x, weight, epsilon, is_rms))


@kernel
def softcap_(x, cap):
    x.copy_((x.float() / cap).tanh() * cap)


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
    sines, cosines = (table[0, 0, positions, None, left].float() for table in (sin, cos))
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


# The quantised cache. Each 32 values share a scale. The real kernels rotate them first, which
# lowers the error but changes nothing about where things are stored.


def _cache_slots(table, page_size, starts, ends):
    positions = [torch.arange(start, end) for start, end in zip(starts, ends, strict=True)]
    pairs = zip(table.long(), positions, strict=True)
    return torch.cat(
        [pages[own // page_size] * page_size + own % page_size for pages, own in pairs]
    )


@kernel
def fp16_to_q_kv(
    k, k_codes, k_scales, v, v_codes, v_scales, _, __, width, page, lengths, table, bits
):
    assert page and k.shape[-1] % 32 == 0
    slots = _cache_slots(table, page, lengths.tolist(), (lengths + width).tolist())
    for values, codes, scales in ((k, k_codes, k_scales), (v, v_codes, v_scales)):
        is_packed = codes.shape[-1] < values.shape[-1]
        middle, groups = 8 if is_packed else 128, values[0, slots].float().unflatten(-1, (-1, 32))
        scale = groups.abs().amax(-1, keepdim=True) / (middle - 1) + 1e-7
        rounded = ((groups / scale).round() + middle).flatten(-2).to(torch.uint8)
        codes[0, slots] = rounded[..., ::2] | rounded[..., 1::2] << 4 if is_packed else rounded
        scales[0, slots] = scale[..., 0].half()


@kernel
def q_to_fp16_kv(
    k_codes, k, k_scales, v_codes, v, v_scales, _, __, ___, page, lengths, table, bits
):
    slots = _cache_slots(table, page, [0] * len(lengths), lengths.tolist())
    for values, codes, scales in ((k, k_codes, k_scales), (v, v_codes, v_scales)):
        rounded, middle = codes[0, slots], 128
        if codes.shape[-1] < values.shape[-1]:
            rounded, middle = torch.stack([rounded & 15, rounded >> 4], -1).flatten(-2), 8
        values[0, slots] = (rounded.half() - middle) * scales[0, slots].repeat_interleave(32, -1)


# Tensor parallelism. Between blocks the hidden state is in the first pinned buffer.


def make_tp_context(kv, inner, vocab, hidden, queries, pinned, streams):
    return _register(SimpleNamespace(pinned=pinned))


@_on_host
def tp_broadcast(context, buffer, source, kind, targets, dim, device):
    for target in targets:
        target.copy_(source)


@_on_host
def tp_gather(context, buffer, parts, kind, targets, target_kind, dim, device):
    whole = torch.cat(parts, -1).view(-1)
    handles[context].pinned[buffer][: len(whole)] = whole


def rms_norm_tp(inputs, weights, outputs, epsilon, context):
    for arguments in zip(inputs, weights, outputs, strict=True):
        rms_norm(*arguments, epsilon)


def gemm_half_q_half_tp(inputs, matrices, outputs, force_cuda, context, device):
    for arguments in zip(inputs, matrices, outputs, strict=True):
        gemm_half_q_half(*arguments, force_cuda)


def _finish_tp(context, x, parts, matrices):
    output = x + torch.cat([_product(matrix, torch.cat(parts, -1)) for matrix in matrices], -1)
    unsynchronised.update(handles[matrix].pointers.device for matrix in matrices)
    handles[context].pinned[0][: output.numel()] = output.view(-1)


@_on_host
def tp_attn_forward_paged_(context, x, *arguments):
    """As the real one: no head norms, no window, and whole heads rotate."""
    temp, (k_caches, v_caches, norms, epsilon, *rest) = arguments[0], arguments[7:]
    qs, ks, vs, os, dim, style, batch, length, sin, cos, starts, tables, scale = rest
    assert len(x) <= len(temp[0]) and x.shape[1] == temp[0].shape[1]
    parts = []
    for i, norm in enumerate(norms):
        device, normed = device_of(norm), _norm(x, norm, epsilon).half()
        q, k, v = (_product(one[i], normed).view(batch, length, -1, dim) for one in (qs, ks, vs))
        for values in (q, k):
            _rotate(values, sin[device], cos[device], 0, starts[i], style == _NEOX, dim)
        assert {device_of(one) for one in (k_caches[i], starts[i], tables[i], sin[device])} == {
            device
        }
        caches = k_caches[i], v_caches[i]
        attended = flash.paged(q, *caches, k, v, starts[i], tables[i], scale, (-1, -1), 0)
        parts.append(attended.view(len(x), -1))
    _finish_tp(context, x, parts, os)


@_on_host
def tp_mlp_forward_(context, x, *arguments):
    norms, epsilon, gates, ups, downs, gelu = arguments[6:]
    each = zip(norms, gates, ups, strict=True)
    parts = [_gated(_norm(x, norm, epsilon).half(), gate, up, gelu) for norm, gate, up in each]
    _finish_tp(context, x, parts, downs)


# Enough of the sampler for its own generator to run as the benchmark's peer.


@_on_host
def sample_basic(logits, *arguments):
    arguments[8].copy_(logits.argmax(-1).view(arguments[8].shape))
    return []
