"""Granite, which is Llama with four multipliers."""

from dataclasses import replace

from exlkit.families import llama, parts
from exlkit.families.decoder import Decoder, Layer
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def read_layer(config: JsonObject, index: int) -> Layer:
    plain = llama.read_layer(config, index)
    return replace(
        plain,
        attention=replace(plain.attention, scale=config.get_positive("attention_multiplier", 1.0)),
        residual_scale=config.get_positive("residual_multiplier", 1.0),
    )


def describe(config: JsonObject) -> Decoder:
    return replace(
        parts.read_decoder(config, read_layer),
        embedding_scale=config.get_positive("embedding_multiplier", 1.0),
        logit_scale=1 / config.get_positive("logits_scaling", 1.0),
    )


FAMILY = Family(model_type="granite", class_names=("GraniteForCausalLM",), describe=describe)
