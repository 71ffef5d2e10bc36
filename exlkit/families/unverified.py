"""The families that only exllamav2 knows, described as it defines them.

transformers has none of them, so there is nothing to check them against. They run on GPUs alone,
with a notice.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from exlkit.families import gemma, llama, mixtral, parts
from exlkit.families.decoder import Decoder, Layer, Norm, layer_prefix
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def _describe_gemmoe(config: JsonObject) -> Decoder:
    """Describe Gemma with Mixtral's experts."""

    def read_layer(config: JsonObject, index: int) -> Layer:
        experts = mixtral.experts(config, index, "gelu_tanh")
        return replace(gemma.read_layer(config, index), mlp=experts)

    return gemma.decoder(config, read_layer)


def _describe_index(config: JsonObject) -> Decoder:
    return replace(llama.describe(config), normalized_head=bool(config.get("norm_head")))


def _describe_minicpm(config: JsonObject) -> Decoder:
    """Describe Llama with scaled embeddings, block outputs and logits."""
    plain = llama.describe(config)
    depth = math.sqrt(len(plain.layers))
    residual_scale = config.get_positive("scale_depth", depth) / depth
    return replace(
        plain,
        embedding_scale=config.get_positive("scale_emb", 1.0),
        layers=tuple(replace(layer, residual_scale=residual_scale) for layer in plain.layers),
        logit_scale=config.get_positive("dim_model_base", plain.hidden_size) / plain.hidden_size,
    )


def _describe_orion(config: JsonObject) -> Decoder:
    """Describe Llama with LayerNorm."""

    def norm(config: JsonObject, name: str) -> Norm:
        return replace(parts.rms_norm(config, name), kind="layer", has_bias=True)

    return _llama_with_norms(config, norm, "input_layernorm", "post_attention_layernorm")


def _describe_yi(config: JsonObject) -> Decoder:
    """Describe Llama with other names for its norms."""
    return _llama_with_norms(config, parts.rms_norm, "ln1", "ln2")


def _llama_with_norms(
    config: JsonObject,
    norm: Callable[[JsonObject, str], Norm],
    attention_norm_name: str,
    mlp_norm_name: str,
) -> Decoder:
    def read_layer(config: JsonObject, index: int) -> Layer:
        return replace(
            llama.read_layer(config, index),
            attention_norm=norm(config, f"{layer_prefix(index)}.{attention_norm_name}"),
            mlp_norm=norm(config, f"{layer_prefix(index)}.{mlp_norm_name}"),
        )

    return parts.read_decoder(config, read_layer, norm)


def _family(
    model_type: str, class_name: str, describe: Callable[[JsonObject], Decoder], *, tied: bool
) -> Family:
    return Family(
        model_type=model_type,
        class_names=(class_name,),
        defaults={"tie_word_embeddings": tied},
        describe=lambda config: replace(describe(config), is_verified=False),
    )


FAMILIES = (
    _family("gemmoe", "GemmoeForCausalLM", _describe_gemmoe, tied=True),
    _family("index", "IndexForCausalLM", _describe_index, tied=False),
    _family("minicpm", "MiniCPMForCausalLM", _describe_minicpm, tied=True),
    _family("orion", "OrionForCausalLM", _describe_orion, tied=False),
    _family("yi", "YiForCausalLM", _describe_yi, tied=False),
)
