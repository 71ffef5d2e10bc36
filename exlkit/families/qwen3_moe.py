"""Qwen3-MoE, which has Qwen3's attention and Qwen2-MoE's routed experts."""

from exlkit.families import llama, parts, qwen2_moe, qwen3
from exlkit.families.decoder import Decoder, Layer
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def read_layer(config: JsonObject, index: int) -> Layer:
    attention = qwen3.attention(config, index, slides=True)
    mlp = qwen2_moe.routed_mlp(config, index, default_count=128)
    return llama.layer(config, index, attention, mlp)


def describe(config: JsonObject) -> Decoder:
    return parts.read_decoder(config, read_layer)


FAMILY = Family(
    model_type="qwen3_moe",
    class_names=("Qwen3MoeForCausalLM",),
    defaults={
        "max_position_embeddings": 32768,
        "moe_intermediate_size": 768,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
    },
    describe=describe,
)
