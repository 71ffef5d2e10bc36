"""StarCoder2, which is Mistral with LayerNorm, biases, and an MLP that has no gate."""

from exlkit.families import mistral, parts
from exlkit.families.decoder import Decoder, Layer, Mlp, Norm, Projection, layer_prefix
from exlkit.families.family import Family
from exlkit.util.files import JsonObject


def norm(config: JsonObject, name: str) -> Norm:
    return Norm(
        name=name,
        width=config.get_int("hidden_size"),
        epsilon=config.get_positive("norm_epsilon"),
        kind="layer",
        has_bias=True,
    )


def read_layer(config: JsonObject, index: int) -> Layer:
    prefix = layer_prefix(index)
    hidden_size = config.get_int("hidden_size")
    width = config.get_int("intermediate_size")
    return Layer(
        attention_norm=norm(config, f"{prefix}.input_layernorm"),
        attention=mistral.attention(config, index),
        mlp_norm=norm(config, f"{prefix}.post_attention_layernorm"),
        mlp=Mlp(
            gate=None,
            up=Projection(f"{prefix}.mlp.c_fc", width, hidden_size),
            down=Projection(f"{prefix}.mlp.c_proj", hidden_size, width),
            activation=parts.require_activation(config, "hidden_act", "gelu_tanh"),
        ),
    )


def describe(config: JsonObject) -> Decoder:
    return parts.read_decoder(config, read_layer, norm)


FAMILY = Family(
    model_type="starcoder2",
    class_names=("Starcoder2ForCausalLM",),
    defaults={
        "max_position_embeddings": 4096,
        "norm_epsilon": 1e-5,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
    describe=describe,
)
