"""Gemma, which is Llama with scaled embeddings, norm gains of 1 + w, and GELU."""

import math
from collections.abc import Callable
from dataclasses import replace

from exlkit.families import parts
from exlkit.families.decoder import Decoder, Layer, Norm, layer_prefix
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def norm(config: JsonObject, name: str) -> Norm:
    return replace(parts.rms_norm(config, name), gain_offset=1.0)


def decoder(config: JsonObject, read_layer: Callable[[JsonObject, int], Layer]) -> Decoder:
    """Describe what lies around the layers, which is the same in every Gemma."""
    if config.get_bool("use_bidirectional_attention", False):
        raise config.invalid("use_bidirectional_attention", "false in a model that writes text")
    plain = parts.read_decoder(config, read_layer, norm)
    return replace(plain, embedding_scale=math.sqrt(plain.hidden_size))


def read_layer(config: JsonObject, index: int) -> Layer:
    prefix = layer_prefix(index)
    return Layer(
        attention_norm=norm(config, f"{prefix}.input_layernorm"),
        attention=parts.attention(config, index),
        mlp_norm=norm(config, f"{prefix}.post_attention_layernorm"),
        mlp=parts.dense_mlp(config, index, "gelu_tanh"),
    )


def describe(config: JsonObject) -> Decoder:
    # The first files say "gelu", though the model was trained with the tanh approximation.
    if config.get("hidden_act") != "gelu":
        parts.require_activation(config, "hidden_act", "gelu_tanh")
    return decoder(config, read_layer)


FAMILY = Family(
    model_type="gemma",
    class_names=("GemmaForCausalLM",),
    defaults={
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "num_key_value_heads": 16,
        "tie_word_embeddings": True,
    },
    describe=describe,
)
