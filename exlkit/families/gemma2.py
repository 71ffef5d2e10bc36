"""Gemma 2, which adds norms on each block's output, soft caps, and a window in even layers."""

from collections.abc import Callable
from dataclasses import replace

from exlkit.families import gemma, parts
from exlkit.families.decoder import Attention, Decoder, Layer, layer_prefix
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def softcap(config: JsonObject, key: str) -> float | None:
    """Return a soft cap, or None where the config switches it off."""
    return config.get_positive(key) if config.has(key) else None


def attention(config: JsonObject, index: int, *, slides: bool) -> Attention:
    return replace(
        parts.attention(config, index),
        scale=config.get_positive("query_pre_attn_scalar") ** -0.5,
        window=parts.sliding_window(config, index, slides=slides),
    )


def layer(config: JsonObject, index: int, attention: Attention) -> Layer:
    """Describe a layer with this attention, and with a norm on both sides of each block."""
    prefix = layer_prefix(index)
    activation = parts.require_activation(config, "hidden_activation", "gelu_tanh")
    return Layer(
        attention_norm=gemma.norm(config, f"{prefix}.input_layernorm"),
        attention=attention,
        attention_output_norm=gemma.norm(config, f"{prefix}.post_attention_layernorm"),
        mlp_norm=gemma.norm(config, f"{prefix}.pre_feedforward_layernorm"),
        mlp=parts.dense_mlp(config, index, activation),
        mlp_output_norm=gemma.norm(config, f"{prefix}.post_feedforward_layernorm"),
    )


def decoder(config: JsonObject, read_layer: Callable[[JsonObject, int], Layer]) -> Decoder:
    """Describe what lies around the layers: Gemma's parts, and a cap on the logits."""
    logit_softcap = softcap(config, "final_logit_softcapping")
    return replace(gemma.decoder(config, read_layer), logit_softcap=logit_softcap)


def read_layer(config: JsonObject, index: int) -> Layer:
    uncapped = attention(config, index, slides=index % 2 == 0)
    capped = replace(uncapped, softcap=softcap(config, "attn_logit_softcapping"))
    return layer(config, index, capped)


def describe(config: JsonObject) -> Decoder:
    return decoder(config, read_layer)


FAMILY = Family(
    model_type="gemma2",
    class_names=("Gemma2ForCausalLM",),
    defaults={
        **gemma.FAMILY.defaults,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
    },
    describe=describe,
)
