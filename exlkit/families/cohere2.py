"""Cohere 2, in which sliding layers with RoPE alternate with global layers that have none."""

from dataclasses import replace

from exlkit.families import cohere, parts
from exlkit.families.decoder import Decoder, Layer
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def read_layer(config: JsonObject, index: int) -> Layer:
    slides = (index + 1) % config.get_int("sliding_window_pattern") != 0
    window = parts.sliding_window(config, index, slides=slides)
    attention = replace(
        parts.attention(config, index),
        window=window,
        rope_table=None if window is None else 0,
    )
    return cohere.layer(config, index, attention)


def describe(config: JsonObject) -> Decoder:
    return cohere.decoder(config, read_layer)


FAMILY = Family(
    model_type="cohere2",
    class_names=("Cohere2ForCausalLM",),
    defaults={
        **cohere.FAMILY.defaults,
        "rope_theta": 1e4,
        "sliding_window": 4096,
        "sliding_window_pattern": 4,
    },
    describe=describe,
)
