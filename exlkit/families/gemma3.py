"""Gemma 3, which is Gemma 2 with head norms, and with a second RoPE for its sliding layers."""

from dataclasses import replace

from exlkit.families import gemma, gemma2, parts
from exlkit.families.decoder import Decoder, Layer
from exlkit.families.family import Family
from exlkit.families.rope import Rope, read_rope
from exlkit.util.files import JsonObject

_GLOBAL_TABLE = 0
_SLIDING_TABLE = 1


def read_layer(config: JsonObject, index: int) -> Layer:
    slides = (index + 1) % config.get_int("sliding_window_pattern") != 0
    is_sliding = parts.is_sliding(config, index, slides=slides)
    query_norm, key_norm = parts.head_norms(config, index, gemma.norm)
    attention = replace(
        gemma2.attention(config, index, slides=slides),
        query_norm=query_norm,
        key_norm=key_norm,
        rope_table=_SLIDING_TABLE if is_sliding else _GLOBAL_TABLE,
    )
    return gemma2.layer(config, index, attention)


def describe(config: JsonObject) -> Decoder:
    return gemma2.decoder(config, read_layer)


def read_ropes(config: JsonObject) -> tuple[Rope, ...]:
    """Return the RoPE of the global layers, and that of the sliding layers."""
    # Only these two entries count. GPTQModel writes stray defaults beside them.
    by_layer_type = config.get_object("rope_parameters")
    global_values = {"rope_parameters": by_layer_type.get("full_attention")}
    sliding_values = {
        "rope_parameters": by_layer_type.get("sliding_attention"),
        "rope_theta": config.get_positive("rope_local_base_freq"),
        "rope_scaling": None,
    }
    if by_layer_type.values and not by_layer_type.has("full_attention"):
        raise config.invalid("rope_parameters", "a table with full_attention and sliding_attention")
    return tuple(
        read_rope(JsonObject(config.source, {**config.values, **values}))
        for values in (global_values, sliding_values)
    )


FAMILY = Family(
    model_type="gemma3_text",
    class_names=("Gemma3ForCausalLM",),
    # The text config of a model with images leaves out even sizes that equal these.
    defaults={
        **gemma.FAMILY.defaults,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_hidden_layers": 26,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "vocab_size": 262208,
    },
    describe=describe,
    read_ropes=read_ropes,
)
