"""Qwen2 and Qwen2.5, which are Llama with biases and an optional window in the later layers."""

from dataclasses import replace

from exlkit.families import llama, parts
from exlkit.families.decoder import Attention, Decoder, Layer
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def attention(config: JsonObject, index: int, *, slides: bool) -> Attention:
    """Describe attention whose window, as in all Qwen models, needs `use_sliding_window`."""
    plain = parts.attention(config, index)
    if not config.get_bool("use_sliding_window", False):
        return plain
    return replace(plain, window=parts.sliding_window(config, index, slides=slides))


def is_later_layer(config: JsonObject, index: int) -> bool:
    """Return whether a layer comes after the `max_window_layers` that see the whole context."""
    return index >= config.get_int("max_window_layers", 28, least=0)


def read_layer(config: JsonObject, index: int) -> Layer:
    block = attention(config, index, slides=is_later_layer(config, index))
    return llama.layer(config, index, block, parts.dense_mlp(config, index))


def describe(config: JsonObject) -> Decoder:
    return parts.read_decoder(config, read_layer)


FAMILY = Family(
    model_type="qwen2",
    class_names=("Qwen2ForCausalLM",),
    defaults={"sliding_window": 4096},
    describe=describe,
)
