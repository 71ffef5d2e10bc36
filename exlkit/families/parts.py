"""Reads the parts of a decoder that most families share, as Llama has them.

A family's module calls these, and changes what differs with `dataclasses.replace`.
"""

from collections.abc import Callable
from dataclasses import replace

from exlkit.families.decoder import (
    FINAL_NORM,
    HEAD,
    Activation,
    Attention,
    Decoder,
    Layer,
    Mlp,
    Norm,
    Projection,
    StoredAs,
    layer_prefix,
)
from exlkit.families.rope import read_head_dim
from exlkit.util.files import JsonObject

# These bound the description that a damaged config can ask for, far above any real model's.
_MAX_LAYERS = 1024
_MAX_EXPERTS_IN_MODEL = 1 << 16

_ACTIVATION_SPELLINGS: dict[Activation, tuple[str, ...]] = {
    "silu": ("silu", "swish"),
    "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
}
_LAYER_TYPES = ("sliding_attention", "full_attention")


def read_decoder(
    config: JsonObject,
    read_layer: Callable[[JsonObject, int], Layer],
    read_norm: Callable[[JsonObject, str], Norm] | None = None,
) -> Decoder:
    """Describe a model whose layers `read_layer` describes.

    `read_norm` describes the final norm, which is otherwise a plain RMSNorm.
    """
    layer_count = config.get_int("num_hidden_layers")
    if layer_count > _MAX_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {_MAX_LAYERS}")
    heads, kv_heads = read_head_counts(config)
    vocab_size = config.get_int("vocab_size")
    hidden_size = config.get_int("hidden_size")
    return Decoder(
        name=str(config.get_list("architectures")[0]),
        family=config.get_str("model_type"),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=read_head_dim(config),
        layers=tuple(read_layer(config, index) for index in range(layer_count)),
        final_norm=(read_norm or rms_norm)(config, FINAL_NORM),
        head=Projection(HEAD, vocab_size, hidden_size),
        tied_head=config.get_bool("tie_word_embeddings", False),
    )


def read_head_counts(config: JsonObject) -> tuple[int, int]:
    """Return the number of query heads, and the number of key and value heads."""
    heads = config.get_int("num_attention_heads")
    kv_heads = config.get_int("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    return heads, kv_heads


def rms_norm(config: JsonObject, name: str) -> Norm:
    """Describe an RMSNorm over the hidden state."""
    return Norm(
        name=name,
        width=config.get_int("hidden_size"),
        epsilon=config.get_positive("rms_norm_eps", 1e-6),
    )


def attention(config: JsonObject, index: int) -> Attention:
    """Describe a layer's attention, with RoPE and with no window."""
    prefix = f"{layer_prefix(index)}.self_attn"
    hidden_size = config.get_int("hidden_size")
    heads, kv_heads = read_head_counts(config)
    head_dim = read_head_dim(config)
    return Attention(
        query=Projection(f"{prefix}.q_proj", heads * head_dim, hidden_size),
        key=Projection(f"{prefix}.k_proj", kv_heads * head_dim, hidden_size),
        value=Projection(f"{prefix}.v_proj", kv_heads * head_dim, hidden_size),
        output=Projection(f"{prefix}.o_proj", hidden_size, heads * head_dim),
        scale=head_dim**-0.5,
    )


def head_norms(
    config: JsonObject, index: int, read_norm: Callable[[JsonObject, str], Norm] = rms_norm
) -> tuple[Norm, Norm]:
    """Describe the norms that a layer applies to each head of its queries and of its keys."""
    prefix = f"{layer_prefix(index)}.self_attn"
    head_dim = read_head_dim(config)
    query_norm = replace(read_norm(config, f"{prefix}.q_norm"), width=head_dim)
    key_norm = replace(read_norm(config, f"{prefix}.k_norm"), width=head_dim)
    return query_norm, key_norm


def sliding_window(config: JsonObject, index: int, *, slides: bool) -> int | None:
    """Return a layer's window, or None if it sees the whole context."""
    if not config.has("sliding_window") or not is_sliding(config, index, slides=slides):
        return None
    return config.get_int("sliding_window")


def is_sliding(config: JsonObject, index: int, *, slides: bool) -> bool:
    """Return whether a layer has a window. `slides` is the answer where `layer_types` is absent."""
    if not config.has("layer_types"):
        return slides
    layer_types = config.get_list("layer_types")
    layer_count = config.get_int("num_hidden_layers")
    if len(layer_types) != layer_count or layer_types[index] not in _LAYER_TYPES:
        expected = f"{' or '.join(_LAYER_TYPES)} for each of {layer_count} layers"
        raise config.invalid("layer_types", expected)
    return bool(layer_types[index] == "sliding_attention")


def require_activation(config: JsonObject, key: str, activation: Activation) -> Activation:
    """Return the activation that a family has, and raise if the config names another."""
    spellings = _ACTIVATION_SPELLINGS[activation]
    if config.get_str(key, spellings[0]) not in spellings:
        expected = f"{spellings[0]}, the only activation that exlkit runs in this family"
        raise config.invalid(key, expected)
    return activation


def gated_mlp(config: JsonObject, prefix: str, width: int, activation: Activation) -> Mlp:
    """Describe a gated MLP that is `width` wide inside, whose module is named `prefix`."""
    hidden_size = config.get_int("hidden_size")
    return Mlp(
        gate=Projection(f"{prefix}.gate_proj", width, hidden_size),
        up=Projection(f"{prefix}.up_proj", width, hidden_size),
        down=Projection(f"{prefix}.down_proj", hidden_size, width),
        activation=activation,
    )


def dense_mlp(config: JsonObject, index: int, activation: Activation | None = None) -> Mlp:
    """Describe a layer's gated MLP, whose activation is SiLU unless another is given."""
    return gated_mlp(
        config,
        f"{layer_prefix(index)}.mlp",
        config.get_int("intermediate_size"),
        activation or require_activation(config, "hidden_act", "silu"),
    )


def fused(name: str, *projections: Projection) -> list[Projection]:
    """Return the projections, marked as stored one after another in the module `name`."""
    total_outputs = sum(projection.outputs for projection in projections)
    marked = []
    first_output = 0
    for projection in projections:
        marked.append(replace(projection, stored_as=StoredAs(name, total_outputs, first_output)))
        first_output += projection.outputs
    return marked


def fused_mlp(config: JsonObject, index: int) -> Mlp:
    """Describe a gated MLP whose gate and up projections may be stored as `gate_up_proj`."""
    mlp = dense_mlp(config, index)
    assert mlp.gate is not None
    gate, up = fused(f"{layer_prefix(index)}.mlp.gate_up_proj", mlp.gate, mlp.up)
    return replace(mlp, gate=gate, up=up)


def read_expert_counts(config: JsonObject, default_count: int) -> tuple[int, int]:
    """Return how many experts a layer has, and how many of them a token takes."""
    key = "num_experts" if config.has("num_experts") else "num_local_experts"
    count = config.get_int(key, default_count)
    most = _MAX_EXPERTS_IN_MODEL // config.get_int("num_hidden_layers")
    if count > most:
        raise config.invalid(key, f"at most {most}")
    top_k = config.get_int("num_experts_per_tok")
    if top_k > count:
        raise config.invalid("num_experts_per_tok", f"at most the {count} experts")
    return count, top_k
