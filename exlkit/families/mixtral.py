"""Mixtral, which is Mistral with a mixture of experts in place of each MLP."""

from exlkit.families import llama, mistral, parts
from exlkit.families.decoder import (
    Activation,
    Decoder,
    Experts,
    Layer,
    Mlp,
    Projection,
    StoredAs,
    layer_prefix,
)
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def _projection(index: int, name: str, qwen_name: str, outputs: int, inputs: int) -> Projection:
    """Describe a projection under its published name, and the Qwen-like one that GPTQModel uses."""
    prefix = layer_prefix(index)
    stored_as = StoredAs(f"{prefix}.mlp.{qwen_name}", outputs)
    return Projection(f"{prefix}.block_sparse_moe.{name}", outputs, inputs, stored_as)


def _expert(config: JsonObject, index: int, number: int, activation: Activation) -> Mlp:
    hidden_size = config.get_int("hidden_size")
    width = config.get_int("intermediate_size")
    expert = f"experts.{number}"
    return Mlp(
        gate=_projection(index, f"{expert}.w1", f"{expert}.gate_proj", width, hidden_size),
        up=_projection(index, f"{expert}.w3", f"{expert}.up_proj", width, hidden_size),
        down=_projection(index, f"{expert}.w2", f"{expert}.down_proj", hidden_size, width),
        activation=activation,
    )


def experts(config: JsonObject, index: int, activation: Activation) -> Experts:
    count, top_k = parts.read_expert_counts(config, default_count=8)
    return Experts(
        router=_projection(index, "gate", "gate", count, config.get_int("hidden_size")),
        experts=tuple(_expert(config, index, number, activation) for number in range(count)),
        top_k=top_k,
        renormalize=True,
    )


def read_layer(config: JsonObject, index: int) -> Layer:
    mlp = experts(config, index, parts.require_activation(config, "hidden_act", "silu"))
    return llama.layer(config, index, mistral.attention(config, index), mlp)


def describe(config: JsonObject) -> Decoder:
    return parts.read_decoder(config, read_layer)


FAMILY = Family(
    model_type="mixtral",
    class_names=("MixtralForCausalLM",),
    defaults={
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    describe=describe,
)
