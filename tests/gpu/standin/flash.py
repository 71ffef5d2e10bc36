"""flash-attn's kernels and torch's paged kernel, by the meaning that their docs give them."""

import torch

from standin.devices import capability, capturing, device_of, kernel

__version__ = "2.7.4"

calls = []  # the window of each call


def _attend(q, k, v, scale, window, softcap):
    """One sequence, [length, heads, dim], with the queries aligned to the last keys."""
    k, v = (one.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for one in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores[:, (behind < 0) | ((behind > window[0]) & (window[0] >= 0))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).half()


def paged(q, k_cache, v_cache, k, v, lengths, table, scale, window, softcap):
    size = k_cache.shape[1]
    assert size % 256 == 0 and lengths.dtype == table.dtype == torch.int32
    assert capability[device_of(k_cache)] >= 8, "FlashAttention only supports Ampere GPUs or newer"
    calls.append(window)
    outputs = []
    for row, length in enumerate(lengths.tolist()):
        positions = torch.arange(length + (0 if k is None else k.shape[1]))
        pages, slots = table[row, positions // size].long(), positions % size
        if k is not None:
            k_cache[pages[length:], slots[length:]] = k[row]
            v_cache[pages[length:], slots[length:]] = v[row]
        keys, values = k_cache[pages, slots], v_cache[pages, slots]
        outputs.append(_attend(q[row], keys, values, scale, window, softcap))
    return torch.stack(outputs).contiguous()


@kernel
def flash_attn_with_kvcache(
    *, q, k, v, k_cache, v_cache, cache_seqlens, block_table, causal, softmax_scale, **limits
):
    if __version__ >= "2.8.4" and getattr(capturing, "graph", None):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    assert causal and limits.keys() <= {"window_size", "softcap"}
    window, softcap = limits.get("window_size", (-1, -1)), limits.get("softcap", 0)
    return paged(
        q, k_cache, v_cache, k, v, cache_seqlens, block_table, softmax_scale, window, softcap
    )


def fwd_kvcache(q, k_cache, v_cache, k, v, lengths, *rest):
    """What fused tensor parallelism calls from C++. Before 2.6.1 it took fewer arguments."""
    if __version__ < "2.6.1":
        raise TypeError("fwd_kvcache(): incompatible function arguments")
    table, _, output, scale, _, window, _, softcap = rest[4:12]
    output.copy_(paged(q, k_cache, v_cache, k, v, lengths, table, scale, (window, 0), softcap))


def flash_attn_func(q, k, v, causal, softmax_scale, window_size=(-1, -1), softcap=0.0):
    assert causal
    rows = zip(q, k, v, strict=True)
    attend = kernel(lambda *row: _attend(*row, softmax_scale, window_size, softcap).contiguous())
    return torch.stack([attend(*(one.contiguous() for one in row)) for row in rows])


flash_attn_varlen_func = None


@kernel
def varlen_attn(*arguments, scale, window_size, num_splits, enable_gqa, seqused_k, block_table):
    """torch's own has no CPU kernel."""
    q, keys, values, q_offsets, k_offsets, most_queries, most_keys = arguments
    assert enable_gqa and q_offsets.dtype == k_offsets.dtype == torch.int32
    assert window_size[1] == 0 or most_queries == 1, "it would not be causal"
    is_grouped = window_size == (-1, -1) and q.shape[1] > keys.shape[2]
    assert num_splits == 1 or is_grouped or len(seqused_k) == 1, "some builds mix up the spans"
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert most_queries == q_offsets.diff().max() and most_keys == seqused_k.max()
    spans = zip(q.split(q_offsets.diff().tolist()), seqused_k, block_table, strict=True)
    outputs = [
        paged(rows[None], keys, values, None, None, count[None], table[None], scale, window_size, 0)
        for rows, count, table in spans
    ]
    return torch.cat(outputs, dim=1)[0]
