"""GLM-4, which is Llama with norms on each block's output, and interleaved RoPE on half a head."""

from dataclasses import replace

from exlkit.families import llama, parts
from exlkit.families.decoder import Decoder, Layer, layer_prefix
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def read_layer(config: JsonObject, index: int) -> Layer:
    prefix = layer_prefix(index)
    attention = replace(parts.attention(config, index), interleaved_rope=True)
    return replace(
        llama.layer(config, index, attention, parts.fused_mlp(config, index)),
        attention_output_norm=parts.rms_norm(config, f"{prefix}.post_self_attn_layernorm"),
        mlp_output_norm=parts.rms_norm(config, f"{prefix}.post_mlp_layernorm"),
    )


def describe(config: JsonObject) -> Decoder:
    return parts.read_decoder(config, read_layer)


FAMILY = Family(
    model_type="glm4",
    class_names=("Glm4ForCausalLM",),
    defaults={
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1.5625e-7,
    },
    describe=describe,
)
