"""Builds an exllamav2 model with exlkit's config, placement and RoPE tables."""

import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import exllamav2
import numpy as np
import torch
from exllamav2.architecture import RopeStyle
from exllamav2.device import ExLlamaV2DeviceContext, set_device_streams
from numpy.typing import NDArray

from exlkit.backends.exllama.plan import (
    GIB,
    MAX_LOGIT_ROWS,
    GpuShare,
    Planner,
    pass_tokens,
    table_length,
)
from exlkit.backends.exllama.supply import WeightLoader
from exlkit.checkpoint.folder import Checkpoint
from exlkit.util.errors import ExlkitError
from exlkit.util.progress import ShowProgress, tracked

CACHES = {
    16: exllamav2.ExLlamaV2Cache,
    8: exllamav2.ExLlamaV2Cache_Q8,
    6: exllamav2.ExLlamaV2Cache_Q6,
    4: exllamav2.ExLlamaV2Cache_Q4,
}

# What exlkit resolves itself, and exllamav2 would misread or trip over.
_NOT_PASSED_ON = (
    "rope_",
    "partial_rotary",
    "quantization_config",
    "_token_id",
    "original_max",
    "text_config",
)


def build_model(checkpoint: Checkpoint, planner: Planner, context: int, cache_tokens: int) -> Any:
    """Nothing is loaded yet."""
    config = _clean_config(checkpoint)
    config.max_seq_len = table_length(checkpoint, context, cache_tokens)
    config.max_input_len = pass_tokens(cache_tokens)
    config.max_output_len = 2 * MAX_LOGIT_ROWS  # sizes a buffer that forgets the head's padding
    config.max_dq_size = planner.dequantized_size
    model = exllamav2.ExLlamaV2(config)
    if not config.arch.lm.alternating_swa:  # it wires up windows for those models alone
        for layer, window in enumerate(checkpoint.architecture.windows):
            block = next(one for one in model.modules if getattr(one, "layer_idx", None) == layer)
            getattr(block, "attn", block).sliding_window = window or 0
    WeightLoader(checkpoint.weights, planner.formats).attach(model)
    return model


def _clean_config(checkpoint: Checkpoint) -> Any:
    shape = checkpoint.architecture
    given = checkpoint.config.values.items()
    values = {key: value for key, value in given if not any(x in key for x in _NOT_PASSED_ON)}
    values |= {
        "architectures": ["LlamaForCausalLM" if shape.family == "llama" else shape.name],
        "head_dim": shape.head_dim,
        "num_key_value_heads": shape.kv_heads,
        "rms_norm_eps": shape.norm_epsilon,
    }
    config = exllamav2.ExLlamaV2Config()
    with tempfile.TemporaryDirectory(prefix="exlkit-") as folder:  # it reads only from a folder
        Path(folder, "config.json").write_text(json.dumps(values), encoding="utf-8")
        config.model_dir = folder
        try:
            config.prepare(no_tensors=True)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ExlkitError(
                f"exllamav2 cannot read {checkpoint.config.source}: {error}"
            ) from None
    config.checkpoint_fused_mlp = False
    if shape.has_head_norms:  # it gives Qwen3 a LayerNorm there, which subtracts the mean
        config.arch.lm.headnorm = "rmsnorm"
    # Nudged up, because it truncates head_dim times this.
    config.partial_rotary_factor = math.nextafter(checkpoint.rope.dims / shape.head_dim, 2)
    return config


def load_by_layer(model: Any, shares: Sequence[GpuShare], progress: ShowProgress) -> None:
    """Its own placement leaves the cache out, so the modules are placed here."""
    device_of = [share.device for share in shares for _ in range(share.layers)]
    embedding, *modules = model.modules
    embedding.set_device_idx(-1)
    for module in modules:
        layer = getattr(module, "layer_idx", None)
        module.set_device_idx(shares[-1].device if layer is None else device_of[layer])
    model.device_context = [None] * (shares[-1].device + 1)
    for share in shares:
        scratch = max(
            one.scratch_space_fixed() for one in modules if one.device_idx == share.device
        )
        model.device_context[share.device] = ExLlamaV2DeviceContext(model, share.device, scratch)
    set_device_streams()
    for module in tracked(model.modules, "Loading", progress):
        module.load()
    model.set_cache_map()
    model.loaded = True


def load_in_parallel(
    model: Any,
    shares: Sequence[GpuShare],
    cache_tokens: int,
    cache_bits: int,
    progress: ShowProgress,
) -> None:
    budgets = [0.0] * (shares[-1].device + 1)
    for share in shares:
        budgets[share.device] = share.budget_bytes / GIB
    steps = model.load_tp_gen(
        budgets,
        callback_gen=lambda done, total: [done],
        expect_cache_tokens=cache_tokens,
        expect_cache_base=CACHES[cache_bits],
    )
    for _ in tracked(range(len(model.modules) + 2), "Loading", progress):
        next(steps, None)


def write_rope(
    model: Any, frequencies: tuple[NDArray[np.float64], float], first: int, positions: NDArray[Any]
) -> None:
    """Fills table rows from `first` with the angles of `positions`, which is [row, pair or 1].

    In place, since captured CUDA graphs keep the tables' addresses.
    """
    rates, factor = frequencies
    interleaved = model.archparams.rope_style == RopeStyle.GPTJ
    tables = []
    for wave in (np.sin, np.cos):
        half = (factor * wave(positions * rates)).astype(np.float16)
        tables.append(torch.from_numpy(half.repeat(2, axis=1) if interleaved else np.tile(half, 2)))
    set_device_streams()
    for device, unprepared in enumerate(model.device_context):
        if unprepared is not None:
            context = model.get_device_context(device)
            for (theirs,), ours in zip((context.sin, context.cos), tables, strict=True):
                theirs[0, 0, first : first + len(ours)].copy_(ours)
