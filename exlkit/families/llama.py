"""Llama, from which every other family is described by its differences."""

from exlkit.families import parts
from exlkit.families.decoder import Attention, Decoder, Experts, Layer, Mlp, layer_prefix
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def layer(config: JsonObject, index: int, attention: Attention, mlp: Mlp | Experts) -> Layer:
    """Describe a layer in which an RMSNorm comes before each of these two blocks."""
    prefix = layer_prefix(index)
    return Layer(
        attention_norm=parts.rms_norm(config, f"{prefix}.input_layernorm"),
        attention=attention,
        mlp_norm=parts.rms_norm(config, f"{prefix}.post_attention_layernorm"),
        mlp=mlp,
    )


def read_layer(config: JsonObject, index: int) -> Layer:
    return layer(config, index, parts.attention(config, index), parts.dense_mlp(config, index))


def describe(config: JsonObject) -> Decoder:
    return parts.read_decoder(config, read_layer)


FAMILY = Family(
    model_type="llama",
    class_names=("LlamaForCausalLM", "LLaMAForCausalLM"),
    describe=describe,
)
