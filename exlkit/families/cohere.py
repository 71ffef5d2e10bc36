"""Cohere's Command R and Aya, with parallel blocks, LayerNorm and interleaved RoPE."""

from collections.abc import Callable
from dataclasses import replace

from exlkit.families import parts
from exlkit.families.decoder import Attention, Decoder, Layer, Norm, layer_prefix
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def norm(config: JsonObject, name: str) -> Norm:
    return Norm(
        name=name,
        width=config.get_int("hidden_size"),
        epsilon=config.get_positive("layer_norm_eps"),
        kind="layer",
    )


def layer(config: JsonObject, index: int, attention: Attention) -> Layer:
    """Describe a layer in which this attention and the MLP share one norm."""
    return Layer(
        attention_norm=norm(config, f"{layer_prefix(index)}.input_layernorm"),
        attention=replace(attention, interleaved_rope=True),
        mlp_norm=None,
        mlp=parts.dense_mlp(config, index),
    )


def decoder(config: JsonObject, read_layer: Callable[[JsonObject, int], Layer]) -> Decoder:
    """Describe what lies around the layers, which Cohere 2 shares."""
    plain = parts.read_decoder(config, read_layer, norm)
    return replace(plain, logit_scale=config.get_positive("logit_scale"))


def read_layer(config: JsonObject, index: int) -> Layer:
    attention = parts.attention(config, index)
    if config.get_bool("use_qk_norm", False):
        heads, kv_heads = parts.read_head_counts(config)
        query_norm, key_norm = parts.head_norms(config, index, norm)
        attention = replace(
            attention,
            query_norm=replace(query_norm, heads=heads),
            key_norm=replace(key_norm, heads=kv_heads),
        )
    return layer(config, index, attention)


def describe(config: JsonObject) -> Decoder:
    return decoder(config, read_layer)


FAMILY = Family(
    model_type="cohere",
    class_names=("CohereForCausalLM",),
    defaults={
        "layer_norm_eps": 1e-5,
        "logit_scale": 0.0625,
        "max_position_embeddings": 8192,
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    },
    describe=describe,
)
