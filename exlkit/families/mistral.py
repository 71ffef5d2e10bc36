"""Mistral, which is Llama with a sliding window in every layer."""

from dataclasses import replace

from exlkit.families import llama, parts
from exlkit.families.decoder import Attention, Decoder, Layer
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def attention(config: JsonObject, index: int) -> Attention:
    """Describe attention that slides, unless `sliding_window` is null."""
    window = parts.sliding_window(config, index, slides=True)
    return replace(parts.attention(config, index), window=window)


def read_layer(config: JsonObject, index: int) -> Layer:
    return llama.layer(config, index, attention(config, index), parts.dense_mlp(config, index))


def describe(config: JsonObject) -> Decoder:
    return parts.read_decoder(config, read_layer)


FAMILY = Family(
    model_type="mistral",
    class_names=("MistralForCausalLM",),
    defaults={"sliding_window": 4096},
    describe=describe,
)
