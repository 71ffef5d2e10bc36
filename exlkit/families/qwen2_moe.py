"""Qwen2-MoE and Qwen1.5-MoE, which are Qwen2 with routed experts and one shared expert."""

from dataclasses import replace

from exlkit.families import llama, parts, qwen2
from exlkit.families.decoder import Decoder, Experts, Layer, Mlp, Projection, layer_prefix
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def routed_mlp(config: JsonObject, index: int, default_count: int) -> Mlp | Experts:
    """Describe a layer's routed experts, or its plain MLP where the config keeps it dense."""
    is_sparse_step = (index + 1) % config.get_int("decoder_sparse_step", 1) == 0
    if index in config.get_list("mlp_only_layers") or not is_sparse_step:
        return parts.dense_mlp(config, index)
    prefix = f"{layer_prefix(index)}.mlp"
    count, top_k = parts.read_expert_counts(config, default_count)
    width = config.get_int("moe_intermediate_size")
    activation = parts.require_activation(config, "hidden_act", "silu")
    return Experts(
        router=Projection(f"{prefix}.gate", count, config.get_int("hidden_size")),
        experts=tuple(
            parts.gated_mlp(config, f"{prefix}.experts.{number}", width, activation)
            for number in range(count)
        ),
        top_k=top_k,
        renormalize=config.get_bool("norm_topk_prob", False),
    )


def read_layer(config: JsonObject, index: int) -> Layer:
    # Unlike in Qwen2, the layers that slide are the even ones among the first.
    slides = index % 2 == 0 and not qwen2.is_later_layer(config, index)
    mlp = routed_mlp(config, index, default_count=60)
    if isinstance(mlp, Experts):
        name = f"{layer_prefix(index)}.mlp.shared_expert"
        width = config.get_int("shared_expert_intermediate_size")
        mlp = replace(
            mlp,
            shared=parts.gated_mlp(config, name, width, "silu"),
            shared_gate=Projection(f"{name}_gate", 1, config.get_int("hidden_size")),
        )
    return llama.layer(config, index, qwen2.attention(config, index, slides=slides), mlp)


def describe(config: JsonObject) -> Decoder:
    return parts.read_decoder(config, read_layer)


FAMILY = Family(
    model_type="qwen2_moe",
    class_names=("Qwen2MoeForCausalLM",),
    defaults={
        "max_position_embeddings": 32768,
        "moe_intermediate_size": 1408,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 16,
        "shared_expert_intermediate_size": 5632,
        "sliding_window": 4096,
    },
    describe=describe,
)
