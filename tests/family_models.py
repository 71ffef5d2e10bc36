"""Tiny models of each family: the stored checkpoints, and configs for transformers to build."""

import numpy as np
import torch
from helpers import ROOT, edit_json, edit_tensors, read_json, write_json
from safetensors.numpy import load_file, save_file

STORED = ROOT / "tests/data/families"
STORED_MODELS = sorted(path.parent.name for path in STORED.glob("*/config.json"))
STORED_ADAPTERS = sorted(path.parent.name for path in STORED.glob("*/adapter_config.json"))
# Phi-3's `.expected` is of LongRoPE's long factors, which a context beyond 32 tokens selects.
STORED_CONTEXT = 256


def stored_expected(name, suffix="expected"):
    """Return the ids and transformers' logits for a stored model or adapter."""
    tensors = load_file(STORED / f"{name}.{suffix}.safetensors")
    return tensors["input_ids"].tolist(), tensors["logits"]


def write_adapter(folder, model, rank=4):
    """Save a random adapter for every linear in a transformers model's layers, and merge it in."""
    random = np.random.default_rng(0)
    tensors = {}
    for name, module in model.named_modules():
        is_gate = name.endswith((".gate", "_gate"))
        if isinstance(module, torch.nn.Linear) and ".layers." in name and not is_gate:
            a = random.normal(0, 0.1, (rank, module.in_features)).astype(np.float32)
            b = random.normal(0, 0.1, (module.out_features, rank)).astype(np.float32)
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
            module.weight.data += torch.from_numpy(2 * b @ a)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    write_json(folder / "adapter_config.json", {"r": rank, "lora_alpha": 2 * rank})
    return folder


def _longrope(pairs):
    return {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": np.linspace(1, 1.5, pairs).tolist(),
        "long_factor": np.linspace(1, 6, pairs).tolist(),
    }


def _gemma3_ropes():
    return {
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
    }


_WIDE_HEADS = {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
_ODD_WIDTH = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 2}
_GEMMA2 = {"sliding_window": 8, "query_pre_attn_scalar": 12, "final_logit_softcapping": 2.0}
_GRANITE = {
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.4,
    "logits_scaling": 3.0,
}
_PHI3 = {"pad_token_id": 0, "original_max_position_embeddings": 32}
_QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}

# For each family, two sets of keywords for `reference.build`. Every constant is far from Llama's,
# so that leaving any one out shows in the logits.
BUILT_MODELS = {
    "gemma": {"model_type": "gemma", "head_dim": 32},
    "gemma, heads of 256": {"model_type": "gemma", **_WIDE_HEADS},
    "gemma2": {"model_type": "gemma2", "head_dim": 32, "attn_logit_softcapping": 2.0, **_GEMMA2},
    "gemma2, heads of 256": {
        "model_type": "gemma2",
        "attn_logit_softcapping": 5.0,
        **_GEMMA2,
        **_WIDE_HEADS,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "head_dim": 32,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": _gemma3_ropes(),
        **_GEMMA2,
    },
    "gemma3, heads of 256": {
        "model_type": "gemma3_text",
        "layer_types": ["full_attention", "sliding_attention"],
        "rope_parameters": _gemma3_ropes(),
        **_GEMMA2,
        **_WIDE_HEADS,
        "query_pre_attn_scalar": 100,
    },
    "phi3": {"model_type": "phi3", "rope_parameters": _longrope(16), "sliding_window": 20, **_PHI3},
    "phi3, 96 wide": {
        "model_type": "phi3",
        "rope_parameters": _longrope(18) | {"partial_rotary_factor": 0.75},
        **_PHI3,
        **_ODD_WIDTH,
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 8},
    "mixtral, 96 wide": {"model_type": "mixtral", "num_local_experts": 8, **_ODD_WIDTH},
    "qwen2_moe": {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 128, **_QWEN_MOE},
    "qwen2_moe, 96 wide": {
        "model_type": "qwen2_moe",
        "shared_expert_intermediate_size": 160,
        "mlp_only_layers": [0],
        "norm_topk_prob": True,
        "use_sliding_window": True,
        "sliding_window": 8,
        **_QWEN_MOE,
        **_ODD_WIDTH,
    },
    "qwen3_moe": {"model_type": "qwen3_moe", "norm_topk_prob": True, **_QWEN_MOE},
    "qwen3_moe, heads of 256": {
        "model_type": "qwen3_moe",
        "decoder_sparse_step": 2,
        **_QWEN_MOE,
        **_WIDE_HEADS,
    },
    "cohere": {"model_type": "cohere", "use_qk_norm": True},
    "cohere, 96 wide": {"model_type": "cohere", "logit_scale": 0.3, **_ODD_WIDTH},
    "cohere2": {
        "model_type": "cohere2",
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "cohere2, 96 wide": {
        "model_type": "cohere2",
        "sliding_window": 8,
        "layer_types": ["full_attention", "sliding_attention"],
        **_ODD_WIDTH,
    },
    "glm4": {"model_type": "glm4", "head_dim": 32, "pad_token_id": 0},
    "glm4, heads of 256": {"model_type": "glm4", "pad_token_id": 0, **_WIDE_HEADS},
    "granite": {"model_type": "granite", **_GRANITE},
    "granite, 96 wide": {"model_type": "granite", "mlp_bias": True, **_GRANITE, **_ODD_WIDTH},
    "starcoder2": {"model_type": "starcoder2", "sliding_window": 8},
    "starcoder2, 96 wide": {"model_type": "starcoder2", **_ODD_WIDTH},
}


WRAPPERS = {
    "gemma3": ("Gemma3ForConditionalGeneration", BUILT_MODELS["gemma3"]),
    "mistral3": ("Mistral3ForConditionalGeneration", {"model_type": "mistral", "head_dim": 64}),
}
PREFIXES = {
    "transformers 4": ("language_model.model.", "language_model.lm_head."),
    "transformers 5": ("model.language_model.", "lm_head."),
}


def rename(tensors, old, new):
    for name in [name for name in tensors if old in name]:
        tensors[name.replace(old, new)] = tensors.pop(name)


def wrap_text_model(folder, model_type, prefixes):
    """Rewrite a saved text model as the inner part of a model that takes images."""
    class_name, _ = WRAPPERS[model_type]
    text_config = read_json(folder / "config.json")
    (folder / "config.json").unlink()
    edit_json(
        folder / "config.json",
        architectures=[class_name],
        model_type=model_type,
        text_config=text_config,
        vision_config={},
        rope_parameters={"rope_type": "default", "rope_theta": 123.0},  # GPTQModel's stray one
    )

    def nest(tensors):
        body_prefix, head_prefix = PREFIXES[prefixes]
        rename(tensors, "model.", body_prefix)
        rename(tensors, "lm_head.", head_prefix)
        tensors["vision_tower.patch.weight"] = np.ones((8, 8), np.float16)

    edit_tensors(folder, nest)
