"""Phi-3 and Phi-4, which are Mistral with fused projections and LongRoPE."""

from dataclasses import replace

from exlkit.families import llama, mistral, parts
from exlkit.families.decoder import Decoder, Layer, layer_prefix
from exlkit.families.family import Family
from exlkit.families.rope import Rope, read_rope
from exlkit.util.files import JsonObject


def read_layer(config: JsonObject, index: int) -> Layer:
    attention = mistral.attention(config, index)
    fused_name = f"{layer_prefix(index)}.self_attn.qkv_proj"
    query, key, value = parts.fused(fused_name, attention.query, attention.key, attention.value)
    attention = replace(attention, query=query, key=key, value=value)
    return llama.layer(config, index, attention, parts.fused_mlp(config, index))


def describe(config: JsonObject) -> Decoder:
    return parts.read_decoder(config, read_layer)


def read_ropes(config: JsonObject) -> tuple[Rope, ...]:
    """Return the one RoPE. The first Phi-3 files call LongRoPE "yarn"."""
    return (read_rope(config, old_names={"yarn": "longrope"}),)


FAMILY = Family(
    model_type="phi3",
    class_names=("Phi3ForCausalLM",),
    defaults={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    describe=describe,
    read_ropes=read_ropes,
)
