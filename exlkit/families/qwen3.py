"""Qwen3, which is Qwen2 with an RMSNorm on each head of the queries and keys."""

from dataclasses import replace

from exlkit.families import llama, parts, qwen2
from exlkit.families.decoder import Attention, Decoder, Layer
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def attention(config: JsonObject, index: int, *, slides: bool) -> Attention:
    query_norm, key_norm = parts.head_norms(config, index)
    plain = qwen2.attention(config, index, slides=slides)
    return replace(plain, query_norm=query_norm, key_norm=key_norm)


def read_layer(config: JsonObject, index: int) -> Layer:
    block = attention(config, index, slides=qwen2.is_later_layer(config, index))
    return llama.layer(config, index, block, parts.dense_mlp(config, index))


def describe(config: JsonObject) -> Decoder:
    return parts.read_decoder(config, read_layer)


FAMILY = Family(
    model_type="qwen3",
    class_names=("Qwen3ForCausalLM",),
    defaults={"head_dim": 128, "sliding_window": 4096},
    describe=describe,
)
